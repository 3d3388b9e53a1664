//! `pread` and `pwrite` on a pool of threads, for hosts that block io_uring.

use std::{collections::VecDeque, io, sync::Arc, time::Duration};

use super::file_io::{Engine, Io, NO_WAIT};
use super::results::{ChunkResult, ResultQueue};
use crate::{base::CallPool, policy::MAX_IN_FLIGHT, resource::Caller};

pub struct Threads {
    pool: CallPool<(Io, Arc<Caller>, ResultQueue)>,
    results: ResultQueue,
}

impl Threads {
    pub fn new(results: ResultQueue, count: u32) -> Self {
        let work = |(io, caller, results): (Io, Arc<Caller>, ResultQueue)| {
            // SAFETY: the caller of `push` keeps the descriptor and memory until the result below arrives.
            let result = unsafe { call(io, &caller) };
            results.push(ChunkResult::of_call(io.tag, result));
        };
        Self { pool: CallPool::new("ferry-pread", count as usize, MAX_IN_FLIGHT, work), results }
    }
}

/// # Safety
/// The descriptor and the memory are valid until this returns.
unsafe fn call(io: Io, caller: &Caller) -> Result<u64, i32> {
    let _as_caller = caller.assume().map_err(|error| error.errno)?;
    let (len, offset) = (io.len as usize, io.offset as i64);
    // SAFETY: as the caller promised.
    let count = unsafe {
        if io.write {
            libc::pwrite(io.descriptor, io.address as _, len, offset)
        } else {
            libc::pread(io.descriptor, io.address as _, len, offset)
        }
    };
    u64::try_from(count).map_err(|_| io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO))
}

impl Engine for Threads {
    unsafe fn push(&mut self, io: Io, caller: &Arc<Caller>) {
        self.pool.push((io, caller.clone(), self.results.clone()));
    }

    fn submit_and_wait(&mut self, timeout: Option<Duration>, _results: &mut VecDeque<ChunkResult>) {
        if timeout != NO_WAIT {
            self.results.wakeup.wait(timeout);
        }
    }
}
