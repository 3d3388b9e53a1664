//! Limits on the blocks that one client has in flight, so that no client waits for another's backlog.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use gpuferry_proto::Priority;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::drive::Drives;
use crate::policy::Owner;
use crate::resource::cache::Key;

/// With blocks of 4 MiB, this many fill the window of a network filesystem, or of one cache drive.
pub const DEPTH: usize = 32;
/// How many fills may wait for their reader to pause.
const MAX_DEFERRED: usize = 256;
/// For each time this long that a reader has paused, one more block may be completed at once. So a short pause
/// queues little before the reader's next read, and a long one lets the fills reach full speed.
const PAUSE_PER_BLOCK: Duration = Duration::from_millis(20);
/// A run of this many reads is taken to go on.
const SEQUENTIAL_READS: u32 = 3;

/// The work of one stream at one priority on one source drive.
pub struct Lane {
    /// The owner of its fetches. That has a stream number of its own, since a fetch must neither queue behind the
    /// client's other transfers nor lose its credentials when the client goes.
    pub fetcher: Owner,
    pub hits: Semaphore,
    pub fetches: Arc<Semaphore>,
    pub deferred: Arc<Semaphore>,
    /// Held while a limited job earns a block in advance, so that it never owes more than one.
    pub earning: tokio::sync::Mutex<()>,
    activity: Mutex<Activity>,
    /// Whether a drive may have registered the client's credentials for a fetch.
    pub has_credentials: AtomicBool,
    drives: Arc<Drives>,
}

struct Activity {
    /// The reads that are under way, and the fills that are completing their blocks.
    counts: [u32; 2],
    last_read: Instant,
    /// Where the latest read ended, and how many in a row have begun where the one before ended.
    run: (Option<(Key, u64)>, u32),
}

const READS: usize = 0;
const FILLS: usize = 1;

/// Counts as a read or a fill of its lane until it is dropped.
pub struct Busy<'a>(&'a Lane, usize);

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        let mut activity = self.0.activity.lock();
        activity.counts[self.1] -= 1;
        if self.1 == READS {
            activity.last_read = Instant::now();
        }
    }
}

impl Lane {
    /// The right to start a fetch.
    pub async fn turn(&self) -> OwnedSemaphorePermit {
        self.fetches.clone().acquire_owned().await.expect("the semaphore is never closed")
    }

    /// Notes a read of a range, and also returns whether it is sequential.
    pub fn begin_read(&self, file: Key, range: Range<u64>) -> (Busy<'_>, bool) {
        let mut activity = self.activity.lock();
        let length =
            if activity.run.0 == Some((file, range.start)) { activity.run.1.saturating_add(1) } else { 1 };
        activity.run = (Some((file, range.end)), length);
        activity.counts[READS] += 1;
        (Busy(self, READS), length >= SEQUENTIAL_READS)
    }

    /// The right to fetch bytes that no reader has asked for. Unless it `is_pressing`, the reader must have paused.
    pub fn go_ahead(&self, is_pressing: bool) -> Option<Busy<'_>> {
        let mut activity = self.activity.lock();
        let [reads, fills] = activity.counts;
        let may_go =
            is_pressing || (reads == 0 && activity.last_read.elapsed() >= PAUSE_PER_BLOCK * (fills + 1));
        activity.counts[FILLS] += u32::from(may_go);
        may_go.then(|| Busy(self, FILLS))
    }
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
                fetcher: Owner {
                    connection: self.next_number.fetch_sub(1, Relaxed),
                    is_for_sharing: true,
                    ..owner
                },
                hits: Semaphore::new(self.hit_depth),
                fetches: Semaphore::new(DEPTH).into(),
                deferred: Semaphore::new(MAX_DEFERRED).into(),
                earning: tokio::sync::Mutex::default(),
                activity: Activity { counts: [0; 2], last_read: Instant::now(), run: (None, 0) }.into(),
                has_credentials: false.into(),
                drives: self.drives.clone(),
            });
            all.insert(id, Arc::downgrade(&lane));
            lane
        })
    }
}
