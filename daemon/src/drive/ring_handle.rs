//! Starting a ring on a drive, and controlling it from another thread.

use std::sync::{Arc, atomic::Ordering};

use super::{
    Drive,
    mailbox::Command,
    ring::{Binding, SharedRing},
};
use crate::{
    policy::Owner,
    resource::{Buffer, File},
    transfer::{Ticket, Tracker},
};

/// Keeps the ring's drive running, so hold it until the ring's ticket has completed.
pub struct RingHandle {
    shared: Arc<SharedRing>,
    tracker: Arc<Tracker>,
    drive: Arc<Drive>,
}

impl RingHandle {
    /// Starts serving the page's reads, from `file` into `buffer`.
    pub fn start(
        drive: Arc<Drive>,
        shared: Arc<SharedRing>,
        buffer: Arc<Buffer>,
        file: Arc<File>,
        owner: Owner,
        ticket: Ticket,
    ) -> Self {
        let (tracker, engine) = (ticket.tracker.clone(), drive.engine.clone());
        tracker.place_on(&drive.name);
        let binding = Binding { shared: shared.clone(), buffer, file, owner, ticket, engine };
        drive.mailbox.send(Command::StartRing(Box::new(binding)));
        Self { shared, tracker, drive }
    }

    pub fn has_unfinished_reads(&self) -> bool {
        self.shared.page().reads.count() > self.shared.page().results.count()
    }

    pub fn wake(&self) {
        self.drive.mailbox.send(Command::PollRings);
    }

    pub fn client_woken(&self) {
        self.shared.is_waking.store(false, Ordering::SeqCst);
    }

    /// Lets the reads that it has taken finish.
    pub fn close(&self) {
        self.shared.is_closing.store(true, Ordering::SeqCst);
        self.wake();
    }

    pub fn cancel(&self) {
        if !self.tracker.is_cancelled() {
            self.close();
            self.tracker.cancel();
            self.drive.mailbox.send(Command::CheckCancelled);
        }
    }
}
