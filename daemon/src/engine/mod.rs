//! Engines issue a drive's file I/O. Each belongs to one I/O thread.

mod threads;
mod uring;

use std::{
    collections::VecDeque,
    io,
    os::fd::{BorrowedFd, RawFd},
    sync::Arc,
    time::Duration,
};

use gpuferry_proto as proto;

use crate::{EngineChoice, drive::Mailbox, identity::Caller};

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
    /// Queues an I/O, to be issued as the caller. Its result comes from a later turn, or by mail.
    ///
    /// # Safety
    /// The descriptor and the memory stay valid until that result has arrived.
    unsafe fn push(&mut self, io: Io, caller: &Arc<Caller>);

    /// Submits what is queued, sleeps until there is a result or mail, and appends results: a count, or
    /// an errno.
    fn turn(&mut self, wait: Wait, results: &mut VecDeque<(usize, Result<u64, i32>)>);

    /// Pins memory once, so that I/O need not pin it each time. `None` if this engine has no such thing.
    ///
    /// # Safety
    /// The memory stays mapped until it is unregistered.
    unsafe fn register(&mut self, _address: u64, _len: u64) -> io::Result<Option<u16>> {
        Ok(None)
    }

    fn unregister(&mut self, _registration: u16) {}

    /// Stores a caller's credentials under a number. `None` if this engine switches for each I/O instead.
    fn learn_caller(&mut self, _caller: &Caller) -> crate::Result<Option<u16>> {
        Ok(None)
    }

    fn forget_caller(&mut self, _personality: u16) {}
}

/// The engine in use, and why, if it is not the one preferred.
#[derive(Debug, Clone)]
pub struct Selection {
    pub engine: proto::Engine,
    pub fallback: Option<String>,
}

/// Starts the chosen engine on the calling thread. `lifeline` is kept open for as long as its I/O can
/// touch memory, even past the death of the process.
pub fn start(
    choice: EngineChoice,
    mailbox: &Mailbox,
    lifeline: BorrowedFd<'_>,
) -> Result<(Box<dyn Engine>, Selection), String> {
    let threads = |fallback| {
        let engine: Box<dyn Engine> = Box::new(threads::Threads::new(mailbox.clone()));
        Ok((engine, Selection { engine: proto::Engine::Threads, fallback }))
    };
    if choice == EngineChoice::Threads {
        return threads(None);
    }
    match uring::Uring::new(mailbox.clone(), lifeline) {
        Ok(ring) => Ok((Box::new(ring), Selection { engine: proto::Engine::IoUring, fallback: None })),
        Err(error) if choice == EngineChoice::Auto => {
            threads(Some(format!("using the threads engine, since {}", uring::explain(&error))))
        }
        Err(error) => Err(format!("{}, or use --engine threads", uring::explain(&error))),
    }
}
