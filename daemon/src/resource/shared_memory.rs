//! The memory that a shared read is fetched into. It is a file, so that each reader's copy is an ordinary transfer.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use gpuferry_os::mapping::Mapping;
use rustix::fs::Mode;

use super::buffers::Buffer;
use super::files::{File, OpenFile};
use crate::base::Workers;
use crate::policy::pieces::PAGE;

pub(super) const NAME: &str = "the memory of a shared read";

#[derive(Clone)]
pub struct SharedMemory {
    pub file: Arc<File>,
    /// The file's mapping, which is zeroed at first and has whole pages.
    pub buffer: Arc<Buffer>,
}

impl SharedMemory {
    /// Memory that only this daemon can reach. It is freed on `workers`. This blocks.
    pub fn new(len: u64, workers: &Workers) -> io::Result<Self> {
        let (file, mapping) = Mapping::shareable(len as usize)?;
        Self::of(file, mapping, (), workers)
    }

    /// `name` is dropped before the mapping, which holds the file's lock for as long as it exists.
    pub(super) fn of(
        file: OwnedFd,
        mapping: Mapping,
        name: impl Send + Sync + 'static,
        workers: &Workers,
    ) -> io::Result<Self> {
        let buffer =
            Buffer::own(mapping.address(), mapping.size() as u64, Box::new((name, mapping)), workers);
        Ok(Self { file: workers.defer(OpenFile::own(file, NAME)?).into(), buffer: buffer.into() })
    }

    /// The CRC-32 of each page that holds one of the first `len` bytes. Nothing may be writing to the memory.
    pub fn checksums(&self, len: u64) -> impl Iterator<Item = u32> {
        let len = len.next_multiple_of(PAGE).min(self.buffer.len) as usize;
        // SAFETY: `self` keeps the memory mapped for as long as the iterator borrows it.
        let bytes = unsafe { std::slice::from_raw_parts(self.buffer.address as *const u8, len) };
        bytes.chunks(PAGE as usize).map(crc32fast::hash)
    }

    /// Lets other daemons use memory from the exchange.
    pub fn publish(&self) {
        // Without this, the other daemons only fetch the bytes themselves.
        let _ = rustix::fs::fchmod(self.file.as_fd(), Mode::RUSR);
    }
}
