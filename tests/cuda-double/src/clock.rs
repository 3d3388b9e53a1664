//! Waits that keep the modelled rates.

use std::{
    hint, thread,
    time::{Duration, Instant},
};

/// A sleep overshoots by about this much, so the end of a wait is spent spinning.
const OVERSHOOT: Duration = Duration::from_micros(70);

pub fn wait_until(deadline: Instant) {
    thread::sleep(deadline.saturating_duration_since(Instant::now() + OVERSHOOT));
    while Instant::now() < deadline {
        hint::spin_loop();
    }
}

/// The time that `len` bytes take, given the time for one MiB.
pub fn time_for(len: usize, per_mib: Duration) -> Duration {
    per_mib.mul_f64(len as f64 / f64::from(1 << 20))
}
