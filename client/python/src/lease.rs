//! Keeps other libraries' GPU memory imported by the daemon from one transfer to the next.
//!
//! A [`Lease`] is the import of one CUDA allocation. It is looked up by the allocation's id as well as its
//! address, since allocators reuse addresses. It lasts while any [`Hold`] refers to it. The Python package
//! attaches a hold to each tensor's storage, and clears it before the memory is freed.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
    time::Duration,
};

use gpuferry_client::Buffer;
use gpuferry_gpu::{Allocation, Sharing};
use gpuferry_os::fork::Generation;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::completion::OrRaise;
use crate::wait::{wait, wait_in_destructor};

/// How long a destructor waits for a daemon that does not answer.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);

/// The attribute in which the Python package keeps a CUDA storage's hold.
pub const HOLD_ATTRIBUTE: &str = "_gpuferry_hold";

/// An address and a length.
pub type Span = (u64, u64);

/// This lock and each hold's are taken only under the GIL, so neither is ever held during a fork.
static LEASES: Mutex<BTreeMap<Span, Weak<Lease>>> = Mutex::new(BTreeMap::new());

pub fn contains((start, len): Span, (inner, inner_len): Span) -> bool {
    start <= inner && (inner - start).checked_add(inner_len).is_some_and(|end| end <= len)
}

/// Distinguishes an allocation from an earlier one at the same address. Memory that is mapped in chunks needs
/// no id, since the client compares the chunks before each transfer.
fn identity(allocation: &Allocation) -> (u32, Option<u64>) {
    let id = (allocation.sharing != Some(Sharing::Descriptors)).then_some(allocation.id);
    (allocation.context.gpu().ordinal(), id)
}

pub struct Lease {
    pub buffer: Buffer,
    identity: (u32, Option<u64>),
    generation: Generation,
}

impl Lease {
    fn serves(&self, allocation: &Allocation, span: Span) -> bool {
        self.identity == identity(allocation)
            && contains((self.buffer.address(), self.buffer.len() as u64), span)
    }

    /// A lease that covers the span, if there is one.
    pub fn find(allocation: &Allocation, span: Span) -> Option<Arc<Self>> {
        let leases = LEASES.lock();
        let earlier = leases.range((allocation.base.min(span.0), 0)..=(span.0, u64::MAX)).rev();
        // Every lease that is alive has a hold, so none of these references is the last.
        earlier.filter_map(|(_, lease)| lease.upgrade()).find(|lease| lease.serves(allocation, span))
    }

    fn new(allocation: &Allocation, span: Span) -> Arc<Self> {
        // SAFETY: a transfer keeps the owners of the parts that it uses, and the last hold ends the import
        // before its memory is freed.
        let buffer = unsafe { Buffer::from_allocation(allocation.clone(), span.0, span.1 as usize, ()) };
        let lease =
            Arc::new(Self { buffer, identity: identity(allocation), generation: Generation::current() });
        let mut leases = LEASES.lock();
        if leases.len().is_multiple_of(256) {
            leases.retain(|_, known| known.strong_count() > 0);
        }
        leases.insert(span, Arc::downgrade(&lease));
        lease
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // In a forked child, the import and the CUDA context are the parent's.
        if self.generation.is_inherited() {
            return std::mem::forget(self.buffer.clone());
        }
        wait_in_destructor(RELEASE_TIMEOUT, self.buffer.release());
    }
}

/// Caches address lookups during one call, to query the driver only once for each allocation or chunk.
#[derive(Default)]
pub struct Locator {
    allocations: BTreeMap<u64, Allocation>,
    chunks: BTreeMap<u64, u64>,
}

impl Locator {
    pub fn allocation(&mut self, py: Python<'_>, address: u64) -> PyResult<Allocation> {
        let before = self.allocations.range(..=address).next_back();
        if let Some((_, known)) = before.filter(|(_, it)| contains((it.base, it.size), (address, 1))) {
            return Ok(known.clone());
        }
        let found = Allocation::at(address).map_err(Into::into).or_raise(py)?;
        self.allocations.insert(found.base, found.clone());
        Ok(found)
    }

    /// What the daemon would import for a span: the allocation or chunk that contains it, or else the span.
    pub fn unit(&mut self, allocation: &Allocation, span: Span) -> Span {
        let around = match allocation.sharing {
            Some(Sharing::Handle) => Some((allocation.base, allocation.size)),
            Some(Sharing::Descriptors) => {
                let before = self.chunks.range(..=span.0).next_back().map(|(&base, &size)| (base, size));
                let look_up = || allocation.range(span.0, 1).allocation();
                let chunk = before.filter(|&chunk| contains(chunk, (span.0, 1))).or_else(look_up);
                self.chunks.extend(chunk);
                chunk
            }
            None => None,
        };
        around.filter(|&around| contains(around, span)).unwrap_or(span)
    }
}

/// Represents GPU memory that a Python object owns, and keeps the daemon's import of it alive.
#[pyclass(frozen)]
#[derive(Default)]
pub struct Hold(Mutex<Held>);

#[derive(Default)]
struct Held {
    span: Span,
    /// How many times the memory has been registered for use in many transfers.
    registrations: usize,
    lease: Option<Arc<Lease>>,
}

impl Hold {
    pub fn covers(&self, span: Span) -> bool {
        contains(self.0.lock().span, span)
    }

    /// The buffer for this memory. Creates a lease if the allocation has none.
    pub fn buffer(&self, py: Python<'_>, locator: &mut Locator) -> PyResult<Buffer> {
        let (span, own) = {
            let held = self.0.lock();
            (held.span, held.lease.clone())
        };
        let allocation = locator.allocation(py, span.0)?;
        let lease = match own.as_ref().filter(|lease| lease.serves(&allocation, span)) {
            Some(lease) => lease.clone(),
            None => Lease::find(&allocation, span)
                .unwrap_or_else(|| Lease::new(&allocation, locator.unit(&allocation, span))),
        };
        let mut held = self.0.lock();
        if held.registrations > 0 {
            lease.buffer.set_long_lived(true);
        }
        // `own` is dropped after the lock, since dropping a lease's last reference releases the GIL.
        Ok(held.lease.insert(lease).buffer.clone())
    }

    /// Adds or removes a registration. Returns the buffer, if the memory has a lease.
    pub fn count_registration(&self, begins: bool) -> Option<Buffer> {
        let mut held = self.0.lock();
        held.registrations =
            if begins { held.registrations + 1 } else { held.registrations.saturating_sub(1) };
        let buffer = held.lease.as_ref()?.buffer.clone();
        buffer.set_long_lived(held.registrations > 0);
        Some(buffer)
    }
}

#[pymethods]
impl Hold {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Updates the memory's location. If it has moved, this waits for the transfers on the old allocation
    /// and, unless another hold uses it, for the daemon to release it.
    fn follow(&self, py: Python<'_>, address: u64, nbytes: u64) -> PyResult<()> {
        let old = {
            let mut held = self.0.lock();
            let has_moved = std::mem::replace(&mut held.span, (address, nbytes)) != (address, nbytes);
            held.lease.take_if(|_| has_moved)
        };
        let Some(lease) = old.filter(|lease| !lease.generation.is_inherited()) else { return Ok(()) };
        wait(py, None, lease.buffer.idle())?;
        Arc::into_inner(lease).map_or(Ok(()), |lease| wait(py, None, lease.buffer.release()))
    }

    /// Removes a registration without waiting. The import lasts as long as the memory does.
    fn unregister(&self) {
        self.count_registration(false);
    }
}
