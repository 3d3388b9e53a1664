//! Client memory that the daemon can reach.

use std::{
    any::Any,
    os::fd::OwnedFd,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use gpuferry_gpu::{Export, Import};
use gpuferry_os::{mapping::Mapping, text::printable};
use gpuferry_proto::{Error, GpuMemory};
use parking_lot::Mutex;
use rustix::fs::SealFlags;

use crate::{
    Result,
    drive::{Mailbox, Message},
    gpu_error,
    gpus::{Gpu, Gpus},
    invalid,
    workers::{Deferred, Workers},
};

/// Keeps a buffer's memory mapped or imported.
pub type Backing = Deferred<Box<dyn Any + Send + Sync>>;

pub struct Buffer {
    pub serial: u64,
    /// In the daemon's address space; a device address if `gpu` is set.
    pub address: u64,
    pub len: u64,
    backing: Arc<Backing>,
    pub gpu: Option<Arc<Gpu>>,
    /// The drives that hold the backing too.
    borrowers: Mutex<Vec<Mailbox>>,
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

    /// Imports GPU memory. This blocks. `notice` is dropped once this buffer's share of the import is closed.
    pub fn gpu(memory: &GpuMemory, gpus: &Gpus, notice: impl Any + Send + Sync) -> Result<Self> {
        let unknown =
            |why| Error::new(libc::ENODEV, format!("unknown device '{}': {why}", printable(&memory.uuid)));
        let uuid = memory.uuid.parse().map_err(|_| unknown("a GPU goes by its UUID"))?;
        let handle =
            memory.ipc_handle[..].try_into().map_err(|_| invalid("a CUDA IPC handle has 64 bytes"))?;
        let gpu = gpus.get(uuid)?;
        let import = Import::new(&gpu.context, Export { handle, offset: memory.offset }, memory.length)
            .map_err(gpu_error)?;
        let address = import.range().address;
        let backing = gpu.workers.defer(Box::new((import, notice)) as _);
        Ok(Self::new(address, memory.length, Some(gpu), backing))
    }

    fn new(address: u64, len: u64, gpu: Option<Arc<Gpu>>, backing: Backing) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        Self { serial, address, len, backing: Arc::new(backing), gpu, borrowers: Mutex::default() }
    }

    /// Lets a drive keep the memory mapped. It is told to let go when the buffer is dropped.
    pub fn lend_to(&self, drive: &Mailbox) -> Arc<Backing> {
        self.borrowers.lock().push(drive.clone());
        self.backing.clone()
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.borrowers.get_mut().iter().for_each(|drive| drive.post(Message::ForgetBuffer(self.serial)));
    }
}
