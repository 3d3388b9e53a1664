//! One handle's rings, and the policy for when to open another.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};

use super::reads::Ring;
use crate::{model::OpenFile, proto::Priority};

/// A ring opens after this many reads in a row with the same key.
const READS_TO_OPEN: u32 = 8;
/// A gap of this length ends a run of reads, and closes an idle ring.
pub(super) const IDLE_TIMEOUT: Duration = Duration::from_millis(100);
/// No ring opens for this long after one has failed to help.
const BACKOFF: Duration = Duration::from_secs(2);
const MAX_RINGS: usize = 8;

/// What the reads of one ring have in common: the client's id, the buffer's identity, and the priority.
pub(super) type Key = (u64, usize, Priority);

#[derive(Default)]
pub(super) struct Table {
    pub rings: Vec<(Key, Arc<Ring>)>,
    /// The latest run of reads that found no ring: their key, their count, and the time of the last.
    pub misses: Option<(Key, u32, Instant)>,
    /// When a ring last failed to help.
    pub failed: Option<Instant>,
}

impl Table {
    pub fn of(handle: &OpenFile) -> MutexGuard<'_, Self> {
        let slot = handle.rings.get_or_init(|| Box::new(Mutex::<Self>::default()));
        slot.downcast_ref::<Mutex<Self>>().expect("only this function fills the slot").lock()
    }

    /// Counts a read that found no ring, and returns whether to open one.
    pub fn count_miss(&mut self, key: Key) -> bool {
        let now = Instant::now();
        let earlier = self.misses.filter(|(known, _, last)| *known == key && now - *last < IDLE_TIMEOUT);
        let count = earlier.map_or(1, |(_, count, _)| count.saturating_add(1));
        self.misses = Some((key, count, now));
        count >= READS_TO_OPEN
            && self.failed.is_none_or(|when| now - when >= BACKOFF)
            && self.rings.len() < MAX_RINGS
    }
}
