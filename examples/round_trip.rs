//! Saves a buffer atomically, loads two ranges of it back with one transfer, and checks them.
//!
//! cargo build && cargo run --example round_trip -- FILE [DEVICE]

use std::{env, error::Error};

use gpuferry_client::{Buffer, Completion, Device, Transfer, WriteMode, blocking::Client};

const SIZE: usize = 16 << 20;

fn main() -> Result<(), Box<dyn Error>> {
    let file = env::args().nth(1).ok_or("usage: round_trip FILE [DEVICE]")?;
    let device = env::args().nth(2).map_or(Ok(Device::Host), |device| device.parse())?;
    let ferry = Client::connect()?;

    let bytes: Vec<u8> = (0..SIZE).map(|index| (index % 251) as u8).collect();
    let buffer = Buffer::new(device, SIZE)?;
    buffer.copy_from(0, &bytes)?;
    let saving = ferry.submit(Transfer::write(&file).segment(0, &buffer).mode(WriteMode::Atomic));
    // The buffer is ours again before the file is durable.
    saving.wait_reusable();
    buffer.copy_from(0, &vec![0; SIZE])?;
    show("wrote", &saving.wait()?);

    // The file's halves, swapped.
    let half = SIZE / 2;
    let load = Transfer::read(&file)
        .segment(0, buffer.slice(half, half))
        .segment(half as u64, buffer.slice(0, half));
    show("read", &ferry.run(load)?);
    let mut loaded = vec![0; SIZE];
    buffer.copy_to(0, &mut loaded)?;
    loaded.rotate_left(half);
    assert!(loaded == bytes, "the bytes differ");
    Ok(())
}

fn show(verb: &str, done: &Completion) {
    let Completion { bytes, route, engine, timing, .. } = done;
    println!("{verb} {bytes} bytes by {route} and {engine} in {:?} (sync {:?})", timing.total, timing.sync);
}
