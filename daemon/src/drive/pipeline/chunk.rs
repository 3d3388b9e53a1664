//! A chunk in flight, and its stages.

use gpuferry_proto::Priority;

use super::pool::Slot;
use crate::policy::{Chunk, Extent};
use crate::transfer::Failure;

/// The operation that a chunk is waiting for. A chunk without a slot has no copy. Different chunks
/// are in different stages at the same time, which is how file I/O overlaps with copies.
pub enum Stage {
    /// A write first copies the client's bytes into its slot.
    CopyToSlot,
    FileIo,
    /// A read of a cached block compares its bytes with their checksums before they count as done.
    Check,
    /// A read ends by copying its slot to the client. If its file I/O stopped early, this holds the reason.
    CopyFromSlot(Option<Failure>),
}

pub struct InFlightChunk {
    /// The key of its transfer in the pipeline.
    pub transfer: usize,
    pub chunk: Chunk,
    /// The priority at which it was issued. Its transfer's may have changed since.
    pub priority: Priority,
    /// `None` if the file I/O uses the client's memory directly.
    pub slot: Option<Slot>,
    pub stage: Stage,
    /// The bytes of file I/O done so far.
    pub moved: u64,
}

impl InFlightChunk {
    /// The copies of the current stage, each as (destination, source, length).
    pub fn copies(&self, extents: &[Extent]) -> impl Iterator<Item = (u64, u64, u64)> {
        let to_slot = matches!(self.stage, Stage::CopyToSlot);
        let valid = if to_slot { self.chunk.len } else { self.moved };
        self.slot.into_iter().flat_map(move |slot| {
            self.chunk.pieces(extents, valid).map(move |piece| {
                let (slot, client) = (slot.address + piece.slot_offset, piece.address);
                if to_slot { (slot, client, piece.len) } else { (client, slot, piece.len) }
            })
        })
    }
}
