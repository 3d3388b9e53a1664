//! The interface of the engines that issue file I/O. Each instance belongs to one I/O thread.

use std::{collections::VecDeque, io, os::fd::RawFd, sync::Arc, time::Duration};

use super::results::ChunkResult;
use crate::{base::Result, resource::Caller};

/// One read or write.
#[derive(Debug, Clone, Copy)]
pub struct Io {
    /// Identifies the I/O in its result.
    pub tag: usize,
    pub descriptor: RawFd,
    pub write: bool,
    pub address: u64,
    pub len: u32,
    pub offset: u64,
    /// The registration that covers the memory, if any.
    pub registered: Option<u16>,
    /// The credentials to issue it with, as returned by `register_caller`.
    pub personality: Option<u16>,
    /// Whether to submit it at once, without waiting for `submit_and_wait`.
    pub submit_now: bool,
    /// Whether another thread must do it, because it may wait for a server or copies a lot of cached bytes.
    pub offload: bool,
}

/// The timeout that makes [`Engine::submit_and_wait`] return without sleeping.
pub const NO_WAIT: Option<Duration> = Some(Duration::ZERO);

pub trait Engine {
    /// Queues an I/O with `caller`'s credentials. Its result comes from `submit_and_wait` or the result queue.
    ///
    /// # Safety
    /// The descriptor and the memory stay valid until that result has arrived.
    unsafe fn push(&mut self, io: Io, caller: &Arc<Caller>);

    /// Submits the queued I/O, sleeps until a result, a wake-up or the timeout, and appends the results.
    fn submit_and_wait(&mut self, timeout: Option<Duration>, results: &mut VecDeque<ChunkResult>);

    /// How many bytes `register` may pin in all, or why it can pin none although it should.
    fn registration_limit(&self) -> io::Result<u64> {
        Ok(u64::MAX)
    }

    /// Whether the kernel scans all earlier registrations for each huge page of a new one.
    fn scans_registrations(&self) -> bool {
        false
    }

    /// Pins memory once, so that I/O need not pin it each time. `None` if this engine has no room for that.
    ///
    /// # Safety
    /// The memory stays mapped until it is unregistered.
    unsafe fn register(&mut self, _address: u64, _len: u64) -> io::Result<Option<u16>> {
        Ok(None)
    }

    fn unregister(&mut self, _registration: u16) {}

    /// Stores a caller's credentials and returns their id. `None` if this engine assumes them for each I/O.
    fn register_caller(&mut self, _caller: &Caller) -> Result<Option<u16>> {
        Ok(None)
    }

    fn unregister_caller(&mut self, _personality: u16) {}
}
