//! Formats the measured costs of each method of copying to a GPU, for `tune` and `status`.

use gpuferry_client::proto::{CopyCosts, CopySpeed};
use serde_json::{Value, json};

use crate::print::GIB;

fn speeds(costs: &CopyCosts) -> impl Iterator<Item = (&'static str, CopySpeed)> {
    let all = [("client", costs.client), ("staged", costs.staged), ("gds", costs.gds)];
    all.into_iter().filter_map(|(name, speed)| Some((name, speed?)))
}

/// One line for each method, and one for the daemon's fixed costs. A GB is 2^30 bytes, as in all of `tune`.
pub fn as_text(costs: &CopyCosts) -> Vec<String> {
    let rate = |bytes: u64| if bytes == 0 { "-".into() } else { format!("{:.2}", bytes as f64 / GIB) };
    let time = |nanoseconds: u64| match nanoseconds {
        0 => "not measured".into(),
        _ => format!("{:.3} ms", nanoseconds as f64 / 1e6),
    };
    let line = |(name, it): (&str, CopySpeed)| {
        let (read, write) = (rate(it.read_bytes_per_second), rate(it.write_bytes_per_second));
        format!("{name} read {read}, write {write} GB/s, 4 KiB {}", time(it.latency_ns))
    };
    let fixed = format!("import {}, context {}", time(costs.import_ns), time(costs.context_ns));
    speeds(costs).map(line).chain([fixed]).collect()
}

pub fn as_json(costs: &CopyCosts) -> Value {
    let measured = |value: u64| Some(value).filter(|&it| it > 0);
    let seconds = |nanoseconds| measured(nanoseconds).map(|it| it as f64 / 1e9);
    let mut all =
        json!({"import_seconds": seconds(costs.import_ns), "context_seconds": seconds(costs.context_ns)});
    for (name, it) in speeds(costs) {
        all[name] = json!({
            "read_bytes_per_second": measured(it.read_bytes_per_second),
            "write_bytes_per_second": measured(it.write_bytes_per_second),
            "latency_seconds": seconds(it.latency_ns),
        });
    }
    all
}
