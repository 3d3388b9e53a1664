//! The result of a transfer: its byte counts, route and timing.

use std::time::{Duration, SystemTime};

use crate::proto::{self, Copier, Engine, Route};

/// A transfer's result.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Completion {
    /// Bytes done: all of them on success.
    pub bytes: u64,
    /// Bytes that passed through a bounce buffer, the daemon's or the client's.
    pub bytes_bounced: u64,
    /// Bytes that came from the read-through cache.
    pub bytes_from_cache: u64,
    /// Bytes that came from a read that another transfer had started.
    pub bytes_shared: u64,
    /// The route taken.
    pub route: Route,
    /// Who copied to or from the GPU; `None` for host memory.
    pub copied_by: Option<Copier>,
    /// The engine used.
    pub engine: Engine,
    /// Why this route and copier were chosen, and every fallback. Empty for plain host transfers.
    pub reason: String,
    /// The fallbacks taken. The client adds the kinds `client_staging` and `remote_daemon` to the daemon's.
    pub fallbacks: Vec<proto::Fallback>,
    /// Where the time went.
    pub timing: Timing,
}

/// Wall-clock times. Storage and copy overlap, so the parts can add up to more than the total.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Timing {
    /// When the daemon received the transfer, or the client began to stage it.
    pub start: SystemTime,
    /// From `start` to its first I/O or copy.
    pub queued: Duration,
    /// How long it had file I/O in flight.
    pub storage: Duration,
    /// How long it had a copy in flight.
    pub copy: Duration,
    /// How long it took to make a write durable.
    pub sync: Duration,
    /// From start to completion.
    pub total: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        proto::Timing::default().into()
    }
}

impl From<proto::Timing> for Timing {
    fn from(timing: proto::Timing) -> Self {
        Self {
            start: SystemTime::UNIX_EPOCH + Duration::from_nanos(timing.start_unix_ns),
            queued: Duration::from_nanos(timing.queued_ns),
            storage: Duration::from_nanos(timing.storage_ns),
            copy: Duration::from_nanos(timing.copy_ns),
            sync: Duration::from_nanos(timing.sync_ns),
            total: Duration::from_nanos(timing.total_ns),
        }
    }
}

impl From<proto::Completion> for Completion {
    /// Leaves out the error, if there is one.
    fn from(wire: proto::Completion) -> Self {
        Self {
            bytes: wire.bytes,
            bytes_bounced: wire.bytes_bounced,
            bytes_from_cache: wire.bytes_from_cache,
            bytes_shared: wire.bytes_shared,
            route: wire.route(),
            copied_by: wire.copier(),
            engine: wire.engine(),
            reason: wire.reason,
            fallbacks: wire.fallbacks,
            timing: wire.timing.unwrap_or_default().into(),
        }
    }
}

impl Completion {
    /// Appends those `; `-separated parts of `reason` that are not present yet.
    pub(crate) fn add_reason(&mut self, reason: &str) {
        for part in reason.split("; ").filter(|part| !part.is_empty()) {
            if !self.reason.contains(part) {
                self.reason.extend([if self.reason.is_empty() { "" } else { "; " }, part]);
            }
        }
    }

    /// Adds another transfer's bytes, reasons and fallbacks to these, to report several as one. Its route,
    /// engine and copier replace these if it moved more bytes than the total so far. Timing is unchanged.
    pub fn absorb(&mut self, other: &Self) {
        if other.bytes > self.bytes || self.engine == Engine::Unspecified {
            (self.route, self.engine) = (other.route, other.engine);
            self.copied_by = other.copied_by.or(self.copied_by);
        }
        self.copied_by = self.copied_by.or(other.copied_by);
        self.bytes += other.bytes;
        self.bytes_bounced += other.bytes_bounced;
        self.bytes_from_cache += other.bytes_from_cache;
        self.bytes_shared += other.bytes_shared;
        self.add_reason(&other.reason);
        for fallback in &other.fallbacks {
            if self.fallbacks.iter().all(|known| known.kind != fallback.kind) {
                self.fallbacks.push(fallback.clone());
            }
        }
    }
}
