//! The memory behind a buffer.

use std::{any::Any, os::fd::OwnedFd, ptr};

use gpuferry_gpu::{Context, CopyKind, DeviceRange, Stream};

use crate::Result;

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
    Gpu(DeviceRange),
}

impl Storage {
    pub fn gpu(&self) -> Option<&Context> {
        if let Place::Gpu(range) = &self.place { Some(&range.context) } else { None }
    }

    /// Copies ranges, each as (offset here, host address, length), inward or outward, and waits.
    ///
    /// # Safety
    /// The ranges are inside this memory, and the host memory is valid during the call.
    pub unsafe fn copy(
        &self,
        inward: bool,
        ranges: impl IntoIterator<Item = (usize, u64, usize)>,
    ) -> Result<()> {
        let copies = ranges.into_iter().filter(|&(_, _, len)| len > 0).map(|(offset, host, len)| {
            let own = self.address + offset as u64;
            if inward { (own, host, len as u64) } else { (host, own, len as u64) }
        });
        let Some(context) = self.gpu() else {
            // SAFETY: as the caller promised.
            copies.for_each(|(to, from, len)| unsafe {
                ptr::copy(from as *const u8, to as *mut u8, len as usize)
            });
            return Ok(());
        };
        let stream = Stream::new(context)?;
        // SAFETY: as the caller promised; the stream is waited for below, even after an error.
        let queued = unsafe {
            stream.copy(if inward { CopyKind::HostToDevice } else { CopyKind::DeviceToHost }, copies)
        };
        let finished = stream.synchronize();
        Ok(queued.and(finished)?)
    }
}
