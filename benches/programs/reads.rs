//! Timed reads through the Rust client, for `benches/run`. `reads.c` does the same through the C API.
//!
//! Its input is the offset of every block of the file, in the order in which to read them. Each block goes to
//! the same offset in one buffer. Its output is the nanoseconds that the timed passes took, and then the sum of
//! the words of each 4 KiB of the buffer. All of these are native 64-bit numbers.

use std::{
    collections::VecDeque,
    io::{self, Read, Write},
    time::Instant,
};

use anyhow::Result;
use clap::Parser;
use gpuferry_client::{Buffer, Device, Open, Pending, Transfer, blocking::Client};

#[derive(Parser)]
struct Arguments {
    file: String,
    /// Bytes in each read
    block: usize,
    /// Reads in flight
    depth: usize,
    /// Timed passes over the file, after one that warms up
    passes: usize,
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word))
}

fn main() -> Result<()> {
    let Arguments { file, block, depth, passes } = Arguments::parse();
    let mut input = Vec::new();
    io::stdin().read_to_end(&mut input)?;
    let offsets = Vec::from_iter(words(&input));
    let client = Client::connect()?;
    let file = client.open(Open::read(file))?;
    let buffer = Buffer::new(Device::Host, file.state().size as usize)?;
    client.register(&buffer)?;

    let read_blocks = |passes: usize| {
        let mut in_flight = VecDeque::<Pending>::with_capacity(depth);
        for &offset in offsets.iter().cycle().take(passes * offsets.len()) {
            if in_flight.len() == depth {
                in_flight.pop_front().map(Pending::wait).transpose()?;
            }
            let read = Transfer::read(&file).segment(offset, buffer.slice(offset as usize, block));
            in_flight.push_back(client.submit(read));
        }
        in_flight.into_iter().try_for_each(|pending| pending.wait().map(drop))
    };
    read_blocks(1)?;
    buffer.bytes_mut()?.fill(0);
    let started = Instant::now();
    read_blocks(passes)?;
    let time = started.elapsed().as_nanos() as u64;

    let bytes = buffer.bytes()?;
    let sums = bytes.chunks(4096).map(|page| words(page).fold(0, u64::wrapping_add));
    let output = Vec::from_iter([time].into_iter().chain(sums).flat_map(u64::to_ne_bytes));
    Ok(io::stdout().write_all(&output)?)
}
