//! Daemon-wide accounting of work: the statistics, the metrics, and the Watch streams.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use futures::{Stream, StreamExt, stream};
use gpuferry_proto::{Completion, Direction, StatsResponse, Traffic, WatchRequest, WatchResponse};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};

use super::metrics::Metrics;

/// How far a watcher may fall behind before it misses events.
const WATCH_BACKLOG: usize = 4096;

pub struct Events {
    started: Instant,
    in_flight: AtomicU64,
    /// The number of unfinished operations of any kind. `in_flight` counts only the transfers among them.
    pub unfinished: AtomicU64,
    /// Notified when `unfinished` rises from zero.
    pub has_work: Notify,
    pub metrics: Option<Metrics>,
    traffic: Mutex<BTreeMap<(i32, Direction), Traffic>>,
    watchers: Mutex<Vec<Watcher>>,
}

struct Watcher {
    /// The user whose transfers it may see, or `None` for all users.
    uid: Option<u32>,
    filter: WatchRequest,
    events: mpsc::Sender<WatchResponse>,
    /// How many events were dropped because the channel was full. The next event delivered reports it.
    missed: Arc<AtomicU64>,
}

impl Events {
    pub fn new(metrics: Option<Metrics>) -> Self {
        let (in_flight, unfinished, has_work, traffic, watchers) = Default::default();
        Self { started: Instant::now(), in_flight, unfinished, has_work, metrics, traffic, watchers }
    }

    pub fn work_began(&self, is_transfer: bool) {
        self.in_flight.fetch_add(is_transfer.into(), Ordering::Relaxed);
        if self.unfinished.fetch_add(1, Ordering::Relaxed) == 0 {
            self.has_work.notify_one();
        }
    }

    pub fn work_ended(&self, is_transfer: bool) {
        self.in_flight.fetch_sub(is_transfer.into(), Ordering::Relaxed);
        self.unfinished.fetch_sub(1, Ordering::Relaxed);
    }

    /// Counts a completion. `describe` is called only if a watcher may see it.
    pub fn record(
        &self,
        uid: u32,
        drive: &str,
        direction: Direction,
        completion: &Completion,
        describe: impl FnOnce() -> WatchResponse,
    ) {
        self.metrics.iter().for_each(|metrics| metrics.record(drive, direction, completion));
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
        let mut entitled =
            watchers.iter().filter(|watcher| watcher.uid.is_none_or(|own| own == uid)).peekable();
        if entitled.peek().is_none() {
            return;
        }
        let event =
            WatchResponse { uid, drive: drive.into(), completion: Some(completion.clone()), ..describe() };
        let wanting = entitled.filter(|watcher| watcher.filter.matches(&event)).collect::<Vec<_>>();
        for (watcher, event) in wanting.iter().zip(std::iter::repeat_n(event, wanting.len())) {
            if watcher.events.try_send(event).is_err() {
                watcher.missed.fetch_add(1, Ordering::Relaxed);
            }
        }
    }

    /// The completions of one user, or of all.
    pub fn watch(&self, uid: Option<u32>, filter: WatchRequest) -> impl Stream<Item = WatchResponse> + use<> {
        let missed = Arc::<AtomicU64>::default();
        let gather = Duration::from_millis(filter.gather_ms.min(1000).into());
        let (events, receiver) = mpsc::channel(WATCH_BACKLOG);
        let mut watchers = self.watchers.lock();
        watchers.retain(|watcher| !watcher.events.is_closed());
        watchers.push(Watcher { uid, filter, events, missed: missed.clone() });
        // After an idle spell, waiting `gather` lets several events share one wakeup of the client.
        let next = move |mut receiver: mpsc::Receiver<WatchResponse>| async move {
            let was_idle = receiver.is_empty();
            let event = receiver.recv().await?;
            if was_idle && !gather.is_zero() {
                tokio::time::sleep(gather).await;
            }
            Some((event, receiver))
        };
        stream::unfold(receiver, next)
            .map(move |event| WatchResponse { missed: missed.swap(0, Ordering::Relaxed), ..event })
    }

    /// Ends every Watch stream.
    pub fn close(&self) {
        self.watchers.lock().clear();
    }

    /// Leaves `clients` and `drives` for the caller to fill in.
    pub fn stats(&self) -> StatsResponse {
        StatsResponse {
            uptime_ns: self.started.elapsed().as_nanos() as u64,
            cpu_ns: gpuferry_os::cpu_time().as_nanos() as u64,
            transfers_in_flight: self.in_flight.load(Ordering::Relaxed),
            traffic: self.traffic.lock().values().copied().collect(),
            ..StatsResponse::default()
        }
    }
}
