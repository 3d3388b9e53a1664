//! Adds up the parts of a read into one completion.

use std::time::{Duration, Instant};

use gpuferry_proto::{Completion, Engine, Error, Route};

use crate::transfer::{Outcome, Ticket};

/// Adds a part's bytes, reasons and copy time. A read counts as `gds` if any part was.
pub fn add_part(total: &mut Completion, part: Completion) {
    if part.route() != Route::Auto && (total.engine() == Engine::Unspecified || part.route() == Route::Gds) {
        (total.route, total.engine, total.copied_by) = (part.route, part.engine, part.copied_by);
    }
    total.bytes += part.bytes;
    total.bytes_bounced += part.bytes_bounced;
    total.bytes_from_cache += part.bytes_from_cache;
    total.bytes_shared += part.bytes_shared;
    total.timing.get_or_insert_default().copy_ns += part.timing.unwrap_or_default().copy_ns;
    part.reason.split("; ").for_each(|reason| add_reason(total, reason));
    for fallback in part.fallbacks {
        if total.fallbacks.iter().all(|known| known.kind != fallback.kind) {
            total.fallbacks.push(fallback);
        }
    }
}

fn add_reason(total: &mut Completion, reason: &str) {
    if !total.reason.contains(reason) {
        total.reason.extend([if total.reason.is_empty() { "" } else { "; " }, reason]);
    }
}

#[derive(Default)]
pub struct Tally {
    total: Completion,
    /// The failure that is nearest the start, and the number of bytes before it.
    failure: Option<(u64, Error)>,
    first_issued: Option<Instant>,
    storage: Duration,
}

impl Tally {
    /// Adds the part that begins after `position` bytes of the read.
    pub fn add(&mut self, position: u64, mut part: Completion) {
        part.error.take().into_iter().for_each(|error| self.fail(position + part.bytes, error));
        add_part(&mut self.total, part);
    }

    pub fn add_reason(&mut self, reason: &str) {
        add_reason(&mut self.total, reason);
    }

    /// Counts a time during which the read waited for storage.
    pub fn add_storage_time(&mut self, from: Instant, time: Duration) {
        self.first_issued.get_or_insert(from);
        self.storage += time;
    }

    pub fn fail(&mut self, position: u64, error: Error) {
        if self.failure.as_ref().is_none_or(|(earlier, _)| position < *earlier) {
            self.failure = Some((position, error));
        }
    }

    pub fn error(&mut self) -> Option<&mut Error> {
        self.failure.as_mut().map(|(_, error)| error)
    }

    pub fn into_completion(self, ticket: &Ticket) -> Completion {
        let Self { mut total, failure, first_issued, storage } = self;
        if let Some((position, error)) = failure {
            (total.bytes, total.error) = (position, Some(error));
            total.bytes_from_cache = total.bytes_from_cache.min(position);
            total.bytes_shared = total.bytes_shared.min(position - total.bytes_from_cache);
        }
        // The parts' copies overlap, so their sum can exceed the whole.
        let copy = Duration::from_nanos(total.timing.unwrap_or_default().copy_ns)
            .min(ticket.tracker.received.elapsed());
        total.timing = Some(ticket.timing(&Outcome { first_issued, storage, copy, ..Outcome::default() }));
        total
    }
}
