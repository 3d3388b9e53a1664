//! The rules for jobs that the daemon and its clients share.

use std::time::Duration;

use crate::{Job, JobTimes, Priority, PriorityCap};

/// A job's id as the protocol writes it.
pub fn format_job_id(id: u64) -> String {
    format!("{id:016x}")
}

impl PriorityCap {
    /// The priority at which a transfer runs under this cap.
    pub fn apply(self, asked: Priority) -> Priority {
        match (self, asked) {
            (Self::Bulk, _) => Priority::Bulk,
            (Self::Normal, Priority::Urgent) => Priority::Normal,
            _ => asked,
        }
    }
}

impl JobTimes {
    /// Combines each time with the same one of `other`.
    pub fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            share_ns: with(self.share_ns, other.share_ns),
            drive_ns: with(self.drive_ns, other.drive_ns),
            copy_ns: with(self.copy_ns, other.copy_ns),
        }
    }

    /// The fractions of share, drive and copy, which add up to 1. `None` if no time was counted.
    pub fn fractions(self) -> Option<[f64; 3]> {
        let times = [self.share_ns, self.drive_ns, self.copy_ns].map(|time| time as f64);
        let total: f64 = times.iter().sum();
        (total > 0.0).then(|| times.map(|time| time / total))
    }
}

impl Job {
    /// The bytes read and written so far.
    pub fn bytes(&self) -> u64 {
        self.bytes_read + self.bytes_written
    }

    /// Fills in the rates and the recent times, from what the same daemon said of this job `elapsed` ago.
    pub fn measure_since(&mut self, before: Option<&Self>, elapsed: Duration) {
        let new = Self::default();
        let before = before.unwrap_or(&new);
        let rate = |now: u64, then| (now.saturating_sub(then) as f64 / elapsed.as_secs_f64()) as u64;
        self.read_bytes_per_second = rate(self.bytes_read, before.bytes_read);
        self.write_bytes_per_second = rate(self.bytes_written, before.bytes_written);
        let [now, then] = [self.times, before.times].map(Option::unwrap_or_default);
        self.recent_times = Some(now.combine(then, u64::saturating_sub));
    }

    /// Adds what another daemon says of the same job.
    pub fn merge(&mut self, other: Self) {
        self.bytes_read += other.bytes_read;
        self.bytes_written += other.bytes_written;
        self.read_bytes_per_second += other.read_bytes_per_second;
        self.write_bytes_per_second += other.write_bytes_per_second;
        self.unfinished += other.unfinished;
        self.unfinished_bytes += other.unfinished_bytes;
        for (own, other) in [(&mut self.times, other.times), (&mut self.recent_times, other.recent_times)] {
            *own = Some(own.unwrap_or_default().combine(other.unwrap_or_default(), u64::saturating_add));
        }
        self.controls = self.controls.or(other.controls);
        self.scheduled_job = self.scheduled_job.take().or(other.scheduled_job);
        for process in other.processes {
            match self.processes.iter_mut().find(|it| it.pid == process.pid) {
                Some(known) => known.bytes += process.bytes,
                None => self.processes.push(process),
            }
        }
    }
}
