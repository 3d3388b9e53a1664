//! The memory behind a buffer.

use std::{
    any::Any,
    os::fd::OwnedFd,
    ptr,
    sync::atomic::{AtomicBool, Ordering},
};

use gpuferry_gpu::{Allocation, Context, DeviceRange};

use crate::{Result, gpu::Queue};

pub(crate) struct Storage {
    pub address: u64,
    pub len: usize,
    /// Keeps the memory. It goes before `place`, which keeps a GPU's context.
    pub _owner: Box<dyn Any + Send + Sync>,
    pub place: Place,
}

pub(crate) enum Place {
    /// Host memory in a memfd.
    Shared(OwnedFd),
    /// Host memory that no other process can reach.
    Private,
    Gpu(GpuPlace),
}

pub(crate) struct GpuPlace {
    pub range: DeviceRange,
    /// The allocation that held the first byte when the buffer was made.
    pub allocation: Allocation,
    /// Whether it is meant for many transfers.
    pub long_lived: AtomicBool,
}

impl GpuPlace {
    pub fn is_long_lived(&self) -> bool {
        self.long_lived.load(Ordering::Relaxed)
    }
}

impl Storage {
    pub fn gpu(&self) -> Option<&Context> {
        self.gpu_place().map(|place| &place.range.context)
    }

    pub fn gpu_place(&self) -> Option<&GpuPlace> {
        if let Place::Gpu(place) = &self.place { Some(place) } else { None }
    }

    /// Copies between a range of this memory and host memory, inward or outward, and waits.
    ///
    /// # Safety
    /// The range is inside this memory, and the host memory is valid during the call.
    pub unsafe fn copy(&self, inward: bool, offset: usize, host: u64, len: usize) -> Result<()> {
        let own = self.address + offset as u64;
        let (to, from) = if inward { (own, host) } else { (host, own) };
        let Some(context) = self.gpu() else {
            // SAFETY: as the caller promised.
            unsafe { ptr::copy(from as *const u8, to as *mut u8, len) };
            return Ok(());
        };
        // SAFETY: as the caller promised.
        Ok(unsafe { Queue::new(context.clone()).copy(inward, [(to, from, len as u64)]) }?)
    }
}
