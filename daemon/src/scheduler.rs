//! Decides whose chunk a drive takes next. It is pure: the drive reports, and asks.
//!
//! The order is first come, first served, within a bound on what the drive has in flight.

use std::collections::BTreeMap;

/// The most chunks that a drive has in flight.
pub const MOST_CHUNKS: u32 = 256;
const MOST_BYTES: u64 = 256 << 20;

/// One drive's queue. Transfers are known by their arrival number, and stand for a key of the drive's.
#[derive(Default)]
pub struct Scheduler {
    ready: BTreeMap<u64, usize>,
    chunks: u32,
    bytes: u64,
}

impl Scheduler {
    /// A transfer has a chunk to issue. It keeps the place that its arrival gave it.
    pub fn ready(&mut self, arrival: u64, key: usize) {
        self.ready.insert(arrival, key);
    }

    /// A transfer has nothing to issue for now.
    pub fn withdraw(&mut self, arrival: u64) {
        self.ready.remove(&arrival);
    }

    /// The transfer whose chunk is next, if the drive has room.
    pub fn next(&self) -> Option<usize> {
        self.ready.values().next().copied().filter(|_| self.chunks < MOST_CHUNKS && self.bytes < MOST_BYTES)
    }

    pub fn issued(&mut self, bytes: u64) {
        self.chunks += 1;
        self.bytes += bytes;
    }

    pub fn finished(&mut self, bytes: u64) {
        self.chunks -= 1;
        self.bytes -= bytes;
    }
}

#[test]
fn the_oldest_goes_first_until_the_drive_is_full() {
    let mut scheduler = Scheduler::default();
    scheduler.ready(2, 20);
    scheduler.ready(1, 10);
    assert_eq!(scheduler.next(), Some(10));
    scheduler.withdraw(1);
    scheduler.issued(MOST_BYTES);
    assert_eq!(scheduler.next(), None);
    scheduler.finished(MOST_BYTES);
    assert_eq!(scheduler.next(), Some(20));
}
