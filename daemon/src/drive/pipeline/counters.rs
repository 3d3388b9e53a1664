//! A drive's statistics. Only its I/O thread writes them, so they need no atomic read-modify-write.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use gpuferry_proto::{DriveStats, PoolStats};

use super::pool::{Pool, PoolKey};

const MEMORY: [&str; 3] = ["host", "pinned", "gpu"];

#[derive(Default)]
pub struct Counters {
    bytes_read: AtomicU64,
    bytes_written: AtomicU64,
    chunks: AtomicU64,
    ring_reads: AtomicU64,
    chunks_in_flight: AtomicU64,
    bytes_in_flight: AtomicU64,
    /// The latest value of `Scheduler::rate`.
    pub rate: AtomicU64,
    /// The bytes allocated and the bytes in use, for each kind in `MEMORY`.
    pools: [[AtomicU64; 2]; 3],
}

fn add(counter: &AtomicU64, amount: i64) {
    counter.store(counter.load(Relaxed).wrapping_add_signed(amount), Relaxed);
}

impl Counters {
    pub fn issued(&self, len: u64) {
        add(&self.chunks_in_flight, 1);
        add(&self.bytes_in_flight, len as i64);
    }

    pub fn finished(&self, len: u64, write: bool, done: u64) {
        add(&self.chunks_in_flight, -1);
        add(&self.bytes_in_flight, -(len as i64));
        add(&self.chunks, 1);
        add(if write { &self.bytes_written } else { &self.bytes_read }, done as i64);
    }

    pub fn took_from_ring(&self) {
        add(&self.ring_reads, 1);
    }

    pub fn publish_pools(&self, pools: &HashMap<PoolKey, Pool>) {
        let mut totals = [[0; 2]; 3];
        for (key, pool) in pools {
            let total = &mut totals[match key {
                PoolKey::Host => 0,
                PoolKey::Pinned(_) => 1,
                PoolKey::Device(_) => 2,
            }];
            *total = [total[0] + pool.bytes(), total[1] + pool.bytes_used()];
        }
        for (counter, &total) in self.pools.as_flattened().iter().zip(totals.as_flattened()) {
            counter.store(total, Relaxed);
        }
    }

    pub fn stats(&self, name: &str) -> DriveStats {
        let pool = |(memory, [bytes, used]): (&str, &[AtomicU64; 2])| PoolStats {
            memory: memory.into(),
            bytes: bytes.load(Relaxed),
            bytes_used: used.load(Relaxed),
        };
        DriveStats {
            name: name.into(),
            bytes_read: self.bytes_read.load(Relaxed),
            bytes_written: self.bytes_written.load(Relaxed),
            chunks: self.chunks.load(Relaxed),
            ring_reads: self.ring_reads.load(Relaxed),
            chunks_in_flight: self.chunks_in_flight.load(Relaxed),
            bytes_in_flight: self.bytes_in_flight.load(Relaxed),
            pools: MEMORY.into_iter().zip(&self.pools).map(pool).collect(),
            ..DriveStats::default()
        }
    }
}
