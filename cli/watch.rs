//! `gpuferry watch`.

use std::{
    io::{Write, stdout},
    pin::pin,
    time::Duration,
};

use anyhow::{Result, bail};
use futures::StreamExt;
use gpuferry_client::{Device, proto};
use gpuferry_gpu::Gpu;
use gpuferry_os::text::printable;
use indicatif::HumanBytes;
use serde_json::json;

use crate::connect::Daemon;
use crate::observe::{self, Source, short_time};
use crate::print::{self, comma_list, only_if};
use crate::usage::{duration, lenient};

#[derive(clap::Args)]
#[command(rename_all = "snake_case", mut_args = lenient)]
pub struct Arguments {
    /// Only transfers of this folder
    #[arg(long, value_name = "NAME")]
    folder: Option<String>,
    /// Only transfers of this memory: host, a GPU's CUDA ordinal, or its UUID
    #[arg(long, value_name = "D")]
    device: Option<Device>,
    /// Only transfers of this job, named as in the output or by its Slurm job id or pod UID
    #[arg(long)]
    job: Option<String>,
    /// Only transfers that took at least this long, such as 10ms
    #[arg(long, value_name = "TIME", value_parser = duration)]
    min_duration: Option<Duration>,
    /// Stop after this many transfers
    #[arg(long, value_name = "N")]
    count: Option<usize>,
    /// Print JSON Lines
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments, daemon: &Daemon) -> Result<()> {
    let device = match arguments.device {
        Some(Device::Gpu(ordinal)) => Gpu::by_ordinal(ordinal)?.uuid().to_string(),
        device => device.map(|it| it.to_string()).unwrap_or_default(),
    };
    let request = proto::WatchRequest {
        folder: arguments.folder.as_deref().unwrap_or_default().trim_end_matches(':').into(),
        device,
        job: arguments.job.clone().unwrap_or_default(),
        least_total_ns: arguments.min_duration.map_or(0, |it| it.as_nanos() as u64),
        gather_ms: 0,
        accepts_more: false,
    };
    observe::run(async {
        let sources = Source::all(daemon).await?;
        check_folder(&sources, &request.folder).await?;
        let mut batches = pin!(observe::follow_all(&sources, &request).await?);
        print::progress(format_args!("Watching {}", comma_list(sources.iter().map(|it| &it.name))));
        let (mut left, zone) = (arguments.count.unwrap_or(usize::MAX), jiff::tz::TimeZone::system());
        while left > 0
            && let Some((index, batch)) = batches.next().await
        {
            let show = |event| {
                if arguments.json { as_json(&sources[index].name, event) } else { as_text(event, &zone) }
            };
            let text = String::from_iter(batch.iter().take(left).map(|event| show(event) + "\n"));
            stdout().write_all(text.as_bytes())?;
            left = left.saturating_sub(batch.len());
        }
        Ok(())
    })
}

/// Fails for a folder that no daemon serves, since a mistyped name would otherwise just print nothing.
async fn check_folder(sources: &[Source], name: &str) -> Result<()> {
    let mut known = Vec::new();
    for source in sources {
        known.extend(source.client().await?.daemon().folders.iter().map(|folder| folder.name.clone()));
    }
    if !name.is_empty() && !known.iter().any(|it| it == name) {
        bail!("unknown folder '{}'; these are served: {}", printable(name), known.join(", "));
    }
    Ok(())
}

fn as_text(event: &proto::WatchResponse, zone: &jiff::tz::TimeZone) -> String {
    let done = event.completion.clone().unwrap_or_default();
    let time = done.timing.unwrap_or_default();
    let start = jiff::Timestamp::from_nanosecond(time.start_unix_ns.into()).unwrap_or_default();
    let stages = observe::stages(&time).into_iter().filter(|it| it.1 > 0);
    let stages = comma_list(stages.map(|(name, time)| format!("{name} {}", short_time(time))));
    let remark = match (&done.error, &done.fallbacks[..]) {
        (Some(error), _) => format!(" FAILED: {}", printable(&error.message)),
        (None, []) => String::new(),
        (None, all) => format!(" fell back: {}", comma_list(all.iter().map(|it| &it.kind))),
    };
    format!(
        "{}{} [{}] {:<5} {} {} on {} by {} in {} ({stages}){remark}",
        only_if(
            event.missed > 0,
            format_args!("missed {} transfers, since this output was slow\n", event.missed)
        ),
        zone.to_datetime(start).strftime("%H:%M:%S%.3f"),
        printable(&event.job),
        event.direction(),
        HumanBytes(done.bytes),
        observe::file(&event.folder, &event.path),
        if event.drive.is_empty() { "-" } else { &event.drive },
        match done.copier() {
            Some(proto::Copier::Client) => "the client's copy",
            _ => done.route().name(),
        },
        short_time(time.total_ns),
    )
}

fn as_json(daemon: &str, event: &proto::WatchResponse) -> String {
    let done = event.completion.clone().unwrap_or_default();
    let (time, seconds) = (done.timing.unwrap_or_default(), |nanoseconds: u64| nanoseconds as f64 / 1e9);
    crate::json::line(&json!({
        "start_unix_ns": time.start_unix_ns, "daemon": daemon, "job": event.job, "job_id": event.job_id,
        "scheduled_job": observe::scheduled_job_as_json(event.scheduled_job.as_ref()),
        "rank": event.labels.as_ref().map(|it| &it.rank), "uid": event.uid, "pid": event.pid,
        "direction": event.direction().name(), "priority": event.priority().name(), "folder": event.folder,
        "path": String::from_utf8_lossy(&event.path), "drive": event.drive, "device": event.device,
        "bytes": done.bytes, "bytes_bounced": done.bytes_bounced,
        "bytes_from_cache": done.bytes_from_cache, "bytes_shared": done.bytes_shared, "route": done.route().name(),
        "copied_by": done.copier().map(|it| it.name()), "engine": done.engine().name(), "reason": done.reason,
        "fallbacks": Vec::from_iter(done.fallbacks.iter().map(|it| &it.kind)),
        "errno": done.error.as_ref().map(|it| it.errno), "error": done.error.as_ref().map(|it| &it.message),
        "queued_seconds": seconds(time.queued_ns), "storage_seconds": seconds(time.storage_ns),
        "copy_seconds": seconds(time.copy_ns), "sync_seconds": seconds(time.sync_ns),
        "total_seconds": seconds(time.total_ns), "missed": event.missed,
    }))
}
