//! Prometheus metrics. No label contains text from a user, and each label has a bounded number of values.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, atomic::AtomicU64},
    time::Instant,
};

use gpuferry_proto::{Completion, Direction, Priority, Route, ScheduledJob, Stage, StatsResponse};
use parking_lot::Mutex;
use prometheus_client::{
    encoding::prometheus_text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use super::job_metrics::{JobCounters, Jobs};

/// Drives beyond this many share the label "others". Each container's mounts count as drives of their own.
const MAX_DRIVES: usize = 64;

type Labels = Vec<(&'static str, String)>;

/// A summary of unfinished work.
#[derive(Default)]
pub struct Backlog {
    /// By drive, stage and priority.
    pub counts: BTreeMap<(String, Stage, Priority), u64>,
    pub longest_idle_ns: u64,
}

impl Backlog {
    pub fn add(&mut self, key: (String, Stage, Priority), count: u64, idle_ns: u64) {
        *self.counts.entry(key).or_default() += count;
        self.longest_idle_ns = self.longest_idle_ns.max(idle_ns);
    }
}

pub struct Metrics {
    registry: Registry,
    /// The drives that have a label of their own.
    drives: Mutex<HashSet<String>>,
    /// Transfers, bytes and bounced bytes.
    totals: [Family<Labels, Counter>; 3],
    errors: Family<Labels, Counter>,
    fallbacks: Family<Labels, Counter>,
    stages: Family<Labels, Histogram, fn() -> Histogram>,
    /// A cache of the series used last: a lookup is slow, and consecutive completions are usually alike.
    last: Mutex<Option<Series>>,
    jobs: Jobs,
}

/// The series of one drive, direction and route.
struct Series {
    key: (String, Direction, Route),
    totals: [Counter; 3],
    stages: [Option<Histogram>; 5],
}

fn counter(registry: &mut Registry, name: &str, help: &str) -> Family<Labels, Counter> {
    let family = Family::default();
    registry.register(name, help, family.clone());
    family
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("gpuferry");
        let mut counter = |name, help| counter(&mut registry, name, help);
        let totals = [
            counter("transfers", "Transfers that have ended, successfully or not"),
            counter("transferred_bytes", "Bytes moved by transfers that have ended"),
            counter("bounced_bytes", "Transferred bytes that passed through a bounce buffer"),
        ];
        let errors = counter("errors", "Transfers that failed, by cause");
        let fallbacks = counter("fallbacks", "Transfers that fell back to a slower path, by kind");
        // From 25 microseconds to 105 seconds.
        let stages = Family::<_, _, fn() -> _>::new_with_constructor(|| {
            Histogram::new(exponential_buckets(25e-6, 4.0, 12))
        });
        registry.register("stage_seconds", "Time that transfers spent in each stage", stages.clone());
        let (drives, last, jobs) = Default::default();
        Self { registry, drives, totals, errors, fallbacks, stages, last, jobs }
    }

    /// A job's counters, which are reported for as long as somebody holds them, and a while longer.
    pub fn job_counters(&self, job: &ScheduledJob) -> Arc<JobCounters> {
        self.jobs.counters(job, Instant::now())
    }

    fn register_jobs(&self, registry: &mut Registry) {
        let totals = [
            ("job_transfers", "Transfers of a Slurm job or a pod that have ended"),
            ("job_transferred_bytes", "Bytes moved by transfers of a Slurm job or a pod that have ended"),
        ];
        let families = totals.map(|(name, help)| counter(registry, name, help));
        self.jobs.for_each(Instant::now(), |scheduler, id, job| {
            for direction in [Direction::Read, Direction::Write] {
                // Prometheus itself adds a label named `job`.
                let labels =
                    [("scheduler", scheduler.name()), ("job_id", id), ("direction", direction.name())];
                let labels = Labels::from_iter(labels.map(|(name, value)| (name, value.into())));
                for (family, total) in families.iter().zip(job.totals(direction)) {
                    family.get_or_create(&labels).inc_by(total);
                }
            }
        });
    }

    /// The drive's label, followed by the others.
    fn labels(&self, drive: &str, others: &[(&'static str, &str)]) -> Labels {
        let mut known = self.drives.lock();
        let drive = match drive {
            "" => "none",
            _ if known.contains(drive) || (known.len() < MAX_DRIVES && known.insert(drive.into())) => drive,
            _ => "others",
        };
        [("drive", drive)].iter().chain(others).map(|&(name, value)| (name, value.into())).collect()
    }

    pub fn record(&self, drive: &str, direction: Direction, completion: &Completion) {
        let (route, mut last) = (completion.route(), self.last.lock());
        let labels = |third| self.labels(drive, &[("direction", direction.name()), third]);
        last.take_if(|it| (&*it.key.0, it.key.1, it.key.2) != (drive, direction, route));
        let series = last.get_or_insert_with(|| {
            let labels = labels(("route", if route == Route::Auto { "none" } else { route.name() }));
            let totals = self.totals.each_ref().map(|family| family.get_or_create(&labels).clone());
            Series { key: (drive.into(), direction, route), totals, stages: Default::default() }
        });
        for (counter, amount) in series.totals.iter().zip([1, completion.bytes, completion.bytes_bounced]) {
            counter.inc_by(amount);
        }
        let time = completion.timing.unwrap_or_default();
        let times = [time.queued_ns, time.storage_ns, time.copy_ns, time.sync_ns, time.total_ns];
        let stages = ["queued", "storage", "copy", "sync", "total"].into_iter().zip(&mut series.stages);
        for ((stage, cached), nanoseconds) in stages.zip(times).filter(|(_, time)| *time > 0) {
            let find = || self.stages.get_or_create(&labels(("stage", stage))).clone();
            cached.get_or_insert_with(find).observe(nanoseconds as f64 / 1e9);
        }
        if let Some(error) = &completion.error {
            self.errors.get_or_create(&self.labels(drive, &[("cause", cause(error.errno))])).inc();
        }
        for fallback in &completion.fallbacks {
            self.fallbacks.get_or_create(&self.labels(drive, &[("kind", &fallback.kind)])).inc();
        }
    }

    /// The counters and the current gauges, in Prometheus's text format.
    pub fn render(&self, stats: &StatsResponse, backlog: &Backlog) -> String {
        let mut current = Registry::with_prefix("gpuferry");
        self.register_jobs(&mut current);
        stats.cache.iter().for_each(|cache| super::cache_counters::register(cache, &mut current));
        let moved =
            counter(&mut current, "drive_bytes", "Bytes that this daemon's chunks have moved on a drive");
        let by_all = counter(
            &mut current,
            "disk_bytes",
            "Bytes that all processes have moved on a drive, by the kernel's count",
        );
        for drive in &stats.drives {
            for (direction, own, all) in [
                ("read", drive.bytes_read, drive.kernel_bytes_read),
                ("write", drive.bytes_written, drive.kernel_bytes_written),
            ] {
                let labels = self.labels(&drive.name, &[("direction", direction)]);
                moved.get_or_create(&labels).inc_by(own);
                all.map(|all| by_all.get_or_create(&labels).inc_by(all));
            }
        }
        let mut gauge = |name, help| {
            let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
            current.register(name, help, family.clone());
            move |labels: &Labels, value: f64| _ = family.get_or_create(labels).inc_by(value)
        };
        gauge("clients", "Streams attached")(&Labels::new(), stats.clients as f64);
        let stall = gauge("longest_stall_seconds", "The longest that unfinished work has made no progress");
        stall(&Labels::new(), backlog.longest_idle_ns as f64 / 1e9);
        let unfinished = gauge("unfinished", "Transfers, opens and commits that have not ended");
        for ((drive, stage, priority), &count) in &backlog.counts {
            let labels = self.labels(drive, &[("stage", stage.name()), ("priority", priority.name())]);
            unfinished(&labels, count as f64);
        }
        let queue_chunks = gauge("queue_chunks", "Chunks in flight");
        let queue_bytes = gauge("queue_bytes", "Bytes of the chunks in flight");
        let pool_bytes = gauge("pool_bytes", "Bounce memory allocated");
        let pool_used_bytes = gauge("pool_used_bytes", "Bounce memory in use");
        for drive in &stats.drives {
            queue_chunks(&self.labels(&drive.name, &[]), drive.chunks_in_flight as f64);
            queue_bytes(&self.labels(&drive.name, &[]), drive.bytes_in_flight as f64);
            for pool in &drive.pools {
                let labels = self.labels(&drive.name, &[("memory", &pool.memory)]);
                pool_bytes(&labels, pool.bytes as f64);
                pool_used_bytes(&labels, pool.bytes_used as f64);
            }
            // Prometheus's `rate` sees the first failure only if the series was already there, at zero.
            for (cause, _) in CAUSES {
                drop(self.errors.get_or_create(&self.labels(&drive.name, &[("cause", cause)])));
            }
        }
        let mut text = String::new();
        encode(&mut text, &self.registry)
            .and(encode(&mut text, &current))
            .expect("a String accepts any text");
        text
    }
}

const CAUSES: [(&str, &[i32]); 6] = [
    ("io", &[libc::EIO, libc::EUCLEAN, libc::EBADMSG, libc::ESTALE, libc::ETIMEDOUT]),
    ("no_space", &[libc::ENOSPC, libc::EDQUOT]),
    ("cancelled", &[libc::ECANCELED, libc::ESHUTDOWN]),
    ("denied", &[libc::EACCES, libc::EPERM, libc::EROFS]),
    ("not_found", &[libc::ENOENT, libc::ENODATA]),
    ("other", &[]),
];

fn cause(errno: i32) -> &'static str {
    CAUSES.iter().find(|(_, numbers)| numbers.contains(&errno)).map_or("other", |(name, _)| name)
}
