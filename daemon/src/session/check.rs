//! Checks a transfer from a client against the session's buffers and limits, and turns it into a `Request`.

use gpuferry_gpu::Uuid;
use gpuferry_os::text::printable;
use gpuferry_proto::{self as proto, Copier, Direction, Error, Opening};

use super::state::State;
use super::tables::{Device, Operation, Tables};
use crate::base::{Result, invalid};
use crate::policy::{Extent, LARGEST_OFFSET, route};
use crate::resource::{Buffer, parse_uuid};
use crate::transfer::Request;

/// Reads an enum field. A value from a newer client must not be mistaken for the default.
pub fn known<T: TryFrom<i32>>(value: i32, what: &str) -> Result<T> {
    T::try_from(value).map_err(|_| invalid(format!("{what} {value} is unknown to this daemon; upgrade it")))
}

/// On success, this also fills in the operation's device, length and credits.
pub fn request(
    state: &State,
    transfer: &proto::Transfer,
    opening: Opening,
    operation: &mut Operation,
) -> Result<Request> {
    state.client.check_may_work()?;
    let write = known::<Direction>(transfer.direction, "direction")? == Direction::Write;
    let priority: proto::Priority = known(transfer.priority, "priority")?;
    let tuning = transfer.tuning.unwrap_or_default();
    tuning.check().map_err(invalid)?;
    let max_segments = state.client.context.description.limits.unwrap_or_default().segments;
    if transfer.segments.len() > max_segments as usize {
        let message = format!("a transfer may have at most {max_segments} segments; split it");
        return Err(Error::new(libc::E2BIG, message));
    }
    let credits = proto::credit_cost(transfer.segments.len(), opening);
    if credits > state.credits[priority as usize] {
        let message = format!("this stream's {priority} credits are exhausted; wait for a completion");
        return Err(Error::new(libc::EAGAIN, message));
    }

    let mut request = Request {
        extents: Vec::with_capacity(transfer.segments.len()),
        buffers: Vec::new(),
        gpu: None,
        write: write.then(|| known(transfer.mode, "write mode")).transpose()?,
        on_handle: operation.handle.is_some(),
        skips_directory_sync: transfer.skip_directory_sync,
        route: known(transfer.route, "route")?,
        is_copied_by_client: known::<Copier>(transfer.copy, "copier")? == Copier::Client,
        tuning,
        strict: transfer.strict,
        allow_misaligned: transfer.allow_misaligned,
        cached: transfer.cached && !write && transfer.route() != proto::Route::Gds,
        sharing: known(transfer.sharing, "sharing")?,
        warms: transfer.warm,
        owner: state.client.owner(priority),
    };
    if transfer.warm && (write || !transfer.segments.is_empty()) {
        return Err(invalid("only a read with no segments can warm the cache; leave out one or the other"));
    }
    add_segments(&state.tables, &transfer.segments, &mut request)?;
    if let Some(first) = request.buffers.first() {
        request.gpu = first.gpu.clone();
        operation.device = device(transfer, &request)?;
    }
    operation.len = request.len();
    operation.credits = credits;
    Ok(request)
}

fn add_segments(tables: &Tables, segments: &[proto::Segment], request: &mut Request) -> Result<()> {
    // Consecutive segments usually share a buffer, so it is looked up once for each run of them.
    for run in segments.chunk_by(|a, b| a.buffer == b.buffer) {
        let buffer = tables.buffer(run[0].buffer)?;
        for &proto::Segment { file_offset: file, buffer_offset, length: len, .. } in run {
            if buffer_offset.checked_add(len).is_none_or(|end| end > buffer.len) {
                return Err(invalid(format!(
                    "{len} bytes at offset {buffer_offset} lie outside their buffer of {} bytes; shorten the range or use a larger buffer",
                    buffer.len
                )));
            }
            if file.saturating_add(len) > LARGEST_OFFSET {
                let message = format!("file offset {file} is larger than any file can be");
                return Err(Error::new(libc::EFBIG, message));
            }
            Extent { file, address: buffer.address + buffer_offset, len, buffer: request.buffers.len() }
                .push_onto(&mut request.extents);
        }
        request.buffers.push(buffer.clone());
    }
    Ok(())
}

/// Checks that the buffers are all on one device that suits the transfer, and returns the device to report.
fn device(transfer: &proto::Transfer, request: &Request) -> Result<Device> {
    let serial = |buffer: &Buffer| buffer.gpu.as_ref().map(|gpu| gpu.serial);
    if request.buffers.iter().any(|buffer| serial(buffer) != serial(&request.buffers[0])) {
        return Err(invalid("a transfer's buffers must all be in host memory or all on one GPU; split it"));
    }
    let device = request.gpu.as_ref().map_or(Device::Host, |gpu| Device::Gpu(gpu.name.clone()));
    let (named, actual) = (&transfer.device, device.name());
    if !named.is_empty() && named != actual && !named.parse().is_ok_and(|it: Uuid| it.to_string() == actual) {
        let named = printable(named).to_string();
        let why = format!("its buffers are on {actual}; name that, or none");
        let message = format!("unknown device '{named:.64}' for this transfer: {why}");
        return Err(Error::new(libc::ENODEV, message));
    }
    route::check(request.route, request.gpu.is_some())?;
    match device {
        Device::Gpu(_) if request.is_copied_by_client => {
            Err(invalid("the client's copy goes through host buffers; name those, or let the daemon copy"))
        }
        Device::Host if request.is_copied_by_client && !transfer.copy_device.is_empty() => {
            Ok(Device::Gpu(parse_uuid(&transfer.copy_device)?.to_string().into()))
        }
        device => Ok(device),
    }
}
