//! Random reads by one thread on an io_uring of its own, with nothing else: the most that the drive gives.
//!
//! As in `gpuferry bench --random`, each block goes to its own offset in one buffer of the file's size. fio instead
//! reuses the few blocks that it has in flight, which stay in the CPU's cache. The output is reads per second.

use std::{
    fs::File,
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    time::Instant,
};

use anyhow::{Result, ensure};
use clap::Parser;
use gpuferry_os::mapping::Mapping;
use io_uring::{IoUring, opcode::ReadFixed, types::Fd};
use rand::seq::SliceRandom;

#[derive(Parser)]
struct Arguments {
    file: String,
    /// Bytes in each read
    block: u32,
    /// Reads in flight
    depth: u32,
    /// Timed passes over the file, after one that warms up
    passes: usize,
}

fn main() -> Result<()> {
    let Arguments { file, block, depth, passes } = Arguments::parse();
    let file = File::options().read(true).custom_flags(libc::O_DIRECT).open(file)?;
    let size = file.metadata()?.len() as usize;
    let memory = Mapping::anonymous(size)?;
    let mut ring: IoUring = IoUring::builder().setup_single_issuer().setup_defer_taskrun().build(depth)?;
    // SAFETY: the memory outlives the ring.
    unsafe {
        ring.submitter().register_buffers(&[libc::iovec { iov_base: memory.as_ptr().cast(), iov_len: size }])
    }?;
    let mut offsets = Vec::from_iter((0..size).step_by(block as usize));
    offsets.shuffle(&mut rand::rng());

    let mut read = |count: usize| {
        let (mut waiting, mut in_flight) = (offsets.iter().cycle().take(count).peekable(), 0);
        while in_flight > 0 || waiting.peek().is_some() {
            if let Some(&offset) = waiting.next_if(|_| in_flight < depth) {
                let read =
                    ReadFixed::new(Fd(file.as_raw_fd()), memory.as_ptr().wrapping_add(offset), block, 0);
                // SAFETY: the range is in the registered memory, and nothing else uses it.
                unsafe { ring.submission().push(&read.offset(offset as u64).build()) }?;
                in_flight += ring.submit()? as u32;
                continue;
            }
            ring.submit_and_wait(1)?;
            for done in ring.completion() {
                ensure!(done.result() == block as i32, "a read returned {}", done.result());
                in_flight -= 1;
            }
        }
        Ok(())
    };
    read(offsets.len())?;
    let started = Instant::now();
    read(passes * offsets.len())?;
    println!("{}", (passes * offsets.len()) as f64 / started.elapsed().as_secs_f64());
    Ok(())
}
