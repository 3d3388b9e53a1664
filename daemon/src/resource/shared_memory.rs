//! The memory that a shared read is fetched into. It is a file, so that each reader's copy is an ordinary transfer.
//!
//! Where a host has several daemons, the file has a name in their peer directory. Its owner locks it, and makes it
//! read-only once it is complete. All of this blocks.

use std::{
    fs, io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
    sync::Arc,
};

use gpuferry_os::{byte_lock, mapping::Mapping};
use rustix::{
    fs::{AtFlags, FallocateFlags, FlockOperation, Mode, OFlags},
    io::Errno,
};

use super::buffers::Buffer;
use super::cache::private_directory;
use super::files::{File, OpenFile};
use crate::base::Workers;
use crate::policy::pieces::PAGE;

const NAME: &str = "the memory of a shared read";

#[derive(Clone)]
pub struct SharedMemory {
    pub file: Arc<File>,
    /// The file's mapping, which is zeroed at first and has whole pages.
    pub buffer: Arc<Buffer>,
}

impl SharedMemory {
    /// Memory that only this daemon can reach. It is freed on `workers`.
    pub fn new(len: u64, workers: &Workers) -> io::Result<Self> {
        let (file, mapping) = Mapping::shareable(len as usize)?;
        Self::of(file, mapping, None, workers)
    }

    fn of(file: OwnedFd, mapping: Mapping, name: Option<Name>, workers: &Workers) -> io::Result<Self> {
        let buffer =
            Buffer::own(mapping.address(), mapping.size() as u64, Box::new((mapping, name)), workers);
        Ok(Self { file: workers.defer(OpenFile::own(file, NAME)?).into(), buffer: buffer.into() })
    }

    /// The CRC-32 of each page that holds one of the first `len` bytes. Nothing may be writing to the memory.
    pub fn checksums(&self, len: u64) -> impl Iterator<Item = u32> {
        let len = len.next_multiple_of(PAGE).min(self.buffer.len) as usize;
        // SAFETY: `self` keeps the memory mapped for as long as the iterator borrows it.
        let bytes = unsafe { std::slice::from_raw_parts(self.buffer.address as *const u8, len) };
        bytes.chunks(PAGE as usize).map(crc32fast::hash)
    }

    /// Lets other daemons use memory from [`Exchange::take`].
    pub fn publish(&self) {
        // Without this, the other daemons only fetch the bytes themselves.
        let _ = rustix::fs::fchmod(self.file.as_fd(), Mode::RUSR);
    }
}

/// A file's name in the exchange, which is removed when this is dropped.
struct Name(Arc<OwnedFd>, String);

impl Drop for Name {
    fn drop(&mut self) {
        let _ = rustix::fs::unlinkat(&self.0, &self.1, AtFlags::empty());
    }
}

pub enum Offer {
    /// No daemon has the bytes. The caller is to fetch them into this memory, and publish it.
    Empty(SharedMemory),
    /// Another daemon is fetching them.
    Coming,
    Complete(Arc<File>),
}

/// The directory through which a host's daemons share reads.
pub struct Exchange {
    path: PathBuf,
    directory: Arc<OwnedFd>,
}

impl AsFd for Exchange {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

impl Exchange {
    pub fn open(peer_directory: &Path) -> io::Result<Self> {
        let path = peer_directory.join("v1.reads");
        let exchange = Self { directory: private_directory(&path)?.into(), path };
        byte_lock::share(exchange.directory.as_fd(), 0)?;
        exchange.sweep();
        Ok(exchange)
    }

    /// This does not block.
    pub fn has_peers(&self) -> bool {
        byte_lock::is_held_elsewhere(self.directory.as_fd(), 0)
    }

    pub fn take(&self, name: String, len: u64, workers: &Workers) -> io::Result<Offer> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = match rustix::fs::openat(&self.directory, &name, flags, Mode::RUSR | Mode::WUSR) {
            Err(Errno::EXIST) => return self.join(&name, workers),
            file => file?,
        };
        let name = Name(self.directory.clone(), name);
        rustix::fs::flock(&file, FlockOperation::LockExclusive)?;
        // The directory is usually under /run, which the whole host needs.
        let space = rustix::fs::fstatvfs(&file)?;
        if space.f_bavail.saturating_mul(space.f_frsize)
            < (space.f_blocks / 2).saturating_mul(space.f_frsize).min(4 << 30)
        {
            return Err(io::ErrorKind::StorageFull.into());
        }
        rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, len.next_multiple_of(PAGE))?;
        let mapping = Mapping::of(&file, len as usize)?;
        SharedMemory::of(file, mapping, Some(name), workers).map(Offer::Empty)
    }

    fn join(&self, name: &str, workers: &Workers) -> io::Result<Offer> {
        let Some(file) = self.open_unless_abandoned(name) else { return Ok(Offer::Coming) };
        Ok(match Mode::from_raw_mode(rustix::fs::fstat(&file)?.st_mode).contains(Mode::WUSR) {
            true => Offer::Coming,
            false => Offer::Complete(workers.defer(OpenFile::own(file, NAME)?).into()),
        })
    }

    /// Removes the file instead if its owner has died. At worst it has only just been made, and is fetched twice.
    fn open_unless_abandoned(&self, name: &str) -> Option<OwnedFd> {
        let file = rustix::fs::openat(&self.directory, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
            .ok()?;
        let is_owned = rustix::fs::flock(&file, FlockOperation::NonBlockingLockShared).is_err();
        if !is_owned {
            drop(Name(self.directory.clone(), name.into()));
        }
        is_owned.then_some(file)
    }

    /// Removes what dead daemons have left.
    pub fn sweep(&self) {
        for entry in fs::read_dir(&self.path).into_iter().flatten().flatten() {
            self.open_unless_abandoned(&entry.file_name().to_string_lossy());
        }
    }
}
