//! The cache's directories as tasks use them. A directory that fails, hangs or is deleted is reported and passed
//! over, and is used again as soon as it works.

use std::{
    fmt::Display,
    io,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::PathBuf,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use gpuferry_os::text::printable;
use gpuferry_proto::{CacheDirectory, Error};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use crate::base::{CacheConfig, CacheCounters, Counter, Result, Workers};
use crate::dispatch::file::FileOnDrive;
use crate::drive::{Drive, Drives};
use crate::resource::cache::{BlockName, Claimed, Store};

/// A pool that has finished no call for this long is stuck.
const STUCK_AFTER: Duration = Duration::from_secs(5);
const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(5);
/// A directory that could not take a block gets none for this long, if another can take it.
const RETRY_TIME: Duration = Duration::from_secs(10);
/// A problem is shown for this long, and logged at most once in that time.
const PROBLEM_TIME: Duration = Duration::from_secs(60);

pub struct Cache(Vec<Arc<Directory>>);

impl Cache {
    pub fn new(config: &CacheConfig, drives: &Arc<Drives>, counters: &Arc<CacheCounters>) -> Self {
        let directory = |path: &PathBuf| Directory {
            path: path.clone(),
            config: config.clone(),
            drives: drives.clone(),
            counters: counters.clone(),
            current: Mutex::default(),
            opening: Mutex::default(),
            filesystem: OnceLock::new(),
            lookups: Pool::new("ferry-cache", 32),
            changes: Pool::new("ferry-fill", 4),
            failed_to_fill: Mutex::default(),
            problem: Mutex::default(),
        };
        Self(config.directories.iter().map(directory).map(Arc::new).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn directories(&self) -> &[Arc<Directory>] {
        &self.0
    }

    /// The `st_dev` of one of the directories.
    pub fn filesystem(&self) -> Option<u64> {
        self.0.iter().find_map(|directory| directory.filesystem.get().copied())
    }

    pub fn start_maintenance(&self) {
        self.0.iter().for_each(|directory| drop(tokio::spawn(directory.clone().maintain())));
    }

    /// The directories in which to look for a block, its own first. It is in another if its own was failing, or if
    /// directories have been added since.
    fn places_of(&self, name: BlockName) -> impl Iterator<Item = &Arc<Directory>> + Send {
        let (before, rest) = self.0.split_at(name.home(self.0.len()));
        rest.iter().chain(before)
    }

    /// Opens a block for a read of this many bytes.
    pub async fn open_block(&self, name: BlockName, bytes: u64) -> Option<(Arc<Directory>, FileOnDrive)> {
        for directory in self.places_of(name) {
            let own = directory.clone();
            let open = directory.look_up(move |open| {
                let file = own.unless_bad(open, name, open.store.open_block(name, bytes))?;
                Ok(file.flatten().map(|file| FileOnDrive::new(file, open.drive.clone())))
            });
            if let Ok(Some(block)) = open.await {
                return Some((directory.clone(), block));
            }
        }
        None
    }

    pub async fn has(&self, name: BlockName) -> bool {
        for directory in self.places_of(name) {
            if directory.look_up(move |open| open.store.has(name)).await == Ok(true) {
                return true;
            }
        }
        false
    }

    /// Claims a block in the first directory that works, or else in one that has failed lately.
    pub fn claim(&self, name: BlockName) -> Option<(Arc<Directory>, Claimed)> {
        let answering = self.places_of(name).filter(|it| !it.lookups.is_stuck() && !it.changes.is_stuck());
        let open = answering.filter_map(|directory| Some((directory, directory.current()?)));
        let has_failed =
            |it: &Directory| it.failed_to_fill.lock().is_some_and(|when| when.elapsed() < RETRY_TIME);
        let (directory, open) = open.min_by_key(|(directory, _)| has_failed(directory))?;
        Some((directory.clone(), open.store.claim(name)))
    }

    pub fn describe(&self) -> Vec<CacheDirectory> {
        let describe = |directory: &Arc<Directory>| CacheDirectory {
            path: directory.path.as_os_str().as_bytes().into(),
            used_bytes: directory.current().map_or(0, |open| open.store.used_bytes.load(Relaxed)),
            max_bytes: directory.config.max_bytes_per_directory(),
            problem: directory.problem().unwrap_or_default(),
        };
        self.0.iter().map(describe).collect()
    }
}

/// Threads for calls on a drive that may hang.
struct Pool {
    workers: Workers,
    finished: Counter,
    is_stuck: AtomicBool,
}

impl Pool {
    fn new(name: &'static str, threads: usize) -> Arc<Self> {
        Arc::new(Self {
            workers: Workers::new(name, threads),
            finished: Counter::default(),
            is_stuck: false.into(),
        })
    }

    fn is_stuck(&self) -> bool {
        self.is_stuck.load(Relaxed)
    }

    /// `None` if the pool is stuck. The job may still run later.
    async fn run<T: Send + 'static>(self: &Arc<Self>, job: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        let pool = Some(self.clone()).filter(|pool| !pool.is_stuck())?;
        let mut result = std::pin::pin!(self.workers.run(move || {
            let result = job();
            pool.finished.add(1);
            pool.is_stuck.store(false, Relaxed);
            result
        }));
        loop {
            let finished = self.finished.get();
            if let Ok(result) = timeout(STUCK_AFTER, &mut result).await {
                return Some(result);
            }
            // The flag is set first, so that a job that ends just now clears it.
            self.is_stuck.store(true, std::sync::atomic::Ordering::SeqCst);
            if self.finished.get() == finished {
                return None;
            }
            self.is_stuck.store(false, Relaxed);
        }
    }
}

pub struct Open {
    pub store: Store,
    pub drive: Arc<Drive>,
}

pub struct Directory {
    path: PathBuf,
    config: CacheConfig,
    drives: Arc<Drives>,
    counters: Arc<CacheCounters>,
    current: Mutex<Option<Arc<Open>>>,
    /// Held while a thread opens the directory, which can block.
    opening: Mutex<()>,
    /// The `st_dev` at which it was first opened.
    filesystem: OnceLock<u64>,
    lookups: Arc<Pool>,
    /// These calls wait for a lock that another daemon may hold, so they have their own threads.
    changes: Arc<Pool>,
    failed_to_fill: Mutex<Option<Instant>>,
    /// The latest problem, when it last happened, and when one was last logged.
    problem: Mutex<Option<(String, Instant, Instant)>>,
}

impl Directory {
    pub fn current(&self) -> Option<Arc<Open>> {
        self.current.lock().clone()
    }

    /// Opens the directory unless it is open and in place. This blocks.
    fn open(&self) -> io::Result<Arc<Open>> {
        let in_place = || self.current().filter(|open| open.store.is_in_place().unwrap_or(true));
        if let Some(open) = in_place() {
            return Ok(open);
        }
        let _alone = self.opening.lock();
        if let Some(open) = in_place() {
            return Ok(open);
        }
        if self.current.lock().take().is_some() {
            self.report(libc::ENOENT, "it was deleted, and starts again empty");
        }
        // If its drive has been unmounted, the directory must not be made on the drive beneath.
        let found = self.path.ancestors().find_map(|path| path.metadata().ok()).map(|it| it.dev());
        if !self.path.exists() && self.filesystem.get().is_some_and(|&first| found != Some(first)) {
            return Err(io::Error::other("it is missing, and its drive is no longer mounted there"));
        }
        let store = Store::open(&self.path, self.config.clone(), self.counters.clone())?;
        self.filesystem.get_or_init(|| store.filesystem());
        let drive = self.drives.of(store.filesystem(), store.filesystem_kind()).map_err(io::Error::other)?;
        Ok(self.current.lock().insert(Open { store, drive }.into()).clone())
    }

    /// Runs a job on the open directory, and reports its failure. This blocks.
    pub fn with_store<T>(&self, job: impl FnOnce(&Open) -> io::Result<T>) -> Result<T> {
        self.open().and_then(|open| job(&open)).map_err(|error| {
            let errno = if error.kind() == io::ErrorKind::StorageFull { libc::ENOSPC } else { libc::EIO };
            self.report(error.raw_os_error().unwrap_or(errno), error)
        })
    }

    async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        pool: &Arc<Pool>,
        job: impl FnOnce(&Open) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let directory = self.clone();
        let result = pool.run(move || directory.with_store(job)).await;
        result.unwrap_or_else(|| Err(self.report(libc::ETIMEDOUT, "it does not answer")))
    }

    async fn look_up<T: Send + 'static>(
        self: &Arc<Self>,
        job: impl FnOnce(&Open) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run(&self.lookups, job).await
    }

    /// Runs a job that adds or removes blocks.
    pub async fn change<T: Send + 'static>(
        self: &Arc<Self>,
        job: impl FnOnce(&Open) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run(&self.changes, job).await.map_err(|error| self.cannot_fill(error))
    }

    /// Sends new blocks to the other directories for a while.
    pub fn cannot_fill(&self, error: Error) -> Error {
        *self.failed_to_fill.lock() = Some(Instant::now());
        error
    }

    /// Turns the result of reading a block into `None` if the block is damaged or unreadable, and removes the block.
    pub fn unless_bad<T>(
        &self,
        open: &Open,
        name: BlockName,
        result: io::Result<T>,
    ) -> io::Result<Option<T>> {
        let is_bad = |error: &io::Error| {
            matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof)
                || matches!(
                    error.raw_os_error(),
                    Some(libc::EIO | libc::EBADMSG | libc::EUCLEAN | libc::ENODATA)
                )
        };
        let Err(error) = &result else { return result.map(Some) };
        if is_bad(error) {
            self.report(libc::EIO, format_args!("block {name} was bad and has been removed: {error}"));
            self.counters.bad_blocks.add(open.store.remove(name)?.into());
            return Ok(None);
        }
        result.map(Some)
    }

    /// After a read of a block has failed, removes the block if it is at fault. The reader may be instead, since it
    /// can write to its memory while that is checked.
    pub async fn verify(self: &Arc<Self>, name: BlockName) {
        let directory = self.clone();
        let _ = self.look_up(move |open| directory.unless_bad(open, name, open.store.verify(name))).await;
    }

    /// Notes a problem for the log, `status` and the metrics, and returns it as an error.
    pub fn report(&self, errno: i32, what: impl Display) -> Error {
        let remedy = match errno {
            libc::ENOSPC | libc::EDQUOT => "free some space there, or lower cache.min_free_bytes",
            libc::EACCES | libc::EPERM | libc::EROFS => "let the daemon's user write there",
            libc::ENOENT => "use `gpuferry cache drop` to empty it",
            _ => "check its drive and the kernel's log",
        };
        let (what, now) = (what.to_string(), Instant::now());
        let message = format!("cache directory {}: {}; {remedy}", printable(&self.path), printable(&what));
        let mut problem = self.problem.lock();
        let logged = problem.as_ref().map(|it| it.2).filter(|&logged| now - logged < PROBLEM_TIME);
        if logged.is_none() {
            tracing::warn!("{message}");
        }
        *problem = Some((message.clone(), now, logged.unwrap_or(now)));
        Error::new(errno, message)
    }

    fn problem(&self) -> Option<String> {
        self.problem.lock().clone().filter(|(_, when, _)| when.elapsed() < PROBLEM_TIME).map(|it| it.0)
    }

    /// Keeps the limits while nothing is being filled: they may have been lowered, and others use the drive too.
    async fn maintain(self: Arc<Self>) {
        loop {
            let has_more = self.change(|open| open.store.trim()).await == Ok(true);
            sleep(if has_more { Duration::from_millis(10) } else { MAINTENANCE_INTERVAL }).await;
        }
    }
}
