//! The blocks of memory that bounce pools are made of.

use gpuferry_gpu::{Pinned, cufile};
use gpuferry_os::mapping::Mapping;
use gpuferry_proto::Error;

use crate::{
    base::{Deferred, Result, gpu_error},
    resource::Gpu,
};

pub const ARENA: u64 = 8 << 20;

pub type Arena = Deferred<Memory>;

pub enum Memory {
    /// Unpinned before it is unmapped: the fields drop in this order.
    Host {
        _pinned: Option<Pinned>,
        mapping: Mapping,
    },
    Device(cufile::Arena),
}

impl Memory {
    /// Allocates on a GPU, or else host memory, which is pinned for the GPU if there is one. This blocks.
    pub fn new(gpu: Option<&Gpu>, on_device: bool) -> Result<Self> {
        if let Some(gpu) = gpu.filter(|_| on_device) {
            let arena = cufile::Arena::new(&gpu.cufile()?, ARENA as usize).map_err(gpu_error)?;
            arena
                .unregistered
                .iter()
                .for_each(|error| tracing::warn!("cuFile will add a copy of its own: {error}"));
            return Ok(Self::Device(arena));
        }
        let mapping = Mapping::anonymous(ARENA as usize)
            .map_err(|error| Error::os("cannot allocate a bounce buffer", error))?;
        // SAFETY: the mapping is dropped after the pin, and a slot in use keeps its pool.
        let pinned = gpu.map(|gpu| unsafe { Pinned::new(&gpu.context, mapping.as_ptr(), mapping.size()) });
        let pinned =
            pinned.and_then(|it| it.inspect_err(|error| tracing::warn!("copies will be slow: {error}")).ok());
        Ok(Self::Host { _pinned: pinned, mapping })
    }
}
