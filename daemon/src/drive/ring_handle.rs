//! Starting a ring on a drive, and controlling it from another thread.

use std::sync::{Arc, atomic::Ordering};

use super::Drive;
use super::mailbox::Command;
use super::ring::{Binding, SharedRing};
use crate::policy::Owner;
use crate::resource::{Buffer, File};
use crate::transfer::{Ticket, Tracker};

/// This handle keeps the ring's drive running, so it must be held until the ring's ticket has completed.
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
        tracker.set_drive(&drive.name);
        let binding = Binding { shared: shared.clone(), buffer, file, owner, ticket, engine };
        drive.mailbox.send(Command::StartRing(Box::new(binding)));
        Self { shared, tracker, drive }
    }

    pub fn has_unfinished_reads(&self) -> bool {
        self.shared.page().reads.count() > self.shared.page().results.count()
    }

    pub fn wake(&self) {
        self.drive.mailbox.request_poll();
    }

    pub fn client_woken(&self) {
        self.shared.is_waking.store(false, Ordering::SeqCst);
    }

    /// Stops the ring from taking new reads. The reads that it has taken still finish.
    pub fn close(&self) {
        self.shared.is_closed.store(true, Ordering::SeqCst);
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
