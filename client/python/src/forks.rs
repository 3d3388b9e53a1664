//! Gives a forked child its own copy of the shared memory that looks like an ordinary tensor.
//!
//! The kernel cannot copy on write a page that the daemon may be writing. So the parent copies the smallest
//! allocations before the fork, into shared memory that only the child keeps. The child maps the rest again as
//! copy-on-write: its writes stay its own, but it sees the parent's to any page that it has not written.

use std::{
    cell::RefCell,
    io,
    sync::{Arc, Weak},
};

use pyo3::prelude::*;

use crate::allocation::Allocation;
use crate::slab::{Piece, Slab};

/// The most that a fork copies. Every worker of a `DataLoader` pays for it, in time and in memory.
const MAX_COPIED_BYTES: usize = 64 << 20;

thread_local! {
    static COPIES: RefCell<Vec<(Weak<Allocation>, Piece)>> = const { RefCell::new(Vec::new()) };
}

#[pyfunction]
pub fn before_fork(py: Python<'_>) {
    let size = |allocation: &Allocation| allocation.len.max(1).next_multiple_of(rustix::param::page_size());
    let (mut chosen, mut total) = (Allocation::copied_on_fork(py), 0);
    chosen.sort_by_key(|allocation| allocation.len);
    chosen.retain(|allocation| {
        let fits = total + size(allocation) <= MAX_COPIED_BYTES;
        total += if fits { size(allocation) } else { 0 };
        fits
    });
    // Without memory for the copies, the child maps everything as copy-on-write.
    let Some(Ok(slab)) = (total > 0).then(|| Slab::new(total, false)) else { return };
    let copy = |allocation: &Arc<Allocation>| {
        let piece = slab.take(size(allocation))?;
        // SAFETY: the allocation and the new piece keep their memory mapped, and the piece is long enough.
        unsafe { (piece.address() as *mut u8).copy_from(allocation.address as *const u8, allocation.len) };
        Some((Arc::downgrade(allocation), piece))
    };
    COPIES.set(chosen.iter().filter_map(copy).collect());
}

#[pyfunction]
pub fn after_fork_in_parent() {
    COPIES.take();
}

#[pyfunction]
pub fn after_fork_in_child(py: Python<'_>) -> io::Result<()> {
    let copies = COPIES.take().into_iter().filter_map(|(it, piece)| Some((it.upgrade()?.address, piece)));
    let mut copies = std::collections::HashMap::<_, _>::from_iter(copies);
    Allocation::copied_on_fork(py).iter().try_for_each(|allocation| {
        match copies.remove(&allocation.address) {
            Some(piece) => allocation.move_to(py, piece),
            None => allocation.copy_on_write(py),
        }
    })
}
