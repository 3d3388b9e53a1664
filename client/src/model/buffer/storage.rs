//! The memory behind a buffer.

use std::{
    any::Any,
    os::fd::OwnedFd,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use gpuferry_gpu::{Allocation, Context, DeviceRange};

use crate::model::{GpuQueue, Result};

pub(crate) struct Storage {
    pub address: u64,
    pub len: usize,
    /// Owns the memory. It must be dropped before `location`, which keeps a GPU's context alive.
    pub _owner: Box<dyn Any + Send + Sync>,
    pub location: Location,
}

pub(crate) enum Location {
    /// Host memory in a memfd.
    Shared(Arc<OwnedFd>),
    /// Host memory that no other process can reach.
    Private,
    Gpu(GpuMemory),
}

pub(crate) struct GpuMemory {
    pub range: DeviceRange,
    /// The allocation that held the first byte when the buffer was made.
    pub allocation: Allocation,
    /// Whether it is meant for many transfers.
    pub long_lived: AtomicBool,
}

impl GpuMemory {
    pub fn is_long_lived(&self) -> bool {
        self.long_lived.load(Ordering::Relaxed)
    }
}

impl Storage {
    pub fn gpu(&self) -> Option<&Context> {
        self.gpu_memory().map(|memory| &memory.range.context)
    }

    pub fn gpu_memory(&self) -> Option<&GpuMemory> {
        if let Location::Gpu(memory) = &self.location { Some(memory) } else { None }
    }

    /// Copies from host memory into a range of this memory, or the other way, and waits for the copy.
    ///
    /// # Safety
    /// The range is inside this memory, and the host memory is valid during the call.
    pub unsafe fn copy(&self, into_self: bool, offset: usize, host: u64, len: usize) -> Result<()> {
        let own = self.address + offset as u64;
        let (to, from) = if into_self { (own, host) } else { (host, own) };
        let Some(context) = self.gpu() else {
            // SAFETY: as the caller promised.
            unsafe { ptr::copy(from as *const u8, to as *mut u8, len) };
            return Ok(());
        };
        // SAFETY: as the caller promised.
        Ok(unsafe { GpuQueue::new(context.clone()).copy(into_self, [(to, from, len as u64)]) }?)
    }
}
