//! What a benchmark's processes measure and report.

use std::time::Duration;

use gpuferry_client::{Completion, Direction};
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

pub const STAGES: [&str; 5] = ["queued", "storage", "copy", "sync", "client"];
pub const STORAGE: usize = 1;
pub const COPY: usize = 2;
pub const SYNC: usize = 3;

/// The sum of many transfers.
#[derive(Default, Clone, Serialize, Deserialize)]
pub struct Stats {
    /// Bytes read and bytes written.
    pub bytes: [u64; 2],
    /// The duration of the loops, as timed in the worker.
    pub task: Duration,
    /// The worker's CPU time during its loops.
    pub cpu: Duration,
    /// The time in each of [`STAGES`]. `client` is the latency that was spent outside the daemon.
    pub stages: [Duration; 5],
    pub latencies: Latencies,
    pub route: String,
    /// Empty for host memory.
    pub copied_by: String,
    pub engine: String,
    pub reason: String,
}

impl Stats {
    pub fn count(&mut self, direction: Direction, bytes: u64, latency: Duration) {
        self.bytes[direction as usize] += bytes;
        self.latencies.0.record(latency.as_nanos() as u64).expect("the histogram grows as needed");
    }

    /// Counts a transfer through the daemon.
    pub fn completed(&mut self, direction: Direction, done: &Completion, latency: Duration) {
        self.count(direction, done.bytes, latency);
        let time = done.timing;
        let in_client = latency.saturating_sub(time.total);
        self.add_stages([time.queued, time.storage, time.copy, time.sync, in_client]);
        let copied_by = done.copied_by.map_or("", |it| it.name());
        self.add_labels(done.route.name(), copied_by, done.engine.name(), &done.reason);
    }

    pub fn add(&mut self, other: &Self) {
        self.bytes = [0, 1].map(|side| self.bytes[side] + other.bytes[side]);
        self.task += other.task;
        self.cpu += other.cpu;
        self.add_stages(other.stages);
        self.latencies.0.add(&other.latencies.0).expect("the histogram grows as needed");
        self.add_labels(&other.route, &other.copied_by, &other.engine, &other.reason);
    }

    /// Keeps each distinct route, copier, engine and reason once.
    pub fn add_labels(&mut self, route: &str, copied_by: &str, engine: &str, reason: &str) {
        for (known, new, separator) in [
            (&mut self.route, route, "+"),
            (&mut self.copied_by, copied_by, "+"),
            (&mut self.engine, engine, "+"),
            (&mut self.reason, reason, "; "),
        ] {
            for part in new.split(separator) {
                if !known.contains(part) {
                    known.extend([if known.is_empty() { "" } else { separator }, part]);
                }
            }
        }
    }

    pub fn add_stages(&mut self, stages: [Duration; 5]) {
        self.stages.iter_mut().zip(stages).for_each(|(total, time)| *total += time);
    }

    pub fn total_bytes(&self) -> u64 {
        self.bytes.iter().sum()
    }
}

/// Latencies in nanoseconds, to three significant digits. They serialize as pairs of value and count.
#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "Vec<(u64, u64)>", into = "Vec<(u64, u64)>")]
pub struct Latencies(pub Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        Self(Histogram::new(3).expect("three digits are allowed"))
    }
}

impl From<Vec<(u64, u64)>> for Latencies {
    fn from(pairs: Vec<(u64, u64)>) -> Self {
        let mut latencies = Self::default();
        pairs.into_iter().for_each(|(value, count)| _ = latencies.0.record_n(value, count));
        latencies
    }
}

impl From<Latencies> for Vec<(u64, u64)> {
    fn from(latencies: Latencies) -> Self {
        latencies.0.iter_recorded().map(|it| (it.value_iterated_to(), it.count_at_value())).collect()
    }
}

/// A snapshot of the counters of a worker's daemon and drive.
#[derive(Default, Clone, Serialize, Deserialize)]
pub struct Counters {
    pub socket: String,
    pub locality: super::locality::Locality,
    pub daemon_cpu: Duration,
    pub filesystem: u64,
    pub drive: String,
    /// Bytes that the daemon has read and written there.
    pub by_daemon: [u64; 2],
    /// The same for all processes, if the drive is a block device.
    pub by_kernel: [u64; 2],
}
