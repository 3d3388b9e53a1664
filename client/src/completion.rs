//! How a transfer ran.

use std::{
    collections::BTreeSet,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;

use crate::{Copier, Engine, Error, Result, Route, proto};

/// A transfer's result.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Completion {
    /// Bytes done: all of them on success.
    pub bytes: u64,
    /// Bytes that passed through a bounce buffer, the daemon's or the client's.
    pub bytes_bounced: u64,
    /// The route taken.
    pub route: Route,
    /// Who copied to or from the GPU; `None` for host memory.
    pub copied_by: Option<Copier>,
    /// The engine used.
    pub engine: Engine,
    /// Why this route and copier were chosen, and every fallback. Empty for plain host transfers.
    pub reason: String,
    /// The fallbacks alone. The client adds the kinds `client_staging` and `remote_daemon` to the daemon's.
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
    /// From then to its first I/O or copy.
    pub queued: Duration,
    /// While it had file I/O in flight.
    pub storage: Duration,
    /// While it had a copy in flight.
    pub copy: Duration,
    /// Making it durable.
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
    pub(crate) fn from_wire(mut wire: proto::Completion) -> Result<Self> {
        match wire.error.take() {
            Some(error) => Err(Error::from(error).with(wire.into())),
            None => Ok(wire.into()),
        }
    }

    /// Adds the parts of a reason that this does not have yet.
    pub(crate) fn add_reason(&mut self, reason: &str) {
        for part in reason.split("; ").filter(|part| !part.is_empty()) {
            if !self.reason.contains(part) {
                self.reason.extend([if self.reason.is_empty() { "" } else { "; " }, part]);
            }
        }
    }

    /// Adds another transfer's bytes, reasons and fallbacks to these, to report several as one. Route,
    /// engine and copier become the other's if it alone moved more than all before it. Timing is left alone.
    pub fn absorb(&mut self, other: &Self) {
        if other.bytes > self.bytes || self.engine == Engine::Unspecified {
            (self.route, self.engine) = (other.route, other.engine);
            self.copied_by = other.copied_by.or(self.copied_by);
        }
        self.copied_by = self.copied_by.or(other.copied_by);
        self.bytes += other.bytes;
        self.bytes_bounced += other.bytes_bounced;
        self.add_reason(&other.reason);
        for fallback in &other.fallbacks {
            if self.fallbacks.iter().all(|known| known.kind != fallback.kind) {
                self.fallbacks.push(fallback.clone());
            }
        }
    }
}

/// Logs a kind of fallback, the first time that this process meets it.
pub(crate) fn log_fallback(kind: &str, message: &str) {
    static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    // A forked child may find the lock held for good.
    let Some(mut logged) = LOGGED.try_lock() else { return };
    if !logged.contains(kind) {
        logged.insert(kind.into());
        tracing::warn!("{message}");
    }
}

/// Logs a fallback of the client's own, or refuses it in strict mode.
pub(crate) fn fall_back(strict: bool, kind: &str, message: &str) -> Result<()> {
    if strict {
        return Err(Error::new(libc::EOPNOTSUPP, format!("strict mode forbids this fallback: {message}")));
    }
    log_fallback(kind, message);
    Ok(())
}
