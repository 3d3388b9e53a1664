//! A session's transfers: checking them, charging their credits, and passing on their completions.

use std::sync::atomic::Ordering;

use gpuferry_gpu::Uuid;
use gpuferry_os::text::printable;
use gpuferry_proto::{
    self as proto, Completion, Copier, Direction, Error, Opening, Priority, WriteMode, event, file,
};

use super::{
    resources::{permissions, unknown},
    state::{InFlight, Session, Work, known, stopping},
};
use crate::{
    base::{Result, invalid},
    dispatch::{Location, Opens, PlacedFile},
    policy::{Extent, LARGEST_OFFSET, Owner, route},
    resource::{Buffer, Purpose, Resource, Source, parse_uuid},
    transfer::{Request, Ticket},
};

/// Where a checked transfer's file is.
enum Target {
    Open(PlacedFile),
    Unopened(Location),
}

impl Session {
    pub(super) fn transfer(&mut self, id: u64, mut transfer: proto::Transfer, opens: &mut Opens) {
        let work = Work { direction: transfer.direction(), priority: transfer.priority(), ..Work::default() };
        let mut record = InFlight { work, ..InFlight::default() };
        let ticket = Ticket::new(id, self.sender(), record.work.tracker.clone());
        let checked = self
            .target(&mut transfer, &mut record)
            .and_then(|target| Ok((target, self.check(&transfer, &mut record)?)));
        self.transfers.insert(id, record);
        self.context.events.in_flight.fetch_add(1, Ordering::Relaxed);
        self.context.events.work_began();
        match checked {
            Ok((Target::Open(file), request)) => self.context.dispatcher.start(request, file, ticket),
            Ok((Target::Unopened(location), request)) => {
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
                opens.add(location, purpose, request, ticket);
            }
            Err(error) => ticket.refuse(error),
        }
    }

    fn target(&mut self, transfer: &mut proto::Transfer, record: &mut InFlight) -> Result<Target> {
        let id = match transfer.file.take().and_then(|file| file.source) {
            Some(file::Source::Handle(id)) => id,
            source => {
                let location = self.locate(source)?;
                record.work.label = Some(location.label.clone());
                let writes = record.work.direction == Direction::Write;
                record.descriptors = Some(match location.source {
                    Source::Folder(_) if !writes && !transfer.cached => self.charge(Resource::Descriptors, 1),
                    _ => self.charge_descriptors(writes),
                }?);
                return Ok(Target::Unopened(location));
            }
        };
        let handle = self.handles.get_mut(&id).ok_or_else(|| unknown("handle", id))?;
        let (file, writes) = (&handle.placed.file, record.work.direction == Direction::Write);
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
        Ok(Target::Open(handle.placed.clone()))
    }

    fn check(&mut self, transfer: &proto::Transfer, record: &mut InFlight) -> Result<Request> {
        self.check_running()?;
        let write = known::<Direction>(transfer.direction, "direction")? == Direction::Write;
        let priority: Priority = known(transfer.priority, "priority")?;
        let limits = self.context.description.limits.unwrap_or_default();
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
            let serial = |buffer: &Buffer| buffer.gpu.as_ref().map(|gpu| gpu.serial);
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
            .filter(|error| error.errno == libc::ECANCELED && self.context.stopped.is_cancelled())
        {
            *error = stopping();
        }
        let Some(record) = self.transfers.remove(&id) else { return self.ring_ended(id, completion) };
        self.context.events.work_ended();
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
        self.context.events.in_flight.fetch_sub(1, Ordering::Relaxed);
        self.record(&record.work, &completion);
        self.emit(id, event::Kind::Completion(completion));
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
