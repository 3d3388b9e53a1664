//! A session's rings: opening them, and counting the reads that they have done.

use std::sync::{Arc, atomic::Ordering};

use gpuferry_proto::{self as proto, Completion, Error, Priority, event};

use super::{Session, known, report::Work, resources::unknown};
use crate::{
    Result,
    drive::{Binding, Mailbox, Message, SharedRing},
    invalid,
    scheduler::Owner,
    transfer::Ticket,
};

const MOST_RINGS: usize = 64;

pub struct OpenRing {
    pub work: Work,
    handle: u64,
    shared: Arc<SharedRing>,
    mailbox: Mailbox,
}

impl OpenRing {
    pub fn has_unfinished_reads(&self) -> bool {
        self.shared.page().reads.count() > self.shared.page().results.count()
    }

    pub fn wake(&self) {
        self.mailbox.post(Message::Look);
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
        if !self.work.tracker.is_cancelled() {
            self.close();
            self.work.tracker.cancel();
            self.mailbox.post(Message::Cancelled);
        }
    }
}

impl Session {
    pub(super) fn open_ring(&mut self, id: u64, ring: proto::Ring) {
        if let Err(error) = self.try_ring(id, ring) {
            self.emit(
                id,
                event::Kind::Completion(Completion { error: Some(error), ..Completion::default() }),
            );
        }
    }

    fn try_ring(&mut self, id: u64, ring: proto::Ring) -> Result<()> {
        self.check_running()?;
        if self.rings.len() >= MOST_RINGS {
            return Err(Error::new(
                libc::EMFILE,
                format!("a stream may have {MOST_RINGS} rings; send transfers instead"),
            ));
        }
        let (priority, answers) = (known::<Priority>(ring.priority, "priority")?, self.answers());
        let buffer = |id| self.buffers.get(&id).cloned().ok_or_else(|| unknown("buffer", id));
        let page = SharedRing::new(buffer(ring.page)?);
        let (Some(shared), buffer) = (page, buffer(ring.buffer)?) else {
            return Err(invalid("a ring's page must be a host buffer of 25,088 bytes or more"));
        };
        let handle = self.handles.get_mut(&ring.handle).ok_or_else(|| unknown("handle", ring.handle))?;
        let file = handle.file.clone();
        // Under a rate limit a read can wait for long, and one in a ring cannot be cancelled by itself.
        if buffer.gpu.is_some() || !file.readable || file.limit.is_some() {
            return Err(invalid(
                "a ring only reads, into host memory and with no rate limit; send transfers instead",
            ));
        }
        handle.in_use += 1;

        let work = Work {
            priority,
            label: Some(file.label.clone()),
            device: Some(None),
            is_ring: true,
            ..Work::default()
        };
        work.tracker.place_on(&file.drive.name);
        let owner = Owner { priority, job: self.caller.job, connection: self.number, limit: None };
        let (ticket, mailbox) = (Ticket::new(id, answers, work.tracker.clone()), file.drive.mailbox.clone());
        mailbox.post(Message::Ring(Box::new(Binding {
            shared: shared.clone(),
            buffer,
            file,
            owner,
            ticket,
        })));
        self.rings.insert(id, OpenRing { work, handle: ring.handle, shared, mailbox });
        self.daemon.events.work_began();
        Ok(())
    }

    pub(super) fn ring_completed(&self, id: u64, completions: &[Completion]) {
        if let Some(ring) = self.rings.get(&id) {
            completions.iter().for_each(|completion| self.record(&ring.work, completion));
        }
    }

    pub(super) fn ring_ended(&mut self, id: u64, completion: Completion) {
        let Some(ring) = self.rings.remove(&id) else { return };
        self.handles.entry(ring.handle).and_modify(|handle| handle.in_use -= 1);
        self.daemon.events.work_ended();
        self.emit(id, event::Kind::Completion(completion));
    }
}
