//! Starts the commands of one request. Nothing here blocks: each result comes back later as a `Message`.

use std::sync::{Arc, OnceLock};

use gpuferry_proto::{
    self as proto, Command, Completion, Conditions, Direction, Error, JobTimes, Labels, MOST_COMMANDS,
    Opening, Stage, WriteMode, command, event, file, register_buffer::Memory,
};
use tokio::sync::Semaphore;
use tonic::Status;

use super::check::{self, known};
use super::messages::{Message, Sender};
use super::side::Side;
use super::state::State;
use super::tables::{BufferState, Device, Handle, Kind, Operation};
use crate::base::{Deferred, Result, invalid};
use crate::dispatch::{FileOnDrive, Location, Opens};
use crate::drive::{RingHandle, SharedRing};
use crate::resource::{Buffer, Label, Purpose, Resource, Source};
use crate::transfer::Ticket;

/// The I/O thread polls every ring on each pass, so their number is capped.
const MAX_RINGS: usize = 64;

/// No copy takes a minute, and a total must not overflow.
const MAX_CLIENT_COPY_NS: u64 = 60_000_000_000;

/// Fails if the request breaks the protocol, which ends the stream.
pub fn start(
    state: &mut State,
    side: &mut Side,
    sender: &Arc<Sender>,
    commands: Vec<Command>,
) -> Result<(), Status> {
    if commands.len() > MOST_COMMANDS {
        let message = format!("a request may have at most {MOST_COMMANDS} commands; split it");
        return Err(Status::invalid_argument(message));
    }
    state.follow_job();
    let mut batch = Batch { state, side, sender, opens: Opens::default(), has_cancels: false };
    let result = commands.into_iter().try_for_each(|command| batch.start(command));
    let client = &batch.state.client;
    batch.opens.start(&client.context.dispatcher, &client.caller);
    if batch.has_cancels {
        client.context.dispatcher.drives.notify_cancelled();
    }
    result
}

/// The commands of one request, which share their opens and one notification of the drives.
struct Batch<'a> {
    state: &'a mut State,
    side: &'a mut Side,
    sender: &'a Arc<Sender>,
    opens: Opens,
    has_cancels: bool,
}

/// The file of a transfer that has passed its checks.
enum Target {
    Open(FileOnDrive),
    Unopened(Location, Conditions),
}

/// Dropped together with a buffer's mapping or import, to tell the session that the memory is released.
struct ReleaseNotice(u64, Arc<Sender>);

impl Drop for ReleaseNotice {
    fn drop(&mut self) {
        self.1.send(Message::Released(self.0));
    }
}

impl Batch<'_> {
    fn start(&mut self, Command { id, kind }: Command) -> Result<(), Status> {
        let operations = self.state.tables.operations();
        let is_ring = matches!(kind, Some(command::Kind::Ring(_)));
        let started = match kind {
            Some(command::Kind::Labels(Labels { job, rank })) => {
                let cut = |label: String| label.chars().take(128).collect();
                let client = &mut self.state.client;
                client.labels = Labels { job: cut(job), rank: cut(rank) };
                client.job.set_label(&client.caller, &client.labels.job);
                return Ok(());
            }
            Some(command::Kind::Cancel(cancel)) => {
                self.has_cancels |= operations.get(&cancel.transfer).is_some_and(Operation::cancel);
                return Ok(());
            }
            Some(command::Kind::WakeRing(ring)) => {
                operations.get(&ring).and_then(Operation::ring).map(RingHandle::wake);
                return Ok(());
            }
            _ if self.state.tables.is_in_use(id) => {
                let message = format!("the id {id} is in use; give each command a new one");
                return Err(Status::invalid_argument(message));
            }
            Some(command::Kind::Transfer(transfer)) => Ok(self.transfer(id, transfer)),
            Some(command::Kind::Ring(ring)) => self.ring(id, ring),
            Some(command::Kind::RegisterBuffer(register)) => self.register(id, register),
            Some(command::Kind::ReleaseBuffer(release)) => self.release(id, release.buffer),
            Some(command::Kind::Open(open)) => self.open(id, open),
            Some(command::Kind::Flush(flush)) => self.flush(id, flush.handle),
            Some(command::Kind::Close(close)) => self.close(id, close),
            None => Err(invalid("the command is empty, or newer than this daemon")),
        };
        match started {
            Ok(operation) => self.state.begin(id, operation),
            Err(error) if is_ring => {
                let refusal = Completion { error: Some(error), ..Completion::default() };
                self.state.outbox.push(id, event::Kind::Completion(refusal));
            }
            Err(error) => self.state.outbox.reply(id, Err(error)),
        }
        Ok(())
    }

    /// A transfer that is refused completes through its ticket too, so that it is counted like any other.
    fn transfer(&mut self, id: u64, mut transfer: proto::Transfer) -> Operation {
        if transfer.client_copy_ns > 0 {
            let copy_ns = transfer.client_copy_ns.min(MAX_CLIENT_COPY_NS);
            self.state.client.job.account.add_times(JobTimes { copy_ns, ..JobTimes::default() });
        }
        let (direction, priority) = (transfer.direction(), transfer.priority());
        let mut operation = Operation { direction, priority, ..Operation::default() };
        let ticket = Ticket::new(id, self.sender.clone(), operation.tracker.clone());
        let checked = self.target(&mut transfer, &mut operation).and_then(|(target, opening)| {
            Ok((target, check::request(self.state, &transfer, opening, &mut operation)?))
        });
        let dispatcher = &self.state.client.context.dispatcher;
        match checked {
            Ok((Target::Open(file), request)) => dispatcher.start(request, file, ticket),
            Ok((Target::Unopened(location, conditions), request)) => {
                // Space is preallocated only for the bytes written, so that holes stay holes.
                let expected_size = if request.write == Some(WriteMode::Atomic) { operation.len } else { 0 };
                let (write, cached, permissions) =
                    (request.write, request.cached, permissions(transfer.permissions));
                let purpose =
                    Purpose { write, as_handle: false, permissions, expected_size, cached, conditions };
                // The transfer continues in `Opens::start`, after the batch's last command.
                self.opens.add(location, purpose, request, ticket);
            }
            Err(error) => ticket.refuse(error),
        }
        operation
    }

    /// Finds a transfer's file, and records in `operation` the handle or the descriptors that it holds.
    fn target(
        &mut self,
        transfer: &mut proto::Transfer,
        operation: &mut Operation,
    ) -> Result<(Target, Opening)> {
        let writes = operation.direction == Direction::Write;
        let source = transfer.file.take().and_then(|file| file.source);
        let Some(file::Source::Handle(id)) = source else {
            let (location, conditions) = self.locate(source)?;
            operation.label = Some(location.label.clone());
            let (descriptors, opening) = match location.source {
                Source::Folder(_) if !writes && !transfer.cached => (1, Opening::FolderRead),
                _ => (descriptors_of_file(writes), Opening::Other),
            };
            operation.descriptors = Some(self.state.client.charge(Resource::Descriptors, descriptors)?);
            return Ok((Target::Unopened(location, conditions), opening));
        };
        let handle = operation.handle.insert(self.state.tables.handle(id)?.clone());
        let file = &handle.opened.file;
        operation.label = Some(file.label.clone());
        if !(if writes { file.writable } else { file.readable }) {
            let message = format!("{} was not opened to {}; open it again", file.label, operation.direction);
            return Err(Error::new(libc::EBADF, message));
        }
        if writes && transfer.mode() == WriteMode::Atomic {
            return Err(invalid(
                "a write to a handle cannot be atomic by itself; open the handle as atomic, and commit it",
            ));
        }
        Ok((Target::Open(handle.opened.clone()), Opening::Nothing))
    }

    /// Resolves a file that is not a handle to its source and the thread pool that will open it.
    fn locate(&mut self, source: Option<file::Source>) -> Result<(Location, Conditions)> {
        self.state.begin_work();
        let (source, conditions) = match source {
            Some(file::Source::Conditional(it)) => {
                (it.source.map(Into::into), it.conditions.unwrap_or_default())
            }
            plain => (plain, Conditions::default()),
        };
        let context = &self.state.client.context;
        let folders = context.dispatcher.folders();
        let (source, label, workers) = match source {
            Some(file::Source::Path(proto::FolderPath { folder: name, path })) => {
                let served = folders.get(&name)?;
                (Source::Folder(served.folder.clone()), Label { folder: name, path }, &served.drive.opens)
            }
            Some(file::Source::Passed(proto::PassedFile { descriptors, path })) => {
                let descriptors = self.side.claim(descriptors)?;
                if !context.description.accepts_descriptors {
                    let message =
                        "this daemon serves only files in its folders; `gpuferry status` lists them";
                    return Err(Error::new(libc::EACCES, message));
                }
                (Source::Passed(descriptors), Label { folder: String::new(), path }, &self.side.workers)
            }
            _ => return Err(invalid("a file must be given by its folder and path, or passed")),
        };
        if label.path.len() >= libc::PATH_MAX as usize {
            return Err(Error::new(libc::ENAMETOOLONG, "a path may have at most 4095 bytes"));
        }
        Ok((Location { source, label: Arc::new(label), workers: workers.clone() }, conditions))
    }

    fn ring(&mut self, id: u64, ring: proto::Ring) -> Result<Operation> {
        let State { client, tables, .. } = &*self.state;
        client.check_may_work()?;
        if tables.rings() >= MAX_RINGS {
            let message = format!("a stream may have {MAX_RINGS} rings; send transfers instead");
            return Err(Error::new(libc::EMFILE, message));
        }
        let priority = known(ring.priority, "priority")?;
        let (page, buffer) = (tables.buffer(ring.page)?.clone(), tables.buffer(ring.buffer)?.clone());
        let page = SharedRing::new(page)
            .ok_or_else(|| invalid("a ring's page must be a host buffer of 25,088 bytes or more"))?;
        let handle = tables.handle(ring.handle)?;
        let FileOnDrive { file, drive } = handle.opened.clone();
        // A rate limit can delay a read for a long time, and a single read in a ring cannot be cancelled.
        let is_limited = file.limit.is_some() || client.job.is_limited;
        if buffer.gpu.is_some() || !file.readable || is_limited || file.in_cache.is_some() {
            return Err(invalid(
                "a ring only reads, into host memory, with no rate limit and no cache; send transfers instead",
            ));
        }
        let (label, handle) = (Some(file.label.clone()), Some(handle.clone()));
        let operation = Operation { priority, label, handle, device: Device::Host, ..Operation::default() };
        let ticket = Ticket::new(id, self.sender.clone(), operation.tracker.clone());
        let ring = RingHandle::start(drive, page, buffer, file, client.owner(priority), ticket);
        Ok(Operation { kind: Kind::Ring(ring), ..operation })
    }

    fn register(&mut self, id: u64, register: proto::RegisterBuffer) -> Result<Operation> {
        let memory = register.memory.ok_or_else(|| invalid("a buffer needs host or GPU memory"))?;
        let (descriptors, len) = match &memory {
            Memory::Host(host) => (Some(self.side.claim(host.descriptors)?), host.length),
            Memory::Gpu(gpu) => (None, gpu.length),
            Memory::GpuChunks(chunks) => (Some(self.side.claim(chunks.descriptors)?), chunks.length),
        };
        let client = &self.state.client;
        client.context.check_running()?;
        let charges = [
            client.charge(Resource::Mappings, descriptors.is_some().into())?,
            client.charge(Resource::Buffers, 1)?,
            client.charge(Resource::RegisteredBytes, len)?,
        ];
        // The descriptors stay open while the command waits for a thread.
        let passed =
            client.charge(Resource::Descriptors, descriptors.as_ref().map_or(0, |it| it.len() as u64))?;
        let (context, job) = (client.context.clone(), client.caller.job.container);
        let (workers, sender) = (self.side.workers.clone(), self.sender.clone());
        self.side.workers.spawn(move || {
            let notice = (charges, ReleaseNotice(id, sender.clone()));
            let descriptors = descriptors.map(Deferred::into_inner).unwrap_or_default();
            let buffer =
                Buffer::register(memory, descriptors, &context.gpus, job, &workers, Box::new(notice));
            drop(passed);
            sender
                .send(buffer.map_or_else(|it| Message::Done(id, Err(it)), |it| Message::Registered(id, it)));
        });
        Ok(Operation { kind: Kind::RegisterOrRelease, ..Operation::default() })
    }

    fn release(&mut self, id: u64, buffer: u64) -> Result<Operation> {
        self.state.tables.buffer(buffer)?;
        self.state.tables.buffers.insert(buffer, BufferState::Releasing(id));
        Ok(Operation { kind: Kind::RegisterOrRelease, ..Operation::default() })
    }

    fn open(&mut self, id: u64, open: proto::Open) -> Result<Operation> {
        let (Location { source, label, workers }, conditions) =
            self.locate(open.file.and_then(|file| file.source))?;
        let client = &self.state.client;
        client.check_may_work()?;
        let mode = known(open.mode, "write mode")?;
        let write = (known::<Direction>(open.direction, "direction")? == Direction::Write).then_some(mode);
        let descriptors = descriptors_of_file(write.is_some());
        let _charges =
            [client.charge(Resource::OpenFiles, 1)?, client.charge(Resource::Descriptors, descriptors)?];
        let (permissions, expected_size) = (permissions(open.permissions), open.expected_size);
        let purpose =
            Purpose { write, as_handle: true, permissions, expected_size, cached: true, conditions };
        let operation = on_file(Kind::OpenOrClose, &label, write.is_some());
        let (context, caller, sender) = (client.context.clone(), client.caller.clone(), self.sender.clone());
        workers.spawn(move || {
            let (mode, flushes) = (write.unwrap_or(WriteMode::InPlace), Arc::new(Semaphore::new(4)));
            let handle = |opened| Handle { opened, mode, failed: OnceLock::new(), flushes, _charges };
            let opened = context.dispatcher.open(source, label, purpose, caller).map(handle);
            sender.send(opened.map_or_else(|it| Message::Done(id, Err(it)), |it| Message::Opened(id, it)));
        });
        Ok(operation)
    }

    fn flush(&mut self, id: u64, handle: u64) -> Result<Operation> {
        let (handle, sender) = (self.state.tables.handle(handle)?, self.sender.clone());
        let busy = |_| Error::new(libc::EBUSY, "the handle has four flushes in flight; wait for one");
        let kind = Kind::Flush { _permit: handle.flushes.clone().try_acquire_owned().map_err(busy)? };
        handle.opened.flush(move |result| sender.send(Message::Done(id, result)));
        Ok(Operation { handle: Some(handle.clone()), ..syncing(kind, &handle.opened, true) })
    }

    fn close(&mut self, id: u64, close: proto::Close) -> Result<Operation> {
        let Handle { opened, mode, failed, .. } = self.state.tables.take_handle(close.handle)?;
        let cancelled = self.state.client.job.cancelled.clone().filter(|_| mode == WriteMode::Atomic);
        let (operation, sender) =
            (syncing(Kind::OpenOrClose, &opened, opened.file.writable), self.sender.clone());
        let done = move |result| sender.send(Message::Done(id, result));
        opened.close(close.commit.then_some(mode), failed.into_inner().or(cancelled), done);
        Ok(operation)
    }
}

fn on_file(kind: Kind, label: &Arc<Label>, writes: bool) -> Operation {
    let direction = if writes { Direction::Write } else { Direction::Read };
    Operation { kind, direction, label: Some(label.clone()), ..Operation::default() }
}

/// A flush or a close, which is reported as being in the sync stage on its file's drive.
fn syncing(kind: Kind, opened: &FileOnDrive, writes: bool) -> Operation {
    let operation = on_file(kind, &opened.file.label, writes);
    operation.tracker.set_drive(&opened.drive.name);
    operation.tracker.enter(Stage::Sync);
    operation
}

/// A file may have a direct and a buffered descriptor. Writing adds one for a lock and one for the directory.
fn descriptors_of_file(writes: bool) -> u64 {
    if writes { 4 } else { 2 }
}

fn permissions(asked: Option<u32>) -> u32 {
    asked.unwrap_or(0o644) & 0o777
}
