//! What becomes of completions besides their client: counters, and the Watch stream.

use std::{
    cell::LazyCell,
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Instant,
};

use gpuferry_proto::{Completion, Direction, StatsResponse, Traffic, WatchResponse};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_stream::{Stream, StreamExt, wrappers::ReceiverStream};

/// How far a watcher may fall behind before it misses events.
const WATCH_BACKLOG: usize = 4096;

pub struct Events {
    started: Instant,
    pub clients: AtomicU64,
    pub in_flight: AtomicU64,
    traffic: Mutex<BTreeMap<(i32, Direction), Traffic>>,
    watchers: Mutex<Vec<Watcher>>,
}

struct Watcher {
    /// Whose transfers it may see; `None` for everyone's.
    uid: Option<u32>,
    events: mpsc::Sender<WatchResponse>,
    /// Events dropped since the watcher last took one. They are dropped only while others wait for it.
    missed: Arc<AtomicU64>,
}

impl Events {
    pub fn new() -> Self {
        Self {
            started: Instant::now(),
            clients: 0.into(),
            in_flight: 0.into(),
            traffic: Mutex::default(),
            watchers: Mutex::default(),
        }
    }

    /// Counts a completion. `describe` is called only if somebody is watching.
    pub fn record(
        &self,
        uid: u32,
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
        let mut watchers = self.watchers.lock();
        watchers.retain(|watcher| !watcher.events.is_closed());
        let event =
            LazyCell::new(|| WatchResponse { uid, completion: Some(completion.clone()), ..describe() });
        for watcher in watchers.iter().filter(|watcher| watcher.uid.is_none_or(|own| own == uid)) {
            match watcher.events.try_reserve() {
                Ok(room) => room.send(event.clone()),
                Err(_) => drop(watcher.missed.fetch_add(1, Ordering::Relaxed)),
            }
        }
    }

    /// The completions of one user, or of all.
    pub fn watch(&self, uid: Option<u32>) -> impl Stream<Item = WatchResponse> + use<> {
        let missed = Arc::<AtomicU64>::default();
        let (events, receiver) = mpsc::channel(WATCH_BACKLOG);
        let mut watchers = self.watchers.lock();
        watchers.retain(|watcher| !watcher.events.is_closed());
        watchers.push(Watcher { uid, events, missed: missed.clone() });
        ReceiverStream::new(receiver)
            .map(move |event| WatchResponse { missed: missed.swap(0, Ordering::Relaxed), ..event })
    }

    /// Ends every Watch stream.
    pub fn close(&self) {
        self.watchers.lock().clear();
    }

    pub fn stats(&self) -> StatsResponse {
        StatsResponse {
            uptime_ns: self.started.elapsed().as_nanos() as u64,
            cpu_ns: gpuferry_os::cpu_time().as_nanos() as u64,
            clients: self.clients.load(Ordering::Relaxed),
            transfers_in_flight: self.in_flight.load(Ordering::Relaxed),
            traffic: self.traffic.lock().values().copied().collect(),
            drives: Vec::new(),
        }
    }
}
