//! Client memory that the daemon can reach.

use std::{
    any::Any,
    os::fd::{AsFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use gpuferry_gpu::{Export, Import, ImportedChunks, Sharing, Uuid};
use gpuferry_os::{mapping::Mapping, text::printable};
use gpuferry_proto::{Error, GpuChunks, GpuMemory};
use rustix::fs::SealFlags;

use super::{
    gpus::{Gpu, Gpus},
    release::OnRelease,
};
use crate::base::{Deferred, Result, Workers, invalid};

/// Keeps a buffer's memory mapped or imported.
pub type Backing = Deferred<Box<dyn Any + Send + Sync>>;

pub struct Buffer {
    pub serial: u64,
    /// In the daemon's address space; a device address if `gpu` is set.
    pub address: u64,
    pub len: u64,
    /// Whoever keeps a clone of `backing` lets go of it from here. These callbacks must not block.
    pub on_release: OnRelease,
    pub backing: Arc<Backing>,
    pub gpu: Option<Arc<Gpu>>,
}

pub fn parse_uuid(text: &str) -> Result<Uuid> {
    let unknown = |_| {
        let shown = printable(text).to_string();
        Error::new(libc::ENODEV, format!("unknown device '{shown:.64}': a GPU goes by its UUID"))
    };
    text.parse().map_err(unknown)
}

impl Buffer {
    /// Maps a memfd. This blocks. `notice` is dropped once the memory is unmapped, on `workers`.
    pub fn host(memfd: OwnedFd, len: u64, workers: &Workers, notice: impl Any + Send + Sync) -> Result<Self> {
        let seals = rustix::fs::fcntl_get_seals(&memfd).unwrap_or(SealFlags::empty());
        if !seals.contains(SealFlags::SHRINK) {
            return Err(invalid("a host buffer must be a memfd sealed with F_SEAL_SHRINK; add that seal"));
        }
        let stat = rustix::fs::fstat(&memfd).map_err(|error| Error::os("cannot examine a buffer", error))?;
        let size = stat.st_size as u64;
        if len == 0 || len > size {
            return Err(invalid(format!(
                "a buffer of {len} bytes cannot be made of a memfd of {size}; give a length from 1 up to that"
            )));
        }
        // Otherwise the daemon would allocate the pages, on its own node and at its own expense.
        if (stat.st_blocks as u64) * 512 < size {
            return Err(invalid(
                "a host buffer has pages missing; touch or fallocate all of it before registering it",
            ));
        }
        // Its owner could punch a hole that no huge page is left to fill, and a copy would then kill us.
        if rustix::fs::fstatfs(&memfd).is_ok_and(|mount| mount.f_type == libc::HUGETLBFS_MAGIC) {
            return Err(invalid(
                "a host buffer cannot be a hugetlb memfd; use a plain one, with MADV_COLLAPSE",
            ));
        }
        let mapping = Mapping::of(&memfd, len as usize)
            .map_err(|error| Error::os("cannot map a buffer for reading and writing", error))?;
        Ok(Self::new(mapping.address(), len, None, workers.defer(Box::new((mapping, notice)))))
    }

    /// Imports a job's GPU memory. This blocks. `notice` is dropped once this buffer's share of the import is closed.
    pub fn gpu(memory: &GpuMemory, gpus: &Gpus, job: u64, notice: impl Any + Send + Sync) -> Result<Self> {
        let uuid = parse_uuid(&memory.uuid)?;
        let handle =
            memory.ipc_handle[..].try_into().map_err(|_| invalid("a CUDA IPC handle has 64 bytes"))?;
        let (gpu, import) = gpus.import((job, uuid, Sharing::Handle), |context| {
            Import::new(context, Export { handle, offset: memory.offset }, memory.length)
        })?;
        Ok(Self::on_gpu(gpu, import.range().address, memory.length, (import, notice)))
    }

    /// The same for memory that is mapped in chunks, with a descriptor for each.
    pub fn gpu_chunks(
        memory: &GpuChunks,
        descriptors: Vec<OwnedFd>,
        gpus: &Gpus,
        job: u64,
        notice: impl Any + Send + Sync,
    ) -> Result<Self> {
        let uuid = parse_uuid(&memory.uuid)?;
        if descriptors.is_empty() || descriptors.len() != memory.sizes.len() {
            let (passed, named) = (descriptors.len(), memory.sizes.len());
            return Err(invalid(format!(
                "{passed} descriptors came with {named} sizes; give one of each for every chunk"
            )));
        }
        let chunks = Vec::from_iter(descriptors.iter().map(AsFd::as_fd).zip(memory.sizes.iter().copied()));
        let (gpu, import) = gpus.import((job, uuid, Sharing::Descriptors), |context| {
            ImportedChunks::new(context, &chunks, memory.offset, memory.length)
        })?;
        Ok(Self::on_gpu(gpu, import.range().address, memory.length, (import, notice)))
    }

    fn on_gpu(gpu: Arc<Gpu>, address: u64, len: u64, import: impl Any + Send + Sync) -> Self {
        let backing = gpu.workers.defer(Box::new(import) as _);
        Self::new(address, len, Some(gpu), backing)
    }

    fn new(address: u64, len: u64, gpu: Option<Arc<Gpu>>, backing: Backing) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        Self { serial, address, len, backing: Arc::new(backing), gpu, on_release: OnRelease::default() }
    }
}
