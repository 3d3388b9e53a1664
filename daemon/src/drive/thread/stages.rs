//! Taking a chunk through its two stages.
//!
//! A read is storage, then copy; a write is copy, then storage; a chunk in place has no copy. Different
//! chunks are in different stages at once, which is what overlaps I/O with copies.

use std::ptr;

use gpuferry_gpu::CopyKind;
use gpuferry_proto::Error;

use super::{Flight, IoThread};
use crate::{
    base::Result,
    drive::{
        active::Active,
        pool::{PoolKey, Slot},
    },
    engine::{ChunkResult, CopyOrder, CufileCall, Io},
    transfer::{DataPath, Failure, Transfer},
};

/// Host copies pause after this many bytes, to keep the drive's queue fed.
const COPY_BYTES_PER_TURN: u64 = 1 << 20;

impl IoThread {
    pub(super) fn begin_storage(&mut self, tag: usize) {
        let Flight { transfer, chunk, slot, .. } = self.flights[tag];
        let active = &mut self.transfers[transfer];
        active.storage.enter();
        active.show_stage();
        let (DataPath::Gds(_, file), Some(slot @ Slot { pool: PoolKey::Device(_), .. })) =
            (&active.transfer.data_path, slot)
        else {
            return self.submit(tag);
        };
        let pool = self.pools.get_mut(&slot.pool).expect("a slot in use keeps its pool");
        let call = CufileCall {
            file: file.clone(),
            arena: pool.arena_of(slot),
            caller: active.transfer.file.caller.clone(),
            write: active.transfer.rules.write,
            address: slot.address,
            chunk,
            tag,
            results: self.results.clone(),
        };
        pool.call_cufile(call);
    }

    /// Gives the engine what is left of a chunk's I/O.
    fn submit(&mut self, tag: usize) {
        let Flight { transfer, chunk, slot, moved, .. } = self.flights[tag];
        let Active { transfer, personality, .. } = &self.transfers[transfer];
        let (address, registered) = match (chunk.in_place, slot) {
            (Some(extent), _) => (
                extent.address,
                self.registry.covering(&transfer.buffers[extent.buffer], extent.address, chunk.len),
            ),
            (None, Some(slot)) => (slot.address, slot.registered),
            (None, None) => unreachable!("a chunk that is not in place has a slot"),
        };
        let io = Io {
            tag,
            descriptor: transfer.file.descriptor(chunk.direct && transfer.is_aligned(moved)),
            write: transfer.rules.write,
            address: address + moved,
            len: (chunk.len - moved) as u32,
            offset: chunk.file_offset + moved,
            registered,
            personality: *personality,
            copies: !chunk.direct && chunk.len >= COPY_BYTES_PER_TURN / 4,
            at_once: transfer.tuning.single_submit(),
        };
        // SAFETY: the flight, and with it the file, the buffers and the slot, stays until the result.
        unsafe { self.engine.push(io, &transfer.file.caller) };
    }

    pub(super) fn handle_result(&mut self, ChunkResult { tag, bytes, status, copies }: ChunkResult) {
        let flight = &mut self.flights[tag];
        let transfer = &self.transfers[flight.transfer].transfer;
        flight.moved += bytes;
        match status {
            _ if flight.is_copying => {
                self.spare_lists.push(copies);
                self.copy_ended(tag, status)
            }
            // The cuFile engine continues a short call by itself.
            _ if matches!(flight.slot, Some(Slot { pool: PoolKey::Device(_), .. })) => {
                self.storage_ended(tag, status)
            }
            Err(Error { errno: libc::EINTR | libc::EAGAIN, .. }) if !transfer.ticket.is_cancelled() => {
                self.submit(tag)
            }
            Err(_) => self.storage_ended(tag, status),
            Ok(()) => {
                // A direct read stops off its alignment only at the end of the file.
                let at_end = bytes == 0 || (!transfer.rules.write && !transfer.is_aligned(flight.moved));
                if flight.moved >= flight.chunk.needed || at_end {
                    self.storage_ended(tag, Ok(()))
                } else {
                    self.submit(tag)
                }
            }
        }
    }

    fn storage_ended(&mut self, tag: usize, result: Result<()>) {
        let flight = &mut self.flights[tag];
        let active = &mut self.transfers[flight.transfer];
        active.storage.leave();
        let stopped_at = flight.chunk.file_offset + flight.moved;
        flight.failure = match result {
            Err(error) => Some(Failure::Storage(stopped_at, error)),
            Ok(()) if flight.moved >= flight.chunk.needed => None,
            Ok(()) if active.transfer.rules.write => {
                Some(Failure::Storage(stopped_at, Error::new(libc::EIO, "the write made no progress")))
            }
            Ok(()) => Some(Failure::EndOfFile),
        };
        match flight.slot {
            Some(slot) if !active.transfer.rules.write && flight.moved > 0 => self.begin_copy(tag, slot),
            _ => self.land(tag),
        }
    }

    pub(super) fn begin_copy(&mut self, tag: usize, slot: Slot) {
        let flight = &mut self.flights[tag];
        flight.is_copying = true;
        let active = &mut self.transfers[flight.transfer];
        active.copy.enter();
        active.show_stage();
        let transfer = &active.transfer;
        let Some(copier) = transfer.data_path.copier() else { return self.host_copies.push_back(tag) };
        let kind = match (slot.pool, transfer.rules.write) {
            (PoolKey::Device(_), _) => CopyKind::DeviceToDevice,
            (_, true) => CopyKind::DeviceToHost,
            (_, false) => CopyKind::HostToDevice,
        };
        let mut copies = self.spare_lists.pop().unwrap_or_default();
        copies.clear();
        copies.extend(copies_of(flight, transfer));
        let order = CopyOrder { kind, copies, tag, results: self.results.clone() };
        // SAFETY: the flight, and with it the buffers and the slot, stays until the result arrives.
        unsafe { copier.submit(order) };
    }

    pub(super) fn copy_on_host(&mut self) {
        let mut copied = 0;
        while let Some(tag) = self.host_copies.pop_front_if(|_| copied < COPY_BYTES_PER_TURN) {
            let flight = &self.flights[tag];
            for (to, from, len) in copies_of(flight, &self.transfers[flight.transfer].transfer) {
                // SAFETY: one end is this flight's slot, the other a checked range of a buffer that its
                // transfer keeps mapped. A client that writes there meanwhile spoils only its own bytes.
                unsafe { ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, len as usize) };
            }
            copied += flight.chunk.payload;
            self.copy_ended(tag, Ok(()));
        }
    }

    fn copy_ended(&mut self, tag: usize, result: Result<()>) {
        let flight = &mut self.flights[tag];
        let active = &mut self.transfers[flight.transfer];
        flight.is_copying = false;
        active.copy.leave();
        match result {
            Ok(()) if active.transfer.rules.write => {
                active.source_released();
                return self.begin_storage(tag);
            }
            Ok(()) => {}
            Err(error) => (flight.moved, flight.failure) = (0, Some(Failure::Error(error))),
        }
        self.land(tag);
    }

    fn land(&mut self, tag: usize) {
        let Flight { transfer: key, chunk, slot, moved, failure, .. } = self.flights.remove(tag);
        let active = &mut self.transfers[key];
        let done = match failure {
            None => chunk.payload,
            Some(_) => chunk.pieces(&active.transfer.extents, moved).map(|piece| piece.len).sum(),
        };
        active.finished(&chunk, done, failure);
        self.counters.finished(chunk.len, active.transfer.rules.write, done);
        if active.transfer.rules.write && slot.is_none() {
            active.source_released();
        }
        self.scheduler.finished(&active.transfer.owner, chunk.len, self.now);
        if let Some((slot, pool)) = slot.and_then(|slot| Some((slot, self.pools.get_mut(&slot.pool)?))) {
            pool.give_back(slot);
            self.wake_waiters(slot.pool);
        }
        self.review(key);
    }
}

/// A bounced chunk's copies, each as (destination, source, length).
fn copies_of(flight: &Flight, transfer: &Transfer) -> impl Iterator<Item = (u64, u64, u64)> {
    let write = transfer.rules.write;
    let valid = if write { flight.chunk.len } else { flight.moved };
    flight.slot.into_iter().flat_map(move |slot| {
        flight.chunk.pieces(&transfer.extents, valid).map(move |piece| {
            let in_slot = slot.address + piece.slot_offset;
            if write { (in_slot, piece.address, piece.len) } else { (piece.address, in_slot, piece.len) }
        })
    })
}
