//! The table of device memory.

use std::{
    collections::BTreeMap,
    fs::File,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;

use crate::{Outcome, addresses, backing::Backing, mapping::Mapping};

/// Device addresses are only this well aligned, so that code which needs more must arrange it. The
/// backing has a header of this size, which gives a byte the same alignment at both of its addresses.
pub const ALIGNMENT: usize = 512;

pub enum Kind {
    /// From `cuMemAlloc`. Importers hold a shared lock on the file.
    Plain(File),
    /// From `cuMemAllocAsync`: IPC refuses it.
    Pooled,
    /// From `cuIpcOpenMemHandle`.
    Imported(File),
    /// One chunk, from `cuMemMap`.
    Mapped(Mapping),
}

pub struct Allocation {
    pub gpu: usize,
    pub kind: Kind,
    pub base: u64,
    pub id: u64,
    pub backing: Arc<Backing>,
    /// Set once it is freed, closed or unmapped, for queued work to notice.
    pub gone: AtomicBool,
}

static ALLOCATIONS: Mutex<BTreeMap<u64, Arc<Allocation>>> = Mutex::new(BTreeMap::new());

/// A buffer id that this process has not used before.
pub fn new_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Allocation {
    pub fn end(&self) -> u64 {
        self.base + self.backing.len as u64
    }

    /// Where the double keeps the byte at a device address.
    pub fn byte(&self, address: u64) -> usize {
        self.backing.start + (address - self.base) as usize
    }

    /// Takes it out of the table, and lets its address be used again.
    pub fn remove(&self) {
        if self.gone.swap(true, Ordering::SeqCst) {
            return;
        }
        ALLOCATIONS.lock().remove(&self.base);
        if let Kind::Imported(file) = &self.kind {
            let _ = file.unlock();
        }
        if !matches!(self.kind, Kind::Mapped(_)) {
            addresses::give_back(self.base, self.backing.len, ALIGNMENT);
        }
    }
}

pub fn add_at(base: u64, gpu: usize, kind: Kind, backing: Arc<Backing>) {
    let allocation = Allocation { gpu, kind, base, id: new_id(), backing, gone: false.into() };
    ALLOCATIONS.lock().insert(base, Arc::new(allocation));
}

pub fn add(gpu: usize, kind: Kind, backing: Backing) -> Outcome<u64> {
    let base = addresses::take(backing.len, ALIGNMENT)?;
    add_at(base, gpu, kind, Arc::new(backing));
    Ok(base)
}

/// The allocation that holds a whole range.
pub fn find(address: u64, len: usize) -> Option<Arc<Allocation>> {
    let allocations = ALLOCATIONS.lock();
    let (_, found) = allocations.range(..=address).next_back()?;
    (address.checked_add(len.max(1) as u64)? <= found.end()).then(|| found.clone())
}

/// The allocations that hold a range without a gap. Only mapped chunks are ever adjacent.
pub fn find_adjacent(address: u64, len: usize) -> Option<Vec<Arc<Allocation>>> {
    let end = address.checked_add(len as u64)?;
    let mut found = vec![find(address, 1)?];
    while let Some(next) = found.last().map(|last| last.end()).filter(|&next| next < end) {
        found.push(find(next, 1)?);
    }
    Some(found)
}

pub fn matching(wanted: impl Fn(&Allocation) -> bool) -> Vec<Arc<Allocation>> {
    ALLOCATIONS.lock().values().filter(|allocation| wanted(allocation)).cloned().collect()
}

/// Mapped chunks belong to no context, and outlive it.
pub fn destroy_all(gpu: usize) {
    for allocation in matching(|it| it.gpu == gpu && !matches!(it.kind, Kind::Mapped(_))) {
        allocation.remove();
    }
}
