//! What the tasks of shared and cached reads have in common, and the expiry of their memory.

use std::{
    ops::Range,
    os::fd::{AsFd, BorrowedFd},
    path::PathBuf,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use gpuferry_os::{byte_lock, host_time, text::printable};
use gpuferry_proto::Priority;
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{Notify, Semaphore, SetOnce},
    time::{Instant, sleep},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{cache::Cache, lanes::Lanes};
use crate::base::{CacheCounters, Config, Counter, Workers, descriptor_limit};
use crate::dispatch::router::Router;
use crate::policy::{Joins, Owner, Sightings, pieces::BLOCK};
use crate::resource::{Exchange, File, SharedMemory, cache::Key};

/// Each fetch takes a mapping, of which the kernel allows 65,530 by default. A fetch counts as 1 MiB or more.
const MAX_MEMORY: u64 = 16 << 30;
/// The memory of this many finished fetches is kept for new ones, since it is much slower to allocate than to fill.
const MAX_SPARE: usize = 16;
const EXPIRY_INTERVAL: Duration = Duration::from_millis(500);
/// A list or a drop waits this long for the fills that are under way.
const FILL_WAIT: Duration = Duration::from_secs(3);

type Spare = Arc<Mutex<Vec<SharedMemory>>>;

/// One read of a range of a source, which any number of readers may wait for.
pub struct Fetch {
    pub range: Range<u64>,
    /// The reader that started it.
    pub owner: Owner,
    /// Whether it was started to complete a block for the cache, and not because a reader wanted it.
    pub is_ahead: bool,
    /// Whether it waits for the source: for its bytes, or for the check of the version before they are kept.
    pub awaits_source: AtomicBool,
    /// How many bytes readers have asked of it.
    pub served: Counter,
    /// `None` if it has failed.
    pub result: SetOnce<Option<Fetched>>,
}

/// The bytes of a fetch, from the start of `file`.
pub struct Fetched {
    pub file: Arc<File>,
    /// `None` if another daemon has fetched them.
    pub memory: Option<SharedMemory>,
    /// Where the memory goes afterwards, if it can be used again.
    pub spare: Option<Spare>,
}

impl Drop for Fetched {
    fn drop(&mut self) {
        if let Some(mut spare) = self.spare.as_ref().map(|it| it.lock()).filter(|it| it.len() < MAX_SPARE) {
            spare.extend(self.memory.take());
        }
    }
}

pub struct Tasks {
    pub runtime: Handle,
    pub tracker: TaskTracker,
    pub stopped: CancellationToken,
}

pub struct Context {
    pub router: Router,
    pub cache: Cache,
    pub counters: Arc<CacheCounters>,
    pub lanes: Lanes,
    pub sightings: Mutex<Sightings>,
    pub fetches: Mutex<Joins<Key, Fetch>>,
    /// Notified when a fetch has been added.
    pub has_fetches: Notify,
    /// Memory for whole blocks that no fetch is using.
    pub spare: Spare,
    /// Allocates and frees the fetches' memory.
    pub allocator: Workers,
    /// A permit for each MiB of the blocks that wait for the cache's drives. They may take only half of the memory,
    /// so that reads are still shared while those drives are behind.
    pub backlog: Semaphore,
    /// Each fill holds a token of this.
    pub fills: TaskTracker,
    /// When a wait for another daemon last ran out.
    pub peer_timed_out: Mutex<Option<std::time::Instant>>,
    peer_directory: Option<PathBuf>,
    exchange: OnceLock<Exchange>,
    tasks: OnceLock<Tasks>,
}

impl Context {
    pub fn new(config: &Config, router: Router) -> Self {
        let counters = Arc::<CacheCounters>::default();
        // Each fetch takes a descriptor too, and most of those belong to the clients.
        let memory =
            config.cache.memory_bytes().min(MAX_MEMORY).min(descriptor_limit().saturating_mul(1 << 20) / 4);
        Self {
            cache: Cache::new(&config.cache, &router.drives, &counters),
            lanes: Lanes::new(router.drives.clone(), config.cache.directories.len()),
            router,
            counters,
            sightings: Mutex::default(),
            fetches: Joins::new(memory.max(BLOCK)).into(),
            has_fetches: Notify::new(),
            spare: Spare::default(),
            allocator: Workers::new("ferry-alloc", 8),
            backlog: Semaphore::new(((memory / 2).max(BLOCK) >> 20) as usize),
            fills: TaskTracker::new(),
            peer_timed_out: Mutex::default(),
            peer_directory: config.peer_directory(),
            exchange: OnceLock::new(),
            tasks: OnceLock::new(),
        }
    }

    pub fn turn_on(self: &Arc<Self>, tasks: Tasks) {
        // A peer directory that is missing by now has been reported.
        if let Some(directory) = self.peer_directory.as_ref().filter(|directory| directory.is_dir()) {
            match Exchange::open(directory) {
                Ok(exchange) => drop(self.exchange.set(exchange)),
                Err(error) => tracing::warn!(
                    "cannot use {} ({error}), so reads are shared only within this daemon; run all daemons as one user",
                    printable(directory)
                ),
            }
        }
        self.cache.start_maintenance();
        tokio::spawn(self.clone().expire());
        drop(self.tasks.set(tasks));
    }

    pub fn is_on(&self) -> bool {
        self.tasks.get().is_some()
    }

    fn tasks(&self) -> &Tasks {
        self.tasks.get().expect("no read is shared before sharing has been turned on")
    }

    /// Starts a task from any thread.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks().tracker.spawn_on(task, &self.tasks().runtime);
    }

    pub fn stopped(&self) -> &CancellationToken {
        &self.tasks().stopped
    }

    /// The exchange, if another daemon uses it too.
    pub fn exchange(&self) -> Option<&Exchange> {
        self.exchange.get().filter(|exchange| exchange.has_peers())
    }

    /// Whether another daemon's client is reading a source.
    fn is_read_elsewhere(&self, key: Key) -> bool {
        self.exchange.get().is_some_and(|exchange| exchange.is_read_elsewhere(key))
    }

    /// Lets the other daemons free their fetches of the sources that are no longer read here.
    fn withdraw_finished(&self, fetches: &Joins<Key, Fetch>) {
        if let Some(exchange) = self.exchange.get() {
            exchange.withdraw_all_but(fetches.files_being_read(host_time()));
        }
    }

    /// Frees the memory that was kept only for a stream that has ended.
    pub fn forget_stream(&self, number: u64) {
        let mut fetches = self.fetches.lock();
        fetches.remove_reader(number, |key| self.is_read_elsewhere(key));
        self.withdraw_finished(&fetches);
    }

    /// Calls `each` with every file that the host's daemons lock.
    fn for_each_shared_file(&self, mut each: impl FnMut(BorrowedFd<'_>)) {
        self.exchange.get().into_iter().for_each(|exchange| each(exchange.as_fd()));
        self.cache
            .directories()
            .iter()
            .filter_map(|it| it.current())
            .for_each(|open| each(open.store.as_fd()));
    }

    /// Whether another daemon has lately had a fetch under way that is worth waiting for.
    pub fn is_peer_fetching(&self, within: Duration) -> bool {
        let mut is_fetching = false;
        self.for_each_shared_file(|file| {
            is_fetching |= byte_lock::has_beaten_elsewhere(file, within.as_secs())
        });
        is_fetching
    }

    /// Lets an operator's command see the blocks of a read that has just ended.
    pub async fn wait_for_fills(&self) {
        let deadline = Instant::now() + FILL_WAIT;
        while !self.fills.is_empty() && Instant::now() < deadline {
            sleep(Duration::from_millis(5)).await;
        }
    }

    /// Frees the memory that readers no longer want, and shows the other daemons that this one is fetching. It
    /// sleeps while there is no fetch.
    async fn expire(self: Arc<Self>) {
        loop {
            self.has_fetches.notified().await;
            let mut is_empty = false;
            while !is_empty {
                sleep(EXPIRY_INTERVAL).await;
                let mut fetches = self.fetches.lock();
                is_empty = fetches.bytes() == 0;
                fetches.expire(host_time(), |key| self.is_read_elsewhere(key));
                self.withdraw_finished(&fetches);
                // A fetch at bulk priority or under a rate limit must not hold up other daemons' readers for long.
                let is_prompt = |owner: Owner| owner.priority != Priority::Bulk && owner.limit.is_none();
                if fetches.iter().any(|it| it.awaits_source.load(Relaxed) && is_prompt(it.owner)) {
                    self.for_each_shared_file(|file| drop(byte_lock::beat(file)));
                }
            }
            self.spare.lock().clear();
            let context = self.clone();
            self.allocator.spawn(move || context.exchange.get().into_iter().for_each(Exchange::sweep));
        }
    }
}
