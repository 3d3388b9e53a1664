//! Writes a fetched block to the cache. No reader waits for this, unless it has asked for the block to be there.

use std::{
    ops::Range,
    os::unix::ffi::OsStrExt,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use gpuferry_proto::{Error, Priority, WriteMode};
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, sleep},
};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::cache::Directory;
use super::context::{Context, Fetch};
use super::fetch::Found;
use super::lanes::Lane;
use super::source::Source;
use crate::base::Result;
use crate::dispatch::file::FileOnDrive;
use crate::policy::{
    Extent, Owner,
    pieces::{PAGE, block_range},
};
use crate::resource::{
    SharedMemory,
    cache::{BlockName, Claim, Room, Trailer},
};
use crate::transfer::{Request, cancelled};

/// Counting a large cache after a reboot can take this long.
const ROOM_TIMEOUT: Duration = Duration::from_secs(120);
/// How often a deferred fill looks whether it may go on.
const CHECK_INTERVAL: Duration = Duration::from_millis(10);

pub struct Fill {
    pub source: Arc<Source>,
    pub writer: Writer,
    /// With this place in its lane, it fetches the rest of its block only once its reader has paused.
    pub deferred: Option<OwnedSemaphorePermit>,
    /// Whether a reader waits for it. Otherwise it is given up if the cache's drives are far behind.
    pub is_awaited: bool,
}

/// The part of a fill that needs no source. A network filesystem cannot remove a file for as long as it is open.
pub struct Writer {
    context: Arc<Context>,
    directory: Arc<Directory>,
    claim: Arc<Claim>,
    lane: Arc<Lane>,
    _token: TaskTrackerToken,
}

/// The memory of each fetch of a block, in order, with the number of its bytes.
type Parts = Arc<[(SharedMemory, u64)]>;

pub fn no_room() -> Error {
    Error::new(
        libc::ENOSPC,
        "the cache has no room; raise cache.max_bytes, or make room with `gpuferry cache drop`",
    )
}

impl Fill {
    pub fn new(source: Arc<Source>, directory: Arc<Directory>, claim: Claim) -> Self {
        let (context, lane) = (source.context.clone(), source.lane.clone());
        let writer = Writer { _token: context.fills.token(), context, directory, claim: claim.into(), lane };
        Self { source, writer, deferred: None, is_awaited: false }
    }

    /// `wanted` are the fetches of the reader, whose bytes come before the rest of the block.
    pub async fn run(mut self, wanted: Vec<Found>) -> Result<()> {
        let (context, name) = (self.source.context.clone(), self.writer.claim.name);
        let range = block_range(name.index, self.source.size());
        let len = range.end - range.start;
        let fetches = context.stopped().run_until_cancelled(self.complete_block(&range, wanted)).await;
        let Self { source, writer, is_awaited, .. } = self;
        let result = async {
            let fetches = fetches.unwrap_or_else(|| Err(cancelled()))?;
            let permits = if is_awaited { 0 } else { len.div_ceil(1 << 20) as u32 };
            let _in_backlog = context.backlog.try_acquire_many(permits).map_err(|_| no_room())?;
            let parts: Parts = fetches.iter().map(|fetch| memory_of(fetch)).collect();
            fetches[0].awaits_source.store(true, Relaxed);
            let trailer = describe(source, name, parts.clone()).await;
            fetches[0].awaits_source.store(false, Relaxed);
            let written = writer.write(trailer?, &parts).await;
            let (claim, is_written) = (writer.claim.clone(), written.is_ok());
            let served = fetches.iter().map(|fetch| fetch.served.get()).sum();
            let end = writer.directory.change(move |open| match is_written {
                true => open.store.commit(&claim, served, len),
                false => open.store.abandon(&claim),
            });
            written.and(end.await)
        }
        .await;
        if result.is_ok() {
            context.counters.fills.add(1);
            context.counters.fill_bytes.add(len);
            context.fetches.lock().remove(name.key, &range, |fetch, _| fetch.result.initialized());
        } else {
            context.counters.skipped_fills.add(1);
        }
        result
    }

    /// The finished fetches of the whole block, in order.
    async fn complete_block(&mut self, range: &Range<u64>, wanted: Vec<Found>) -> Result<Vec<Arc<Fetch>>> {
        let failed = || Error::new(libc::EIO, "a block could not be read; try to read the file itself");
        let wait_for = async |found: &[Found]| {
            for (fetch, _) in found {
                fetch.result.wait().await.as_ref().ok_or_else(failed)?;
            }
            Result::<()>::Ok(())
        };
        let (source, claim) = (&self.source, &self.writer.claim);
        if source.find(range).is_none() {
            wait_for(&wanted).await?;
        }
        source.until_written(claim.name.index).await;
        // The reader's next pieces often complete the block by themselves.
        let (found, _ahead) = loop {
            if let Some(found) = source.find(range) {
                break (found, None);
            }
            let ahead = source.lane.go_ahead(self.deferred.is_none() || claim.is_asked_for());
            if ahead.is_some() && source.job_limit().is_some() {
                return Err(Error::new(
                    libc::EAGAIN,
                    "its reader is limited, and has not read the whole block",
                ));
            }
            if ahead.is_some() {
                break (source.obtain(range, true, source.lane.turn().await).ok_or_else(no_room)?, ahead);
            }
            sleep(CHECK_INTERVAL).await;
        };
        self.deferred = None;
        wait_for(&found).await?;
        let mut fetches = Vec::from_iter(found.into_iter().map(|(fetch, _)| fetch));
        fetches.sort_by_key(|fetch| fetch.range.start);
        Ok(fetches)
    }
}

fn memory_of(fetch: &Fetch) -> (SharedMemory, u64) {
    let memory = fetch.result.get().and_then(|it| it.as_ref()?.memory.clone());
    (memory.expect("a cached file's fetches are this daemon's own"), fetch.range.end - fetch.range.start)
}

/// Makes a block's trailer, unless its file has changed. This is the last use of the source.
async fn describe(source: Arc<Source>, name: BlockName, parts: Parts) -> Result<Arc<Trailer>> {
    let FileOnDrive { file, drive } = source.opened.clone();
    drop(source);
    let describe = move || {
        let path = file.in_cache.as_ref().filter(|_| file.is_unchanged())?.path.as_os_str().as_bytes().into();
        let (size, changed_unix_ns) = (file.version.size, file.version.changed);
        file.drop_here();
        let checksums = parts.iter().flat_map(|(memory, len)| memory.checksums(*len)).collect();
        Some(Arc::new(Trailer { name: name.to_string(), path, size, changed_unix_ns, checksums }))
    };
    let changed = || Error::new(libc::ESTALE, "it changed while it was read; try again once it is complete");
    drive.syncs.run(describe).await.ok_or_else(changed)
}

impl Writer {
    /// Makes room, and writes the block durably. That is a transfer like any other, at the lowest priority.
    async fn write(&self, trailer: Arc<Trailer>, parts: &[(SharedMemory, u64)]) -> Result<()> {
        let (context, deadline) = (&self.context, Instant::now() + ROOM_TIMEOUT);
        let block = loop {
            let (claim, trailer) = (self.claim.clone(), trailer.clone());
            let begin = self
                .directory
                .change(move |open| Ok((open.store.begin(&claim, &trailer)?, open.drive.clone())));
            match begin.await? {
                (Room::Made(file), drive) => break FileOnDrive::new(file, drive),
                (Room::Later, _) if Instant::now() < deadline && !context.stopped().is_cancelled() => {
                    sleep(Duration::from_millis(20)).await
                }
                _ => return Err(no_room()),
            }
        };
        let owner = Owner { priority: Priority::Bulk, ..self.lane.fetcher };
        let mut request =
            Request::internal(parts.iter().map(|(memory, _)| memory.buffer.clone()).collect(), owner);
        request.write = Some(WriteMode::Sync);
        for (buffer, (memory, len)) in parts.iter().enumerate() {
            let file = request.extents.last().map_or(0, Extent::file_end);
            request.extents.push(Extent {
                file,
                address: memory.buffer.address,
                len: len.next_multiple_of(PAGE),
                buffer,
            });
        }
        let done = context.router.run(request, block, Arc::default()).await;
        done.error.map_or(Ok(()), |error| {
            Err(self.directory.cannot_fill(self.directory.report(error.errno, &error)))
        })
    }
}
