//! Compares the chunks that are read from the cache with their checksums.

use std::sync::Arc;

use gpuferry_proto::Error;

use super::results::{ChunkResult, ResultQueue};
use crate::base::CallPool;
use crate::policy::{Chunk, MAX_IN_FLIGHT, pieces::PAGE};

/// Each thread checks about 10 GB/s.
const MAX_THREADS: usize = 8;
/// Checking this much takes less time than waking another thread.
const MAX_INLINE: u64 = 64 << 10;

struct Check {
    tag: usize,
    address: u64,
    first_page: usize,
    len: usize,
    checksums: Arc<[u32]>,
    results: ResultQueue,
}

impl Check {
    fn run(self) {
        // SAFETY: the caller of `start` keeps the memory until the result below. A client that writes there
        // meanwhile only makes the check fail.
        let bytes = unsafe { std::slice::from_raw_parts(self.address as *const u8, self.len) };
        let expected = self.checksums.get(self.first_page..).unwrap_or_default().iter().copied();
        let found = bytes.chunks(PAGE as usize).map(crc32fast::hash);
        let status = match expected.take(found.len()).eq(found) {
            true => Ok(()),
            false => Err(Error::new(libc::EBADMSG, "a cached block differs from its checksums")),
        };
        self.results.push(ChunkResult { tag: self.tag, bytes: 0, status, copies: Vec::new() });
    }
}

pub struct Checker {
    pool: CallPool<Check>,
    results: ResultQueue,
}

impl Checker {
    pub fn new(results: ResultQueue) -> Self {
        // With a thread on every CPU, the I/O thread would wait for one, and the drive's queue run empty.
        let threads =
            std::thread::available_parallelism().map_or(1, |cpus| (cpus.get() / 2).clamp(1, MAX_THREADS));
        Self { pool: CallPool::new("ferry-check", threads, MAX_IN_FLIGHT, Check::run), results }
    }

    /// Checks the whole pages that a chunk has read to `address`. `checksums` has one for each page of the file.
    ///
    /// # Safety
    /// The memory stays mapped until the result has arrived.
    pub unsafe fn start(&self, tag: usize, address: u64, chunk: &Chunk, checksums: Arc<[u32]>) {
        let (first_page, len) = ((chunk.file_offset / PAGE) as usize, chunk.len as usize);
        let check = Check { tag, address, first_page, len, checksums, results: self.results.clone() };
        if chunk.len <= MAX_INLINE { check.run() } else { self.pool.push(check) }
    }
}
