//! Runs a sweep. Combinations share worker processes, buffers and files wherever they can.

use std::{io::IsTerminal, path::Path};

use anyhow::Result;
use gpuferry_client::{Copier, Direction, Route, blocking::Client, proto};
use indicatif::{ProgressBar, ProgressStyle};
use rand::seq::SliceRandom;

use super::arguments::Arguments;
use super::fixed_costs::{self, FixedCosts, METHODS};
use super::logs;
use super::outcome::{Outcome, Row, Samples, Speed};
use super::sweep::Point;
use super::tournament::{Ranking, Tournament};
use crate::bench::{Measured, Pass, Plan, Workers};
use crate::connect::Daemon;
use crate::print::{self, GIB};
use crate::signals::Interrupted;

struct Runner<'a> {
    arguments: &'a Arguments,
    daemon: &'a Daemon,
    client: &'a Client,
    worker_sets: Vec<(Plan, Workers)>,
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
    // If the daemon cannot import GPU memory, the client's copy is the only method to tune for.
    let is_client_only =
        matches!(fixed, Some(Ok(FixedCosts { latencies: [None, None, Some(_)], .. }))) && !arguments.gds;
    if is_client_only {
        tracing::warn!(
            "the daemon cannot import GPU memory, so the sweep uses the client's copy; see `gpuferry doctor`"
        );
        for point in &mut points {
            (point.plan.pass.route, point.plan.pass.copy) = (Route::Auto, Copier::Client);
        }
    }

    let mut runner =
        Runner { arguments, daemon, client, worker_sets: Vec::new(), traffic: Measured::default() };
    let (ranking, samples) = runner.tournament(&points)?;
    let row = |&index: &usize| Row {
        is_tied: ranking.tied.contains(&index),
        ..row_of(&points[index], &samples[index])
    };
    let mut outcome = Outcome {
        rows: ranking.order.iter().map(row).collect(),
        pick: ranking.order.iter().position(|&index| index == ranking.tied[0]).unwrap_or(0),
        // With a single setting, noise cannot be distinguished from drift in the drive's speed.
        noise: (points.len() > 1).then_some(ranking.noise),
        ..Outcome::default()
    };
    match fixed.map(|fixed| runner.compare_methods(&points[ranking.tied[0]], &fixed?, &mut outcome)) {
        Some(Err(error)) if error.is::<Interrupted>() => return Err(error),
        Some(Err(error)) => outcome.warn(format!(
            "the methods of copying to the GPU were not compared: {error:#}; see `gpuferry doctor`"
        )),
        _ => {}
    }
    runner.traffic.warnings().into_iter().for_each(|warning| outcome.warn(warning));
    if let Err(error) = logs::write(log_dir, &points, &samples, &mut outcome) {
        outcome.warn(format!("{error:#}; to keep logs, run it again with another --log_dir"));
    }
    Ok(outcome)
}

/// Orders settings by bytes in flight, which delay other jobs, then by threads, then by system calls.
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
    fn tournament(&mut self, points: &[Point]) -> Result<(Ranking, Vec<Samples>)> {
        let (mut tournament, mut samples) =
            (Tournament::new(points.len()), vec![Samples::default(); points.len()]);
        let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}%, {eta} left")?;
        let bar = ProgressBar::new(Tournament::length(points.len()) as u64).with_style(style);
        let bar = bar.with_finish(indicatif::ProgressFinish::AndClear);
        for number in 1.. {
            let mut round = tournament.next_round();
            if round.is_empty() {
                break;
            }
            let title = format!("Round {number}: {} of {} settings", round.len(), points.len());
            if !std::io::stderr().is_terminal() {
                print::progress(&title);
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
                            print::progress(format_args!(
                                "{direction:<5} {:6.2} GB/sec  {settings}",
                                speed / GIB
                            ))
                        });
                    }
                    sum += speed;
                    samples[index][direction as usize].push(measured.without_latencies());
                }
                tournament.record(index, sum);
                bar.inc(1);
            }
            tournament.end_round();
        }
        Ok((tournament.ranking(), samples))
    }

    fn sample(&mut self, plan: &Plan, direction: Direction) -> Result<Measured> {
        let pass = Pass { read_percent: if direction == Direction::Read { 100 } else { 0 }, ..plan.pass };
        let serves = |(known, _): &(Plan, Workers)| known.shares_processes(plan);
        let index = self.worker_sets.iter().position(serves).unwrap_or(self.worker_sets.len());
        if index == self.worker_sets.len() {
            let mut workers = Workers::start(plan, self.daemon, self.client)?;
            // Preparing a read writes the whole file, so that every later write is an overwrite.
            let warm_up = Pass { read_percent: if plan.setup.can_read() { 100 } else { 0 }, ..pass };
            Measured::default().run_loop(&mut workers, warm_up, plan.time_limit)?;
            self.worker_sets.push((plan.clone(), workers));
        }
        let measured = Measured::run(&mut self.worker_sets[index].1, &Plan { pass, ..plan.clone() })?;
        self.traffic.add_traffic(&measured);
        Ok(measured)
    }

    /// Measures each usable method of copying with these settings. If the routes tie, gds wins, since it uses
    /// no host memory.
    fn compare_methods(&mut self, point: &Point, fixed: &FixedCosts, outcome: &mut Outcome) -> Result<()> {
        let methods = Vec::from_iter((0..METHODS.len()).filter(|&method| fixed.latencies[method].is_some()));
        let with_method = |&method: &usize| {
            let mut point = point.clone();
            (point.plan.pass.route, point.plan.pass.copy) = METHODS[method];
            point
        };
        let points = Vec::from_iter(methods.iter().map(with_method));
        anyhow::ensure!(!points.is_empty(), "none of them can run; see `gpuferry doctor`");
        let (ranking, samples) = self.tournament(&points)?;
        let row = |index: usize| row_of(&points[index], &samples[index]);

        let mut speeds = [None; 3];
        for (index, &method) in methods.iter().enumerate() {
            let [read_bytes_per_second, write_bytes_per_second] =
                row(index).per_folder(self.arguments.nvme_dir.len());
            let latency_ns = fixed.latencies[method].unwrap_or_default().as_nanos() as u64;
            speeds[method] =
                Some(proto::CopySpeed { read_bytes_per_second, write_bytes_per_second, latency_ns });
        }
        let [gds, staged, client] = speeds;
        let (context_ns, import_ns) = (fixed.context.as_nanos() as u64, fixed.import.as_nanos() as u64);
        outcome.copy_costs = Some(proto::CopyCosts { context_ns, import_ns, client, staged, gds });

        if gds.is_none() || staged.is_none() {
            let route = if gds.is_none() { "gds" } else { "staged" };
            outcome.warn(format!(
                "gds and staged were not compared: the {route} route cannot run; see `gpuferry doctor`"
            ));
            return Ok(());
        }
        // Both routes ran, so gds is the first point and staged the second.
        let better = *ranking.tied.iter().chain(&ranking.order).find(|&&index| index < 2).unwrap_or(&0);
        outcome.routes = [better, 1 - better].map(|index| (points[index].plan.pass.route, row(index))).into();
        Ok(())
    }
}
