//! Reads a range of a source into shared memory, once for all the readers that want it.

use std::{
    io,
    ops::Range,
    pin::pin,
    ptr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use gpuferry_os::host_time;
use gpuferry_proto::{Priority, Tuning};
use tokio::{
    sync::{OwnedSemaphorePermit, SetOnce},
    time::sleep,
};

use super::context::{Fetch, Fetched};
use super::{polling::Polling, source::Source};
use crate::base::Counter;
use crate::policy::{Extent, Joins, pieces::BLOCK};
use crate::resource::{Exchange, Offer, SharedMemory, cache::Key};
use crate::transfer::{Request, Tracker};

/// How often a fetch looks whether anybody still waits for it.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// A fetch, and whether the caller has started it.
pub type Found = (Arc<Fetch>, bool);

impl Source {
    /// The fetches that cover a range, if there are such.
    pub fn find(&self, range: &Range<u64>) -> Option<Vec<Found>> {
        let mut fetches = self.context.fetches.lock();
        if !self.is_cached() && !self.expects_others {
            // A lone client that repeats a read gets it from the source, as it would without sharing.
            let is_repeat = |it: &Fetch| it.owner.connection == self.owner.connection && it.range == *range;
            fetches.remove(self.key, range, |it, holders| {
                holders == 0 && is_repeat(it) && it.served.get() <= range.end - range.start
            });
        }
        let found = fetches.find(self.key, range, host_time())?;
        self.add_reader(&mut fetches);
        Some(found.into_iter().map(|fetch| (fetch, false)).collect())
    }

    /// The fetches that cover a range, with new ones for the gaps. Those keep the permit until they have all ended.
    /// `None` if there is no memory for them.
    pub fn obtain(
        self: &Arc<Self>,
        range: &Range<u64>,
        is_ahead: bool,
        permit: OwnedSemaphorePermit,
    ) -> Option<Vec<Found>> {
        let (permit, mut started) = (Arc::new(permit), Vec::new());
        let mut fetches = self.context.fetches.lock();
        let found = fetches.obtain(self.key, range, host_time(), |range| {
            let (served, result) = (Counter::default(), SetOnce::new());
            started.push(range.start);
            let fetch = Arc::new(Fetch {
                range,
                owner: self.owner,
                is_ahead,
                awaits_source: false.into(),
                served,
                result,
            });
            self.context.spawn(self.clone().run(fetch.clone(), permit.clone()));
            fetch
        })?;
        self.add_reader(&mut fetches);
        self.context.has_fetches.notify_one();
        Some(found.into_iter().map(|fetch| (fetch.clone(), started.contains(&fetch.range.start))).collect())
    }

    /// Has the file's fetches kept for this reader, by this daemon and by the others.
    fn add_reader(&self, fetches: &mut Joins<Key, Fetch>) {
        fetches.add_reader(self.key, self.owner.connection);
        self.exchange().into_iter().for_each(|exchange| exchange.announce(self.key));
    }

    /// The daemons share a cached file's blocks through the cache instead.
    fn exchange(&self) -> Option<&Exchange> {
        if self.is_cached() { None } else { self.context.exchange() }
    }

    /// A fetch that fails is forgotten. Each of its readers then reads the source itself, and gets its own error.
    async fn run(self: Arc<Self>, fetch: Arc<Fetch>, _permit: Arc<OwnedSemaphorePermit>) {
        let tracker = Arc::<Tracker>::default();
        let forget = |max_holders| {
            let is_this = |it: &Fetch, holders| ptr::eq(it, &*fetch) && holders <= max_holders;
            self.context.fetches.lock().remove(self.key, &fetch.range, is_this)
        };
        let mut work = pin!(self.fetch(&fetch, &tracker));
        let fetched = loop {
            tokio::select! {
                biased;
                fetched = &mut work => break fetched,
                () = sleep(CHECK_INTERVAL) => if forget(1) {
                    tracker.cancel();
                    self.context.router.drives.notify_cancelled();
                }
            }
        };
        if fetched.is_none() {
            forget(usize::MAX);
        }
        drop(fetch.result.set(fetched));
    }

    async fn fetch(self: &Arc<Self>, fetch: &Fetch, tracker: &Arc<Tracker>) -> Option<Fetched> {
        let range = &fetch.range;
        let (len, mut polling) =
            (range.end - range.start, Polling::new(&self.context, self.owner.priority == Priority::Urgent));
        let mut may_join = true;
        let fetched = loop {
            let (source, range) = (self.clone(), range.clone());
            match self.context.allocator.run(move || source.allocate(&range, may_join)).await.ok()? {
                Some(fetched) => break fetched,
                None if tracker.is_cancelled() => return None,
                None => may_join = polling.pause().await,
            }
        };
        let Some(memory) = &fetched.memory else { return Some(fetched) };
        let request = Request {
            extents: vec![Extent { file: range.start, address: memory.buffer.address, len, buffer: 0 }],
            cached: self.fills_page_cache,
            tuning: Tuning { block_size: self.block_size, ..Tuning::default() },
            ..Request::internal(vec![memory.buffer.clone()], self.lane.fetcher)
        };
        self.lane.has_credentials.store(self.opened.file.caller.differs_from_daemon(), Relaxed);
        fetch.awaits_source.store(true, Relaxed);
        let done = self.context.router.run(request, self.opened.clone(), tracker.clone()).await;
        fetch.awaits_source.store(false, Relaxed);
        done.error.is_none().then(|| memory.publish())?;
        Some(fetched)
    }

    /// Memory to fetch into, or the bytes from another daemon. `None` if that is still fetching them. This blocks.
    fn allocate(&self, range: &Range<u64>, may_join: bool) -> io::Result<Option<Fetched>> {
        let (context, len) = (&self.context, range.end - range.start);
        let own =
            |memory: SharedMemory, spare| Fetched { file: memory.file.clone(), memory: Some(memory), spare };
        let exchange = self.exchange().filter(|_| may_join);
        let name = || format!("{}-{}-{len}", self.key, range.start);
        Ok(Some(match exchange.and_then(|exchange| exchange.take(name(), len, &context.allocator).ok()) {
            Some(Offer::Coming) => return Ok(None),
            Some(Offer::Complete(file)) => Fetched { file, memory: None, spare: None },
            Some(Offer::Empty(memory)) => own(memory, None),
            None => {
                let spare = (len == BLOCK).then(|| context.spare.clone());
                let used = spare.as_ref().and_then(|spare| spare.lock().pop());
                own(used.map_or_else(|| SharedMemory::new(len, &context.allocator), Ok)?, spare)
            }
        }))
    }
}
