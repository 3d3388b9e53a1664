//! Rings carry streams of small reads from one handle into one shared buffer. The reads go through a shared
//! page that the daemon's I/O thread polls, so they bypass both the client's thread and gRPC.
//!
//! A ring opens by itself when such reads come close together, and closes when they pause. It reports only
//! successes: any read that it did not complete is sent again as an ordinary transfer.

mod reads;
mod table;
mod task;

use std::sync::Arc;

pub(crate) use reads::{ReadId, Ring};
use table::Table;
use task::RingTask;

use crate::model::{Location, Slice, Transfer};
use crate::proto::{Route, ring::READ_BYTES};

pub(crate) enum Lookup {
    Found(Arc<Ring>),
    /// A ring is opening for later reads. The caller must spawn its task.
    Opening(RingTask),
    None,
}

/// Finds the ring for a transfer. `client` is the client's unique id.
pub(crate) fn find(transfer: &Transfer, client: u64) -> Lookup {
    let (handle, buffer) = match (transfer.file.handle(), &transfer.segments[..]) {
        (Some(handle), [(_, slice)]) if suits_a_ring(transfer, slice) => (handle, &slice.buffer),
        _ => return Lookup::None,
    };
    let (mut table, priority) = (Table::of(handle), transfer.settings.priority);
    let key = (client, buffer.identity(), priority);
    if let Some((_, ring)) = table.rings.iter().find(|(known, _)| *known == key) {
        return Lookup::Found(ring.clone());
    }
    // Taken before `closing` is read, so that a concurrent close either waits for the ring or prevents it.
    let in_use = handle.users.token();
    if !table.count_miss(key) || handle.closing.is_cancelled() {
        return Lookup::None;
    }
    let Ok(ring) = Ring::new() else { return Lookup::None };
    table.rings.push((key, ring.clone()));
    let (handle, buffer) = (handle.clone(), buffer.clone());
    Lookup::Opening(RingTask { ring, handle, buffer, priority, _in_use: in_use })
}

fn suits_a_ring(Transfer { settings, .. }: &Transfer, slice: &Slice) -> bool {
    let tuning = settings.tuning;
    !settings.writes()
        && !settings.cached
        && !settings.warms
        && matches!(settings.route, Route::Auto | Route::Host)
        && matches!(slice.buffer.storage().location, Location::Shared(_))
        && (1..READ_BYTES as usize).contains(&slice.len)
        && slice.check().is_ok()
        && (tuning.block_size == 0 || tuning.block_size as usize >= slice.len)
        && !tuning.single_submit()
        && tuning.check().is_ok()
}
