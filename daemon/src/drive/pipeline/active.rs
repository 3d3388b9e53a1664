//! The state of one transfer while its drive works on it.

use std::time::{Duration, Instant};

use gpuferry_proto::{Error, Progress, Stage};

use super::{backend::Report, pool::PoolKey};
use crate::policy::{Chunk, Extent, Owner, Parts, Rules};
use crate::transfer::{Failure, Outcome};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// The plain values that decide how a transfer runs.
pub struct Plan {
    pub parts: Parts,
    pub extents: Vec<Extent>,
    pub len: u64,
    pub rules: Rules,
    pub owner: Owner,
    /// The bounce memory of its route.
    pub pool: PoolKey,
    pub grows_file: bool,
    pub ends_with_sync: bool,
    pub has_checksums: bool,
}

/// Counts the chunks in a stage, and measures for how long there was at least one.
#[derive(Default)]
pub struct Stopwatch {
    chunks: u32,
    since: Duration,
    total: Duration,
}

impl Stopwatch {
    pub fn enter(&mut self, now: Duration) {
        self.since = if self.chunks == 0 { now } else { self.since };
        self.chunks += 1;
    }

    pub fn leave(&mut self, now: Duration) {
        self.chunks -= 1;
        if self.chunks == 0 {
            self.total += now - self.since;
        }
    }
}

pub struct Active<T> {
    pub transfer: T,
    pub plan: Plan,
    /// The plan's owner, with the priority that its job is allowed.
    pub owner: Owner,
    /// Whether it waits for its job's allowance.
    pub is_held: bool,
    /// Its place in the order in which the drive's transfers arrived.
    pub arrival: u64,
    pub storage: Stopwatch,
    pub copy: Stopwatch,
    /// The chunks of a write that still have to read the client's memory.
    using_source: u32,
    moved: u64,
    last_report: Option<Duration>,
    outcome: Outcome,
}

impl<T: Report> Active<T> {
    pub fn new(transfer: T, plan: Plan, owner: Owner, arrival: u64) -> Self {
        let (is_held, storage, copy, using_source, moved, last_report) = Default::default();
        let outcome = Outcome { bytes: plan.len, ..Outcome::default() };
        Self {
            transfer,
            plan,
            owner,
            is_held,
            arrival,
            storage,
            copy,
            using_source,
            moved,
            last_report,
            outcome,
        }
    }

    /// Whether any chunk remains to be issued. After a failure, only the chunks before it count.
    pub fn has_more(&self) -> bool {
        self.plan.parts.first_unissued().is_some_and(|position| position < self.outcome.bytes)
    }

    pub fn has_chunks_in_flight(&self) -> bool {
        self.storage.chunks + self.copy.chunks > 0
    }

    /// The next chunk, of at most `max_bytes`. `None` if one of this transfer's chunks must finish first.
    pub fn next_chunk(&self, max_bytes: u64, drive_window: u64) -> Option<Chunk> {
        let Plan { parts, extents, rules, grows_file, .. } = &self.plan;
        let rules = Rules { block: rules.block.min(max_bytes), ..*rules };
        // A file must not reach its full length while another chunk can still fail.
        let must_wait = |chunk: &Chunk| {
            *grows_file
                && chunk.start.position + chunk.payload == self.plan.len
                && (self.has_chunks_in_flight() || parts.unissued > chunk.payload)
        };
        let mut candidates = parts.candidates(extents, rules, drive_window);
        candidates.find(|chunk| chunk.start.position < self.outcome.bytes && !must_wait(chunk))
    }

    /// The pool that a chunk's slot comes from, if it needs a slot.
    pub fn pool_for(&self, chunk: &Chunk) -> Option<PoolKey> {
        chunk.in_place.is_none().then_some(match self.plan.pool {
            // cuFile takes only direct I/O, so the partial pages of a `gds` write are staged.
            PoolKey::Device(gpu) if !chunk.direct => PoolKey::Pinned(gpu),
            pool => pool,
        })
    }

    pub fn issued(&mut self, chunk: &Chunk, epoch: Instant, now: Duration) {
        self.outcome.first_issued.get_or_insert_with(|| epoch + now);
        self.plan.parts.issued(&self.plan.extents, chunk);
        self.using_source += 1;
    }

    /// Notes that a chunk of a write no longer needs the client's memory. After the last such chunk, the
    /// client is told that it may reuse its buffers, unless the completion is about to say so.
    pub fn source_released(&mut self) {
        self.using_source -= 1;
        let ends_later = self.has_chunks_in_flight() || self.plan.ends_with_sync;
        if self.using_source == 0 && self.plan.parts.unissued == 0 && ends_later {
            self.transfer.progress(Progress { bytes: self.moved, reusable: true });
        }
    }

    /// Notes that a chunk has ended, with `done` bytes of its payload moved.
    pub fn finished(
        &mut self,
        chunk: &Chunk,
        done: u64,
        failure: Option<Failure>,
        epoch: Instant,
        now: Duration,
    ) {
        self.plan.parts.finished(chunk);
        self.moved += done;
        self.outcome.bounced += if chunk.in_place.is_none() { done } else { 0 };
        self.outcome.cached += if chunk.direct { 0 } else { done };
        self.transfer.tracker().advance(self.moved, epoch + now);
        self.publish_stage();
        if let Some(failure) = failure {
            self.fail_at(chunk.start.position + done, failure);
        } else if self.has_more() && now - *self.last_report.get_or_insert(now) >= PROGRESS_INTERVAL {
            self.last_report = Some(now);
            self.transfer.progress(Progress { bytes: self.moved, reusable: false });
        }
    }

    pub fn publish_stage(&self) {
        self.transfer.tracker().enter(match (self.storage.chunks, self.copy.chunks) {
            (1.., _) => Stage::Storage,
            (0, 1..) => Stage::Copy,
            (0, 0) => Stage::Queued,
        });
    }

    /// Fails the transfer at its first unissued byte. A transfer that has issued every chunk is left to finish.
    pub fn stop(&mut self, error: Error) {
        if let Some(position) = self.plan.parts.first_unissued().filter(|_| self.has_more()) {
            self.fail_at(position, Failure::Error(error));
        }
    }

    /// Keeps the failure that is nearest the start, since that is where the completed prefix ends.
    fn fail_at(&mut self, position: u64, failure: Failure) {
        if position < self.outcome.bytes || self.outcome.failure.is_none() {
            self.outcome.bytes = self.outcome.bytes.min(position);
            self.outcome.failure = Some(failure);
        }
    }

    pub fn into_outcome(self) -> (T, Outcome) {
        (self.transfer, Outcome { storage: self.storage.total, copy: self.copy.total, ..self.outcome })
    }
}
