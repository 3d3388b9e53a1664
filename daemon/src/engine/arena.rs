//! The blocks of memory that bounce pools are made of.

use gpuferry_gpu::{Pinned, cufile};
use gpuferry_os::mapping::Mapping;
use gpuferry_proto::Error;

use crate::base::{Deferred, Result, gpu_error};
use crate::resource::Gpu;

pub const ARENA: u64 = 8 << 20;

pub type Arena = Deferred<Memory>;

pub enum Memory {
    /// The fields drop in this order, so the memory is unpinned before it is unmapped.
    Host {
        _pinned: Option<Pinned>,
        mapping: Mapping,
    },
    Device(cufile::Arena),
}

impl Memory {
    /// Allocates GPU memory if `on_device`, and otherwise host memory, pinned for `gpu` if given. This blocks.
    pub fn new(gpu: Option<&Gpu>, on_device: bool) -> Result<Self> {
        if let Some(gpu) = gpu.filter(|_| on_device) {
            let arena = cufile::Arena::new(&gpu.cufile()?, ARENA as usize).map_err(gpu_error)?;
            if let Some(error) = &arena.unregistered {
                tracing::warn!(
                    "cuFile will add a copy of its own, since a buffer is unregistered: {error}; see cufile.log, and check the GPU's free BAR1 memory with `nvidia-smi -q`"
                );
            }
            return Ok(Self::Device(arena));
        }
        let mapping = Mapping::anonymous(ARENA as usize)
            .map_err(|error| Error::os("cannot allocate a bounce buffer", error))?;
        // SAFETY: the mapping is dropped after the pin, and a slot in use keeps its pool.
        let pinned = gpu.map(|gpu| unsafe { Pinned::new(&gpu.context, mapping.as_ptr(), mapping.size()) });
        let warn = |error: &_| {
            tracing::warn!(
                "GPU copies will be slow, since a buffer is not pinned: {error}; free some host memory, or raise the daemon's memory and memlock limits"
            )
        };
        let pinned = pinned.and_then(|pinned| pinned.inspect_err(warn).ok());
        Ok(Self::Host { _pinned: pinned, mapping })
    }
}
