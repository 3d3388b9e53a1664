//! What a drive's I/O thread shows to others. It alone writes here, and so needs no atomic addition.

use std::sync::atomic::{AtomicU64, Ordering};

use gpuferry_proto::{DriveStats, PoolStats};

use super::pool::{Pool, PoolKey};

const MEMORY: [&str; 3] = ["host", "pinned", "gpu"];

#[derive(Default)]
struct Number(AtomicU64);

impl Number {
    fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    fn set(&self, value: u64) {
        self.0.store(value, Ordering::Relaxed);
    }

    fn add(&self, amount: i64) {
        self.set(self.get().wrapping_add_signed(amount));
    }
}

#[derive(Default)]
pub struct Counters {
    /// Bytes read, and written.
    moved: [Number; 2],
    chunks: Number,
    ring_reads: Number,
    chunks_in_flight: Number,
    bytes_in_flight: Number,
    /// Allocated and in use, for each kind of memory.
    pools: [[Number; 2]; 3],
}

impl Counters {
    pub fn issued(&self, len: u64) {
        self.chunks_in_flight.add(1);
        self.bytes_in_flight.add(len as i64);
    }

    pub fn finished(&self, len: u64, write: bool, done: u64) {
        self.chunks_in_flight.add(-1);
        self.bytes_in_flight.add(-(len as i64));
        self.chunks.add(1);
        self.moved[usize::from(write)].add(done as i64);
    }

    pub fn took_from_ring(&self) {
        self.ring_reads.add(1);
    }

    pub fn show_pools<'a>(&self, pools: impl Iterator<Item = &'a Pool>) {
        let mut totals = [[0; 2]; 3];
        for (key, [allocated, used]) in pools.map(Pool::usage) {
            let total = &mut totals[match key {
                PoolKey::Host => 0,
                PoolKey::Pinned(_) => 1,
                PoolKey::Device(_) => 2,
            }];
            *total = [total[0] + allocated, total[1] + used];
        }
        self.pools
            .as_flattened()
            .iter()
            .zip(totals.as_flattened())
            .for_each(|(number, &total)| number.set(total));
    }

    pub fn stats(&self, name: &str) -> DriveStats {
        let pool = |(memory, [bytes, used]): (&str, &[Number; 2])| PoolStats {
            memory: memory.into(),
            bytes: bytes.get(),
            bytes_used: used.get(),
        };
        DriveStats {
            name: name.into(),
            bytes_read: self.moved[0].get(),
            bytes_written: self.moved[1].get(),
            chunks: self.chunks.get(),
            ring_reads: self.ring_reads.get(),
            chunks_in_flight: self.chunks_in_flight.get(),
            bytes_in_flight: self.bytes_in_flight.get(),
            pools: MEMORY.into_iter().zip(&self.pools).map(pool).collect(),
        }
    }
}
