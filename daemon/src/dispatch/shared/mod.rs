//! Reads that are shared between clients, or go through the read-through cache. `docs/cache.md` describes both.
//!
//! Such a read is a task (`read`), which cuts it into pieces of one block each. A piece (`piece`) is an ordinary
//! transfer from a cached block, or from the memory that a `fetch` has read the source into. A `fill` writes that
//! memory to the cache. Fetches and fills are tasks of their own, so they do not depend on any reader.

mod cache;
mod catalogue;
mod context;
mod fetch;
mod fill;
mod lanes;
mod locate;
mod piece;
mod polling;
mod read;
mod server;
mod source;
mod tally;
mod warm;

use std::{
    ffi::OsString,
    os::unix::ffi::OsStringExt,
    path::PathBuf,
    sync::{Arc, Weak},
    time::Duration,
};

use cache::Cache;
use context::{Context, Tasks};
use gpuferry_os::{filesystem::Kind, host_time};
use gpuferry_proto::{CacheStats, DropCacheResponse, GDS_RANGE, ListCacheResponse, Route, Sharing};
use parking_lot::Mutex;
use read::{Read, is_slow};
use tokio::sync::mpsc;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{file::FileOnDrive, router::Router};
use crate::base::{Config, Result, Workers};
use crate::policy::{Readers, pieces, route};
use crate::transfer::{Request, Ticket, Tracker};

/// A client that expects other readers is believed if its pieces average this much, however small its ranges.
const MIN_EXPECTED_PIECE: u64 = 64 << 10;
/// A lone read of this size can begin to share when another reader comes. A shorter one is all in flight by then.
const MIN_INTERRUPTIBLE: u64 = 32 << 20;
/// A drive can hold a write back after the kernel has set the file's times, so a local file must be this old.
const MIN_LOCAL_AGE: Duration = Duration::from_secs(1);

pub struct SharedReads {
    context: Arc<Context>,
    readers: Mutex<Readers<Weak<Tracker>>>,
    /// Lists and drops the cache's files, which can take minutes.
    catalogue: Workers,
}

impl SharedReads {
    pub fn new(config: &Config, router: Router) -> Self {
        let (context, readers) = (Arc::new(Context::new(config, router)), Readers::new().into());
        Self { context, readers, catalogue: Workers::new("ferry-list", 4) }
    }

    /// Nothing is shared or cached before this call, which must be made in the runtime. `tracker` gets the tasks
    /// that should end before the daemon stops, and `stopped` ends them early.
    pub fn turn_on(&self, tracker: TaskTracker, stopped: CancellationToken) {
        self.context.turn_on(Tasks { runtime: tokio::runtime::Handle::current(), tracker, stopped });
    }

    pub fn cache(&self) -> &Cache {
        &self.context.cache
    }

    /// Does once what each shared read of a new handle would have to wait for. This blocks.
    pub fn prepare(&self, opened: &FileOnDrive) {
        let file = &opened.file;
        let may_be_shared = file.in_cache.is_some() || file.version.size >= GDS_RANGE;
        if file.may_mistake_its_version && may_be_shared && !file.writable && self.context.is_on() {
            source::reopen(opened);
        }
    }

    /// Whether a transfer must go to `start`. The reads of a lone client on a fast drive do not, unless they are large.
    pub fn takes(
        &self,
        request: &Request,
        FileOnDrive { file, drive }: &FileOnDrive,
        tracker: &Arc<Tracker>,
    ) -> bool {
        if request.write.is_some() || request.sharing == Sharing::Never || request.warms {
            return request.warms;
        }
        let (len, is_expected) = (request.len(), request.sharing == Sharing::Expected);
        let min_len = if file.in_cache.is_some() { 1 } else { MIN_EXPECTED_PIECE };
        if len < min_len || !self.context.is_on() {
            return false;
        }
        // The drive explains a read past the end, and finds out whether the file has grown.
        let range = pieces::hull(&request.extents);
        if range.end > file.version.size {
            return false;
        }
        if file.in_cache.is_some() {
            is_expected.then(|| tracker.contest());
            return true;
        }
        let is_large = match is_expected {
            true => pieces::pieces(&request.extents, 0).nth((len / MIN_EXPECTED_PIECE) as usize).is_none(),
            false => route::average_range(&request.extents) >= GDS_RANGE,
        };
        let is_too_new =
            || file.filesystem_kind != Kind::Network && source::age(file.version) < MIN_LOCAL_AGE;
        // Without direct I/O, the page cache shares the reads already.
        if !is_large || request.route == Route::Gds || file.alignment.is_none() || is_too_new() {
            return false;
        }
        if request.cached && !is_expected {
            return is_slow(file, drive);
        }
        let (id, stream) = ((file.state.filesystem, file.state.inode), request.owner.connection);
        let mut readers = self.readers.lock();
        // Scattered ranges may interleave with another client's and yet share no byte.
        let is_dense = len > (range.end - range.start) / 2;
        if (is_dense && readers.add(id, stream, range, Arc::downgrade(tracker), host_time())) || is_expected {
            tracker.contest();
        }
        tracker.is_contested() || is_slow(file, drive) || len >= MIN_INTERRUPTIBLE
    }

    /// This never blocks.
    pub fn start(&self, request: Request, opened: FileOnDrive, ticket: Ticket) {
        ticket.tracker.set_drive(&opened.drive.name);
        if request.warms && opened.file.in_cache.is_none() {
            return ticket.refuse(read::not_cached(&opened.file));
        }
        let (context, tracker) = (self.context.clone(), ticket.tracker.clone());
        self.context.spawn(Read { context, request, opened, tracker }.run(ticket));
    }

    pub fn stats(&self) -> CacheStats {
        let (memory_bytes, fills_in_flight) =
            (self.context.fetches.lock().bytes(), self.context.fills.len() as u64);
        CacheStats {
            memory_bytes,
            fills_in_flight,
            directories: self.cache().describe(),
            ..self.context.counters.stats()
        }
    }

    /// Frees the memory of the fetches that nobody is using.
    pub fn forget_all(&self) {
        self.context.fetches.lock().clear(|_| true);
    }

    /// Frees the memory that was kept only for a stream that has ended.
    pub fn forget_stream(&self, number: u64) {
        self.context.forget_stream(number);
    }

    /// The cached files, in batches. Dropping the receiver ends the work.
    pub async fn list(&self, verify: bool) -> mpsc::Receiver<Result<ListCacheResponse>> {
        self.context.wait_for_fills().await;
        let (context, (sender, batches)) = (self.context.clone(), mpsc::channel(2));
        self.catalogue.spawn(move || catalogue::list(&context.cache, verify, &sender));
        batches
    }

    /// Removes the cached files that are at or beneath these paths.
    pub async fn drop_files(&self, paths: Vec<Vec<u8>>) -> Result<DropCacheResponse> {
        self.context.wait_for_fills().await;
        self.forget_all();
        let (context, paths) =
            (self.context.clone(), paths.into_iter().map(|it| PathBuf::from(OsString::from_vec(it))));
        self.catalogue.run(move || catalogue::drop_files(&context.cache, &paths.collect())).await
    }
}
