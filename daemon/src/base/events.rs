//! Daemon-wide accounting of work: the statistics, the metrics, and the Watch streams.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use futures::{Stream, StreamExt, stream};
use gpuferry_proto::{Completion, Direction, StatsResponse, Traffic, WatchRequest, WatchResponse};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};

use super::metrics::Metrics;

/// How far a watcher may fall behind before it misses completions: in events, and in the further ones that they carry.
const MAX_QUEUED_EVENTS: usize = 4096;
const MAX_QUEUED_MORE: usize = 32 << 10;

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
    backlog: Arc<Backlog>,
}

#[derive(Default)]
struct Backlog {
    /// How many completions were dropped because the watcher was too far behind. The next event delivered reports it.
    missed: AtomicU64,
    /// How many completions are in the `more` of the queued events.
    more: AtomicUsize,
}

impl Watcher {
    /// Queues the completions that pass the filters. `described` has all that they have in common.
    fn offer(&self, described: &mut WatchResponse, completions: &[Completion]) {
        let mut wanted = Vec::with_capacity(completions.len());
        for completion in completions {
            described.completion = Some(completion.clone());
            let is_wanted = self.filter.matches(described);
            wanted.extend(described.completion.take().filter(|_| is_wanted));
        }
        let (mut wanted, Backlog { missed, more: queued }) = (wanted.into_iter(), &*self.backlog);
        while let completion @ Some(_) = wanted.next() {
            let more = if self.filter.accepts_more { wanted.by_ref().collect() } else { Vec::new() };
            let has_room = queued.load(Ordering::Relaxed) + more.len() <= MAX_QUEUED_MORE;
            match self.events.try_reserve().ok().filter(|_| has_room) {
                Some(place) => {
                    queued.fetch_add(more.len(), Ordering::Relaxed);
                    place.send(WatchResponse { completion, more, ..described.clone() });
                }
                None => _ = missed.fetch_add(1 + more.len() as u64, Ordering::Relaxed),
            }
        }
    }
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

    /// Counts a transfer's completion, or those of a ring's reads. `describe` is called only if a watcher may see them.
    pub fn record(
        &self,
        uid: u32,
        drive: &str,
        direction: Direction,
        completions: &[Completion],
        describe: impl FnOnce() -> WatchResponse,
    ) {
        if let Some(metrics) = &self.metrics {
            completions.iter().for_each(|completion| metrics.record(drive, direction, completion));
        }
        let mut traffic = self.traffic.lock();
        for completion in completions {
            let empty =
                Traffic { route: completion.route, direction: direction.into(), ..Traffic::default() };
            let total = traffic.entry((completion.route, direction)).or_insert(empty);
            total.transfers += 1;
            total.errors += u64::from(completion.error.is_some());
            total.fallbacks += u64::from(!completion.fallbacks.is_empty());
            total.bytes += completion.bytes;
            total.bytes_bounced += completion.bytes_bounced;
        }
        drop(traffic);
        let mut watchers = self.watchers.lock();
        watchers.retain(|watcher| !watcher.events.is_closed());
        let mut entitled =
            watchers.iter().filter(|watcher| watcher.uid.is_none_or(|own| own == uid)).peekable();
        if entitled.peek().is_some() {
            let mut event = WatchResponse { uid, drive: drive.into(), ..describe() };
            entitled.for_each(|watcher| watcher.offer(&mut event, completions));
        }
    }

    /// The completions of one user, or of all.
    pub fn watch(&self, uid: Option<u32>, filter: WatchRequest) -> impl Stream<Item = WatchResponse> + use<> {
        let backlog = Arc::<Backlog>::default();
        let gather = Duration::from_millis(filter.gather_ms.min(1000).into());
        let (events, receiver) = mpsc::channel(MAX_QUEUED_EVENTS);
        let mut watchers = self.watchers.lock();
        watchers.retain(|watcher| !watcher.events.is_closed());
        watchers.push(Watcher { uid, filter, events, backlog: backlog.clone() });
        // After an idle spell, waiting `gather` lets several events share one wakeup of the client.
        let next = move |mut receiver: mpsc::Receiver<WatchResponse>| async move {
            let was_idle = receiver.is_empty();
            let event = receiver.recv().await?;
            if was_idle && !gather.is_zero() {
                tokio::time::sleep(gather).await;
            }
            Some((event, receiver))
        };
        stream::unfold(receiver, next).map(move |event| {
            backlog.more.fetch_sub(event.more.len(), Ordering::Relaxed);
            WatchResponse { missed: backlog.missed.swap(0, Ordering::Relaxed), ..event }
        })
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
