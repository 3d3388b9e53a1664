//! Runs timed loops and sums their results, along with other jobs' traffic on the same drives.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::Result;
use gpuferry_client::WriteMode;
use indicatif::HumanBytes;

use super::plan::{Pass, Plan};
use super::stats::{Counters, Stats};
use super::worker::Request;
use super::workers::Workers;

#[derive(Default, Clone)]
pub struct Measured {
    pub loops: u32,
    /// One for each mapping.
    pub stats: Vec<Stats>,
    /// The latest counters of each mapping's daemon and drive.
    pub counters: Vec<Counters>,
    pub end_to_end: Duration,
    pub daemon_cpu: Duration,
    /// For each drive, the bytes moved by these loops and by all processes together.
    traffic: BTreeMap<String, (u64, u64)>,
}

impl Measured {
    /// Runs a plan's warm-up and timed loops.
    pub fn run(workers: &mut Workers, plan: &Plan) -> Result<Self> {
        let mut measured = Self::default();
        (0..plan.warmup_loops).try_for_each(|_| measured.run_loop(workers, plan.pass, plan.time_limit))?;
        if !plan.include_warmup {
            measured = Self::default();
        }
        let started = std::time::Instant::now();
        let left = || plan.time_limit.map(|limit| limit.saturating_sub(started.elapsed()));
        for _ in 0..plan.loops {
            measured.run_loop(workers, plan.pass, left())?;
            if left().is_some_and(|left| left.is_zero()) {
                break;
            }
        }
        Ok(measured)
    }

    /// Prepares, runs and validates one loop, and adds its results.
    pub fn run_loop(&mut self, workers: &mut Workers, pass: Pass, limit: Option<Duration>) -> Result<()> {
        workers.call::<()>(&Request::PrepareLoop(pass))?;
        let before: Vec<Counters> = workers.call(&Request::Counters)?;
        let (stats, end_to_end) = workers.timed_call::<Stats>(&Request::Run(limit))?;
        self.counters = workers.call(&Request::Counters)?;
        if workers.validates {
            workers.call::<()>(&Request::Validate)?;
        }

        self.loops += 1;
        self.end_to_end += end_to_end;
        self.stats.resize_with(stats.len(), Stats::default);
        self.stats.iter_mut().zip(&stats).for_each(|(total, stats)| total.add(stats));
        let (mut daemons, mut drives) = (BTreeSet::new(), BTreeSet::new());
        for ((before, after), stats) in before.iter().zip(&self.counters).zip(&stats) {
            if daemons.insert(&after.socket) {
                self.daemon_cpu += after.daemon_cpu.saturating_sub(before.daemon_cpu);
            }
            let (own, all) = self.traffic.entry(after.drive.clone()).or_default();
            *own += stats.total_bytes();
            if drives.insert(&after.drive) {
                let grown = |from: [u64; 2], to: [u64; 2], side: usize| to[side].saturating_sub(from[side]);
                // Ignore the kernel's write count when syncing, or the journal would pass for another job.
                let kernel_sees = |side| side == 0 || !pass.writes() || pass.mode == WriteMode::InPlace;
                let by_kernel =
                    |side| if kernel_sees(side) { grown(before.by_kernel, after.by_kernel, side) } else { 0 };
                *all += [0, 1]
                    .map(|side| grown(before.by_daemon, after.by_daemon, side).max(by_kernel(side)))
                    .iter()
                    .sum::<u64>();
            }
        }
        Ok(())
    }

    pub fn total(&self) -> Stats {
        let mut total = Stats::default();
        self.stats.iter().for_each(|stats| total.add(stats));
        total
    }

    /// Drops the latency histograms, which take most of the memory.
    pub fn without_latencies(mut self) -> Self {
        self.stats.iter_mut().for_each(|stats| stats.latencies = Default::default());
        self
    }

    /// The slowest process's own time.
    pub fn task(&self) -> Duration {
        self.stats.iter().map(|stats| stats.task).max().unwrap_or_default()
    }

    pub fn bytes_per_second(&self) -> f64 {
        self.stats.iter().map(Stats::total_bytes).sum::<u64>() as f64 / self.end_to_end.as_secs_f64()
    }

    /// Adds the drives' traffic during other loops, so that one warning covers them all.
    pub fn add_traffic(&mut self, other: &Self) {
        for (drive, (own, all)) in &other.traffic {
            let total = self.traffic.entry(drive.clone()).or_default();
            *total = (total.0 + own, total.1 + all);
        }
    }

    /// A warning for each drive on which other jobs moved enough bytes to affect the result.
    pub fn warnings(&self) -> Vec<String> {
        let warning = |(drive, &(own, all)): (&String, &(u64, u64))| {
            let others = all.checked_sub(own).filter(|&bytes| bytes > (own / 50).max(1 << 20))?;
            let (others, own) = (HumanBytes(others), HumanBytes(own));
            Some(format!(
                "other jobs moved {others} on drive {drive} beside this run's {own}, so the figures may be low; run it again when the drive is idle"
            ))
        };
        self.traffic.iter().filter_map(warning).collect()
    }
}
