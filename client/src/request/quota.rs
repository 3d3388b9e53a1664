//! Limits for each filesystem and priority, so that a slow filesystem cannot starve the client's other work.

use std::{collections::HashMap, sync::Arc, thread};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::proto::{self, Priority};

/// The size of one pinned buffer for the client's GPU copies.
pub(crate) const PINNED_BYTES: usize = 16 << 20;
/// How many bytes of those buffers one quota may hold.
pub(crate) const PINNED_QUOTA: usize = 8 * PINNED_BYTES;

/// How many staged pieces of host memory one transfer has with the daemon. As many again are being copied or are
/// ready to go, so that a drive which ends several pieces at once gets new ones without waiting for a copy.
pub(crate) const HOST_PIECES_SENT: usize = 8;

const MAX_OPEN_FILES: usize = 32;

/// What the transfers of one priority on one filesystem may hold at once.
pub(crate) struct Quota {
    /// A quarter of the stream's credits.
    pub credits: Semaphore,
    pub max_credits: u32,
    /// Staging buffers for host memory.
    pub staging: Semaphore,
    /// Those among them that the daemon is reading or writing. Both are a little more than one transfer takes.
    pub staging_sent: Semaphore,
    /// Copies to or from those. If copies shared a CPU, all would finish late and leave the drive idle.
    pub copies: Semaphore,
    /// Bytes of pinned staging buffers for GPU memory.
    pub pinned_bytes: Semaphore,
    /// Copies between those and a GPU. Each occupies a thread, and a few suffice to keep the stream busy.
    pub gpu_copies: Semaphore,
    /// Reads that start before the caller's earlier GPU work has finished, and their pinned bytes. Both get
    /// only half of the quota, so that a stalled CUDA stream cannot block other transfers.
    pub early_reads: Semaphore,
    pub early_bytes: Semaphore,
    /// Staged transfers of several pieces, each of which holds its file open.
    pub open_files: Semaphore,
    /// Lookups and reopens that no credits cover. On a stuck mount, each keeps one of the client's threads.
    pub lookups: Arc<Semaphore>,
}

#[derive(Default)]
pub(crate) struct Quotas(Mutex<HashMap<(u64, Priority), Arc<Quota>>>);

impl Quotas {
    pub fn get(&self, filesystem: u64, priority: Priority, limits: &proto::Limits) -> Arc<Quota> {
        let max_credits = (limits.credits / 4).max(1);
        let new = || {
            Arc::new(Quota {
                credits: Semaphore::new(max_credits as usize),
                max_credits,
                staging: Semaphore::new(2 * HOST_PIECES_SENT + 2),
                staging_sent: Semaphore::new(HOST_PIECES_SENT + 2),
                copies: Semaphore::new(
                    thread::available_parallelism().map_or(1, |cpus| cpus.get().div_ceil(2)),
                ),
                pinned_bytes: Semaphore::new(PINNED_QUOTA),
                gpu_copies: Semaphore::new(3),
                early_reads: Semaphore::new(MAX_OPEN_FILES / 2),
                early_bytes: Semaphore::new(PINNED_QUOTA / 2),
                open_files: Semaphore::new(MAX_OPEN_FILES),
                lookups: Semaphore::new(4).into(),
            })
        };
        self.0.lock().entry((filesystem, priority)).or_insert_with(new).clone()
    }
}
