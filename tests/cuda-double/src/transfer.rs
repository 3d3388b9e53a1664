//! The two ends of a copy, and how its bytes are queued and moved.

use std::{
    collections::BTreeMap,
    ptr,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use crate::{
    Outcome, addresses, capture, clock,
    codes::INVALID_VALUE,
    context::current,
    log::log,
    mapping::{READ, READ_WRITE},
    memory::{self, Allocation, Kind},
    pin::{self, Pin},
    require,
    settings::SETTINGS,
    stream::Stream,
    timeline::{Action, Direction, Mark},
    violation,
};

pub const HOST_MEMORY: u32 = 1;
pub const DEVICE_MEMORY: u32 = 2;
/// The address says which of the two it is.
pub const ANY_MEMORY: u32 = 4;

/// What a call costs its copy engine, beyond its bytes.
const SETUP: Duration = Duration::from_micros(1);

/// One end of a copy, as the caller names it.
#[derive(Clone, Copy)]
pub struct Place {
    pub memory_type: u32,
    pub address: u64,
    /// The distance between rows.
    pub pitch: usize,
}

impl Place {
    pub fn new(memory_type: u32, address: u64) -> Self {
        Self { memory_type, address, pitch: 0 }
    }
}

/// What keeps an end's bytes until the copy has landed.
enum Memory {
    Device(Vec<Arc<Allocation>>),
    Pinned(Arc<Pin>),
    /// Valid only until the call returns.
    Pageable,
    Snapshot(Vec<u8>),
}

struct End {
    memory: Memory,
    address: u64,
    pitch: usize,
}

impl End {
    fn new(place: Place, width: usize, height: usize, access: u32) -> Outcome<Self> {
        let Place { memory_type, address, pitch } = place;
        let span = pitch.checked_mul(height.saturating_sub(1)).and_then(|rows| rows.checked_add(width));
        let (span, on_device) = (span.ok_or(INVALID_VALUE)?, memory::find(address, 1).is_some());
        let actual_type = if on_device { DEVICE_MEMORY } else { HOST_MEMORY };
        require(address != 0 && [ANY_MEMORY, actual_type].contains(&memory_type), INVALID_VALUE)?;
        let memory = if on_device {
            let (gpu, found) = (current()?, memory::find_adjacent(address, span).ok_or(INVALID_VALUE)?);
            let is_allowed = |allocation: &Arc<Allocation>| match &allocation.kind {
                Kind::Mapped(mapping) => mapping.allows(gpu, access),
                _ => allocation.gpu == gpu,
            };
            require(found.iter().all(is_allowed), INVALID_VALUE)?;
            Memory::Device(found)
        } else if pin::find(address as usize, 1).is_some() {
            Memory::Pinned(pin::find(address as usize, span).ok_or(INVALID_VALUE)?)
        } else {
            // A device address that is freed or not mapped is not the host's either.
            require(!addresses::contains(address), INVALID_VALUE)?;
            Memory::Pageable
        };
        Ok(Self { memory, address, pitch })
    }

    fn is_on_device(&self) -> bool {
        matches!(self.memory, Memory::Device(_))
    }

    fn is_pageable(&self) -> bool {
        matches!(self.memory, Memory::Pageable)
    }

    /// Where a byte is kept, and at most how many bytes follow it there.
    fn locate(&self, row: usize, column: usize) -> (*mut u8, usize) {
        let offset = row * self.pitch + column;
        let address = self.address + offset as u64;
        match &self.memory {
            Memory::Device(allocations) => {
                let allocation = &allocations[allocations.partition_point(|it| it.end() <= address)];
                if allocation.gone.load(Ordering::SeqCst) {
                    violation("device memory was closed or unmapped under a queued copy");
                }
                (allocation.byte(address) as _, (allocation.end() - address) as usize)
            }
            Memory::Pinned(pin) => {
                pin.check_still_registered("copy");
                (address as _, usize::MAX)
            }
            Memory::Pageable => (address as _, usize::MAX),
            Memory::Snapshot(bytes) => (bytes.as_ptr().cast_mut().wrapping_add(offset), usize::MAX),
        }
    }

    /// Calls `visit` with the column, place and length of each contiguous part of a row.
    fn each_part(&self, row: usize, width: usize, mut visit: impl FnMut(usize, *mut u8, usize)) {
        let mut column = 0;
        while column < width {
            let (bytes, available) = self.locate(row, column);
            let len = available.min(width - column);
            visit(column, bytes, len);
            column += len;
        }
    }
}

/// A rectangle of bytes to copy. A plain copy has one row.
pub struct Piece {
    to: End,
    from: End,
    width: usize,
    height: usize,
    direction: Direction,
    /// Whether the source is read during the call, out of the stream's order.
    pub reads_early: bool,
}

impl Piece {
    pub fn new(to: Place, from: Place, width: usize, height: usize) -> Outcome<Self> {
        let (to, from) = (End::new(to, width, height, READ_WRITE)?, End::new(from, width, height, READ)?);
        let direction = match (from.is_on_device(), to.is_on_device()) {
            (false, true) => Direction::ToDevice,
            (true, false) => Direction::ToHost,
            _ => Direction::Within,
        };
        Ok(Self { reads_early: from.is_pageable(), to, from, width, height, direction })
    }

    pub fn reads_device(&self) -> bool {
        self.from.is_on_device()
    }

    fn len(&self) -> usize {
        self.width * self.height
    }

    fn read_source_now(&mut self) {
        let mut snapshot = Vec::with_capacity(self.len());
        for row in 0..self.height {
            self.from.each_part(row, self.width, |_, bytes, len| {
                // SAFETY: the end holds its memory, or the caller keeps it valid during the call.
                snapshot.extend_from_slice(unsafe { std::slice::from_raw_parts(bytes, len) });
            });
        }
        self.from = End { memory: Memory::Snapshot(snapshot), address: 0, pitch: self.width };
    }

    fn land(&self) {
        for row in 0..self.height {
            let mut column = 0;
            while column < self.width {
                let ((to, room), (from, available)) =
                    (self.to.locate(row, column), self.from.locate(row, column));
                let len = room.min(available).min(self.width - column);
                // SAFETY: each end holds its memory, or is a pageable destination whose caller is waiting.
                unsafe { ptr::copy(from, to, len) };
                column += len;
            }
        }
        let corrupted = match self.direction {
            Direction::ToDevice => SETTINGS.corrupt == "h2d",
            Direction::ToHost => SETTINGS.corrupt == "d2h",
            Direction::Within => false,
        };
        if corrupted && self.len() > 0 {
            let (byte, _) = self.to.locate(self.height / 2, self.width / 2);
            // SAFETY: this byte was written just above.
            unsafe { *byte = corrupt(*byte) };
        }
    }
}

/// A wrong value for a byte. Unlike inverting it, doing this twice does not restore it.
pub fn corrupt(byte: u8) -> u8 {
    byte.wrapping_add(1)
}

fn cost(len: usize) -> Duration {
    SETUP + clock::time_for(len, SETTINGS.copy_per_mib)
}

/// Whether work for a stream is to be run, not captured.
fn will_run(stream: Stream) -> Outcome<bool> {
    if capture::of(stream)?.is_some() { Ok(false) } else { capture::unsafe_call().map(|()| true) }
}

/// Queues the pieces of one call. They land last first, because a batch promises no order.
///
/// As with the driver, a pageable source is read before the call returns but lands later, and a pageable
/// destination makes the call wait.
pub fn submit(pieces: Vec<Piece>, stream: Stream, wait: bool) -> Outcome {
    if !will_run(stream)? {
        return Ok(());
    }
    if !wait && pieces.iter().any(|piece| piece.to.is_pageable() || piece.from.is_pageable()) {
        log("pageable-copy", stream.gpu);
    }
    let wait = wait || pieces.iter().any(|piece| piece.to.is_pageable());
    let mut by_direction = BTreeMap::<_, Vec<_>>::new();
    for mut piece in pieces {
        if piece.reads_early {
            piece.read_source_now();
        }
        by_direction.entry(piece.direction).or_default().push(piece);
    }
    for (direction, pieces) in by_direction {
        let cost = cost(pieces.iter().map(Piece::len).sum());
        stream.push(Action::Copy(
            direction,
            cost,
            Box::new(move || pieces.iter().rev().for_each(Piece::land)),
        ));
    }
    if wait {
        stream.end().iter().for_each(Mark::wait);
    }
    Ok(())
}

/// A fill does not wait for the GPU, even in its plain form.
pub fn fill(address: u64, value: u8, len: usize, stream: Stream) -> Outcome {
    let to = End::new(Place::new(DEVICE_MEMORY, address), len, 1, READ_WRITE)?;
    // SAFETY: `to` holds its memory, and each part is inside it.
    let land = move || to.each_part(0, len, |_, bytes, len| unsafe { bytes.write_bytes(value, len) });
    if will_run(stream)? {
        stream.push(Action::Copy(Direction::Within, cost(len), Box::new(land)));
    }
    Ok(())
}
