//! Runs a sweep: the same processes, buffers and files serve every combination that they can.

use std::{io::IsTerminal, path::Path};

use anyhow::Result;
use gpuferry_client::{Direction, Route, blocking::Client};
use indicatif::{ProgressBar, ProgressStyle};
use rand::seq::SliceRandom;

use super::{
    Arguments, logs,
    outcome::{Outcome, Row, Speed},
    race::{Race, Standing},
    sweep::Point,
};
use crate::{
    bench::{self, Crew, GIB, Interrupted, Measured, Pass, Plan},
    connect::Daemon,
};

/// A point's samples, for reads and for writes.
pub type Samples = [Vec<Measured>; 2];

struct Runner<'a> {
    arguments: &'a Arguments,
    daemon: &'a Daemon,
    client: &'a Client,
    crews: Vec<(Plan, Crew)>,
    traffic: Measured,
}

pub fn sweep(
    arguments: &Arguments,
    points: &[Point],
    log_dir: &Path,
    daemon: &Daemon,
    client: &Client,
) -> Result<Outcome> {
    let mut points = points.to_vec();
    points.sort_by_key(|point| cost(point.plan.pass));
    let notes = std::collections::BTreeSet::from_iter(points.iter().flat_map(|point| &point.plan.notes));
    notes.iter().for_each(|note| tracing::warn!("{note}"));

    let mut runner = Runner { arguments, daemon, client, crews: Vec::new(), traffic: Measured::default() };
    let (standing, samples) = runner.race(&points)?;
    let row = |&index: &usize| Row {
        is_tied: standing.tied.contains(&index),
        ..row_of(&points[index], &samples[index])
    };
    let mut outcome = Outcome {
        rows: standing.order.iter().map(row).collect(),
        pick: standing.order.iter().position(|&index| index == standing.tied[0]).unwrap_or(0),
        // One setting has no others to tell its noise from the drive's drift.
        noise: (points.len() > 1).then_some(standing.noise),
        ..Outcome::default()
    };
    if arguments.gpu {
        match runner.compare_routes(&points[standing.tied[0]]) {
            Ok(routes) => outcome.routes = routes,
            Err(error) if error.is::<Interrupted>() => return Err(error),
            Err(error) => outcome.warn(format!("gds and staged were not compared: {error:#}")),
        }
    }
    runner.traffic.warnings().into_iter().for_each(|warning| outcome.warn(warning));
    if let Err(error) = logs::write(log_dir, &points, &samples, &mut outcome) {
        outcome.warn(format!("{error:#}"));
    }
    Ok(outcome)
}

/// Bytes that it keeps in flight and so ahead of other jobs', then threads, then system calls.
fn cost(Pass { settings: it, .. }: Pass) -> impl Ord {
    let in_flight = u64::from(it.block_size) * u64::from(it.queue_depth * it.io_parallel);
    (in_flight, it.io_parallel, it.single_submit, it.sequential_requests)
}

fn row_of(point: &Point, samples: &Samples) -> Row {
    let speeds =
        samples.each_ref().map(|runs| Speed::of(runs.iter().map(Measured::bytes_per_second).collect()));
    Row { settings: point.plan.pass.settings, extra: point.extra.clone(), speeds, is_tied: false }
}

impl Runner<'_> {
    fn race(&mut self, points: &[Point]) -> Result<(Standing, Vec<Samples>)> {
        let (mut race, mut samples) = (Race::new(points.len()), vec![Samples::default(); points.len()]);
        let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}%, {eta} left")?;
        let bar = ProgressBar::new(Race::length(points.len()) as u64).with_style(style);
        let bar = bar.with_finish(indicatif::ProgressFinish::AndClear);
        for number in 1.. {
            let mut round = race.next_round();
            if round.is_empty() {
                break;
            }
            let title = format!("Round {number}: {} of {} settings", round.len(), points.len());
            if !std::io::stderr().is_terminal() {
                crate::tell(&title);
            }
            bar.set_message(title);
            round.shuffle(&mut rand::rng());
            for index in round {
                let mut sum = 0.0;
                for direction in self.arguments.directions() {
                    let measured = self.sample(&points[index].plan, direction)?;
                    let speed = measured.bytes_per_second();
                    if self.arguments.verbose {
                        let settings = points[index].plan.pass.settings;
                        bar.suspend(|| {
                            crate::tell(format_args!("{direction:<5} {:6.2} GB/sec  {settings}", speed / GIB))
                        });
                    }
                    sum += speed;
                    samples[index][direction as usize].push(measured.without_latencies());
                }
                race.record(index, sum);
                bar.inc(1);
            }
            race.end_round();
        }
        Ok((race.standing(), samples))
    }

    fn sample(&mut self, plan: &Plan, direction: Direction) -> Result<Measured> {
        let pass = Pass { read_percent: if direction == Direction::Read { 100 } else { 0 }, ..plan.pass };
        let serves = |(known, _): &(Plan, Crew)| known.shares_processes(plan);
        let index = self.crews.iter().position(serves).unwrap_or(self.crews.len());
        if index == self.crews.len() {
            let mut crew = Crew::start(plan, self.daemon, self.client)?;
            // A read lays the file out, so that every write is an overwrite.
            let warm_up = Pass { read_percent: if plan.setup.can_read() { 100 } else { 0 }, ..pass };
            Measured::default().run_loop(&mut crew, warm_up, plan.time_limit)?;
            self.crews.push((plan.clone(), crew));
        }
        let measured = bench::measure(&mut self.crews[index].1, &Plan { pass, ..plan.clone() })?;
        self.traffic.add_traffic(&measured);
        Ok(measured)
    }

    /// Both routes with these settings, the better first. A tie goes to gds, which spares host memory.
    fn compare_routes(&mut self, point: &Point) -> Result<Vec<(Route, Row)>> {
        let points = [Route::Gds, Route::Staged].map(|route| {
            let mut point = point.clone();
            point.plan.pass.route = route;
            point
        });
        let (standing, samples) = self.race(&points)?;
        let order = [standing.tied[0], 1 - standing.tied[0]];
        Ok(order.map(|index| (points[index].plan.pass.route, row_of(&points[index], &samples[index]))).into())
    }
}
