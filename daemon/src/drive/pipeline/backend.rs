//! The actions that the pipeline requests. `Executor` performs them, and tests simulate them.

use std::time::Duration;

use gpuferry_proto::Progress;

use super::{chunk::InFlightChunk, pool::PoolKey};
use crate::transfer::{Outcome, Tracker};

/// Each operation that is started must be answered with one call of `Pipeline::handle_result`. Until then,
/// the pipeline keeps the operation's transfer and slot.
pub trait Backend {
    /// Keeps a transfer's file and buffers alive.
    type Transfer: Report;

    /// Starts the part of a chunk's file I/O that has not been done yet.
    fn start_io(&mut self, tag: usize, transfer: &Self::Transfer, flight: &InFlightChunk);

    /// Starts comparing the bytes that a chunk has read with the file's checksums.
    fn start_check(&mut self, tag: usize, transfer: &Self::Transfer, flight: &InFlightChunk);

    /// Starts the copies between a chunk's slot, which is in `pool`, and the client's memory.
    fn start_copy(
        &mut self,
        tag: usize,
        transfer: &Self::Transfer,
        pool: PoolKey,
        copies: impl Iterator<Item = (u64, u64, u64)>,
    );

    /// Starts allocating an arena that a transfer needs. The answer goes to `Pipeline::add_arena`.
    fn grow_pool(&mut self, pool: PoolKey, transfer: &Self::Transfer);

    /// Takes bytes from the allowance of the job with this slot, and returns when they will have been earned.
    fn spend(&mut self, slot: u32, bytes: u64, bytes_per_second: u64, now: Duration) -> Duration;

    /// Takes back a transfer that has ended and has no chunk in flight.
    fn finish(&mut self, transfer: Self::Transfer, outcome: Outcome, now: Duration);
}

/// Where the pipeline reports on a transfer that is still running.
pub trait Report {
    fn tracker(&self) -> &Tracker;
    fn progress(&self, progress: Progress);
}
