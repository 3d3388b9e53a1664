//! How a transfer reports to whoever started it.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use gpuferry_proto::{Completion, Error, Progress, Timing};

use super::{outcome::Outcome, tracker::Tracker};

pub enum Update {
    Progress(Progress),
    Completion(Completion),
    /// Reads that a ring has finished, and has already reported to its client.
    RingReads(Vec<Completion>),
}

/// Receives each update with its ticket's id, and must not block. A session's `Sender` implements this.
pub trait Listener: Send + Sync {
    fn update(&self, id: u64, update: Update);
}

/// Whoever holds a transfer's ticket must complete it. Completing consumes the ticket, so it happens once.
pub struct Ticket {
    id: u64,
    listener: Arc<dyn Listener>,
    pub tracker: Arc<Tracker>,
    received: Instant,
    received_at: SystemTime,
}

impl Ticket {
    pub fn new(id: u64, listener: Arc<dyn Listener>, tracker: Arc<Tracker>) -> Self {
        Self { id, listener, received: tracker.received, tracker, received_at: SystemTime::now() }
    }

    /// A ticket for one read in this ticket's ring. It is cancelled with the ring, and is never completed.
    pub fn child(&self) -> Self {
        Self { received: Instant::now(), ..Self::new(self.id, self.listener.clone(), self.tracker.clone()) }
    }

    pub fn report_ring_reads(&self, completions: Vec<Completion>) {
        self.listener.update(self.id, Update::RingReads(completions));
    }

    pub fn progress(&self, progress: Progress) {
        self.listener.update(self.id, Update::Progress(progress));
    }

    /// Completes a transfer that never got a route.
    pub fn refuse(self, error: Error) {
        let timing = Some(self.timing(&Outcome::default()));
        self.complete(Completion { error: Some(error), timing, ..Completion::default() });
    }

    pub fn timing(&self, outcome: &Outcome) -> Timing {
        let nanoseconds = |time: Duration| time.as_nanos() as u64;
        let now = Instant::now();
        Timing {
            start_unix_ns: self.received_at.duration_since(SystemTime::UNIX_EPOCH).map_or(0, nanoseconds),
            queued_ns: nanoseconds(outcome.first_issued.unwrap_or(now - outcome.sync) - self.received),
            storage_ns: nanoseconds(outcome.storage),
            copy_ns: nanoseconds(outcome.copy),
            sync_ns: nanoseconds(outcome.sync),
            total_ns: nanoseconds(now - self.received),
        }
    }

    pub fn complete(self, completion: Completion) {
        self.listener.update(self.id, Update::Completion(completion));
    }
}
