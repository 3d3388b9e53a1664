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
use gpuferry_proto::{Error, GpuChunks, register_buffer::Memory};
use rustix::fs::SealFlags;

use super::gpus::{Gpu, Gpus};
use super::release::OnRelease;
use crate::base::{Deferred, Result, Workers, invalid};

/// A value that is kept only for what dropping it does.
type Guard = Box<dyn Any + Send + Sync>;

/// Keeps a buffer's memory mapped or imported.
pub type Backing = Deferred<Guard>;

pub struct Buffer {
    pub serial: u64,
    /// In the daemon's address space; a device address if `gpu` is set.
    pub address: u64,
    pub len: u64,
    /// A holder of a clone of `backing`, such as an io_uring that has pinned the pages, adds a callback here
    /// that drops the clone. The callbacks must not block.
    pub on_release: OnRelease,
    pub backing: Arc<Backing>,
    pub gpu: Option<Arc<Gpu>>,
    /// Whether to register it with io_uring, which pays off for host memory that is used many times.
    pub is_worth_registering: bool,
}

pub fn parse_uuid(text: &str) -> Result<Uuid> {
    let unknown = |_| {
        let shown = printable(text).to_string();
        Error::new(libc::ENODEV, format!("unknown device '{shown:.64}': name a GPU by its UUID"))
    };
    text.parse().map_err(unknown)
}

impl Buffer {
    /// Maps or imports a job's memory. This blocks. `notice` is dropped once the memory has been unmapped, on
    /// `workers`, or once this buffer's share of the import has been closed.
    pub fn register(
        memory: Memory,
        passed: Vec<OwnedFd>,
        gpus: &Gpus,
        job: u64,
        workers: &Workers,
        notice: Guard,
    ) -> Result<Self> {
        let (address, len, gpu, memory): (_, _, _, Guard) = match memory {
            Memory::Host(host) => {
                let mapping = map_memfd(passed, host.length)?;
                (mapping.address(), host.length, None, Box::new(mapping))
            }
            Memory::Gpu(memory) => {
                let importer = (job, parse_uuid(&memory.uuid)?, Sharing::Handle);
                let handle = memory.ipc_handle[..]
                    .try_into()
                    .map_err(|_| invalid("a CUDA IPC handle has 64 bytes"))?;
                let export = Export { handle, offset: memory.offset };
                let (gpu, import) = gpus.import(importer, |it| Import::new(it, export, memory.length))?;
                (import.range().address, memory.length, Some(gpu), Box::new(import))
            }
            Memory::GpuChunks(GpuChunks { uuid, sizes, offset, length, .. }) => {
                let importer = (job, parse_uuid(&uuid)?, Sharing::Descriptors);
                if passed.is_empty() || passed.len() != sizes.len() {
                    let counts = format!("{} descriptors came with {} sizes", passed.len(), sizes.len());
                    return Err(invalid(format!("{counts}; give one of each for every chunk")));
                }
                let chunks = Vec::from_iter(passed.iter().map(AsFd::as_fd).zip(sizes));
                let (gpu, import) =
                    gpus.import(importer, |it| ImportedChunks::new(it, &chunks, offset, length))?;
                (import.range().address, length, Some(gpu), Box::new(import))
            }
        };
        let workers = gpu.as_ref().map_or(workers, |gpu| &gpu.workers);
        let buffer = Self::own(address, len, Box::new((memory, notice)), workers);
        Ok(Self { is_worth_registering: gpu.is_none(), gpu, ..buffer })
    }

    /// Host memory of the daemon's own, which `guard` keeps mapped until it is dropped on `workers`.
    pub(super) fn own(address: u64, len: u64, guard: Guard, workers: &Workers) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let (serial, backing) = (SERIAL.fetch_add(1, Ordering::Relaxed), Arc::new(workers.defer(guard)));
        let on_release = OnRelease::default();
        Self { serial, address, len, backing, gpu: None, on_release, is_worth_registering: false }
    }
}

fn map_memfd(mut passed: Vec<OwnedFd>, len: u64) -> Result<Mapping> {
    let memfd = passed.pop().ok_or_else(|| invalid("the packet for a host buffer carried no memfd"))?;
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
    // Missing pages would be allocated by the daemon, on its NUMA node and charged to its cgroup.
    if (stat.st_blocks as u64) * 512 < size {
        return Err(invalid(
            "a host buffer has pages missing; touch or fallocate all of it before registering it",
        ));
    }
    // The client could punch a hole while no huge page is free, and touching the hole would raise SIGBUS.
    if rustix::fs::fstatfs(&memfd).is_ok_and(|mount| mount.f_type == libc::HUGETLBFS_MAGIC) {
        return Err(invalid("a host buffer cannot be a hugetlb memfd; use a plain one, with MADV_COLLAPSE"));
    }
    Mapping::of(&memfd, len as usize)
        .map_err(|error| Error::os("cannot map a buffer for reading and writing", error))
}
