//! Timed loops, added up, with what else happened on their daemons and drives.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::Result;
use gpuferry_client::WriteMode;
use indicatif::HumanBytes;

use super::{
    workers::Crew,
    plan::Pass,
    stats::{Counters, Tally},
};

#[derive(Default, Clone)]
pub struct Measured {
    pub loops: u32,
    /// One for each mapping.
    pub tallies: Vec<Tally>,
    /// The latest, for each mapping.
    pub places: Vec<Counters>,
    pub end_to_end: Duration,
    pub daemon_cpu: Duration,
    /// For each drive, the bytes of these loops and of everybody.
    traffic: BTreeMap<String, (u64, u64)>,
}

impl Measured {
    /// Arms, runs and checks one loop, and adds it.
    pub fn run_loop(&mut self, crew: &mut Crew, pass: Pass, limit: Option<Duration>) -> Result<()> {
        crew.arm(pass)?;
        let before = crew.counters()?;
        let done = crew.run(limit)?;
        self.places = crew.counters()?;
        crew.check()?;

        self.loops += 1;
        self.end_to_end += done.end_to_end;
        self.tallies.resize_with(done.tallies.len(), Tally::default);
        self.tallies.iter_mut().zip(&done.tallies).for_each(|(total, tally)| total.add(tally));
        let (mut daemons, mut drives) = (BTreeSet::new(), BTreeSet::new());
        for ((before, after), tally) in before.iter().zip(&self.places).zip(&done.tallies) {
            if daemons.insert(&after.socket) {
                self.daemon_cpu += after.daemon_cpu.saturating_sub(before.daemon_cpu);
            }
            let (own, all) = self.traffic.entry(after.drive.clone()).or_default();
            *own += tally.total_bytes();
            if drives.insert(&after.drive) {
                let grown = |from: [u64; 2], to: [u64; 2], side: usize| to[side].saturating_sub(from[side]);
                // The journal's writes for an fsync are not somebody else's.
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

    pub fn total(&self) -> Tally {
        let mut total = Tally::default();
        self.tallies.iter().for_each(|tally| total.add(tally));
        total
    }

    /// The histograms are most of its size.
    pub fn without_latencies(mut self) -> Self {
        self.tallies.iter_mut().for_each(|tally| tally.latencies = Default::default());
        self
    }

    /// The slowest process's own time.
    pub fn task(&self) -> Duration {
        self.tallies.iter().map(|tally| tally.task).max().unwrap_or_default()
    }

    pub fn bytes_per_second(&self) -> f64 {
        self.tallies.iter().map(Tally::total_bytes).sum::<u64>() as f64 / self.end_to_end.as_secs_f64()
    }

    /// Adds the drives' traffic during other loops, so that one warning covers them all.
    pub fn add_traffic(&mut self, other: &Self) {
        for (drive, (own, all)) in &other.traffic {
            let total = self.traffic.entry(drive.clone()).or_default();
            *total = (total.0 + own, total.1 + all);
        }
    }

    /// One for each drive on which others moved enough to matter.
    pub fn warnings(&self) -> Vec<String> {
        let warning = |(drive, &(own, all)): (&String, &(u64, u64))| {
            let others = all.checked_sub(own).filter(|&bytes| bytes > (own / 50).max(1 << 20))?;
            Some(format!(
                "other jobs moved {} on drive {drive} beside this run's {}, so the figures may be low",
                HumanBytes(others),
                HumanBytes(own)
            ))
        };
        self.traffic.iter().filter_map(warning).collect()
    }
}
