//! A session's rings: opening them, and counting the reads that they have done.

use gpuferry_proto::{self as proto, Completion, Error, Priority, event};

use super::{
    resources::unknown,
    state::{OpenRing, Session, Work, known},
};
use crate::{
    base::{Result, invalid},
    dispatch::PlacedFile,
    drive::{RingHandle, SharedRing},
    policy::Owner,
    transfer::Ticket,
};

const MAX_RINGS: usize = 64;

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
        if self.rings.len() >= MAX_RINGS {
            return Err(Error::new(
                libc::EMFILE,
                format!("a stream may have {MAX_RINGS} rings; send transfers instead"),
            ));
        }
        let (priority, sender) = (known::<Priority>(ring.priority, "priority")?, self.sender());
        let buffer = |id| self.buffers.get(&id).cloned().ok_or_else(|| unknown("buffer", id));
        let page = SharedRing::new(buffer(ring.page)?);
        let (Some(shared), buffer) = (page, buffer(ring.buffer)?) else {
            return Err(invalid("a ring's page must be a host buffer of 25,088 bytes or more"));
        };
        let handle = self.handles.get_mut(&ring.handle).ok_or_else(|| unknown("handle", ring.handle))?;
        let PlacedFile { file, drive } = handle.placed.clone();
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
        let owner = Owner { priority, job: self.caller.job, connection: self.number, limit: None };
        let ticket = Ticket::new(id, sender, work.tracker.clone());
        let control = RingHandle::start(drive, shared, buffer, file, owner, ticket);
        self.rings.insert(id, OpenRing { work, handle: ring.handle, control });
        self.context.events.work_began();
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
        self.context.events.work_ended();
        self.emit(id, event::Kind::Completion(completion));
    }
}
