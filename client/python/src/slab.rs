//! Shared host memory, in a bounded number of descriptors.
//!
//! A slab is one memfd. While there are few, each allocation gets a slab of its own. Later allocations are
//! pieces of slabs that grow with their total size. Every lock here is taken only under the GIL.

use std::{
    collections::BTreeMap,
    os::fd::OwnedFd,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering},
    },
};

use gpuferry_client::{Buffer, Result};
use gpuferry_os::{
    fork::{self, Generation},
    mapping::{Mapping, Sharing},
};
use parking_lot::Mutex;
use pyo3::prelude::*;

/// With this many slabs alive, allocations start to share them. The usual limit is 1,024 descriptors.
const MAX_UNDIVIDED: usize = 128;
const MIN_DIVIDED_BYTES: usize = 16 << 20;
/// A new divided slab is at least the size of all the others together, divided by this.
const GROWTH: usize = 8;

static ALIVE: AtomicUsize = AtomicUsize::new(0);
static DIVIDED: Mutex<Vec<Weak<Slab>>> = Mutex::new(Vec::new());
/// Keeps the newest divided slab, so that a loop that allocates and frees does not make one each time.
/// It lets go when the demand falls, which is when another divided slab is freed or few slabs are left.
static NEWEST: Mutex<Option<Arc<Slab>>> = Mutex::new(None);

/// A buffer that a forked child replaces with an alias, since its transfers and registrations are the parent's.
pub struct PerProcess(Mutex<(Generation, Buffer)>);

impl PerProcess {
    pub fn new(buffer: Buffer) -> Arc<Self> {
        Arc::new(Self(Mutex::new((Generation::current(), buffer))))
    }

    pub fn get(&self, _: Python<'_>) -> Buffer {
        let mut own = self.0.lock();
        if own.0.is_inherited() {
            let renewed = (Generation::current(), alias(&own.1));
            std::mem::forget(std::mem::replace(&mut *own, renewed));
        }
        own.1.clone()
    }
}

impl Drop for PerProcess {
    fn drop(&mut self) {
        let (generation, buffer) = self.0.get_mut();
        if generation.is_inherited() {
            std::mem::forget(buffer.clone());
        }
    }
}

pub fn alias(buffer: &Buffer) -> Buffer {
    // SAFETY: this crate never borrows a buffer's bytes, so an alias cannot conflict with a borrow.
    unsafe { buffer.alias() }
}

pub struct Slab {
    pub buffer: Arc<PerProcess>,
    pub memfd: Arc<OwnedFd>,
    pub mapping: Arc<Mapping>,
    pub generation: Generation,
    pub is_divided: bool,
    /// The length of each free range, by its offset.
    free: Mutex<BTreeMap<usize, usize>>,
}

impl Slab {
    pub fn new(len: usize, is_divided: bool) -> Result<Arc<Self>> {
        let (buffer, memfd, mapping) = Buffer::with_mapping(len)?;
        ALIVE.fetch_add(1, Ordering::Relaxed);
        let (buffer, generation) = (PerProcess::new(buffer), Generation::current());
        let free = BTreeMap::from([(0, if is_divided { len } else { mapping.size() })]).into();
        Ok(Arc::new(Self { buffer, memfd, mapping, generation, is_divided, free }))
    }

    /// Takes the first free range that is long enough. `size` is a whole number of pages.
    pub fn take(self: &Arc<Self>, size: usize) -> Option<Piece> {
        let mut free = self.free.lock();
        let (&offset, &len) = free.iter().find(|&(_, &len)| len >= size)?;
        free.remove(&offset);
        free.extend((len > size).then(|| (offset + size, len - size)));
        Some(Piece { slab: self.clone(), offset, size, forks: fork::count(), is_private: false })
    }

    fn give_back(&self, mut offset: usize, mut size: usize) {
        let mut free = self.free.lock();
        size += free.remove(&(offset + size)).unwrap_or(0);
        if let Some((&before, &len)) = free.range(..offset).next_back().filter(|it| it.0 + it.1 == offset) {
            (offset, size) = (before, len + size);
        }
        free.insert(offset, size);
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        if ALIVE.fetch_sub(1, Ordering::Relaxed) <= MAX_UNDIVIDED || self.is_divided {
            let newest = NEWEST.lock().take();
            drop(newest);
        }
    }
}

/// Whole pages of a slab, which one allocation owns.
pub struct Piece {
    pub slab: Arc<Slab>,
    pub offset: usize,
    pub size: usize,
    /// Whether it has been mapped again as copy-on-write.
    pub is_private: bool,
    /// How often the process had forked when the piece was taken.
    forks: u64,
}

impl Piece {
    /// Allocates zeroed memory.
    pub fn new(py: Python<'_>, len: usize) -> Result<Self> {
        let size = len.max(1).checked_next_multiple_of(rustix::param::page_size());
        if let Some(size) = size.filter(|_| ALIVE.load(Ordering::Relaxed) >= MAX_UNDIVIDED)
            && let Some(piece) = Self::of_divided_slab(py, size)
        {
            return Ok(piece);
        }
        let slab = py.detach(|| Slab::new(len, false))?;
        Ok(Self { offset: 0, size: slab.mapping.size(), slab, forks: fork::count(), is_private: false })
    }

    /// Returns `None` if there is no room, and no memory for another divided slab.
    fn of_divided_slab(py: Python<'_>, size: usize) -> Option<Self> {
        let mut divided = DIVIDED.lock();
        // A parent goes on allocating from the slabs that its child has inherited.
        divided.retain(|slab| slab.upgrade().is_some_and(|slab| !slab.generation.is_inherited()));
        if let Some(piece) = divided.iter().find_map(|slab| slab.upgrade()?.take(size)) {
            drop(divided);
            let start = piece.address();
            // SAFETY: the piece owns these bytes, and nothing else has their address yet.
            py.detach(|| unsafe { (start as *mut u8).write_bytes(0, size) });
            return Some(piece);
        }
        let total: usize = divided.iter().filter_map(Weak::upgrade).map(|slab| slab.mapping.size()).sum();
        drop(divided);
        let count = (MIN_DIVIDED_BYTES.max(total / GROWTH) / size).max(1);
        let slab = py.detach(|| Slab::new(count * size, true)).ok()?;
        DIVIDED.lock().push(Arc::downgrade(&slab));
        // A slab that one allocation fills is freed with it, however large it is.
        if count > 1 {
            // The earlier one is dropped after the lock, which its destructor takes too.
            let earlier = NEWEST.lock().take();
            drop(earlier);
            *NEWEST.lock() = Some(slab.clone());
        }
        slab.take(size)
    }

    pub fn address(&self) -> u64 {
        self.slab.mapping.address() + self.offset as u64
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        let Self { slab, offset, size, .. } = &*self;
        // After a fork, the other process may still use these pages. They are freed with the slab.
        if !slab.is_divided || self.forks != fork::count() {
            return;
        }
        // SAFETY: the piece owns these pages, and its allocation has no user left.
        let share =
            || unsafe { slab.mapping.remap(self.address(), *size, &slab.memfd, *offset, Sharing::Shared) };
        if !self.is_private || share().is_ok() {
            slab.give_back(*offset, *size);
        }
    }
}
