//! A small pool of buffers, through which a copy of any size passes.

use std::cell::RefCell;

use anyhow::Result;
use gpuferry_client::{Buffer, Device};
use tokio::sync::{Semaphore, SemaphorePermit};

/// Buffers of one size, allocated on first use and lent in the order in which they are asked for.
pub struct Buffers {
    device: Device,
    size: usize,
    permits: Semaphore,
    idle: RefCell<Vec<Buffer>>,
}

pub struct Loan<'a> {
    pub buffer: Buffer,
    pool: &'a Buffers,
    _permit: SemaphorePermit<'a>,
}

impl Buffers {
    pub fn new(device: Device, size: usize, count: usize) -> Self {
        Self { device, size, permits: Semaphore::new(count), idle: RefCell::default() }
    }

    pub async fn borrow(&self) -> Result<Loan<'_>> {
        let _permit = self.permits.acquire().await?;
        let idle = self.idle.borrow_mut().pop();
        Ok(Loan {
            buffer: idle.map_or_else(|| Buffer::new(self.device, self.size), Ok)?,
            pool: self,
            _permit,
        })
    }
}

impl Loan<'_> {
    /// A loan that is only dropped is not reused, since work that failed may have left a transfer in flight on it.
    pub fn give_back(self) {
        self.pool.idle.borrow_mut().push(self.buffer);
    }
}
