//! What shared reads and the read-through cache have done, as statistics and as metrics.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gpuferry_proto::{CacheDirectory, CacheStats};
use prometheus_client::{
    metrics::{
        counter::ConstCounter,
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
    registry::Registry,
};

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// `CacheStats` in the protocol describes each.
#[derive(Default)]
pub struct CacheCounters {
    pub bytes_shared: Counter,
    pub hits: Counter,
    pub hit_bytes: Counter,
    pub miss_bytes: Counter,
    pub fills: Counter,
    pub fill_bytes: Counter,
    pub skipped_fills: Counter,
    pub evictions: Counter,
    pub evicted_bytes: Counter,
    pub bad_blocks: Counter,
}

impl CacheCounters {
    /// Leaves the fields that are not totals for the caller to fill in.
    pub fn stats(&self) -> CacheStats {
        CacheStats {
            bytes_shared: self.bytes_shared.get(),
            hits: self.hits.get(),
            hit_bytes: self.hit_bytes.get(),
            miss_bytes: self.miss_bytes.get(),
            fills: self.fills.get(),
            fill_bytes: self.fill_bytes.get(),
            skipped_fills: self.skipped_fills.get(),
            evictions: self.evictions.get(),
            evicted_bytes: self.evicted_bytes.get(),
            bad_blocks: self.bad_blocks.get(),
            ..CacheStats::default()
        }
    }
}

/// Adds the metrics. A directory is labelled with its place in the sorted list, since its path is a user's text.
pub(super) fn register(stats: &CacheStats, registry: &mut Registry) {
    for (name, help, value) in [
        ("shared_bytes", "Bytes that came from a read that another transfer had started", stats.bytes_shared),
        ("saved_bytes", "Bytes that shared reads and the cache have spared the sources", stats.bytes_saved()),
        ("cache_hits", "Reads of a block or a part of one that the cache served", stats.hits),
        ("cache_hit_bytes", "Bytes that the cache served", stats.hit_bytes),
        ("cache_miss_bytes", "Bytes of cached folders that the cache did not serve", stats.miss_bytes),
        ("cache_fills", "Blocks written to the cache", stats.fills),
        ("cache_fill_bytes", "Bytes written to the cache", stats.fill_bytes),
        ("cache_skipped_fills", "Blocks that were read and not kept", stats.skipped_fills),
        ("cache_evictions", "Blocks removed to make room", stats.evictions),
        ("cache_evicted_bytes", "Space freed to make room", stats.evicted_bytes),
        ("cache_bad_blocks", "Blocks removed because they were damaged or unreadable", stats.bad_blocks),
    ] {
        registry.register(name, help, ConstCounter::new(value));
    }
    let memory = ConstGauge::new(stats.memory_bytes as i64);
    registry.register("shared_memory_bytes", "Memory held by shared reads and unfinished fills", memory);
    let mut by_directory = |name, help, value: fn(&CacheDirectory) -> Option<u64>| {
        let family = Family::<[(&str, usize); 1], Gauge>::default();
        for (index, directory) in stats.directories.iter().enumerate() {
            value(directory).map(|value| family.get_or_create(&[("directory", index)]).set(value as i64));
        }
        registry.register(name, help, family);
    };
    by_directory("cache_used_bytes", "Space that a cache directory takes", |it| Some(it.used_bytes));
    by_directory("cache_max_bytes", "A cache directory's share of the size limit", |it| it.max_bytes);
    by_directory("cache_failing", "1 if a cache directory has had a problem in the last minute", |it| {
        Some((!it.problem.is_empty()).into())
    });
}
