//! Gives a forked child its own copy of the shared memory that looks like an ordinary tensor.
//!
//! The kernel cannot copy on write a page that the daemon may be writing. So the parent copies the smallest
//! allocations before the fork, into shared memory that only the child keeps. The child maps the rest again as
//! copy-on-write: its writes stay its own, but it sees the parent's to any page that it has not written.

use std::{
    cell::{Cell, LazyCell, RefCell},
    io,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
};

use gpuferry_os::{leased::ForkGuard, memory};
use pyo3::prelude::*;

use crate::allocation::{Allocation, OnFork};
use crate::slab::{Piece, Slab};

/// What a fork may always copy. Every worker of a `DataLoader` pays for it, in time and in memory.
const SMALL_BYTES: usize = 64 << 20;
/// For `OnFork::Copy`, it may copy up to this many bytes, and up to the memory that is left divided by `SHARE`.
const LARGE_BYTES: u64 = 4 << 30;
const SHARE: u64 = 16;

const WARNING: &str = "gpuferry: %d MiB of shared tensors were too large to copy for a forked child, which may \
    see this process's later writes to them; if the child uses them, clone() them before the fork or allocate \
    them in the child";

thread_local! {
    static COPIES: RefCell<Vec<(Weak<Allocation>, Piece)>> = const { RefCell::new(Vec::new()) };
    static UNCOPIED_BYTES: Cell<usize> = const { Cell::new(0) };
    static LEASES: Cell<Option<ForkGuard>> = const { Cell::new(None) };
}

fn size(allocation: &Allocation) -> usize {
    allocation.len.max(1).next_multiple_of(rustix::param::page_size())
}

#[pyfunction]
pub fn before_fork(py: Python<'_>) {
    // A reload of the package registers this hook a second time.
    py.detach(|| LEASES.set(Some(LEASES.take().unwrap_or_else(ForkGuard::acquire))));
    let (mut chosen, mut total) = (Allocation::separated_on_fork(py), 0);
    chosen.retain(|allocation| *allocation.on_fork.lock() != OnFork::CopyOnWrite);
    chosen.sort_by_key(|allocation| allocation.len);
    UNCOPIED_BYTES.set(chosen.iter().map(|it| size(it)).sum());
    let large = LazyCell::new(|| LARGE_BYTES.min(memory::obtainable() / SHARE) as usize);
    chosen.retain(|allocation| {
        let after = total + size(allocation);
        let fits = after <= SMALL_BYTES || (*allocation.on_fork.lock() == OnFork::Copy && after <= *large);
        total = if fits { after } else { total };
        fits
    });
    // Without memory for the copies, the child maps everything as copy-on-write.
    let Some(Ok(slab)) = (total > 0).then(|| Slab::new(total, false)) else { return };
    UNCOPIED_BYTES.set(UNCOPIED_BYTES.get() - total);
    let copy = |allocation: &Arc<Allocation>| {
        let piece = slab.take(size(allocation))?;
        // SAFETY: the allocation and the new piece keep their memory mapped, and the piece is long enough.
        unsafe { (piece.address() as *mut u8).copy_from(allocation.address as *const u8, allocation.len) };
        Some((Arc::downgrade(allocation), piece))
    };
    COPIES.set(chosen.iter().filter_map(copy).collect());
}

#[pyfunction]
pub fn after_fork_in_parent(py: Python<'_>) -> PyResult<()> {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    py.detach(|| LEASES.take().map(ForkGuard::release_in_parent));
    COPIES.take();
    let uncopied = UNCOPIED_BYTES.take();
    if uncopied > 0 && !HAS_WARNED.swap(true, Ordering::Relaxed) {
        let logger = py.import("logging")?.call_method1("getLogger", ("gpuferry",))?;
        logger.call_method1("warning", (WARNING, uncopied.div_ceil(1 << 20)))?;
    }
    Ok(())
}

#[pyfunction]
pub fn after_fork_in_child(py: Python<'_>) -> io::Result<()> {
    if let Some(leases) = LEASES.take() {
        leases.release_in_child();
    }
    let copies = COPIES.take().into_iter().filter_map(|(it, piece)| Some((it.upgrade()?.address, piece)));
    let mut copies = std::collections::HashMap::<_, _>::from_iter(copies);
    Allocation::separated_on_fork(py).iter().try_for_each(|allocation| {
        match copies.remove(&allocation.address) {
            Some(piece) => allocation.move_to(py, piece),
            None => allocation.copy_on_write(py),
        }
    })
}
