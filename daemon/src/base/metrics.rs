//! Prometheus metrics. No label holds a user's text, and each has few values.

use std::{
    collections::{BTreeMap, HashSet},
    sync::atomic::AtomicU64,
};

use gpuferry_proto::{Completion, Direction, DriveStats, Priority, Stage};
use parking_lot::Mutex;
use prometheus_client::{
    encoding::text::{encode_eof, encode_registry},
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

/// Every container brings mounts of its own. Past this many, drives share the label "others".
const MAX_DRIVES: usize = 64;

type Labels = Vec<(&'static str, &'static str)>;
type Level = Family<Labels, Gauge<f64, AtomicU64>>;

/// A summary of unfinished work.
#[derive(Default)]
pub struct Backlog {
    /// By drive, stage and priority.
    pub counts: BTreeMap<(String, Stage, Priority), u64>,
    pub longest_idle_ns: u64,
}

pub struct Metrics {
    registry: Registry,
    /// Label values that are not known at compile time. There are few, and they are never freed.
    words: Mutex<[HashSet<&'static str>; 2]>,
    transfers: Family<Labels, Counter>,
    bytes: Family<Labels, Counter>,
    bounced: Family<Labels, Counter>,
    errors: Family<Labels, Counter>,
    fallbacks: Family<Labels, Counter>,
    stages: Family<Labels, Histogram, fn() -> Histogram>,
    /// Finding a series costs far more than counting, and completions come in runs of one kind.
    last: Mutex<Option<Series>>,
}

/// The series of one drive, direction and route.
struct Series {
    kind: (String, Direction, i32),
    labels: Labels,
    /// Transfers, bytes and bounced bytes.
    counters: [Counter; 3],
    stages: [Option<Histogram>; 5],
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("gpuferry");
        let mut counter = |name, help| {
            let family = Family::<Labels, Counter>::default();
            registry.register(name, help, family.clone());
            family
        };
        let transfers = counter("transfers", "Transfers that have ended, well or not");
        let bytes = counter("transferred_bytes", "Bytes done by transfers that have ended");
        let bounced = counter("bounced_bytes", "Bytes of those that passed through a bounce buffer");
        let errors = counter("errors", "Transfers that failed, by cause");
        let fallbacks = counter("fallbacks", "Transfers that took a slower way, by kind");
        // From 25 microseconds to 105 seconds.
        let stages = Family::<_, _, fn() -> _>::new_with_constructor(|| {
            Histogram::new(exponential_buckets(25e-6, 4.0, 12))
        });
        registry.register(
            "stage_seconds",
            "Time that transfers spent in each stage that they had",
            stages.clone(),
        );
        let (words, last) = Default::default();
        Self { registry, words, transfers, bytes, bounced, errors, fallbacks, stages, last }
    }

    fn word(&self, list: usize, text: &str) -> &'static str {
        let known = &mut self.words.lock()[list];
        match known.get(text) {
            Some(word) => word,
            None if known.len() >= MAX_DRIVES => "others",
            None => {
                let word: &str =
                    text.replace(|c: char| !c.is_ascii_graphic() || "\"\\".contains(c), "_").leak();
                known.insert(word);
                word
            }
        }
    }

    fn drive(&self, name: &str) -> (&'static str, &'static str) {
        ("drive", if name.is_empty() { "none" } else { self.word(0, name) })
    }

    fn series(&self, drive: &str, direction: Direction, completion: &Completion) -> Series {
        let route = Some(completion.route()).filter(|&it| it != gpuferry_proto::Route::Auto);
        let route = ("route", route.map_or("none", |it| it.name()));
        let labels = vec![self.drive(drive), ("direction", direction.name()), route];
        let counters =
            [&self.transfers, &self.bytes, &self.bounced].map(|it| it.get_or_create(&labels).clone());
        Series {
            kind: (drive.into(), direction, completion.route),
            labels,
            counters,
            stages: Default::default(),
        }
    }

    pub fn record(&self, drive: &str, direction: Direction, completion: &Completion) {
        let mut last = self.last.lock();
        last.take_if(|it| (&*it.kind.0, it.kind.1, it.kind.2) != (drive, direction, completion.route));
        let series = last.get_or_insert_with(|| self.series(drive, direction, completion));
        let (drive, direction) = (series.labels[0], series.labels[1]);
        for (counter, amount) in series.counters.iter().zip([1, completion.bytes, completion.bytes_bounced]) {
            counter.inc_by(amount);
        }
        let time = completion.timing.unwrap_or_default();
        let stages = [
            ("queued", time.queued_ns),
            ("storage", time.storage_ns),
            ("copy", time.copy_ns),
            ("sync", time.sync_ns),
            ("total", time.total_ns),
        ];
        for ((stage, nanoseconds), known) in
            stages.into_iter().zip(&mut series.stages).filter(|it| it.0.1 > 0)
        {
            let find = || self.stages.get_or_create(&vec![drive, direction, ("stage", stage)]).clone();
            known.get_or_insert_with(find).observe(nanoseconds as f64 / 1e9);
        }
        if let Some(error) = &completion.error {
            self.errors.get_or_create(&vec![drive, ("cause", cause(error.errno))]).inc();
        }
        for fallback in &completion.fallbacks {
            self.fallbacks.get_or_create(&vec![drive, ("kind", self.word(1, &fallback.kind))]).inc();
        }
    }

    /// The counters, and the levels of this moment.
    pub fn render(
        &self,
        clients: u64,
        backlog: &Backlog,
        drives: &[DriveStats],
    ) -> Result<String, std::fmt::Error> {
        let mut now = Registry::with_prefix("gpuferry");
        let mut level = |name, help, values: &mut dyn Iterator<Item = (Labels, f64)>| {
            let family = Level::default();
            values.for_each(|(labels, value)| _ = family.get_or_create(&labels).inc_by(value));
            now.register(name, help, family);
        };
        let one = |value: f64| std::iter::once((Labels::new(), value));
        level("clients", "Streams attached", &mut one(clients as f64));
        level(
            "longest_stall_seconds",
            "The longest that unfinished work has made no progress",
            &mut one(backlog.longest_idle_ns as f64 / 1e9),
        );
        let mut unfinished = backlog.counts.iter().map(|((drive, stage, priority), &count)| {
            (vec![self.drive(drive), ("stage", stage.name()), ("priority", priority.name())], count as f64)
        });
        level("unfinished", "Transfers, opens and commits that have not ended", &mut unfinished);

        let of_drives = |value: fn(&DriveStats) -> u64| {
            drives.iter().map(move |it| (vec![self.drive(&it.name)], value(it) as f64))
        };
        level("queue_chunks", "Chunks in flight", &mut of_drives(|it| it.chunks_in_flight));
        level("queue_bytes", "Bytes of the chunks in flight", &mut of_drives(|it| it.bytes_in_flight));
        let of_pools = |value: fn(&gpuferry_proto::PoolStats) -> u64| {
            let pools = drives.iter().flat_map(|drive| drive.pools.iter().map(move |pool| (drive, pool)));
            pools.map(move |(drive, pool)| {
                (vec![self.drive(&drive.name), ("memory", self.word(1, &pool.memory))], value(pool) as f64)
            })
        };
        level("pool_bytes", "Bounce memory allocated", &mut of_pools(|it| it.bytes));
        level("pool_used_bytes", "Bounce memory in use", &mut of_pools(|it| it.bytes_used));

        // A rate needs a sample from before the first failure.
        for drive in drives {
            CAUSES.iter().for_each(|(cause, _)| {
                drop(self.errors.get_or_create(&vec![self.drive(&drive.name), ("cause", cause)]))
            });
        }
        let mut text = String::new();
        encode_registry(&mut text, &self.registry)?;
        encode_registry(&mut text, &now)?;
        encode_eof(&mut text).map(|()| text)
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
