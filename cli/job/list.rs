//! `gpuferry job list`.

use std::{cmp::Reverse, time::Duration};

use anyhow::Result;
use gpuferry_client::proto::{Job, PriorityCap};
use gpuferry_os::{process::user_name, text::printable};
use serde_json::{Value, json};

use crate::connect::Daemon;
use crate::observe::{self, Source, amount, short_time};
use crate::steering::{self, describe_controls};
use crate::{print, usage::duration};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print a JSON array, with an object for each job
    #[arg(long)]
    json: bool,
    /// How long to measure the rates for, up to 10s
    #[arg(long, value_name = "TIME", default_value = "500ms", value_parser = duration)]
    interval: Duration,
}

pub fn run(arguments: &Arguments, daemon: &Daemon) -> Result<()> {
    let interval = arguments.interval.clamp(Duration::from_millis(1), Duration::from_secs(10));
    let mut jobs = observe::run(async { steering::list(&Source::all(daemon).await?, interval).await })?;
    jobs.sort_by_key(|job| Reverse((job.read_bytes_per_second + job.write_bytes_per_second, job.bytes())));
    match arguments.json {
        true => print::result(crate::json::line(&Vec::from_iter(jobs.iter().map(as_json)))),
        false => print::result(table(&jobs)),
    }
}

/// That of the process that has moved the most.
fn command(job: &Job) -> &str {
    job.processes.iter().max_by_key(|process| process.bytes).map_or("", |process| &process.command)
}

fn as_json(job: &Job) -> Value {
    let (times, controls) = (job.times.unwrap_or_default(), job.controls.unwrap_or_default());
    let limit = |rate: u64| (rate > 0).then_some(rate);
    let priority = |cap: PriorityCap| (cap != PriorityCap::None).then(|| cap.name());
    json!({
        "id": job.id, "user": user_name(job.uid), "uid": job.uid, "label": job.label,
        "pids": steering::pids(job), "command": command(job),
        "scheduled_job": observe::scheduled_job_as_json(job.scheduled_job.as_ref()),
        "bytes": job.bytes(), "bytes_read": job.bytes_read, "bytes_written": job.bytes_written,
        "bytes_per_second": job.read_bytes_per_second + job.write_bytes_per_second,
        "read_bytes_per_second": job.read_bytes_per_second, "write_bytes_per_second": job.write_bytes_per_second,
        "unfinished": job.unfinished, "unfinished_bytes": job.unfinished_bytes,
        "waiting_seconds": times.share_ns as f64 / 1e9, "drive_seconds": times.drive_ns as f64 / 1e9,
        "copy_seconds": times.copy_ns as f64 / 1e9,
        "limit": limit(controls.bytes_per_second), "priority": priority(controls.priority()),
        "operator_limit": limit(controls.operator_bytes_per_second),
        "operator_priority": priority(controls.operator_priority()),
    })
}

fn table(jobs: &[Job]) -> String {
    const TITLES: [&str; 12] = [
        "ID",
        "USER",
        "LABEL",
        "SCHEDULER",
        "PIDS",
        "READ/s",
        "WRITE/s",
        "TOTAL",
        "QUEUE",
        "WAITED",
        "SET",
        "COMMAND",
    ];
    let cells = |job: &Job| {
        let (bytes, waited) =
            (|value: u64| amount(value as f64, 1024.0), job.times.unwrap_or_default().share_ns);
        let cells = [
            format!("{:.8}", job.id),
            user_name(job.uid),
            job.label.clone(),
            job.scheduled_job.as_ref().map(|it| it.name()).unwrap_or_default(),
            steering::short_pids(job, 4),
            bytes(job.read_bytes_per_second),
            bytes(job.write_bytes_per_second),
            bytes(job.bytes()),
            amount(job.unfinished as f64, 1000.0),
            print::only_if(waited > 0, short_time(waited)),
            describe_controls(job.controls.unwrap_or_default()),
            command(job).into(),
        ];
        cells.map(|cell| if cell.is_empty() { "-".into() } else { printable(&cell).to_string() })
    };
    let rows = Vec::from_iter([TITLES.map(String::from)].into_iter().chain(jobs.iter().map(cells)));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; 12] = std::array::from_fn(width);
    let line = |row: &[String; 12]| {
        let padded = row.iter().zip(widths).map(|(cell, width)| format!("{cell:<width$}  "));
        String::from_iter(padded).trim_end().to_owned()
    };
    Vec::from_iter(rows.iter().map(line)).join("\n")
}
