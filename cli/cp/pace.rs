//! The rate limit of one copy.

use std::{cell::Cell, time::Duration};

use tokio::time::Instant;

/// Time that was lost, as to a sync, is made up for only up to this much.
const BURST: Duration = Duration::from_millis(100);
const MIN_PIECE: usize = 64 << 10;

pub struct Pace {
    bytes_per_second: Option<u64>,
    spent_until: Cell<Instant>,
}

impl Pace {
    pub fn new(bytes_per_second: Option<u64>) -> Self {
        Self { bytes_per_second, spent_until: Instant::now().into() }
    }

    /// A power of two that takes no longer than a burst, so that the drive sees an even load.
    pub fn piece_bytes(&self, largest: usize) -> usize {
        let in_a_burst = |rate: u64| (rate as f64 * BURST.as_secs_f64()) as usize;
        1 << self.bytes_per_second.map_or(largest, in_a_burst).clamp(MIN_PIECE, largest).ilog2()
    }

    /// Waits until these bytes have been earned.
    pub async fn spend(&self, bytes: usize) {
        if let Some(rate) = self.bytes_per_second {
            let start = self.spent_until.get().max(Instant::now() - BURST);
            self.spent_until.set(start + Duration::from_secs_f64(bytes as f64 / rate as f64));
            tokio::time::sleep_until(self.spent_until.get()).await;
        }
    }
}
