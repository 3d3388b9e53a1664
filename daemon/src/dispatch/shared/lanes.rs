//! Limits on the blocks that one client has in flight, so that no client waits for another's backlog.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use gpuferry_proto::Priority;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::drive::Drives;
use crate::policy::Owner;

/// With blocks of 4 MiB, this many fill the window of a network filesystem, or of one cache drive.
pub const DEPTH: usize = 32;
/// How many fills that small reads have caused may wait for their turn.
const MAX_SMALL_FILLS: usize = 16;

/// The work of one stream at one priority on one source drive.
pub struct Lane {
    /// The owner of its fetches. That has a stream number of its own, since a fetch must neither queue behind the
    /// client's other transfers nor lose its credentials when the client goes.
    pub fetcher: Owner,
    pub hits: Semaphore,
    pub fetches: Arc<Semaphore>,
    /// The rest of a block that a small read wanted is fetched only one block at a time, or it would crowd out
    /// that client's next reads.
    pub small_fills: Arc<Semaphore>,
    pub small_fill_turn: Arc<Semaphore>,
    /// Whether a drive may have registered the client's credentials for a fetch.
    pub has_credentials: AtomicBool,
    drives: Arc<Drives>,
}

impl Drop for Lane {
    fn drop(&mut self) {
        if *self.has_credentials.get_mut() {
            self.drives.forget_stream(self.fetcher.connection);
        }
    }
}

/// The stream, the priority and the source's `st_dev`.
type Id = (u64, Priority, u64);

pub struct Lanes {
    drives: Arc<Drives>,
    /// How many blocks a lane reads from the cache at once.
    pub hit_depth: usize,
    /// Counts down, so that it never meets the numbers of streams.
    next_number: AtomicU64,
    all: Mutex<HashMap<Id, Weak<Lane>>>,
}

impl Lanes {
    pub fn new(drives: Arc<Drives>, cache_directories: usize) -> Self {
        let hit_depth = DEPTH * cache_directories.max(1);
        Self { drives, hit_depth, next_number: u64::MAX.into(), all: Mutex::default() }
    }

    pub fn of(&self, owner: Owner, filesystem: u64) -> Arc<Lane> {
        let (mut all, id) = (self.all.lock(), (owner.connection, owner.priority, filesystem));
        all.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| {
            all.retain(|_, lane| lane.strong_count() > 0);
            let lane = Arc::new(Lane {
                fetcher: Owner { connection: self.next_number.fetch_sub(1, Relaxed), ..owner },
                hits: Semaphore::new(self.hit_depth),
                fetches: Semaphore::new(DEPTH).into(),
                small_fills: Semaphore::new(MAX_SMALL_FILLS).into(),
                small_fill_turn: Semaphore::new(1).into(),
                has_credentials: false.into(),
                drives: self.drives.clone(),
            });
            all.insert(id, Arc::downgrade(&lane));
            lane
        })
    }
}
