//! The calls that copy and fill.

use crate::{
    In, Out, Outcome,
    codes::{INVALID_VALUE, NOT_SUPPORTED},
    context::current,
    device, export, require,
    stream::{Kind, Stream},
    transfer::{ANY_MEMORY, DEVICE_MEMORY, HOST_MEMORY, Piece, Place, fill, submit},
};

fn on_device(address: u64) -> Place {
    Place::new(DEVICE_MEMORY, address)
}

fn on_host(address: u64) -> Place {
    Place::new(HOST_MEMORY, address)
}

fn copy(to: Place, from: Place, len: usize, stream: usize, wait: bool) -> Outcome {
    submit(vec![Piece::new(to, from, len, 1)?], Stream::get(stream)?, wait)
}

/// The source or the destination of a 2D copy.
#[repr(C)]
struct Side {
    column: usize,
    row: usize,
    memory_type: u32,
    host: u64,
    device: u64,
    array: usize,
    pitch: usize,
}

impl Side {
    fn place(&self, width: usize) -> Outcome<Place> {
        let Self { memory_type, pitch, .. } = *self;
        require(self.column.saturating_add(width) <= pitch && pitch <= i32::MAX as usize, INVALID_VALUE)?;
        let base = if memory_type == HOST_MEMORY { self.host } else { self.device };
        let offset = self.row.saturating_mul(pitch).saturating_add(self.column);
        Ok(Place { memory_type, address: base.checked_add(offset as u64).ok_or(INVALID_VALUE)?, pitch })
    }
}

#[repr(C)]
pub struct Copy2D {
    from: Side,
    to: Side,
    width: usize,
    height: usize,
}

#[repr(C)]
pub struct BatchAttributes {
    source_order: u32,
    location_hints: [u32; 4],
    flags: u32,
}

struct Batch<'a> {
    to: &'a [u64],
    from: &'a [u64],
    sizes: &'a [usize],
    attributes: &'a [BatchAttributes],
    /// The first piece to which each of the attributes applies.
    starts: &'a [usize],
}

impl Batch<'_> {
    fn piece(&self, index: usize) -> Outcome<Piece> {
        const IN_STREAM_ORDER: u32 = 1;
        const DURING_THE_CALL: u32 = 2;
        const AT_ANY_TIME: u32 = 3;
        let attributes = &self.attributes[self.starts.partition_point(|&start| start <= index) - 1];
        require(self.sizes[index] > 0 && attributes.flags <= 1, INVALID_VALUE)?;
        let [to, from] = [self.to, self.from].map(|addresses| Place::new(ANY_MEMORY, addresses[index]));
        let mut piece = Piece::new(to, from, self.sizes[index], 1)?;
        piece.reads_early |= match attributes.source_order {
            IN_STREAM_ORDER => false,
            DURING_THE_CALL => true,
            // Early is the worse time for memory that the stream writes, and late for the host's.
            AT_ANY_TIME => piece.reads_device(),
            _ => return Err(INVALID_VALUE),
        };
        Ok(piece)
    }

    /// Queues all of the pieces or none. `failed` may be null.
    fn submit(&self, failed: Out<usize>, stream: usize) -> Outcome {
        let _ = failed.set(usize::MAX);
        let stream = Stream::get(stream)?;
        require(stream.kind != Kind::Legacy, INVALID_VALUE)?;
        let rising = self.starts.iter().chain([&self.sizes.len()]).is_sorted_by(|one, next| one < next);
        require(self.starts[0] == 0 && rising, INVALID_VALUE)?;
        let pieces =
            (0..self.sizes.len()).map(|index| self.piece(index).inspect_err(|_| _ = failed.set(index)));
        submit(pieces.collect::<Outcome<_>>()?, stream, false)
    }
}

export! { current;
    fn cuMemcpyHtoDAsync_v2(to: u64, from: u64, len: usize, stream: usize) {
        copy(on_device(to), on_host(from), len, stream, false)
    }

    fn cuMemcpyDtoHAsync_v2(to: u64, from: u64, len: usize, stream: usize) {
        copy(on_host(to), on_device(from), len, stream, false)
    }

    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: usize) {
        copy(on_device(to), on_device(from), len, stream, false)
    }

    fn cuMemcpyAsync(to: u64, from: u64, len: usize, stream: usize) {
        copy(Place::new(ANY_MEMORY, to), Place::new(ANY_MEMORY, from), len, stream, false)
    }

    fn cuMemcpyHtoD_v2(to: u64, from: u64, len: usize) {
        copy(on_device(to), on_host(from), len, 0, true)
    }

    fn cuMemcpyDtoH_v2(to: u64, from: u64, len: usize) {
        copy(on_host(to), on_device(from), len, 0, true)
    }

    fn cuMemcpyDtoD_v2(to: u64, from: u64, len: usize) {
        copy(on_device(to), on_device(from), len, 0, false)
    }

    fn cuMemcpy2DAsync_v2(copy: Option<&Copy2D>, stream: usize) {
        let Copy2D { from, to, width, height } = copy.ok_or(INVALID_VALUE)?;
        let piece = Piece::new(to.place(*width)?, from.place(*width)?, *width, *height)?;
        submit(vec![piece], Stream::get(stream)?, false)
    }

    fn cuMemcpyBatchAsync(
        to: In<u64>, from: In<u64>, sizes: In<usize>, count: usize,
        attributes: In<BatchAttributes>, starts: In<usize>, groups: usize, failed: Out<usize>, stream: usize
    ) {
        device::needs_version(12080)?;
        let (to, from, sizes) = (to.slice(count)?, from.slice(count)?, sizes.slice(count)?);
        let (attributes, starts) = (attributes.slice(groups)?, starts.slice(groups)?);
        Batch { to, from, sizes, attributes, starts }.submit(failed, stream)
    }

    fn cuMemcpyBatchAsync_v2(
        to: In<u64>, from: In<u64>, sizes: In<usize>, count: usize,
        attributes: In<BatchAttributes>, starts: In<usize>, groups: usize, stream: usize
    ) {
        device::needs_version(13000)?;
        let (to, from, sizes) = (to.slice(count)?, from.slice(count)?, sizes.slice(count)?);
        let (attributes, starts) = (attributes.slice(groups)?, starts.slice(groups)?);
        Batch { to, from, sizes, attributes, starts }.submit(Out::NOWHERE, stream)
    }

    fn cuMemsetD8Async(address: u64, value: u8, len: usize, stream: usize) {
        fill(address, value, len, Stream::get(stream)?)
    }

    fn cuMemsetD8_v2(address: u64, value: u8, len: usize) {
        fill(address, value, len, Stream::get(0)?)
    }

    // PyTorch 2.6 and 2.7 must find these two before they use expandable segments, which call neither.
    fn cuMemsetD32Async() {
        Err(NOT_SUPPORTED)
    }

    fn cuStreamWriteValue32() {
        Err(NOT_SUPPORTED)
    }
}
