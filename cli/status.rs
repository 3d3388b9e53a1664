//! `gpuferry status`.

use std::time::Duration;

use anyhow::Result;
use gpuferry_client::{Client, blocking, proto};
use gpuferry_os::text::{Printable, printable};
use indicatif::{HumanBytes, HumanDuration};
use serde_json::{Value, json};

use crate::bench::Settings;
use crate::connect::Daemon;
use crate::observe;
use crate::print::{self, only_if};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// List the unfinished transfers of all the host's daemons instead, oldest first
    #[arg(long, alias = "in-flight")]
    inflight: bool,
}

pub fn run(arguments: &Arguments, daemon: Daemon) -> Result<()> {
    if arguments.inflight {
        return observe::run(list_unfinished(arguments.json, &daemon));
    }
    let client = daemon.connect()?;
    let (mut options, mut clients) = (daemon.options()?, vec![client]);
    let first = std::path::absolute(clients[0].as_async().socket())?;
    let found = if options.socket.is_none() { options.sockets() } else { Vec::new() };
    for socket in found.into_iter().filter(|socket| *socket != first) {
        options.socket = Some(socket);
        let other = blocking::Client::connect_with(options.clone());
        clients.extend(other.inspect_err(observe::warn_of_missing));
    }
    let states = clients.iter().map(|client| Ok((client.as_async(), client.describe()?, client.stats()?)));
    let states = states.collect::<Result<Vec<_>>>()?.into_iter();
    if arguments.json {
        let mut others =
            Vec::from_iter(states.map(|(client, described, stats)| as_json(client, &described, &stats)));
        let mut first = others.remove(0);
        first["other_daemons"] = others.into();
        return print::result(crate::json::line(&first));
    }
    let texts = states.map(|(client, described, stats)| as_text(client, &described, &stats));
    print::result(Vec::from_iter(texts).join("\n").trim_end())
}

async fn list_unfinished(as_json: bool, daemon: &Daemon) -> Result<()> {
    let (mut all, mut count) = (Vec::new(), 0);
    for source in observe::Source::all(daemon).await? {
        let found = source.client().await?.in_flight().await?;
        all.extend(found.oldest);
        count += found.count;
    }
    all.sort_by_key(|it| std::cmp::Reverse(it.age_ns));
    if as_json {
        let list = all.iter().map(|it| {
            json!({
                "job": it.job, "uid": it.uid, "pid": it.pid, "folder": it.folder, "path": String::from_utf8_lossy(&it.path),
                "scheduled_job": observe::scheduled_job_as_json(it.scheduled_job.as_ref()),
                "drive": it.drive, "device": it.device, "direction": it.direction().name(), "priority": it.priority().name(),
                "route": it.route().name(), "stage": it.stage().name(), "bytes": it.bytes, "length": it.length,
                "age_seconds": it.age_ns as f64 / 1e9, "idle_seconds": it.idle_ns as f64 / 1e9,
            })
        });
        return print::result(crate::json::line(&json!({"count": count, "inflight": Vec::from_iter(list)})));
    }
    let rows =
        std::iter::once(observe::UNFINISHED.map(String::from)).chain(all.iter().map(observe::unfinished_row));
    for [age, idle, stage, job, drive, what, file] in rows.filter(|_| count > 0) {
        print::result(format_args!(
            "{age:>7} {idle:>7}  {stage:<7}  {job:<16}  {drive:<8}  {what:<21}  {file}"
        ))?;
    }
    print::result(format_args!("{count} unfinished"))
}

/// Each profile, as its drive, the kind of memory that it is for, and its settings.
fn profiles(described: &proto::DescribeResponse) -> impl Iterator<Item = (&str, &str, proto::Tuned)> {
    described.drives.iter().flat_map(|drive| {
        let proto::Profile { host, gpu } = drive.profile.unwrap_or_default();
        [("host", host), ("gpu", gpu)]
            .into_iter()
            .filter_map(|(memory, tuned)| Some((&*drive.name, memory, tuned?)))
    })
}

fn as_text(client: &Client, described: &proto::DescribeResponse, stats: &proto::StatsResponse) -> String {
    let daemon = client.daemon();
    let mut text = String::new();
    let mut line = |heading: &str, value: &str| text += &format!("{heading:<8} {value}\n");
    let socket = printable(client.socket()).to_string();
    line("daemon", if client.is_private() { "private, started for this command" } else { &socket });
    line("version", &daemon.version);
    let node = daemon.numa_node.map_or("not bound to a NUMA node".into(), |node| format!("NUMA node {node}"));
    let uptime = HumanDuration(Duration::from_nanos(stats.uptime_ns));
    line("process", &format!("pid {}, up {uptime}, {node}", daemon.pid));
    line(
        "engine",
        if daemon.engine_reason.is_empty() { daemon.engine().name() } else { &daemon.engine_reason },
    );
    for folder @ proto::Folder { name, path, drive, default_device, read_only, bytes_per_second, .. } in
        &daemon.folders
    {
        if let Some(error) = &folder.unavailable {
            line("folder", &format!("{name} = {} ({})", Printable(path), printable(&error.message)));
            continue;
        }
        let device = only_if(!default_device.is_empty(), format_args!(", device {default_device}"));
        let access = only_if(*read_only, ", read-only");
        let limit = only_if(*bytes_per_second > 0, format!(", at most {}/s", HumanBytes(*bytes_per_second)));
        let filesystem = only_if(!folder.filesystem_type.is_empty(), format!(", {}", folder.filesystem_type));
        let details =
            format!("drive {drive}{filesystem}{device}{access}{limit}{}", only_if(folder.cache, ", cached"));
        line("folder", &format!("{name} = {} ({details})", Printable(path)));
    }
    for directory in stats.cache.iter().flat_map(|cache| &cache.directories) {
        line("cache", &crate::cache::describe_directory(directory));
    }
    if let Some(cache) = stats.cache.as_ref().filter(|it| it.bytes_saved() + it.miss_bytes > 0) {
        line("saved", &crate::cache::describe_totals(cache));
    }
    for (drive, memory, tuned) in profiles(described) {
        let settings = Settings::from(tuned.tuning.unwrap_or_default());
        let route = only_if(memory == "gpu", format_args!(", route {}", tuned.route()));
        line("profile", &format!("{drive}, {memory} memory: {settings}{route}"));
    }
    for (drive, costs) in copy_costs(described) {
        line("profile", &format!("{drive}, copy costs: {}", crate::copy_costs::as_text(&costs).join("; ")));
    }
    if !described.gpus.is_empty() {
        line("context", daemon.gpu_context().name());
    }
    for gpu in &described.gpus {
        let index = gpu.index.map_or("?".into(), |index| index.to_string());
        line("gpu", &format!("{index}: {} ({})", gpu.name, gpu.uuid));
    }
    for route in &described.routes {
        line("route", &format!("{:<6}  {:<8}  {}", route.route(), route.availability(), route.reason));
    }
    let (others, in_flight) = (stats.clients.saturating_sub(1), stats.transfers_in_flight);
    line("clients", &format!("{others} besides this one, {in_flight} transfers in flight"));
    for total @ proto::Traffic { transfers, errors, fallbacks, .. } in &stats.traffic {
        let route = if total.route() == proto::Route::Auto { "none" } else { total.route().name() };
        let (bytes, bounced) = (HumanBytes(total.bytes), HumanBytes(total.bytes_bounced));
        let counts = format!("{transfers} transfers, {errors} failed, {fallbacks} fell back");
        line(total.direction().name(), &format!("{route:<6}  {bytes} ({bounced} bounced) in {counts}"));
    }
    text
}

fn copy_costs(described: &proto::DescribeResponse) -> impl Iterator<Item = (&str, proto::CopyCosts)> {
    described.drives.iter().filter_map(|drive| Some((&*drive.name, drive.copy_costs?)))
}

fn as_json(client: &Client, described: &proto::DescribeResponse, stats: &proto::StatsResponse) -> Value {
    let daemon = client.daemon();
    let folders = daemon.folders.iter().map(|folder| {
        let device = Some(&folder.default_device).filter(|device| !device.is_empty());
        let limit = Some(folder.bytes_per_second).filter(|&limit| limit > 0);
        json!({
            "name": folder.name, "path": String::from_utf8_lossy(&folder.path), "drive": folder.drive,
            "device": device, "read_only": folder.read_only, "bytes_per_second": limit, "cache": folder.cache,
            "filesystem_type": folder.filesystem_type, "filesystem_kind": folder.filesystem_kind().name(),
            "unavailable": folder.unavailable.as_ref().map(|error| &error.message),
        })
    });
    let gpus =
        described.gpus.iter().map(|gpu| json!({"index": gpu.index, "uuid": gpu.uuid, "name": gpu.name}));
    let routes = described.routes.iter().map(|it| json!({"route": it.route().name(), "availability": it.availability().name(), "reason": it.reason}));
    let traffic = stats.traffic.iter().map(|it| {
        json!({
            "route": it.route().name(), "direction": it.direction().name(), "transfers": it.transfers, "errors": it.errors,
            "fallbacks": it.fallbacks, "bytes": it.bytes, "bytes_bounced": it.bytes_bounced,
        })
    });
    let profiles = profiles(described).map(|(drive, memory, tuned)| {
        json!({
            "drive": drive, "memory": memory, "route": tuned.route().name(),
            "settings": Settings::from(tuned.tuning.unwrap_or_default()),
            "read_bytes_per_second": tuned.read_bytes_per_second, "write_bytes_per_second": tuned.write_bytes_per_second,
        })
    });
    json!({
        "profiles": Vec::from_iter(profiles),
        "copy_costs": serde_json::Map::from_iter(copy_costs(described).map(|(drive, it)| (drive.into(), crate::copy_costs::as_json(&it)))),
        "gpu_context": daemon.gpu_context().name(),
        "socket": client.socket().to_string_lossy(),
        "private": client.is_private(),
        "version": daemon.version,
        "pid": daemon.pid,
        "numa_node": daemon.numa_node,
        "engine": daemon.engine().name(),
        "engine_reason": daemon.engine_reason,
        "uptime_seconds": Duration::from_nanos(stats.uptime_ns).as_secs_f64(),
        "cpu_seconds": Duration::from_nanos(stats.cpu_ns).as_secs_f64(),
        "clients": stats.clients.saturating_sub(1),
        "transfers_in_flight": stats.transfers_in_flight,
        "folders": Vec::from_iter(folders),
        "gpus": Vec::from_iter(gpus),
        "routes": Vec::from_iter(routes),
        "traffic": Vec::from_iter(traffic),
        "cache": stats.cache.as_ref().map(crate::cache::totals_as_json),
    })
}
