//! A registry, by address, of the memory that this package allocated. It tells whether a tensor or an array
//! is a view of a buffer that the daemon can keep registered.

use std::{
    collections::BTreeMap,
    os::fd::OwnedFd,
    sync::{Arc, OnceLock, Weak},
};

use gpuferry_client::{Buffer, Device};
use gpuferry_gpu::{Context, Gpu, Pinned};
use gpuferry_os::{fork::Generation, mapping::Mapping};
use parking_lot::Mutex;
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::wait::wait;

/// This lock and each allocation's are taken only under the GIL, so neither is ever held during a fork.
static BY_ADDRESS: Mutex<BTreeMap<u64, Weak<Allocation>>> = Mutex::new(BTreeMap::new());

pub struct Allocation {
    pub address: u64,
    pub len: usize,
    /// The CUDA ordinal, or `None` for host memory.
    pub gpu: Option<u32>,
    pinned: OnceLock<(Pinned, Generation)>,
    buffer: Mutex<(Generation, Buffer)>,
    /// Host memory's memfd and mapping, while it is shared.
    shared: Mutex<Option<Shared>>,
}

pub type Shared = (Arc<OwnedFd>, Arc<Mapping>);

impl Allocation {
    pub fn new(_: Python<'_>, buffer: Buffer, shared: Option<Shared>) -> gpuferry_client::Result<Arc<Self>> {
        let gpu = match buffer.device() {
            Device::Uuid(uuid) => Some(Gpu::by_uuid(uuid)?.ordinal()),
            _ => None,
        };
        let (address, len, buffer) =
            (buffer.address(), buffer.len(), Mutex::new((Generation::current(), buffer)));
        let allocation =
            Arc::new(Self { address, len, gpu, pinned: OnceLock::new(), buffer, shared: shared.into() });
        let mut all = BY_ADDRESS.lock();
        if all.len().is_power_of_two() {
            all.retain(|_, known| known.strong_count() > 0);
        }
        let stale = Vec::from_iter(
            all.range(address..address + len as u64).filter(|it| it.1.strong_count() == 0).map(|it| *it.0),
        );
        stale.iter().for_each(|start| drop(all.remove(start)));
        all.insert(address, Arc::downgrade(&allocation));
        // Each shared buffer holds a descriptor, and the usual limit is 1,024.
        if all.len() == 256 {
            gpuferry_os::file::raise_open_file_limit();
        }
        Ok(allocation)
    }

    /// The allocation that holds a whole range.
    pub fn find(_: Python<'_>, address: u64, len: usize, on_gpu: bool) -> Option<Arc<Self>> {
        let found = BY_ADDRESS.lock().range(..=address).next_back()?.1.upgrade()?;
        let fits = address.checked_add(len as u64)? <= found.address + found.len as u64;
        (fits && found.gpu.is_some() == on_gpu).then_some(found)
    }

    pub fn buffer(&self, _: Python<'_>) -> Buffer {
        let mut own = self.buffer.lock();
        if own.0.is_inherited() {
            let renewed = (Generation::current(), alias(&own.1));
            std::mem::forget(std::mem::replace(&mut *own, renewed));
        }
        own.1.clone()
    }

    /// Turns shared host memory into ordinary memory with the same address and content.
    pub fn make_private(&self, py: Python<'_>) -> PyResult<()> {
        if self.gpu.is_some() || self.pinned.get().is_some() {
            return Err(PyValueError::new_err("only a host buffer that is not pinned can be made private"));
        }
        wait(py, None, self.buffer(py).release())?;
        let Some((memfd, mapping)) = self.shared.lock().clone() else { return Ok(()) };
        mapping.make_private(&memfd, 0, mapping.size())?;
        BY_ADDRESS.lock().remove(&self.address);
        *self.shared.lock() = None;
        // SAFETY: the new buffer keeps the mapping.
        self.buffer.lock().1 = unsafe { Buffer::from_host_pointer(mapping.as_ptr(), self.len, mapping) };
        Ok(())
    }

    pub fn pin(&self, ordinal: u32) -> gpuferry_client::Result<()> {
        if self.pinned.get().is_none() {
            let context = Context::new(Gpu::by_ordinal(ordinal)?)?;
            // SAFETY: `self` keeps the memory mapped, and on drop waits for the GPU and then unpins.
            let pinned = unsafe { Pinned::new(&context, self.address as *mut u8, self.len.max(1)) }?;
            let _ = self.pinned.set((pinned, Generation::current()));
        }
        Ok(())
    }
}

pub fn alias(buffer: &Buffer) -> Buffer {
    // SAFETY: this crate never borrows a buffer's bytes, so an alias cannot conflict with a borrow.
    unsafe { buffer.alias() }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // A forked child must not call CUDA.
        match self.pinned.take() {
            Some(pin) if pin.1.is_inherited() => std::mem::forget(pin),
            // PyTorch does not keep foreign memory alive for a copy that it has queued.
            Some((pinned, _)) => pinned.unpin_after_queued_copies(),
            None => {}
        }
        let (generation, buffer) = self.buffer.get_mut();
        if generation.is_inherited() {
            std::mem::forget(buffer.clone());
        }
    }
}

/// The start of the shared host buffer that holds a range, if one does.
#[pyfunction]
pub fn shared_start(py: Python<'_>, address: u64, len: usize) -> Option<u64> {
    Allocation::find(py, address, len, false).map(|found| found.address)
}
