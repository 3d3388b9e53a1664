//! The state of one transfer while its drive works on it.

use std::time::{Duration, Instant};

use gpuferry_proto::{Error, Progress, Stage};

use super::mailbox::OnDone;
use crate::{
    policy::{Chunk, Parts, Rules},
    transfer::{Failure, Outcome, Transfer},
};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// Measures how long at least one chunk was in some stage.
#[derive(Default)]
pub struct Stopwatch {
    chunks: u32,
    since: Option<Instant>,
    total: Duration,
}

impl Stopwatch {
    pub fn enter(&mut self) {
        self.chunks += 1;
        self.since.get_or_insert_with(Instant::now);
    }

    pub fn leave(&mut self) {
        self.chunks -= 1;
        if let Some(since) = self.since.take_if(|_| self.chunks == 0) {
            self.total += since.elapsed();
        }
    }
}

/// Where a transfer came from, and so where its outcome goes.
pub enum Origin {
    Submitted(OnDone),
    Ring { key: usize, tag: u64 },
}

pub struct Active {
    pub transfer: Box<Transfer>,
    pub arrival: u64,
    origin: Origin,
    /// How the engine knows the credentials to issue its I/O with.
    pub personality: Option<u16>,
    pub storage: Stopwatch,
    pub copy: Stopwatch,
    parts: Parts,
    chunks_in_flight: u32,
    /// Chunks of a write that have yet to take their bytes from the client's memory.
    using_source: u32,
    moved: u64,
    reported: Option<Instant>,
    outcome: Outcome,
}

impl Active {
    pub fn new(mut transfer: Box<Transfer>, arrival: u64, origin: Origin, personality: Option<u16>) -> Self {
        Self {
            outcome: Outcome { bytes: transfer.len, ..Outcome::default() },
            parts: Parts::new(&mut transfer.extents, transfer.tuning.parallelism, transfer.window),
            transfer,
            arrival,
            origin,
            personality,
            storage: Stopwatch::default(),
            copy: Stopwatch::default(),
            chunks_in_flight: 0,
            using_source: 0,
            moved: 0,
            reported: None,
        }
    }

    /// Whether chunks remain to be issued, now or later. After a failure, only those before it do.
    pub fn has_more(&self) -> bool {
        self.parts.first_unissued().is_some_and(|position| position < self.outcome.bytes)
    }

    pub fn is_over(&self) -> bool {
        self.chunks_in_flight == 0 && !self.has_more()
    }

    /// The next chunk, of at most this size, unless it must wait for one of this transfer's own.
    pub fn next_chunk(&self, max_bytes: u64, drive_window: u64) -> Option<Chunk> {
        let transfer = &self.transfer;
        let rules = Rules { block: transfer.rules.block.min(max_bytes), ..transfer.rules };
        // A file must not reach its full length while another chunk can still fail.
        let must_wait = |chunk: &Chunk| {
            transfer.grows_file
                && chunk.start.position + chunk.payload == transfer.len
                && (self.chunks_in_flight > 0 || self.parts.unissued > chunk.payload)
        };
        let mut candidates = self.parts.candidates(&transfer.extents, rules, drive_window);
        candidates.find(|chunk| chunk.start.position < self.outcome.bytes && !must_wait(chunk))
    }

    pub fn issued(&mut self, chunk: &Chunk) {
        self.outcome.first_issued.get_or_insert_with(Instant::now);
        self.parts.issued(&self.transfer.extents, chunk);
        self.chunks_in_flight += 1;
        self.using_source += 1;
    }

    /// A chunk of a write no longer needs the client's memory.
    pub fn source_released(&mut self) {
        self.using_source -= 1;
        let more_to_wait_for = self.chunks_in_flight > 0 || self.transfer.ends_with_sync();
        if self.using_source == 0 && self.parts.unissued == 0 && more_to_wait_for {
            self.transfer.ticket.progress(Progress { bytes: self.moved, reusable: true });
        }
    }

    /// A chunk has ended, with `done` bytes of its payload moved.
    pub fn finished(&mut self, chunk: &Chunk, done: u64, failure: Option<Failure>) {
        self.chunks_in_flight -= 1;
        self.parts.finished(chunk);
        self.moved += done;
        self.outcome.bounced += if chunk.in_place.is_none() { done } else { 0 };
        self.outcome.cached += if chunk.direct { 0 } else { done };
        let now = Instant::now();
        self.transfer.ticket.tracker.advance(self.moved, now);
        self.show_stage();
        if let Some(failure) = failure {
            self.fail_at(chunk.start.position + done, failure);
        } else if self.has_more() && now - *self.reported.get_or_insert(now) >= PROGRESS_INTERVAL {
            self.reported = Some(now);
            self.transfer.ticket.progress(Progress { bytes: self.moved, reusable: false });
        }
    }

    pub fn show_stage(&self) {
        self.transfer.ticket.tracker.enter(match (self.storage.chunks, self.copy.chunks) {
            (1.., _) => Stage::Storage,
            (0, 1..) => Stage::Copy,
            (0, 0) => Stage::Queued,
        });
    }

    /// Issues no more chunks. A transfer that has issued them all is left to finish.
    pub fn stop(&mut self, error: Error) {
        if let Some(position) = self.parts.first_unissued().filter(|_| self.has_more()) {
            self.fail_at(position, Failure::Error(error));
        }
    }

    /// The failure nearest the start is the one that ends the prefix of bytes done.
    fn fail_at(&mut self, position: u64, failure: Failure) {
        if position < self.outcome.bytes || self.outcome.failure.is_none() {
            self.outcome.bytes = self.outcome.bytes.min(position);
            self.outcome.failure = Some(failure);
        }
    }

    pub fn into_outcome(self) -> (Origin, Box<Transfer>, Outcome) {
        (
            self.origin,
            self.transfer,
            Outcome { storage: self.storage.total, copy: self.copy.total, ..self.outcome },
        )
    }
}
