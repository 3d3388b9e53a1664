//! A steady load on one file, for `benches/run`. It prints a line when it is ready, runs from
//! the next line of its input for the given time, and prints its rate and latencies as JSON.

use std::{
    collections::VecDeque,
    io::stdin,
    time::{Duration, Instant},
};

use anyhow::Result;
use clap::Parser;
use gpuferry_client::{Buffer, Device, Direction, Open, Priority, Transfer, WriteMode, blocking::Client};
use rand::RngCore;

#[derive(Parser)]
struct Arguments {
    /// An existing file, which a write overwrites
    file: String,
    direction: Direction,
    priority: Priority,
    /// Bytes in each transfer
    #[arg(value_parser = gpuferry_os::size::parse)]
    size: u64,
    /// Transfers in flight
    depth: usize,
    seconds: u64,
    /// Milliseconds to rest after each transfer
    #[arg(long, default_value_t = 0)]
    pause: u64,
}

fn main() -> Result<()> {
    let Arguments { file, direction, priority, size, depth, seconds, pause } = Arguments::parse();
    let client = Client::connect()?;
    let file = client.open(if direction == Direction::Read {
        Open::read(file)
    } else {
        Open::write(file, WriteMode::InPlace)
    })?;
    let buffer = Buffer::new(Device::Host, size as usize * depth)?;
    rand::rng().fill_bytes(&mut buffer.bytes_mut()?);
    let mut transfers = (0..file.state().size / size).cycle().zip((0..depth).cycle()).map(|(block, slot)| {
        Transfer::new(direction, &file)
            .segment(block * size, buffer.slice(slot * size as usize, size as usize))
            .priority(priority)
    });
    transfers.by_ref().take(depth).try_for_each(|warm_up| client.run(warm_up).map(drop))?;
    println!("ready");
    stdin().read_line(&mut String::new())?;

    let (mut in_flight, mut latencies, started) = (VecDeque::new(), Vec::new(), Instant::now());
    while started.elapsed() < Duration::from_secs(seconds) {
        let room = depth - in_flight.len();
        in_flight
            .extend(transfers.by_ref().take(room).map(|transfer| (Instant::now(), client.submit(transfer))));
        let Some((submitted, pending)) = in_flight.pop_front() else {
            anyhow::bail!("the file is smaller than one transfer")
        };
        pending.wait()?;
        latencies.push(submitted.elapsed().as_secs_f64());
        std::thread::sleep(Duration::from_millis(pause));
    }
    let rate = latencies.len() as f64 * size as f64 / started.elapsed().as_secs_f64();
    latencies.sort_by(f64::total_cmp);
    let (p99, worst) = (latencies.get(latencies.len() * 99 / 100), latencies.last());
    println!("{}", serde_json::json!({"bytes_per_second": rate, "p99_seconds": p99, "worst_seconds": worst}));
    Ok(())
}
