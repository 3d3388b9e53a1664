//! How many CUDA graph captures PyTorch has under way. The count changes and is read only under the GIL,
//! so no capture can begin between a look at it and the event that a transfer then records.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pyo3::prelude::*;

/// Among a transfer's streams, this asks for all streams unless that would end a capture. No stream has it.
pub const ALL_STREAMS: usize = usize::MAX;

static UNDER_WAY: AtomicUsize = AtomicUsize::new(0);

/// A capture may have begun before counting did, so the count stops at zero.
#[pyfunction]
pub fn count_capture(begins: bool) {
    let count = UNDER_WAY.load(Relaxed);
    UNDER_WAY.store(if begins { count + 1 } else { count.saturating_sub(1) }, Relaxed);
}

/// The streams to name to the client, for which none means all.
pub fn streams_to_follow(_: Python<'_>, mut streams: Vec<usize>) -> Vec<usize> {
    let follows_all = streams.contains(&ALL_STREAMS) && UNDER_WAY.load(Relaxed) == 0;
    streams.retain(|&stream| stream != ALL_STREAMS && !follows_all);
    streams
}
