//! Runs a sweep: the same processes, buffers and files serve every combination that they can.

use std::{io::IsTerminal, path::Path};

use anyhow::Result;
use gpuferry_client::{Copier, Direction, Route, blocking::Client, proto};
use indicatif::{ProgressBar, ProgressStyle};
use rand::seq::SliceRandom;

use super::{
    Arguments,
    fixed_costs::{self, FixedCosts, WAYS},
    logs,
    outcome::{Outcome, Row, Speed},
    tournament::{Race, Standing},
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

    let first_folder = arguments.nvme_dir.first().filter(|_| arguments.gpu);
    let fixed = first_folder.map(|folder| fixed_costs::measure(client, folder));
    // Where the daemon cannot import, the client's copy is the only way that the settings can serve.
    let is_client_only =
        matches!(fixed, Some(Ok(FixedCosts { latencies: [None, None, Some(_)], .. }))) && !arguments.gds;
    if is_client_only {
        tracing::warn!(
            "the daemon cannot import GPU memory, so the sweep uses the client's copy; see `gpuferry doctor`"
        );
        points
            .iter_mut()
            .for_each(|it| (it.plan.pass.route, it.plan.pass.copy) = (Route::Auto, Copier::Client));
    }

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
    match fixed.map(|fixed| runner.compare_ways(&points[standing.tied[0]], &fixed?, &mut outcome)) {
        Some(Err(error)) if error.is::<Interrupted>() => return Err(error),
        Some(Err(error)) => outcome.warn(format!("the ways to the GPU were not compared: {error:#}")),
        _ => {}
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

    /// Runs each way that works with these settings. Between the routes, a tie goes to gds, which spares
    /// host memory.
    fn compare_ways(&mut self, point: &Point, fixed: &FixedCosts, outcome: &mut Outcome) -> Result<()> {
        let ways = Vec::from_iter((0..WAYS.len()).filter(|&way| fixed.latencies[way].is_some()));
        let with_way = |&way: &usize| {
            let mut point = point.clone();
            (point.plan.pass.route, point.plan.pass.copy) = WAYS[way];
            point
        };
        let points = Vec::from_iter(ways.iter().map(with_way));
        anyhow::ensure!(!points.is_empty(), "none of them can run; see `gpuferry doctor`");
        let (standing, samples) = self.race(&points)?;
        let row = |index: usize| row_of(&points[index], &samples[index]);

        let mut speeds = [None; 3];
        for (index, &way) in ways.iter().enumerate() {
            let folders = self.arguments.nvme_dir.len() as u64;
            let [read, write] =
                row(index).speeds.map(|speed| speed.map_or(0, |it| it.median as u64 / folders));
            let latency_ns = fixed.latencies[way].unwrap_or_default().as_nanos() as u64;
            speeds[way] = Some(proto::CopySpeed {
                read_bytes_per_second: read,
                write_bytes_per_second: write,
                latency_ns,
            });
        }
        let [gds, staged, client] = speeds;
        let (context_ns, import_ns) = (fixed.context.as_nanos() as u64, fixed.import.as_nanos() as u64);
        outcome.copy_costs = Some(proto::CopyCosts { context_ns, import_ns, client, staged, gds });

        if let Some((_, why)) =
            [(gds, "gds"), (staged, "staged")].into_iter().find(|(speed, _)| speed.is_none())
        {
            outcome.warn(format!(
                "gds and staged were not compared: the {why} route cannot run; see `gpuferry doctor`"
            ));
            return Ok(());
        }
        // With both routes there, gds is the first point and staged the second.
        let better = *standing.tied.iter().chain(&standing.order).find(|&&index| index < 2).unwrap_or(&0);
        outcome.routes = [better, 1 - better].map(|index| (points[index].plan.pass.route, row(index))).into();
        Ok(())
    }
}
