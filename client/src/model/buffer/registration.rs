//! A buffer's record of the daemons that it is registered with.

use std::{
    ops::Range,
    sync::{Arc, Weak},
};

use gpuferry_gpu::Chunk;
use parking_lot::Mutex;
use tokio::sync::{Notify, OnceCell};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};

use super::Storage;
use crate::model::{Lease, Release, Resource};
use crate::proto;

/// A buffer that one daemon holds. Dropping this unregisters it.
pub(crate) struct Registration {
    /// The daemon's buffers that make it up, in order, each with the offset at which it ends.
    parts: Vec<(Lease, u64)>,
    memory: Arc<Retained>,
    /// Cancelled once the daemon has unregistered every part.
    unregistered: CancellationToken,
}

/// What must live until the daemon has unregistered a buffer: GPU memory must not be freed while imported.
struct Retained {
    /// The exported chunks, for GPU memory that is mapped in chunks.
    chunks: Option<Arc<[Chunk]>>,
    storage: Arc<Storage>,
    _signal: DropGuard,
}

impl Registration {
    pub fn new(storage: &Arc<Storage>, chunks: Option<Arc<[Chunk]>>) -> Self {
        let unregistered = CancellationToken::new();
        let memory =
            Retained { chunks, storage: storage.clone(), _signal: unregistered.clone().drop_guard() };
        Self { parts: Vec::new(), memory: memory.into(), unregistered }
    }

    /// What the lease of each part must hold.
    pub fn resource(&self) -> Resource {
        Resource::Buffer(self.memory.clone())
    }

    /// Records that the next `length` bytes are registered.
    pub fn push(&mut self, lease: Lease, length: u64) {
        self.parts.push((lease, self.parts.last().map_or(0, |&(_, end)| end) + length));
    }

    /// The daemon's id for a host buffer, which always has one part.
    pub fn id(&self) -> u64 {
        self.parts[0].0.id
    }

    /// Translates a range of the buffer into segments of the daemon's buffers.
    pub fn segments(&self, file_offset: u64, range: Range<u64>) -> impl Iterator<Item = proto::Segment> {
        let Range { start: from, end: to } = range;
        let last = self.parts.len() - 1;
        let first = self.parts.partition_point(|&(_, end)| end <= from).min(last);
        let last = self.parts.partition_point(|&(_, end)| end < to).clamp(first, last);
        (first..=last).map(move |index| {
            let (buffer, end) = (self.parts[index].0.id, self.parts[index].1);
            let base = index.checked_sub(1).map_or(0, |before| self.parts[before].1);
            let start = from.max(base);
            let (file_offset, buffer_offset) = (file_offset + (start - from), start - base);
            proto::Segment { file_offset, buffer, buffer_offset, length: to.min(end) - start }
        })
    }

    /// Whether every chunk that the ranges touch is still the one that the daemon imported. An allocator
    /// can map new memory at an old address, and the driver's buffer id need not show that.
    pub fn is_current(&self, ranges: impl Iterator<Item = Range<u64>>) -> bool {
        let Some(chunks) = &self.memory.chunks else { return true };
        let mut is_touched = vec![false; chunks.len()];
        for range in ranges {
            let base = self.memory.storage.address;
            let first = chunks.partition_point(|chunk| chunk.address + chunk.size <= base + range.start);
            let end = chunks.partition_point(|chunk| chunk.address < base + range.end);
            is_touched[first..end.max(first)].fill(true);
        }
        chunks.iter().zip(is_touched).all(|(chunk, is_touched)| !is_touched || chunk.is_still_mapped())
    }
}

type Slot = Arc<OnceCell<Arc<Registration>>>;

#[derive(Default)]
pub(crate) struct Registrations {
    /// One slot for each connection that has used the buffer.
    slots: Mutex<Vec<(Weak<dyn Release>, Slot)>>,
    /// The transfers that use the buffer, from submission to their end.
    pub transfers: TaskTracker,
    /// Tells rings to close, since each holds a registration.
    pub release_requested: Notify,
    releasing: tokio::sync::Mutex<()>,
}

impl Registrations {
    pub fn slot(&self, connection: &Arc<impl Release>) -> Slot {
        let (mut slots, address) = (self.slots.lock(), Arc::as_ptr(connection));
        if let Some((_, slot)) = slots.iter().find(|(known, _)| std::ptr::addr_eq(known.as_ptr(), address)) {
            return slot.clone();
        }
        slots.retain(|(known, _)| known.strong_count() > 0);
        let slot = Slot::default();
        slots.push((Arc::downgrade(connection) as _, slot.clone()));
        slot
    }

    pub fn remove(&self, slot: &Slot) {
        self.slots.lock().retain(|(_, known)| !Arc::ptr_eq(known, slot));
    }

    pub async fn idle(&self) {
        // `wait` returns only for a closed tracker, and a closed tracker still counts new transfers.
        self.transfers.close();
        self.transfers.wait().await;
    }

    /// Waits for the buffer's transfers, drops its registrations on the connections whose addresses pass the
    /// filter, and waits until their daemons confirm. This needs no runtime.
    pub async fn release(&self, filter: impl Fn(*const ()) -> bool) {
        let _one_at_a_time = self.releasing.lock().await;
        self.idle().await;
        let is_due = |(known, slot): &mut (Weak<dyn Release>, Slot)| {
            filter(known.as_ptr().cast()) && slot.initialized()
        };
        let slots = Vec::from_iter(self.slots.lock().extract_if(.., is_due));
        let confirmations =
            Vec::from_iter(slots.into_iter().filter_map(|(_, slot)| Some(slot.get()?.unregistered.clone())));
        self.release_requested.notify_waiters();
        for unregistered in confirmations {
            unregistered.cancelled().await;
        }
    }
}
