//! The interface of the engines that issue file I/O. Each such engine belongs to one I/O thread.

use std::{collections::VecDeque, io, os::fd::RawFd, sync::Arc, time::Duration};

use super::results::ChunkResult;
use crate::{base::Result, resource::Caller};

/// One read or write.
#[derive(Debug, Clone, Copy)]
pub struct Io {
    /// Comes back with the result.
    pub tag: usize,
    pub descriptor: RawFd,
    pub write: bool,
    pub address: u64,
    pub len: u32,
    pub offset: u64,
    /// The registration that covers the memory, if any.
    pub registered: Option<u16>,
    /// What `learn_caller` returned.
    pub personality: Option<u16>,
    /// Whether it goes to the kernel now, and not with the turn's batch.
    pub at_once: bool,
    /// Whether the kernel will copy enough to or from the page cache to hold up the calling thread.
    pub copies: bool,
}

/// How long a turn may sleep.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Wait {
    No,
    AtMost(Duration),
    Forever,
}

pub trait Engine {
    /// Queues an I/O, to be issued as the caller. Its result comes from a later turn, or through the result queue.
    ///
    /// # Safety
    /// The descriptor and the memory stay valid until that result has arrived.
    unsafe fn push(&mut self, io: Io, caller: &Arc<Caller>);

    /// Submits what is queued, sleeps until there is a result or a wake-up, and appends results.
    fn turn(&mut self, wait: Wait, results: &mut VecDeque<ChunkResult>);

    /// Pins memory once, so that I/O need not pin it each time. `None` if this engine has no such thing.
    ///
    /// # Safety
    /// The memory stays mapped until it is unregistered.
    unsafe fn register(&mut self, _address: u64, _len: u64) -> io::Result<Option<u16>> {
        Ok(None)
    }

    fn unregister(&mut self, _registration: u16) {}

    /// Stores a caller's credentials under a number. `None` if this engine switches for each I/O instead.
    fn learn_caller(&mut self, _caller: &Caller) -> Result<Option<u16>> {
        Ok(None)
    }

    fn forget_caller(&mut self, _personality: u16) {}
}
