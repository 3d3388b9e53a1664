//! Engines move a chunk's bytes: io_uring, threads and cuFile do file I/O, and copy threads do GPU copies.
//! They all answer with a [`ChunkResult`].

mod arena;
mod checker;
mod copier;
mod cufile;
mod file_io;
mod results;
mod threads;
mod uring;
mod uring_setup;

use std::os::fd::BorrowedFd;

pub use arena::{ARENA, Arena, Memory};
pub use checker::Checker;
pub use copier::{Copier, Copiers, CopyOrder};
pub use cufile::CufileCall;
pub use file_io::{Engine, Io, NO_WAIT};
use gpuferry_proto as proto;
pub use results::{ChunkResult, ResultQueue};
pub use uring::memlock_limit;

use crate::base::EngineChoice;

/// How many blocking calls a drive may have under way. On a network filesystem, each waits for a round trip.
const LOCAL_THREADS: u32 = 32;
const NETWORK_THREADS: u32 = 128;

/// The engine in use. If it is not the preferred one, `fallback` says why.
#[derive(Debug, Clone)]
pub struct Selection {
    pub engine: proto::Engine,
    pub fallback: Option<String>,
}

/// Starts the chosen engine on the calling thread. The engine keeps `lifeline` open for as long as its
/// I/O can touch memory, which can be after the process has died.
pub fn start(
    choice: EngineChoice,
    is_network: bool,
    results: &ResultQueue,
    lifeline: BorrowedFd<'_>,
) -> Result<(Box<dyn Engine>, Selection), String> {
    let threads = |fallback| {
        let count = if is_network { NETWORK_THREADS } else { LOCAL_THREADS };
        let engine: Box<dyn Engine> = Box::new(threads::Threads::new(results.clone(), count));
        Ok((engine, Selection { engine: proto::Engine::Threads, fallback }))
    };
    if choice == EngineChoice::Threads {
        return threads(None);
    }
    match uring::Uring::new(results.wakeup.clone(), lifeline, is_network.then_some(NETWORK_THREADS)) {
        Ok(ring) => Ok((Box::new(ring), Selection { engine: proto::Engine::IoUring, fallback: None })),
        Err(error) if choice == EngineChoice::Auto => {
            threads(Some(format!("using the threads engine, since {}", uring_setup::explain(&error))))
        }
        Err(error) => Err(format!("{}, or use --engine threads", uring_setup::explain(&error))),
    }
}
