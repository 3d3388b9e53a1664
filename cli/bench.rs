//! `gpuferry bench`: moves one buffer to or from one file, again and again.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use gpuferry_client::{
    Buffer, Completion, Device, Direction, FileRef, Open, Route, Transfer, WriteMode, blocking::Client,
};
use rand::{RngCore, SeedableRng, rngs::SmallRng};
use serde_json::json;

use crate::{connect::Daemon, pieces, say};
use gpuferry_os::size;

const GIB: f64 = (1u64 << 30) as f64;

#[derive(clap::Args)]
#[command(rename_all = "snake_case")]
pub struct Arguments {
    /// The directory to measure: a path, or FOLDER: for one that the daemon serves
    #[arg(long, value_name = "DIR")]
    folder: PathBuf,
    /// Bytes in each loop, such as 400M or 1G. The buffer and the file are this large
    #[arg(long, alias = "io-size", value_name = "SIZE", value_parser = parse_io_size)]
    io_size: u64,
    /// Measure reads [default: overwrites, without fsync]
    #[arg(long)]
    read: bool,
    /// Bytes in each I/O: a multiple of 4K, up to 64M
    #[arg(long, alias = "block-size", value_name = "SIZE", default_value = "1M", value_parser = parse_block_size)]
    block_size: u32,
    /// I/Os in flight, up to 256
    #[arg(long, alias = "queue-depth", value_name = "N", default_value_t = 32, value_parser = clap::value_parser!(u32).range(1..=256))]
    queue_depth: u32,
    /// Timed loops, after one to warm up
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    loops: u32,
    /// Use the memory of GPU 0, by the staged route
    #[arg(long)]
    gpu: bool,
    /// Use the gds route
    #[arg(long, alias = "use-gds", requires = "gpu")]
    use_gds: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

fn parse_io_size(text: &str) -> Result<u64, String> {
    Some(size::parse(text)?).filter(|&bytes| bytes > 0).ok_or("it must be at least 1".into())
}

fn parse_block_size(text: &str) -> Result<u32, String> {
    let bytes = size::parse(text)?;
    let is_valid = bytes.is_multiple_of(4096) && (1..=64 << 20).contains(&bytes);
    is_valid.then_some(bytes as u32).ok_or("it must be a multiple of 4K, up to 64M".into())
}

/// The timed loops, added up.
#[derive(Default)]
struct Measured {
    total: Completion,
    /// From each submission to its completion.
    task: Duration,
    /// From the first submission to the last completion.
    end_to_end: Duration,
    /// Of the daemon and this process.
    cpu: Duration,
}

pub fn run(arguments: &Arguments, daemon: Daemon) -> Result<()> {
    let (device, route) = match (arguments.gpu, arguments.use_gds) {
        (false, _) => (Device::Host, Route::Host),
        (true, false) => (Device::Gpu(0), Route::Staged),
        (true, true) => (Device::Gpu(0), Route::Gds),
    };
    let buffer = random_buffer(device, arguments.io_size)?;
    let client = daemon.connect()?;
    // An atomic write that is never committed: the daemon removes the file however this process ends.
    let folder = FileRef::from(&arguments.folder);
    let name = folder.join(format!("gpuferry-bench-{:016x}", rand::random::<u64>()))?;
    let file = client
        .open(Open::write(name, WriteMode::Atomic).expected_size(arguments.io_size))
        .with_context(|| format!("cannot measure {folder}"))?;
    let transfer = |direction| Transfer::new(direction, &file).segment(0, &buffer).route(route);
    client.run(transfer(Direction::Write))?;
    client.flush(&file)?;

    let direction = if arguments.read { Direction::Read } else { Direction::Write };
    let measured = measure(
        &client,
        transfer(direction).block_size(arguments.block_size).queue_depth(arguments.queue_depth),
        arguments.loops,
    )?;
    client.close(file)?;
    report(arguments, direction, device, &measured)
}

/// Some drives and filesystems are faster on zeros.
fn random_buffer(device: Device, len: u64) -> Result<Buffer> {
    let buffer = Buffer::new(device, len as usize)?;
    let (mut random, mut bytes) = (SmallRng::from_os_rng(), Vec::new());
    for piece in pieces::cut(0..len) {
        bytes.resize(piece.len, 0);
        random.fill_bytes(&mut bytes);
        buffer.copy_from(piece.offset as usize, &bytes)?;
    }
    Ok(buffer)
}

fn measure(client: &Client, transfer: Transfer, loops: u32) -> Result<Measured> {
    let cpu = || anyhow::Ok(Duration::from_nanos(client.stats()?.cpu_ns) + gpuferry_os::cpu_time());
    client.run(transfer.clone())?;
    let mut measured = Measured::default();
    let (cpu_before, started) = (cpu()?, Instant::now());
    for _ in 0..loops {
        let submitted = Instant::now();
        let completion = client.run(transfer.clone())?;
        measured.task += submitted.elapsed();
        measured.total.absorb(&completion);
    }
    measured.end_to_end = started.elapsed();
    measured.cpu = cpu()? - cpu_before;
    Ok(measured)
}

fn report(arguments: &Arguments, direction: Direction, device: Device, measured: &Measured) -> Result<()> {
    let Measured { total, task, end_to_end, cpu } = measured;
    let bytes = total.bytes as f64;
    let cpu_per_gib = cpu.as_secs_f64() / (bytes / GIB);
    if arguments.json {
        return say(json!({
            "operation": direction.name(),
            "device": device.to_string(),
            "io_size": arguments.io_size,
            "block_size": arguments.block_size,
            "queue_depth": arguments.queue_depth,
            "loops": arguments.loops,
            "bytes": total.bytes,
            "task_seconds": task.as_secs_f64(),
            "e2e_seconds": end_to_end.as_secs_f64(),
            "bytes_per_second": bytes / end_to_end.as_secs_f64(),
            "cpu_seconds_per_gib": cpu_per_gib,
            "route": total.route.name(),
            "engine": total.engine.name(),
            "reason": total.reason,
        }));
    }
    // The form and the unit of ds_io's lines, whose GB is 2^30 bytes.
    let operation = if arguments.read { "Read" } else { "Write" };
    for (span, time) in [("Task", task), ("E2E", end_to_end)] {
        say(format_args!("{span} {operation} Latency = {} sec", time.as_secs_f64()))?;
        say(format_args!("{span} {operation} Speed = {} GB/sec", bytes / GIB / time.as_secs_f64()))?;
    }
    say(format_args!("CPU = {:.1} ms per GiB, daemon and client", cpu_per_gib * 1000.0))?;
    say(crate::describe_route(total))
}
