//! The result type of every engine, and the queue that carries results to an I/O thread.

use std::{io, sync::Arc};

use crossbeam_channel::{Receiver, Sender};
use gpuferry_proto::Error;

use crate::base::{Result, Wakeup};
use crate::policy::MAX_IN_FLIGHT;

/// The end of one operation on a chunk: a read, a write, or a set of GPU copies.
pub struct ChunkResult {
    /// The tag that the operation was submitted with.
    pub tag: usize,
    /// The bytes of file I/O done, which may be fewer than were asked for.
    pub bytes: u64,
    pub status: Result<()>,
    /// The list of a GPU copy, returned so that its allocation is reused. Empty for file I/O.
    pub copies: Vec<(u64, u64, u64)>,
}

impl ChunkResult {
    /// The result of a system call that returned a count or an errno.
    pub fn of_call(tag: usize, returned: Result<u64, i32>) -> Self {
        let error = |errno| Error::new(errno, io::Error::from_raw_os_error(errno).to_string());
        let status = returned.map(drop).map_err(error);
        Self { tag, bytes: returned.unwrap_or(0), status, copies: Vec::new() }
    }
}

/// Carries results from other threads to an I/O thread, with no allocation. The I/O thread never waits on
/// the channel itself, so neither end takes the channel's lock.
#[derive(Clone)]
pub struct ResultQueue {
    channel: Arc<(Sender<ChunkResult>, Receiver<ChunkResult>)>,
    pub wakeup: Arc<Wakeup>,
}

impl ResultQueue {
    pub fn new() -> io::Result<Self> {
        Ok(Self { channel: Arc::new(crossbeam_channel::bounded(MAX_IN_FLIGHT)), wakeup: Wakeup::new()? })
    }

    pub fn push(&self, result: ChunkResult) {
        assert!(
            self.channel.0.try_send(result).is_ok(),
            "each chunk in flight has at most one result waiting"
        );
        self.wakeup.wake();
    }

    pub fn is_empty(&self) -> bool {
        self.channel.1.is_empty()
    }

    pub fn pop(&self) -> Option<ChunkResult> {
        self.channel.1.try_recv().ok()
    }
}
