//! A small pool of buffers, through which a copy of any size passes.

use std::cell::RefCell;

use anyhow::Result;
use gpuferry_client::{Buffer, Device};
use tokio::sync::Semaphore;

/// Buffers of one size, allocated on first use.
pub struct Buffers {
    device: Device,
    pub size: usize,
    permits: Semaphore,
    idle: RefCell<Vec<Buffer>>,
}

impl Buffers {
    pub fn new(device: Device, size: usize, count: usize) -> Self {
        Self { device, size, permits: Semaphore::new(count), idle: RefCell::default() }
    }

    /// Lends a buffer to `work`. It is reused only after success, since work that failed or was cancelled may
    /// have left a transfer in flight on it.
    pub async fn with<T>(&self, work: impl AsyncFnOnce(&Buffer) -> Result<T>) -> Result<T> {
        let _permit = self.permits.acquire().await?;
        let idle = self.idle.borrow_mut().pop();
        let buffer = idle.map_or_else(|| Buffer::new(self.device, self.size), Ok)?;
        let value = work(&buffer).await?;
        self.idle.borrow_mut().push(buffer);
        Ok(value)
    }
}
