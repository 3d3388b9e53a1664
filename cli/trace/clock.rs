//! Chooses the merged trace's clock from the first timestamp of each input.

use std::{ops::ControlFlow, time::Duration};

use anyhow::{Context, Result, bail};
use gpuferry_os::text::printable;
use jiff::{Timestamp, civil, tz::TimeZone};

use super::dmon::{Parser, Stamp};
use super::inputs::Input;
use super::rebase::{self, Item};
use super::time::{HEADROOM, Time};

/// The timing information at the start of an input.
pub enum Start {
    Trace { base: Time, first: Time },
    Log(Stamp),
}

pub fn read_start(input: &Input) -> Result<Start> {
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
        let first = first.context("it holds no event with a time")?.saturating_add(base).max(0);
        return Ok(Start::Trace { base, first });
    }
    let (mut parser, mut stamp, mut first_words, mut warning) =
        (Parser::default(), None, String::new(), None);
    input.each_line(|number, line| {
        match parser.line(line) {
            Ok(row) => stamp = row.map(|it| it.stamp),
            Err(why) => drop(warning.get_or_insert(format!("line {number}: {}", printable(&why)))),
        }
        if first_words.is_empty() {
            first_words = line.trim().chars().take(60).collect();
        }
        Ok(stop_if(stamp.is_some()))
    })?;
    match (stamp, warning) {
        (Some(stamp), _) => Ok(Start::Log(stamp)),
        (None, Some(warning)) => bail!("it holds no samples; {warning}"),
        (None, None) if parser.has_header() => bail!("it holds no samples, only a header"),
        (None, None) => bail!(
            "it holds no samples: it is neither a trace nor a dmon log, and starts with '{}'",
            printable(&first_words)
        ),
    }
}

fn local(date: civil::Date, time: civil::Time) -> Option<Time> {
    TimeZone::system().to_timestamp(date.to_datetime(time)).ok()?.as_nanosecond().try_into().ok()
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
            Start::Log(Stamp::Round(_)) => None,
        }));
        let (earliest, latest) = (known.iter().min().copied(), known.iter().max().copied());
        let start = given_start.or(earliest).unwrap_or(0);
        let names = |is_one: fn(&Stamp) -> bool| {
            let is_wanted = |start: &Start| matches!(start, Start::Log(stamp) if is_one(stamp));
            let found = inputs.iter().zip(starts).filter(|(_, start)| is_wanted(start));
            let names = Vec::from_iter(found.map(|(input, _)| input.file_name()));
            names.first().map(|first| {
                if names.len() > 1 { format!("{first} and {} more", names.len() - 1) } else { first.clone() }
            })
        };
        let mut assumed = Vec::new();
        if given_start.is_none() {
            assumed.push(earliest.map_or("a start at time 0".into(), |it| {
                format!("a start with the earliest other input, at {}", timestamp(it))
            }));
        }
        assumed.extend(interval.is_none().then(|| "1 s between rounds".into()));
        if let Some(names) = names(|it| matches!(it, Stamp::Round(_))).filter(|_| !assumed.is_empty()) {
            tracing::warn!(
                "{names}: there are no times, so this assumes {}; give --start and --interval",
                assumed.join(", and ")
            );
        }
        if let Some(names) = names(|it| matches!(it, Stamp::Local(..))) {
            let zone = TimeZone::system().to_offset(timestamp(start));
            tracing::warn!(
                "{names}: times have no zone, so this assumes UTC{zone}, and the date of the start where they have none; set TZ and --start"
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

    /// `previous` is the last row's date and time, for logs that give only the time.
    pub fn time_of(&self, stamp: Stamp, previous: &mut Option<(civil::Date, civil::Time)>) -> Option<Time> {
        match stamp {
            Stamp::Exact(time) => Some(time),
            Stamp::Round(round) => self.start.checked_add(self.interval.checked_mul(round.try_into().ok()?)?),
            Stamp::Local(date, time) => {
                let date = match (date, *previous) {
                    (Some(date), _) => date,
                    (None, Some((date, before))) if before.hour() - time.hour() > 12 => {
                        date.tomorrow().ok()?
                    }
                    (None, Some((date, _))) => date,
                    (None, None) => TimeZone::system().to_datetime(timestamp(self.start)).date(),
                };
                *previous = Some((date, time));
                local(date, time)
            }
        }
    }
}
