//! What becomes of completions besides their client: counters, and the Watch stream.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering},
    time::Instant,
};

use gpuferry_proto::{Completion, Direction, StatsResponse, Traffic, WatchResponse};
use parking_lot::Mutex;
use tokio::sync::broadcast;

/// How far a watcher may fall behind before it misses events.
const WATCH_BACKLOG: usize = 4096;

pub struct Events {
    started: Instant,
    pub clients: AtomicU64,
    pub in_flight: AtomicU64,
    traffic: Mutex<BTreeMap<(i32, Direction), Traffic>>,
    watchers: broadcast::Sender<Box<WatchResponse>>,
}

impl Events {
    pub fn new() -> Self {
        let watchers = broadcast::Sender::new(WATCH_BACKLOG);
        Self {
            started: Instant::now(),
            clients: 0.into(),
            in_flight: 0.into(),
            traffic: Mutex::default(),
            watchers,
        }
    }

    /// Counts a completion. `describe` is called only if somebody is watching.
    pub fn record(
        &self,
        direction: Direction,
        completion: &Completion,
        describe: impl FnOnce() -> WatchResponse,
    ) {
        self.in_flight.fetch_sub(1, Ordering::Relaxed);
        {
            let mut traffic = self.traffic.lock();
            let empty =
                Traffic { route: completion.route, direction: direction.into(), ..Traffic::default() };
            let total = traffic.entry((completion.route, direction)).or_insert(empty);
            total.transfers += 1;
            total.errors += u64::from(completion.error.is_some());
            total.fallbacks += u64::from(!completion.fallbacks.is_empty());
            total.bytes += completion.bytes;
            total.bytes_bounced += completion.bytes_bounced;
        }
        if self.watchers.receiver_count() > 0 {
            let _ = self
                .watchers
                .send(Box::new(WatchResponse { completion: Some(completion.clone()), ..describe() }));
        }
    }

    pub fn watch(&self) -> broadcast::Receiver<Box<WatchResponse>> {
        self.watchers.subscribe()
    }

    pub fn stats(&self) -> StatsResponse {
        StatsResponse {
            uptime_ns: self.started.elapsed().as_nanos() as u64,
            cpu_ns: gpuferry_os::cpu_time().as_nanos() as u64,
            clients: self.clients.load(Ordering::Relaxed),
            transfers_in_flight: self.in_flight.load(Ordering::Relaxed),
            traffic: self.traffic.lock().values().copied().collect(),
        }
    }
}
