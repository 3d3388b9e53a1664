//! Keeps one client's work on a slow filesystem from holding what its work on others needs.

use std::{collections::HashMap, sync::Arc, thread};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::{Priority, proto};

/// The size of a pinned buffer for the client's copy.
pub(crate) const PINNED_BYTES: usize = 16 << 20;
/// A lane's share of those buffers, which it goes round as a ring.
pub(crate) const RING_BYTES: usize = 8 * PINNED_BYTES;

const TURNS: usize = 32;

/// What the transfers of one priority on one filesystem may hold at once.
pub(crate) struct Lane {
    /// A quarter of the stream's credits.
    pub credits: Semaphore,
    pub most_credits: u32,
    /// Staging buffers.
    pub staging: Semaphore,
    /// Copies to or from them. Copies that shared a CPU would all end late, with the drive idle until then.
    pub copies: Semaphore,
    /// Bytes of the pinned buffers for the client's copy.
    pub pinned_bytes: Semaphore,
    /// Copies between those and a GPU. Each has a thread that waits for it, and a few keep the stream busy.
    pub gpu_copies: Semaphore,
    /// Reads that start before the GPU work that they follow has finished, and their pinned bytes. Each is
    /// half of what the lane has, so that a stream that is held up cannot stop other transfers.
    pub early_reads: Semaphore,
    pub early_bytes: Semaphore,
    /// Staged transfers of several pieces, each of which holds its file open.
    pub turns: Semaphore,
}

#[derive(Default)]
pub(crate) struct Lanes(Mutex<HashMap<(u64, Priority), Arc<Lane>>>);

impl Lanes {
    pub fn get(&self, filesystem: u64, priority: Priority, limits: &proto::Limits) -> Arc<Lane> {
        let most_credits = (limits.credits / 4).max(1);
        let new = || {
            Arc::new(Lane {
                credits: Semaphore::new(most_credits as usize),
                most_credits,
                staging: Semaphore::new(6),
                copies: Semaphore::new(
                    thread::available_parallelism().map_or(1, |cpus| cpus.get().div_ceil(2)),
                ),
                pinned_bytes: Semaphore::new(RING_BYTES),
                gpu_copies: Semaphore::new(3),
                early_reads: Semaphore::new(TURNS / 2),
                early_bytes: Semaphore::new(RING_BYTES / 2),
                turns: Semaphore::new(TURNS),
            })
        };
        self.0.lock().entry((filesystem, priority)).or_insert_with(new).clone()
    }
}
