//! The shared buffers that a client stages through.

use std::sync::{Arc, OnceLock};

use gpuferry_gpu::Pinned;
use parking_lot::Mutex;
use tokio::sync::SemaphorePermit;

use super::pieces::{Part, STAGING_BYTES};
use crate::{Buffer, Device, Result, lanes::Lane};

/// Buffers are made on first use, and kept. Each lane limits how many it has on loan.
#[derive(Default)]
pub(crate) struct Pool {
    idle: Mutex<Vec<Arc<Staging>>>,
}

pub struct Staging {
    /// Dropped before the buffer. A failure to pin only makes copies slower.
    pinned: OnceLock<Option<Pinned>>,
    pub buffer: Buffer,
}

/// A buffer on loan.
pub struct Loan<'a> {
    pub staging: Arc<Staging>,
    pool: &'a Pool,
    _permit: Option<SemaphorePermit<'a>>,
}

impl Pool {
    pub async fn borrow<'a>(&'a self, lane: &'a Lane) -> Result<Loan<'a>> {
        let _permit = lane.staging.acquire().await.ok();
        let idle = self.idle.lock().pop();
        let staging = match idle {
            Some(staging) => staging,
            None => {
                let buffer =
                    tokio::task::spawn_blocking(|| Buffer::new(Device::Host, STAGING_BYTES)).await??;
                Arc::new(Staging { pinned: OnceLock::new(), buffer })
            }
        };
        Ok(Loan { staging, pool: self, _permit })
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.pool.idle.lock().push(self.staging.clone());
    }
}

impl Staging {
    /// Copies the first `bytes` of some parts into their own memory, or out of it. This blocks.
    pub fn copy(&self, parts: &[Part], into_memory: bool, mut bytes: u64) -> Result<()> {
        let start = self.buffer.address();
        for run in parts.chunk_by(|a, b| a.slice.buffer.identity() == b.slice.buffer.identity()) {
            let storage = run[0].slice.buffer.storage();
            if let Some(context) = storage.gpu() {
                // SAFETY: the buffer outlives the pin, and every copy is waited for.
                self.pinned
                    .get_or_init(|| unsafe { Pinned::new(context, start as *mut u8, STAGING_BYTES) }.ok());
            }
            let ranges = run.iter().map(|part| {
                let len = bytes.min(part.slice.len as u64);
                bytes -= len;
                (part.slice.offset, start + part.at as u64, len as usize)
            });
            // SAFETY: the slices were checked and claimed at submission, and `cut` keeps the parts
            // inside the staging buffer, which is on loan to this piece alone.
            unsafe { storage.copy(into_memory, ranges) }?;
        }
        Ok(())
    }
}
