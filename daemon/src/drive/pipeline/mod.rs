//! The pipeline takes a drive's transfers from admission to their end, chunk by chunk.
//!
//! It is pure: it is handed events and the time, and requests actions from a [`Backend`]. It does no I/O
//! and reads no clock. To run it, set `now`, pass in what has happened, and then call `issue_chunks`.

mod active;
mod backend;
mod chunk;
mod counters;
mod pool;
#[cfg(test)]
mod simulation;
mod steering;
mod times;

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use active::Active;
pub use active::Plan;
pub use backend::{Backend, Report};
pub use chunk::InFlightChunk;
use chunk::Stage;
pub use counters::Counters;
use gpuferry_proto::{Error, JobTimes};
use pool::Pool;
pub use pool::{PoolKey, Slot};
use slab::Slab;
use steering::Steering;
use times::Sampler;

use crate::base::Result;
use crate::policy::{Next, Owner, Scheduler, SteeredJob};
use crate::transfer::{Failure, cancelled};

/// `issue_chunks` returns after this many transfers have found their pool full, so that its cost does not
/// grow with the number of waiting transfers.
const MAX_POOL_MISSES: u32 = 16;

pub struct Pipeline<B: Backend> {
    pub backend: B,
    pub scheduler: Scheduler,
    pub counters: Arc<Counters>,
    /// The current time, which must never decrease.
    pub now: Duration,
    /// The instant at which `now` was zero.
    epoch: Instant,
    transfers: Slab<Active<B::Transfer>>,
    arrivals: u64,
    /// A chunk's key here is the tag of its operations.
    in_flight: Slab<InFlightChunk>,
    pools: HashMap<PoolKey, Pool>,
    steering: Steering,
    sampler: Sampler,
}

impl<B: Backend> Pipeline<B> {
    pub fn new(backend: B, scheduler: Scheduler, counters: Arc<Counters>, epoch: Instant) -> Self {
        let (now, transfers, arrivals, in_flight, pools, steering, sampler) = Default::default();
        Self {
            backend,
            scheduler,
            counters,
            now,
            epoch,
            transfers,
            arrivals,
            in_flight,
            pools,
            steering,
            sampler,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.transfers.is_empty()
    }

    pub fn admit(&mut self, transfer: B::Transfer, plan: Plan) {
        self.arrivals += 1;
        let owner = self.steering.with_cap(plan.owner);
        let key = self.transfers.insert(Active::new(transfer, plan, owner, self.arrivals));
        self.schedule_or_finish(key);
    }

    /// Stops every transfer whose tracker has been cancelled. Its chunks in flight still run to their end.
    pub fn stop_cancelled(&mut self) {
        let found = self.transfers.iter().filter(|(_, active)| active.transfer.tracker().is_cancelled());
        for key in Vec::from_iter(found.map(|(key, _)| key)) {
            self.transfers[key].stop(cancelled());
            self.schedule_or_finish(key);
        }
    }

    /// Replaces all that is set on jobs. It applies from each transfer's next chunk.
    pub fn steer(&mut self, jobs: &[SteeredJob]) {
        self.steering.replace(jobs, &mut self.backend, self.now);
        for key in Vec::from_iter(self.transfers.iter().map(|(key, _)| key)) {
            let active = &mut self.transfers[key];
            self.scheduler.withdraw(&active.owner, active.arrival, self.now);
            (active.owner, active.is_held) = (self.steering.with_cap(active.plan.owner), false);
            self.schedule_or_finish(key);
        }
    }

    /// Reports each job's times. Call it when `now` has advanced, before passing in what has happened meanwhile.
    pub fn sample_times(&mut self, report: impl FnMut(u64, JobTimes)) {
        self.sampler.sample(&self.transfers, &self.in_flight, &self.scheduler, self.now, report);
    }

    /// Takes the answer to [`Backend::grow_pool`]: the new arena's address and registration, or an error.
    pub fn add_arena(&mut self, key: PoolKey, arena: Result<(u64, Option<u16>)>) {
        let Some(pool) = self.pools.get_mut(&key) else { return };
        pool.must_not_grow = arena.is_err() && pool.bytes() > 0;
        match arena {
            Ok(arena) => pool.add_arena(arena),
            Err(_) if pool.bytes() > 0 => {}
            // The pool has no memory at all, so the transfers that wait for it fail.
            Err(error) => {
                for waiter in std::mem::take(&mut pool.waiters) {
                    // The waiter may have ended, and its key may belong to another transfer by now.
                    let Some(active) = self.transfers.get_mut(waiter) else { continue };
                    let chunk = active.next_chunk(u64::MAX, self.scheduler.window());
                    if chunk.is_some_and(|chunk| active.pool_for(&chunk) == Some(key)) {
                        active.stop(error.clone());
                    }
                    self.schedule_or_finish(waiter);
                }
            }
        }
        self.wake_waiters(key);
    }

    /// Forgets a pool, which must have no slot in use.
    pub fn remove_pool(&mut self, key: PoolKey) {
        self.pools.remove(&key);
    }

    /// Starts every chunk that may start now. Returns when to call this again if no event comes first.
    pub fn issue_chunks(&mut self) -> Option<Duration> {
        let mut misses = 0;
        // This goes first, so that a job's new transfers cannot keep taking the allowance of those that wait.
        self.release_held();
        let deadline = loop {
            match self.scheduler.next(self.now) {
                Next::Chunk { key, max_bytes } => misses += u32::from(!self.issue(key, max_bytes)),
                Next::Wait(_) if self.release_held() => {}
                Next::Wait(deadline) => break deadline.into_iter().chain(self.steering.next_release()).min(),
            }
            if misses == MAX_POOL_MISSES {
                // Transfers that need other pools may be next, and the full pools may never free a slot.
                break Some(self.now + Duration::from_millis(1));
            }
        };
        self.counters.publish_pools(&self.pools);
        self.counters.rate.store(self.scheduler.rate(), Ordering::Relaxed);
        deadline
    }

    /// Gives the scheduler one waiting transfer of each limited job that may issue again. Returns whether there was any.
    fn release_held(&mut self) -> bool {
        self.steering.release(self.now, |key| {
            let Some(active) = self.transfers.get_mut(key).filter(|active| active.is_held) else {
                return false;
            };
            active.is_held = false;
            if active.has_more() {
                self.scheduler.ready(&active.owner, active.arrival, key, self.now);
            }
            active.has_more()
        })
    }

    /// Starts a transfer's next chunk, or withdraws the transfer. Returns false if it found its pool full.
    fn issue(&mut self, key: usize, max_bytes: u64) -> bool {
        let (active, window) = (&mut self.transfers[key], self.scheduler.window());
        let allowed = self.steering.allow_or_hold(&active.owner, key, self.now);
        active.is_held |= allowed.is_none();
        let Some(chunk) = allowed.and_then(|allowed| active.next_chunk(max_bytes.min(allowed), window))
        else {
            self.scheduler.withdraw(&active.owner, active.arrival, self.now);
            return true;
        };
        let mut slot = None;
        if let Some(kind) = active.pool_for(&chunk) {
            let pool = self.pools.entry(kind).or_default();
            slot = pool.take(kind, chunk.len);
            if slot.is_none() {
                if !pool.must_not_grow && pool.bytes() < 2 * window {
                    pool.must_not_grow = true;
                    self.backend.grow_pool(kind, &active.transfer);
                }
                pool.waiters.push(key);
                self.scheduler.withdraw(&active.owner, active.arrival, self.now);
                return false;
            }
        }
        active.issued(&chunk, self.epoch, self.now);
        self.counters.issued(chunk.len);
        self.scheduler.issued(&active.owner, chunk.len, self.now);
        if !active.has_more() {
            self.scheduler.withdraw(&active.owner, active.arrival, self.now);
        }
        let stage = if active.plan.rules.write && slot.is_some() { Stage::CopyToSlot } else { Stage::FileIo };
        let priority = active.owner.priority;
        let tag =
            self.in_flight.insert(InFlightChunk { transfer: key, chunk, priority, slot, stage, moved: 0 });
        self.steering.spend(&active.owner, chunk.len, &mut self.backend, self.now);
        self.start_stage(tag);
        true
    }

    fn start_stage(&mut self, tag: usize) {
        let flight = &self.in_flight[tag];
        let active = &mut self.transfers[flight.transfer];
        if let (Stage::CopyToSlot | Stage::CopyFromSlot(_), Some(slot)) = (&flight.stage, flight.slot) {
            active.copy.enter(self.now);
            active.publish_stage();
            self.backend.start_copy(tag, &active.transfer, slot.pool, flight.copies(&active.plan.extents));
        } else {
            active.storage.enter(self.now);
            active.publish_stage();
            self.backend.start_io(tag, &active.transfer, flight);
        }
    }

    /// The copies that were last requested for a chunk, for a backend that has kept only the tag.
    pub fn copies(&self, tag: usize) -> impl Iterator<Item = (u64, u64, u64)> {
        let flight = &self.in_flight[tag];
        flight.copies(&self.transfers[flight.transfer].plan.extents)
    }

    /// Takes the result of a chunk's operation. `bytes` is the amount of file I/O that the operation did.
    pub fn handle_result(&mut self, tag: usize, bytes: u64, status: Result<()>) {
        let flight = &mut self.in_flight[tag];
        let key = flight.transfer;
        let failure = match &mut flight.stage {
            Stage::FileIo => return self.handle_io_result(tag, bytes, status),
            Stage::Check => return self.end_storage(tag, status.err().map(Failure::Error)),
            Stage::CopyToSlot => None,
            Stage::CopyFromSlot(failure) => failure.take(),
        };
        self.transfers[key].copy.leave(self.now);
        match (status, &flight.stage) {
            (Ok(()), Stage::CopyToSlot) => {
                flight.stage = Stage::FileIo;
                self.start_stage(tag);
                self.transfers[key].source_released();
            }
            (Ok(()), _) => self.finish_chunk(tag, failure),
            (Err(error), _) => {
                flight.moved = 0;
                self.finish_chunk(tag, Some(Failure::Error(error)));
            }
        }
    }

    fn handle_io_result(&mut self, tag: usize, bytes: u64, status: Result<()>) {
        let flight = &mut self.in_flight[tag];
        let active = &mut self.transfers[flight.transfer];
        flight.moved += bytes;
        let (write, is_short) = (active.plan.rules.write, flight.moved < flight.chunk.needed);
        let must_continue = match &status {
            // The cuFile engine continues a short call by itself.
            _ if matches!(flight.slot, Some(Slot { pool: PoolKey::Device(_), .. })) => false,
            Err(Error { errno: libc::EINTR | libc::EAGAIN, .. }) => !active.transfer.tracker().is_cancelled(),
            Err(_) => false,
            // A direct read returns an unaligned count only at the end of the file.
            Ok(()) => is_short && bytes > 0 && (write || active.plan.rules.is_aligned(flight.moved)),
        };
        if must_continue {
            return self.backend.start_io(tag, &active.transfer, flight);
        }
        let offset = flight.chunk.file_offset + flight.moved;
        let failure = match status {
            Err(error) => Some(Failure::Storage(offset, error)),
            Ok(()) if !is_short => None,
            Ok(()) if write => {
                Some(Failure::Storage(offset, Error::new(libc::EIO, "the write made no progress")))
            }
            Ok(()) => Some(Failure::EndOfFile),
        };
        if active.plan.has_checksums && failure.is_none() {
            flight.stage = Stage::Check;
            return self.backend.start_check(tag, &active.transfer, flight);
        }
        self.end_storage(tag, failure);
    }

    /// Goes on after a chunk's file I/O and the check of its checksums.
    fn end_storage(&mut self, tag: usize, failure: Option<Failure>) {
        let flight = &mut self.in_flight[tag];
        let active = &mut self.transfers[flight.transfer];
        active.storage.leave(self.now);
        if active.plan.has_checksums && failure.is_some() {
            flight.moved = 0;
        }
        if active.plan.rules.write || flight.slot.is_none() || flight.moved == 0 {
            return self.finish_chunk(tag, failure);
        }
        flight.stage = Stage::CopyFromSlot(failure);
        self.start_stage(tag);
    }

    fn finish_chunk(&mut self, tag: usize, failure: Option<Failure>) {
        let InFlightChunk { transfer: key, chunk, priority, slot, moved, .. } = self.in_flight.remove(tag);
        let active = &mut self.transfers[key];
        let done = match failure {
            None => chunk.payload,
            Some(_) => chunk.pieces(&active.plan.extents, moved).map(|piece| piece.len).sum(),
        };
        active.finished(&chunk, done, failure, self.epoch, self.now);
        self.counters.finished(chunk.len, active.plan.rules.write, done);
        if active.plan.rules.write && slot.is_none() {
            active.source_released();
        }
        self.scheduler.finished(&Owner { priority, ..active.owner }, chunk.len, self.now);
        if let Some((slot, pool)) = slot.and_then(|slot| Some((slot, self.pools.get_mut(&slot.pool)?))) {
            pool.give_back(slot);
            self.wake_waiters(slot.pool);
        }
        self.schedule_or_finish(key);
    }

    fn wake_waiters(&mut self, pool: PoolKey) {
        for key in self.pools.get_mut(&pool).into_iter().flat_map(|pool| pool.waiters.drain(..)) {
            if let Some(active) =
                self.transfers.get(key).filter(|active| active.has_more() && !active.is_held)
            {
                self.scheduler.ready(&active.owner, active.arrival, key, self.now);
            }
        }
    }

    /// Tells the scheduler whether a transfer has chunks to issue, and finishes the transfer if it has ended.
    fn schedule_or_finish(&mut self, key: usize) {
        let active = &self.transfers[key];
        if active.has_more() {
            if !active.is_held {
                self.scheduler.ready(&active.owner, active.arrival, key, self.now);
            }
            return;
        }
        self.scheduler.withdraw(&active.owner, active.arrival, self.now);
        if !active.has_chunks_in_flight() {
            let (transfer, outcome) = self.transfers.remove(key).into_outcome();
            self.backend.finish(transfer, outcome, self.now);
        }
    }
}
