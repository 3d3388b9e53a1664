//! Formats a benchmark's results as text or JSON.

use std::{fmt::Write, time::Duration};

use gpuferry_os::text::printable;
use serde_json::{Map, Value, json};

use super::measure::Measured;
use super::plan::Plan;
use super::stats::{STAGES, Stats};
use crate::print::{self, GIB};

const PERCENTILES: [(&str, f64); 5] =
    [("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("p99.9", 0.999), ("max", 1.0)];

fn percentiles(stats: &Stats) -> [(&'static str, Duration); 5] {
    PERCENTILES.map(|(name, share)| (name, Duration::from_nanos(stats.latencies.0.value_at_quantile(share))))
}

fn cpu_per_gib(measured: &Measured, total: &Stats) -> f64 {
    (measured.daemon_cpu + total.cpu).as_secs_f64() / (total.total_bytes() as f64 / GIB)
}

/// ds_io's four lines, in its form and unit, for each direction that moved anything.
pub fn ds_io_lines(measured: &Measured) -> String {
    let mut text = String::new();
    for (operation, bytes) in ["Read", "Write"].into_iter().zip(measured.total().bytes).filter(|it| it.1 > 0)
    {
        for (span, time) in [("Task", measured.task()), ("E2E", measured.end_to_end)] {
            let seconds = time.as_secs_f64();
            let _ = writeln!(text, "{span} {operation} Latency = {seconds} sec");
            let _ = writeln!(text, "{span} {operation} Speed = {} GB/sec", bytes as f64 / GIB / seconds);
        }
    }
    text
}

pub fn as_text(plan: &Plan, measured: &Measured, is_private: bool) -> String {
    let total = measured.total();
    let count = total.latencies.0.len();
    let list =
        |times: [(&str, Duration); 5]| times.map(|(name, time)| format!("{name} {time:.1?}")).join(", ");
    let stages = std::array::from_fn(|stage| (STAGES[stage], total.stages[stage].div_f64(count as f64)));
    let mut lines = vec![
        format!("Latency of {count} transfers: {}", list(percentiles(&total))),
        format!("CPU = {:.1} ms per GiB, daemon and client", cpu_per_gib(measured, &total) * 1000.0),
        format!("Mean time by stage: {}", list(stages)),
    ];
    for (index, ((mapping, stats), counters)) in
        plan.mappings.iter().zip(&measured.stats).zip(&measured.counters).enumerate()
    {
        lines.push(format!(
            "[{index}] {} (drive {}), device {}: {:.2} GB/sec, daemon {}, {}, {}",
            printable(&mapping.folder),
            counters.drive,
            mapping.device,
            stats.total_bytes() as f64 / GIB / stats.task.as_secs_f64(),
            printable(if is_private { "private" } else { &counters.socket }),
            counters.locality,
            print::describe_route(&stats.route, &stats.engine, &stats.reason),
        ));
    }
    if plan.setup.validate {
        lines.push("Validation passed".into());
    }
    ds_io_lines(measured) + &lines.join("\n")
}

pub fn as_json(plan: &Plan, measured: &Measured) -> Value {
    let total = measured.total();
    let seconds = |times: &mut dyn Iterator<Item = (&str, Duration)>| -> Map<_, _> {
        times.map(|(name, time)| (name.into(), time.as_secs_f64().into())).collect()
    };
    let mappings = plan.mappings.iter().zip(&measured.stats).zip(&measured.counters).map(|((mapping, stats), counters)| {
        json!({
            "folder": mapping.folder.to_string_lossy(), "device": mapping.device.to_string(), "drive": counters.drive,
            "daemon": counters.socket, "locality": counters.locality,
            "bytes": stats.total_bytes(), "task_seconds": stats.task.as_secs_f64(),
            "bytes_per_second": stats.total_bytes() as f64 / stats.task.as_secs_f64(),
            "route": stats.route, "copied_by": Some(&stats.copied_by).filter(|it| !it.is_empty()),
            "engine": stats.engine, "reason": stats.reason,
        })
    });
    let (pass, settings) = (plan.pass, plan.pass.settings);
    json!({
        "operation": match (pass.reads(), pass.writes()) { (true, true) => "mixed", (true, false) => "read", _ => "write" },
        "device": plan.mappings.first().map(|mapping| mapping.device.to_string()),
        "io_size": plan.setup.io_size,
        "block_size": settings.block_size,
        "queue_depth": settings.queue_depth,
        "io_parallel": settings.io_parallel,
        "single_submit": settings.single_submit,
        "sequential_requests": settings.sequential_requests,
        "random": pass.random,
        "mode": pass.mode.name(),
        "loops": measured.loops,
        "bytes": total.total_bytes(),
        "bytes_read": total.bytes[0],
        "bytes_written": total.bytes[1],
        "transfers": total.latencies.0.len(),
        "task_seconds": measured.task().as_secs_f64(),
        "e2e_seconds": measured.end_to_end.as_secs_f64(),
        "bytes_per_second": measured.bytes_per_second(),
        "cpu_seconds_per_gib": cpu_per_gib(measured, &total),
        "latency_seconds": seconds(&mut percentiles(&total).into_iter()),
        "stage_seconds": seconds(&mut STAGES.into_iter().zip(total.stages)),
        "route": total.route,
        "copied_by": Some(&total.copied_by).filter(|it| !it.is_empty()),
        "engine": total.engine,
        "reason": total.reason,
        "validated": plan.setup.validate,
        "mappings": Vec::from_iter(mappings),
        "warnings": ([plan.notes.clone(), measured.warnings()].concat()),
    })
}
