//! Checks the caller's transfers, and turns them into the client's.

use std::ffi::c_char;

use gpuferry_client::{self as client, Device, FileRef, Handle as File, Slice, WriteMode};

use crate::abi::{self, ALL_STREAMS};
use crate::arguments::{self, Versioned};
use crate::buffer::Buffer;
use crate::error::{Result, invalid};
use crate::handle::{self, Handle};

#[repr(C)]
#[derive(Default)]
pub struct Segment {
    pub buffer: *const Handle<Buffer>,
    pub buffer_offset: u64,
    pub file_offset: u64,
    pub length: u64,
}

#[repr(C)]
#[derive(Default)]
pub struct Transfer {
    pub struct_size: usize,
    pub file: *const Handle<File>,
    pub path: *const c_char,
    pub segments: *const Segment,
    pub segment_count: usize,
    pub direction: u32,
    pub mode: u32,
    pub priority: u32,
    pub permissions: u32,
}

// SAFETY: it holds only numbers and raw pointers, and a test finds any padding.
unsafe impl Versioned for Transfer {
    const NAME: &str = "gpuferry_transfer";
}

/// Reads an array whose elements are as far apart as the first one's size says.
///
/// # Safety
/// The array and all that it points to are valid during the call. `stream` is a default stream, `ALL_STREAMS`,
/// or a stream that lives until the transfers have been submitted.
pub unsafe fn read_all(start: *const Transfer, count: usize, stream: usize) -> Result<Vec<client::Transfer>> {
    arguments::check_array("transfers", start, count, size_of::<Transfer>())?;
    let (mut transfers, mut stride, mut uses_gpu) = (Vec::with_capacity(count.min(1024)), 0, false);
    for index in 0..count {
        let element = start.wrapping_byte_add(index * stride);
        let mut read = || {
            // SAFETY: as the caller promised.
            let size = unsafe { arguments::size(element) }?;
            if index > 0 && size != stride {
                return Err(invalid!("struct_size is {size} and the first is {stride}; make them all equal"));
            }
            stride = size;
            // SAFETY: as the caller promised.
            unsafe { arguments::read(element)?.convert(stream, &mut uses_gpu) }
        };
        transfers.push(read().map_err(|error| error.at("transfer", index))?);
    }
    // Ignoring the stream could write pinned memory to a file before the stream's copy has filled it.
    if count > 0 && !uses_gpu && !matches!(stream, 0 | ALL_STREAMS) {
        let remedy = "wait for the stream's copies to or from host memory yourself, and pass NULL";
        return Err(invalid!("a stream orders only GPU memory, and the batch has none; {remedy}"));
    }
    Ok(transfers)
}

impl Transfer {
    /// # Safety
    /// The same as for [`read_all`].
    unsafe fn convert(&self, stream: usize, uses_gpu: &mut bool) -> Result<client::Transfer> {
        let direction = abi::direction(self.direction)?;
        let mode = abi::mode(self.mode, direction)?;
        // SAFETY: as the caller promised.
        let file = unsafe { self.file(mode) }?;
        let mut transfer =
            client::Transfer::new(direction, file).mode(mode).priority(abi::priority(self.priority)?);
        match self.permissions {
            0 => {}
            bits @ ..=0o777 => transfer = transfer.permissions(bits),
            bits => return Err(invalid!("permissions is 0{bits:o}; set only bits of 0777")),
        }
        arguments::check_array("segments", self.segments, self.segment_count, size_of::<Segment>())?;
        let mut is_on_gpu = false;
        for index in 0..self.segment_count {
            // SAFETY: as the caller promised.
            let segment = unsafe { self.segments.add(index).read_unaligned() };
            // SAFETY: as the caller promised.
            let (slice, device) = unsafe { segment.slice() }.map_err(|error| error.at("segment", index))?;
            transfer = transfer.segment(segment.file_offset, slice);
            is_on_gpu |= device != Device::Host;
        }
        *uses_gpu |= is_on_gpu;
        // SAFETY: as the caller promised.
        Ok(if is_on_gpu && stream != ALL_STREAMS {
            unsafe { transfer.after_stream(stream) }
        } else {
            transfer
        })
    }

    /// # Safety
    /// The file and the path are each NULL or valid during the call.
    unsafe fn file(&self, mode: WriteMode) -> Result<FileRef> {
        // SAFETY: as the caller promised.
        match (unsafe { arguments::string(self.path) }, self.file.is_null()) {
            (Some(path), true) => Ok(path.into()),
            (Some(_), false) => Err(invalid!("both file and path are set; set only one")),
            (None, true) => Err(invalid!("both file and path are NULL; set one")),
            (None, false) if mode == WriteMode::Atomic => {
                Err(invalid!("a write to an open file cannot be atomic; open it as atomic, and commit it"))
            }
            // SAFETY: as the caller promised.
            (None, false) => Ok(unsafe { handle::borrow("file", self.file) }?.into()),
        }
    }
}

impl Segment {
    /// # Safety
    /// The buffer is NULL or valid during the call.
    unsafe fn slice(&self) -> Result<(Slice, Device)> {
        // SAFETY: as the caller promised.
        let buffer = &unsafe { handle::borrow("buffer", self.buffer) }?.memory;
        let (offset, length, size) = (self.buffer_offset, self.length, buffer.len());
        if offset.checked_add(length).is_none_or(|end| end > size as u64) {
            return Err(invalid!(
                "{length} bytes at buffer_offset {offset} end outside the buffer of {size} bytes; shorten the range"
            ));
        }
        Ok((buffer.slice(offset as usize, length as usize), buffer.device()))
    }
}
