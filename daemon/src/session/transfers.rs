//! A session's transfers: checking them, charging their credits, and passing on their completions.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering},
};

use gpuferry_gpu::Uuid;
use gpuferry_os::text::printable;
use gpuferry_proto::{
    self as proto, Completion, Copier, Direction, Error, Opening, Priority, WatchResponse, WriteMode, event,
    file,
};

use super::{
    Session, known,
    report::Work,
    resources::{permissions, unknown},
    stopping,
};
use crate::{
    Result,
    buffers::parse_uuid,
    files::{self, Label, Purpose, Source},
    identity::Caller,
    invalid,
    limits::{Charge, Resource},
    plan::{Extent, LARGEST_OFFSET},
    route,
    scheduler::Owner,
    server::Daemon,
    transfer::{Request, Ticket, cancelled},
    workers::Workers,
};

/// What the session keeps of a transfer until it completes.
#[derive(Default)]
pub struct InFlight {
    pub work: Work,
    credits: u32,
    /// For a file that is opened for it.
    descriptors: Option<Charge>,
    handle: Option<u64>,
}

impl InFlight {
    pub fn cancel(&self) {
        self.work.tracker.cancel();
    }
}

/// The files that one batch needs opened, each with the transfers that wait for it.
#[derive(Default)]
pub struct Opens {
    opens: Vec<Open>,
    by_path: HashMap<(String, Vec<u8>, Purpose), usize>,
}

struct Open {
    source: Source,
    label: Arc<Label>,
    purpose: Purpose,
    workers: Workers,
    waiting: Vec<(Request, Ticket)>,
}

impl Opens {
    fn waiting_for(
        &mut self,
        (source, label, workers): (Source, Arc<Label>, Workers),
        purpose: Purpose,
    ) -> &mut Vec<(Request, Ticket)> {
        let mut index = self.opens.len();
        if matches!(source, Source::Folder(_)) && purpose.write != Some(WriteMode::Atomic) {
            index = *self.by_path.entry((label.folder.clone(), label.path.clone(), purpose)).or_insert(index);
        }
        if index == self.opens.len() {
            self.opens.push(Open { source, label, purpose, workers, waiting: Vec::new() });
        }
        &mut self.opens[index].waiting
    }

    pub fn start(self, daemon: &Arc<Daemon>, caller: &Arc<Caller>) {
        for Open { source, label, purpose, workers, waiting } in self.opens {
            let (daemon, caller) = (daemon.clone(), caller.clone());
            let is_urgent = waiting.iter().any(|(request, _)| request.owner.priority == Priority::Urgent);
            workers.queue(is_urgent, move || {
                let wanted = waiting.iter().any(|(_, ticket)| !ticket.is_cancelled());
                let file = if wanted {
                    files::open(source, label, purpose, caller, &daemon.drives)
                } else {
                    Err(cancelled())
                };
                // The last transfer takes this share too, so that its end closes the file.
                for (file, (request, ticket)) in std::iter::repeat_n(file, waiting.len()).zip(waiting) {
                    match file {
                        Ok(file) => request.start(file, ticket),
                        Err(error) => ticket.refuse(error),
                    }
                }
            });
        }
    }
}

/// Where a checked transfer's file is.
enum Target {
    Open(Arc<files::File>),
    Unopened((Source, Arc<Label>, Workers)),
}

impl Session {
    pub(super) fn transfer(&mut self, id: u64, mut transfer: proto::Transfer, opens: &mut Opens) {
        let work = Work { direction: transfer.direction(), priority: transfer.priority(), ..Work::default() };
        let mut record = InFlight { work, ..InFlight::default() };
        let ticket = Ticket::new(id, self.answers(), record.work.tracker.clone());
        let checked = self
            .target(&mut transfer, &mut record)
            .and_then(|target| Ok((target, self.check(&transfer, &mut record)?)));
        self.transfers.insert(id, record);
        self.daemon.events.in_flight.fetch_add(1, Ordering::Relaxed);
        self.daemon.events.work_began();
        match checked {
            Ok((Target::Open(file), request)) => request.start(file, ticket),
            Ok((Target::Unopened(place), request)) => {
                let replaces = request.write == Some(WriteMode::Atomic);
                // Holes stay holes: space is allocated ahead only for as many bytes as are written.
                let expected_size =
                    if replaces { request.extents.iter().map(|extent| extent.len).sum() } else { 0 };
                let purpose = Purpose {
                    write: request.write,
                    as_handle: false,
                    permissions: permissions(transfer.permissions),
                    expected_size,
                    cached: request.cached,
                };
                opens.waiting_for(place, purpose).push((request, ticket));
            }
            Err(error) => ticket.refuse(error),
        }
    }

    fn target(&mut self, transfer: &mut proto::Transfer, record: &mut InFlight) -> Result<Target> {
        let id = match transfer.file.take().and_then(|file| file.source) {
            Some(file::Source::Handle(id)) => id,
            source => {
                let place = self.locate(source)?;
                record.work.label = Some(place.1.clone());
                let writes = record.work.direction == Direction::Write;
                record.descriptors = Some(match place.0 {
                    Source::Folder(_) if !writes && !transfer.cached => self.charge(Resource::Descriptors, 1),
                    _ => self.charge_descriptors(writes),
                }?);
                return Ok(Target::Unopened(place));
            }
        };
        let handle = self.handles.get_mut(&id).ok_or_else(|| unknown("handle", id))?;
        let (file, writes) = (&handle.file, record.work.direction == Direction::Write);
        handle.in_use += 1;
        record.handle = Some(id);
        record.work.label = Some(file.label.clone());
        if !(if writes { file.writable } else { file.readable }) {
            return Err(Error::new(
                libc::EBADF,
                format!("{} was not opened to {}; open it again", file.label, record.work.direction),
            ));
        }
        if writes && transfer.mode() == WriteMode::Atomic {
            return Err(invalid(
                "a write to a handle cannot be atomic by itself; open the handle as atomic, and commit it",
            ));
        }
        Ok(Target::Open(file.clone()))
    }

    fn check(&mut self, transfer: &proto::Transfer, record: &mut InFlight) -> Result<Request> {
        self.check_running()?;
        let write = known::<Direction>(transfer.direction, "direction")? == Direction::Write;
        let priority: Priority = known(transfer.priority, "priority")?;
        let limits = self.daemon.description.limits.unwrap_or_default();
        let tuning = transfer.tuning.unwrap_or_default();
        tuning.check().map_err(invalid)?;
        if transfer.segments.len() > limits.segments as usize {
            return Err(Error::new(
                libc::E2BIG,
                format!("a transfer may have at most {} segments; split it", limits.segments),
            ));
        }
        let opening = match &record.work.label {
            _ if record.handle.is_some() => Opening::Nothing,
            Some(label) if !write && !transfer.cached && !label.folder.is_empty() => Opening::FolderRead,
            _ => Opening::Other,
        };
        let credits = proto::credit_cost(transfer.segments.len(), opening);
        if self.credits_used[priority as usize] + credits > limits.credits {
            return Err(Error::new(
                libc::EAGAIN,
                format!("this stream's {priority} credits are spent; wait for a completion"),
            ));
        }

        let mut request = Request {
            extents: Vec::with_capacity(transfer.segments.len()),
            buffers: Vec::new(),
            gpu: None,
            write: write.then(|| known(transfer.mode, "write mode")).transpose()?,
            on_handle: record.handle.is_some(),
            route: known(transfer.route, "route")?,
            is_copied_by_client: known::<Copier>(transfer.copy, "copier")? == Copier::Client,
            tuning,
            strict: transfer.strict,
            cached: transfer.cached && !write && transfer.route() != proto::Route::Gds,
            owner: Owner { priority, job: self.caller.job, connection: self.number, limit: None },
        };
        self.add_segments(&transfer.segments, &mut request)?;
        if let Some(first) = request.buffers.first() {
            let serial = |buffer: &crate::buffers::Buffer| buffer.gpu.as_ref().map(|gpu| gpu.serial);
            if request.buffers.iter().any(|buffer| serial(buffer) != serial(first)) {
                return Err(invalid(
                    "a transfer's buffers must all be in host memory or all on one GPU; split it",
                ));
            }
            request.gpu = first.gpu.clone();
            let gpu = request.gpu.as_ref().map(|gpu| gpu.name.clone());
            check_device(&transfer.device, gpu.as_deref().unwrap_or(proto::HOST))?;
            route::check(request.route, gpu.is_some())?;
            record.work.device = Some(match gpu {
                Some(_) if request.is_copied_by_client => {
                    return Err(invalid(
                        "the client's copy goes through host buffers; name those, or let the daemon copy",
                    ));
                }
                None if request.is_copied_by_client && !transfer.copy_device.is_empty() => {
                    Some(parse_uuid(&transfer.copy_device)?.to_string().into())
                }
                gpu => gpu,
            });
        }
        self.credits_used[priority as usize] += credits;
        record.credits = credits;
        record.work.len = request.extents.iter().map(|extent| extent.len).sum();
        Ok(request)
    }

    fn add_segments(&self, segments: &[proto::Segment], request: &mut Request) -> Result<()> {
        // Consecutive runs of one buffer are the common case, and need no map.
        for run in segments.chunk_by(|a, b| a.buffer == b.buffer) {
            let buffer = self.buffers.get(&run[0].buffer).ok_or_else(|| unknown("buffer", run[0].buffer))?;
            for &proto::Segment { file_offset, buffer_offset, length, .. } in run {
                if buffer_offset.checked_add(length).is_none_or(|end| end > buffer.len) {
                    return Err(invalid(format!(
                        "{length} bytes at offset {buffer_offset} lie outside their buffer of {} bytes; shorten the range or use a larger buffer",
                        buffer.len
                    )));
                }
                if file_offset.saturating_add(length) > LARGEST_OFFSET {
                    return Err(Error::new(
                        libc::EFBIG,
                        format!("file offset {file_offset} is larger than any file can be"),
                    ));
                }
                Extent {
                    file: file_offset,
                    address: buffer.address + buffer_offset,
                    len: length,
                    buffer: request.buffers.len(),
                }
                .push_onto(&mut request.extents);
            }
            request.buffers.push(buffer.clone());
        }
        Ok(())
    }

    pub(super) fn completed(&mut self, id: u64, mut completion: Completion) {
        // The client did not ask for this cancel, and may send the transfer to the next daemon.
        if let Some(error) = completion
            .error
            .as_mut()
            .filter(|error| error.errno == libc::ECANCELED && self.daemon.stopped.is_cancelled())
        {
            *error = stopping();
        }
        let Some(record) = self.transfers.remove(&id) else { return self.ring_ended(id, completion) };
        self.daemon.events.work_ended();
        self.credits_used[record.work.priority as usize] -= record.credits;
        if let Some(handle) = record.handle.and_then(|handle| self.handles.get_mut(&handle)) {
            handle.in_use -= 1;
            if record.work.direction == Direction::Write && handle.failed.is_none() {
                handle.failed = completion.error.clone();
            }
        }
        if let Some(error) = &completion.error {
            tracing::debug!(pid = self.caller.peer.pid, errno = error.errno, "a transfer failed: {error}");
        }
        self.daemon.events.in_flight.fetch_sub(1, Ordering::Relaxed);
        self.record(&record.work, &completion);
        self.emit(id, event::Kind::Completion(completion));
    }

    /// Counts a completion, and shows it to watchers.
    pub(super) fn record(&self, work: &Work, completion: &Completion) {
        self.daemon.events.record(
            self.caller.peer.uid,
            work.tracker.drive(),
            work.direction,
            completion,
            || {
                let label = work.label.clone().unwrap_or_default();
                WatchResponse {
                    folder: label.folder.clone(),
                    path: label.path.clone(),
                    device: work.device().into(),
                    job: self.job_name().into(),
                    direction: work.direction.into(),
                    priority: work.priority.into(),
                    pid: self.caller.peer.pid,
                    labels: Some(self.labels.clone()),
                    ..WatchResponse::default()
                }
            },
        );
    }
}

fn check_device(named: &str, actual: &str) -> Result<()> {
    if named.is_empty()
        || named == actual
        || named.parse::<Uuid>().is_ok_and(|uuid| uuid.to_string() == actual)
    {
        return Ok(());
    }
    let named = printable(named).to_string();
    Err(Error::new(
        libc::ENODEV,
        format!(
            "unknown device '{named:.64}' for this transfer: its buffers are on {actual}; name that, or none"
        ),
    ))
}
