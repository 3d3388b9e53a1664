//! Chooses the merged trace's clock from the first timestamp of each input.

use std::{env, ops::ControlFlow, time::Duration};

use anyhow::{Context, Result, bail};
use gpuferry_os::text::printable;
use jiff::{Timestamp, civil, tz::TimeZone};

use super::dmon::{Header, Parser};
use super::inputs::Input;
use super::rebase::{self, Item};
use super::time::{HEADROOM, Stamp, Time, nanoseconds};

/// The timing information at the start of an input.
pub enum Start {
    Trace { base: Time, first: Time },
    Log(Stamp),
}

/// `columns` is the header of a log that has none.
pub fn read_start(input: &Input, columns: Option<&Header>) -> Result<Start> {
    let stop_if = |is_done| if is_done { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    if input.is_trace {
        let (mut base, mut first) = (None, None);
        rebase::walk(input.open()?, |item| {
            match item {
                Item::Base(time) => base = Some(time),
                Item::Event(event) => first = first.or(rebase::time_of(&event)),
            }
            stop_if(base.is_some() && first.is_some())
        })?;
        let base = base.unwrap_or(0);
        let first = first.context("it holds no event with a time; leave it out")?.saturating_add(base).max(0);
        return Ok(Start::Trace { base, first });
    }
    let (mut parser, mut stamp, mut first_words, mut warning) =
        (Parser::new(columns.cloned()), None, String::new(), None);
    input.each_line(|number, line| {
        match parser.line(line) {
            Ok(row) => stamp = row.map(|it| it.stamp),
            Err(fault) => {
                warning.get_or_insert_with(|| format!("line {number}: {}", printable(&fault.with_remedy())));
            }
        }
        if first_words.is_empty() {
            first_words = line.trim().chars().take(60).collect();
        }
        Ok(stop_if(stamp.is_some()))
    })?;
    match (stamp, warning) {
        (Some(stamp), _) => Ok(Start::Log(stamp)),
        (None, Some(warning)) => bail!("it holds no samples; {warning}"),
        (None, None) if first_words.is_empty() => {
            bail!("it holds no samples, since it is empty; leave it out")
        }
        (None, None) if parser.has_header() => bail!("it holds no samples, only a header; leave it out"),
        (None, None) => bail!(
            "it holds no samples: it is neither a trace nor a dmon log, and starts with '{}'; leave it out",
            printable(&first_words)
        ),
    }
}

fn local(date: civil::Date, time: civil::Time) -> Option<Time> {
    nanoseconds(TimeZone::system().to_timestamp(date.to_datetime(time)).ok()?)
}

fn date_of(time: Time) -> civil::Date {
    TimeZone::system().to_datetime(timestamp(time)).date()
}

fn timestamp(time: Time) -> Timestamp {
    Timestamp::from_nanosecond(time.into()).unwrap_or_default()
}

#[derive(Clone, Copy)]
pub struct Clock {
    /// The time that the merged trace's timestamps are relative to.
    pub base: Time,
    /// When the logs without times began, and their sampling interval.
    start: Time,
    interval: Time,
}

impl Clock {
    /// Logs a warning for each assumption that it has to make.
    pub fn choose(
        given_start: Option<Time>,
        interval: Option<Duration>,
        inputs: &[Input],
        starts: &[Start],
    ) -> Self {
        let known = Vec::from_iter(starts.iter().filter_map(|start| match *start {
            Start::Trace { first: time, .. } | Start::Log(Stamp::Exact(time)) => Some(time),
            Start::Log(Stamp::Local(date, time)) => local(date?, time),
            Start::Log(Stamp::Round(..)) => None,
        }));
        let midnights = starts.iter().filter_map(|start| match *start {
            Start::Log(Stamp::Round(date, _)) => local(date?, civil::Time::midnight()),
            _ => None,
        });
        let (earliest, latest) = (known.iter().min().copied(), known.iter().max().copied());
        let start = given_start.or(earliest).or(midnights.min()).unwrap_or(0);
        let names = |is_one: &dyn Fn(&Stamp) -> bool| {
            let is_wanted = |start: &Start| matches!(start, Start::Log(stamp) if is_one(stamp));
            let found = inputs.iter().zip(starts).filter(|(_, start)| is_wanted(start));
            let names = Vec::from_iter(found.map(|(input, _)| input.file_name()));
            names.first().map(|first| {
                if names.len() > 1 { format!("{first} and {} more", names.len() - 1) } else { first.clone() }
            })
        };
        let mut assumed = Vec::new();
        if given_start.is_none() {
            assumed.push(earliest.map_or(format!("a start at {}", timestamp(start)), |it| {
                format!("a start with the earliest other input, at {}", timestamp(it))
            }));
        }
        assumed.extend(interval.is_none().then(|| "1 s between rounds".into()));
        if let Some(names) = names(&|it| matches!(it, Stamp::Round(..))).filter(|_| !assumed.is_empty()) {
            tracing::warn!(
                "{names}: there are no times, so this assumes {}; give --start and --interval",
                assumed.join(", and ")
            );
        }
        let day = date_of(start);
        if let Some(names) = names(&|it| matches!(*it, Stamp::Round(Some(date), _) if date != day)) {
            tracing::warn!(
                "{names}: the first row is not dated {day}, where it is placed; give its time as --start"
            );
        }
        if let Some(names) =
            names(&|it| matches!(it, Stamp::Local(None, _))).filter(|_| given_start.is_none())
        {
            tracing::warn!("{names}: times have no date, so this assumes {day}; give the date as --start");
        }
        if let Some(names) =
            names(&|it| matches!(it, Stamp::Local(..))).filter(|_| env::var_os("TZ").is_none())
        {
            let zone = TimeZone::system().to_offset(timestamp(start));
            tracing::warn!(
                "{names}: times have no zone, so this assumes UTC{zone}; set TZ to their host's zone"
            );
        }
        let earliest =
            earliest.unwrap_or(start).min(if known.len() < starts.len() { start } else { Time::MAX });
        if latest.is_some_and(|latest| latest.max(start) - earliest > HEADROOM) {
            tracing::warn!(
                "the inputs begin over a day apart, the first at {}; check their clocks",
                timestamp(earliest)
            );
        }
        let interval = interval.unwrap_or(Duration::from_secs(1)).as_nanos() as Time;
        Self { base: earliest - HEADROOM, start, interval }
    }

    /// `previous` is the last row's local time. It gives the date to a row without one, and tells which hour
    /// is meant when daylight saving time ends.
    pub fn time_of(&self, stamp: Stamp, previous: &mut Option<(civil::DateTime, Time)>) -> Option<Time> {
        match stamp {
            Stamp::Exact(time) => Some(time),
            Stamp::Round(_, round) => {
                self.start.checked_add(self.interval.checked_mul(round.try_into().ok()?)?)
            }
            Stamp::Local(date, time) => {
                let date = match (date, *previous) {
                    (Some(date), _) => date,
                    (None, Some((before, _))) if before.hour() - time.hour() > 12 => {
                        before.date().tomorrow().ok()?
                    }
                    (None, Some((before, _))) => before.date(),
                    (None, None) => date_of(self.start),
                };
                let (written, first) = (date.to_datetime(time), local(date, time)?);
                let exact = match *previous {
                    Some((_, before)) if first < before => {
                        nanoseconds(TimeZone::system().to_ambiguous_timestamp(written).later().ok()?)?
                    }
                    _ => first,
                };
                *previous = Some((written, exact));
                Some(exact)
            }
        }
    }
}
