//! The cache's state and counters, as several commands print them.

use gpuferry_client::proto::{CacheDirectory, CacheStats};
use gpuferry_os::text::{Printable, printable};
use indicatif::HumanBytes;
use serde_json::{Value, json};

use crate::print::only_if;

pub fn describe_directory(directory: &CacheDirectory) -> String {
    let limit = directory.max_bytes.map(|bytes| format!(" of {}", HumanBytes(bytes))).unwrap_or_default();
    let problem =
        only_if(!directory.problem.is_empty(), format_args!(" ({})", printable(&directory.problem)));
    format!("{}: {}{limit} used{problem}", Printable(&directory.path), HumanBytes(directory.used_bytes))
}

pub fn describe_totals(stats: &CacheStats) -> String {
    let [saved, shared, hit, missed, filled, evicted] = [
        stats.bytes_saved(),
        stats.bytes_shared,
        stats.hit_bytes,
        stats.miss_bytes,
        stats.fill_bytes,
        stats.evicted_bytes,
    ]
    .map(HumanBytes);
    let cache = format!(", {hit} from the cache; {missed} missed, {filled} filled, {evicted} evicted");
    format!("{saved}: {shared} shared{}", only_if(!stats.directories.is_empty(), cache))
}

pub fn totals_as_json(stats: &CacheStats) -> Value {
    let directories = stats.directories.iter().map(|it| {
        let problem = Some(&it.problem).filter(|problem| !problem.is_empty());
        json!({
            "path": String::from_utf8_lossy(&it.path), "used_bytes": it.used_bytes, "max_bytes": it.max_bytes,
            "problem": problem,
        })
    });
    json!({
        "bytes_saved": stats.bytes_saved(), "bytes_shared": stats.bytes_shared, "memory_bytes": stats.memory_bytes,
        "hits": stats.hits, "hit_bytes": stats.hit_bytes, "miss_bytes": stats.miss_bytes, "fills": stats.fills,
        "fills_in_flight": stats.fills_in_flight,
        "fill_bytes": stats.fill_bytes, "skipped_fills": stats.skipped_fills, "evictions": stats.evictions,
        "evicted_bytes": stats.evicted_bytes, "bad_blocks": stats.bad_blocks, "directories": Vec::from_iter(directories),
    })
}
