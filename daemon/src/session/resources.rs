//! A session's buffers and handles.

use std::sync::Arc;

use gpuferry_proto::{
    self as proto, Direction, Error, Reply, WriteMode, event, file, register_buffer::Memory,
};

use super::{
    messages::{Message, Sender},
    state::{Handle, Pending, Session, Work, known},
};
use crate::{
    base::{Deferred, Result, invalid},
    dispatch::{Location, PlacedFile},
    drive::Drive,
    resource::{Buffer, Charge, Label, Purpose, Resource, Source},
};

/// Tells the session, by being dropped, that a buffer's memory has been let go.
struct ReleaseNotice(u64, Arc<Sender>);

impl Drop for ReleaseNotice {
    fn drop(&mut self) {
        self.1.send(Message::Released(self.0));
    }
}

pub fn unknown(what: &str, id: u64) -> Error {
    Error::new(libc::EBADF, format!("unknown {what} {id}: it was given back, or never made on this stream"))
}

pub fn permissions(asked: Option<u32>) -> u32 {
    asked.unwrap_or(0o644) & 0o777
}

impl Session {
    /// Starts a command that ends with a reply.
    pub(super) fn begin(&mut self, id: u64, start: impl FnOnce(&mut Self) -> Result<Pending>) {
        match start(self) {
            Ok(pending) => drop(self.pending.insert(id, pending)),
            Err(error) => self.reply(id, Err(error)),
        }
    }

    pub(super) fn reply(&mut self, id: u64, result: Result<Reply>) {
        if self.file_work.remove(&id).is_some() {
            self.context.events.work_ended();
        }
        if let Some(Pending::Flush { handle }) = self.pending.remove(&id) {
            self.handles.entry(handle).and_modify(|handle| handle.in_use -= 1);
        }
        self.emit(
            id,
            event::Kind::Reply(result.unwrap_or_else(|error| Reply { error: Some(error), file: None })),
        );
    }

    /// Shows a command among the unfinished work until its reply.
    fn track(&mut self, id: u64, label: &Arc<Label>, writes: bool, syncing_on: Option<&Drive>) {
        let direction = if writes { Direction::Write } else { Direction::Read };
        let work = Work { direction, label: Some(label.clone()), ..Work::default() };
        if let Some(drive) = syncing_on {
            work.tracker.place_on(&drive.name);
            work.tracker.enter(proto::Stage::Sync);
        }
        self.file_work.insert(id, work);
        self.context.events.work_began();
    }

    pub(super) fn charge(&self, resource: Resource, amount: u64) -> Result<Charge> {
        self.context.ledger.charge(self.caller.peer.uid, resource, amount)
    }

    /// A file may have a direct and a buffered descriptor, and for writing a lock's and a directory's too.
    pub(super) fn charge_descriptors(&self, write: bool) -> Result<Charge> {
        self.charge(Resource::Descriptors, if write { 4 } else { 2 })
    }

    pub(super) fn register(&mut self, id: u64, register: proto::RegisterBuffer) -> Result<Pending> {
        let memory = register.memory.ok_or_else(|| invalid("a buffer needs host or GPU memory"))?;
        let (descriptors, len) = match &memory {
            Memory::Host(host) => (Some(self.side.claim(host.descriptors)?), host.length),
            Memory::Gpu(gpu) => (None, gpu.length),
            Memory::GpuChunks(chunks) => (Some(self.side.claim(chunks.descriptors)?), chunks.length),
        };
        self.check_running()?;
        let mappings = self.charge(Resource::Mappings, descriptors.is_some().into())?;
        let charges =
            [mappings, self.charge(Resource::Buffers, 1)?, self.charge(Resource::RegisteredBytes, len)?];
        // The descriptors stay open while the command waits for a thread.
        let passed =
            self.charge(Resource::Descriptors, descriptors.as_ref().map_or(0, |it| it.len() as u64))?;
        let (gpus, workers, sender) = (self.context.gpus.clone(), self.workers.clone(), self.sender());
        let job = self.caller.job;
        self.workers.spawn(move || {
            let notice = (charges, ReleaseNotice(id, sender.clone()));
            let mut descriptors = descriptors.map(Deferred::into_inner).unwrap_or_default();
            let buffer = match memory {
                Memory::Host(host) => (descriptors.pop())
                    .ok_or_else(|| invalid("the packet for a host buffer carried no memfd"))
                    .and_then(|memfd| Buffer::host(memfd, host.length, &workers, notice)),
                Memory::Gpu(memory) => Buffer::gpu(&memory, &gpus, job, notice),
                Memory::GpuChunks(memory) => Buffer::gpu_chunks(&memory, descriptors, &gpus, job, notice),
            };
            drop(passed);
            sender.send(Message::Registered(id, buffer));
        });
        Ok(Pending::Register)
    }

    pub(super) fn registered(&mut self, id: u64, buffer: Result<Buffer>) {
        let result = buffer.map(|buffer| {
            let is_new = |gpu: &&Arc<_>| !self.gpus.iter().any(|known| Arc::ptr_eq(known, gpu));
            self.gpus.extend(buffer.gpu.as_ref().filter(is_new).cloned());
            self.buffers.insert(id, Arc::new(buffer));
            Reply::default()
        });
        self.reply(id, result);
    }

    pub(super) fn release(&mut self, id: u64, buffer: u64) -> Result<Pending> {
        self.buffers.remove(&buffer).ok_or_else(|| unknown("buffer", buffer))?;
        self.releasing.insert(buffer, id);
        Ok(Pending::Other)
    }

    pub(super) fn released(&mut self, buffer: u64) {
        if let Some(id) = self.releasing.remove(&buffer) {
            self.reply(id, Ok(Reply::default()));
        }
    }

    /// Where a file that is not a handle comes from, and the pool that opens it.
    pub(super) fn locate(&mut self, source: Option<file::Source>) -> Result<Location> {
        let folders = self.context.dispatcher.folders();
        let (source, label, workers) = match source {
            Some(file::Source::Path(proto::FolderPath { folder: name, path })) => {
                let placed = folders.get(&name)?;
                (Source::Folder(placed.folder.clone()), Label { folder: name, path }, &placed.drive.opens)
            }
            Some(file::Source::Passed(proto::PassedFile { descriptors, path })) => {
                let descriptors = self.side.claim(descriptors)?;
                if !self.context.description.accepts_descriptors {
                    return Err(Error::new(
                        libc::EACCES,
                        "this daemon serves only files in its folders; `gpuferry status` lists them",
                    ));
                }
                (Source::Passed(descriptors), Label { folder: String::new(), path }, &self.workers)
            }
            _ => return Err(invalid("a file must be given by its folder and path, or passed")),
        };
        if label.path.len() >= libc::PATH_MAX as usize {
            return Err(Error::new(libc::ENAMETOOLONG, "a path holds at most 4095 bytes"));
        }
        Ok(Location { source, label: Arc::new(label), workers: workers.clone() })
    }

    pub(super) fn open(&mut self, id: u64, open: proto::Open) -> Result<Pending> {
        let Location { source, label, workers } = self.locate(open.file.and_then(|file| file.source))?;
        self.check_running()?;

        let mode = known(open.mode, "write mode")?;
        let write = (known::<Direction>(open.direction, "direction")? == Direction::Write).then_some(mode);
        let charges = [self.charge(Resource::OpenFiles, 1)?, self.charge_descriptors(write.is_some())?];
        let purpose = Purpose {
            write,
            as_handle: true,
            permissions: permissions(open.permissions),
            expected_size: open.expected_size,
            cached: true,
        };
        self.track(id, &label, write.is_some(), None);
        let (dispatcher, sender, caller) =
            (self.context.dispatcher.clone(), self.sender(), self.caller.clone());
        workers
            .spawn(move || sender.send(Message::Opened(id, dispatcher.open(source, label, purpose, caller))));
        Ok(Pending::Open(write.unwrap_or(WriteMode::InPlace), charges))
    }

    pub(super) fn opened(&mut self, id: u64, placed: Result<PlacedFile>) {
        let Some(Pending::Open(mode, _charges)) = self.pending.remove(&id) else { return };
        let result = placed.map(|placed| {
            let reply = Reply { error: None, file: Some(placed.file.state) };
            self.handles.insert(id, Handle { placed, mode, in_use: 0, failed: None, _charges });
            reply
        });
        self.reply(id, result);
    }

    pub(super) fn flush(&mut self, id: u64, handle: u64) -> Result<Pending> {
        // They queue on the file's lock, and each holds one of the drive's threads meanwhile.
        if self
            .pending
            .values()
            .filter(|it| matches!(it, Pending::Flush { handle: other } if *other == handle))
            .count()
            >= 4
        {
            return Err(Error::new(libc::EBUSY, "the handle has four flushes under way; wait for one"));
        }
        let sender = self.sender();
        let open = self.handles.get_mut(&handle).ok_or_else(|| unknown("handle", handle))?;
        open.in_use += 1;
        let placed = open.placed.clone();
        self.track(id, &placed.file.label, true, Some(&placed.drive));
        placed.flush(move |result| sender.send(Message::Done(id, result)));
        Ok(Pending::Flush { handle })
    }

    pub(super) fn close(&mut self, id: u64, close: proto::Close) -> Result<Pending> {
        if self.handles.get(&close.handle).is_some_and(|handle| handle.in_use > 0) {
            return Err(Error::new(
                libc::EBUSY,
                "the handle has transfers in flight; wait for them before closing it",
            ));
        }
        let Handle { placed, mode, failed, .. } =
            self.handles.remove(&close.handle).ok_or_else(|| unknown("handle", close.handle))?;
        let sender = self.sender();
        self.track(id, &placed.file.label, placed.file.writable, Some(&placed.drive));
        placed.close(close.commit.then_some(mode), failed, move |result| {
            sender.send(Message::Done(id, result))
        });
        Ok(Pending::Other)
    }
}
