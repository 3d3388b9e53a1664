//! Counts PyTorch's CUDA graph captures in progress. The count is accessed only under the GIL, so no capture
//! can begin between checking it and recording a transfer's event.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pyo3::prelude::*;

/// A pseudo-stream that means "wait for all streams", unless that would invalidate a capture in progress.
pub const ALL_STREAMS: usize = usize::MAX;

static IN_PROGRESS: AtomicUsize = AtomicUsize::new(0);

/// A capture may have begun before counting did, so the count stops at zero.
#[pyfunction]
pub fn count_capture(begins: bool) {
    let count = IN_PROGRESS.load(Relaxed);
    IN_PROGRESS.store(if begins { count + 1 } else { count.saturating_sub(1) }, Relaxed);
}

/// Resolves [`ALL_STREAMS`]. To the Rust client, an empty list means all streams.
pub fn streams_to_follow(_: Python<'_>, mut streams: Vec<usize>) -> Vec<usize> {
    let follows_all = streams.contains(&ALL_STREAMS) && IN_PROGRESS.load(Relaxed) == 0;
    streams.retain(|&stream| stream != ALL_STREAMS && !follows_all);
    streams
}
