//! Turns the totals that the daemons give for each job into figures for one update.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use gpuferry_client::proto::Job;

/// A daemon keeps a job's totals for a minute after it has stopped listing the job.
const REMEMBERED: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct JobTotals {
    /// By daemon and id, what was last said of a job, and when.
    last: BTreeMap<(String, String), (Job, Instant)>,
    /// When each daemon last answered.
    answered: BTreeMap<String, Instant>,
}

impl JobTotals {
    /// Fills in the rates and the recent times of one daemon's jobs.
    pub fn measure(&mut self, daemon: &str, jobs: &mut [Job], now: Instant) {
        let elapsed = self.answered.insert(daemon.into(), now).map(|then| now - then);
        for job in jobs {
            let before = self.last.insert((daemon.into(), job.id.clone()), (job.clone(), now));
            elapsed.inspect(|&elapsed| job.measure_since(before.as_ref().map(|(job, _)| job), elapsed));
        }
        self.last.retain(|_, (_, seen)| now - *seen < REMEMBERED);
    }
}
