//! Writes a fetched block to the cache. No reader waits for this, unless it has asked for the block to be there.

use std::{os::unix::ffi::OsStrExt, sync::Arc, time::Duration};

use gpuferry_proto::{Error, Priority, WriteMode};
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, sleep},
};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::cache::Directory;
use super::context::Fetch;
use super::fetch::Found;
use super::source::Source;
use crate::base::Result;
use crate::dispatch::file::FileOnDrive;
use crate::policy::{
    Extent, Owner,
    pieces::{PAGE, block_range},
};
use crate::resource::{
    SharedMemory,
    cache::{Claim, Room, Trailer},
};
use crate::transfer::{Request, cancelled};

/// Counting a large cache after a reboot can take this long.
const ROOM_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Fill {
    pub source: Arc<Source>,
    pub directory: Arc<Directory>,
    pub claim: Arc<Claim>,
    /// Held if a small read has caused the fill.
    pub small: Option<OwnedSemaphorePermit>,
    /// Whether a reader waits for it. Otherwise it is given up if the cache's drives are far behind.
    pub is_awaited: bool,
    pub _token: TaskTrackerToken,
}

pub fn no_room() -> Error {
    Error::new(
        libc::ENOSPC,
        "the cache has no room; raise cache.max_bytes, or make room with `gpuferry cache drop`",
    )
}

impl Fill {
    /// `wanted` are the fetches of the reader, whose bytes come before the rest of the block.
    pub async fn run(self, wanted: Vec<Found>) -> Result<()> {
        let Source { context, key, .. } = &*self.source;
        let range = block_range(self.claim.name.index, self.source.size());
        let fetches = context.stopped().run_until_cancelled(self.complete_block(wanted)).await;
        let result = match fetches.unwrap_or_else(|| Err(cancelled())) {
            Ok(fetches) => self.keep(&fetches).await,
            Err(error) => Err(error),
        };
        if result.is_ok() {
            context.counters.fills.add(1);
            context.counters.fill_bytes.add(range.end - range.start);
            context.fetches.lock().remove(*key, &range, |fetch, _| fetch.result.initialized());
        } else {
            context.counters.skipped_fills.add(1);
        }
        result
    }

    /// The finished fetches of the whole block, in order.
    async fn complete_block(&self, wanted: Vec<Found>) -> Result<Vec<Arc<Fetch>>> {
        let (source, lane) = (&self.source, &self.source.lane);
        let range = block_range(self.claim.name.index, source.size());
        let failed = || Error::new(libc::EIO, "a block could not be read; try to read the file itself");
        let wait_for = async |found: &[Found]| {
            for (fetch, _) in found {
                fetch.result.wait().await.as_ref().ok_or_else(failed)?;
            }
            Result::<()>::Ok(())
        };
        wait_for(&wanted).await?;
        let found = match source.find(&range) {
            Some(found) => found,
            None => {
                let turn = if self.small.is_some() { &lane.small_fill_turn } else { &lane.fetches };
                let permit = turn.clone().acquire_owned().await.expect("the semaphore is never closed");
                source.obtain(&range, true, permit).ok_or_else(no_room)?
            }
        };
        wait_for(&found).await?;
        let mut fetches = Vec::from_iter(found.into_iter().map(|(fetch, _)| fetch));
        fetches.sort_by_key(|fetch| fetch.range.start);
        Ok(fetches)
    }

    async fn keep(&self, fetches: &[Arc<Fetch>]) -> Result<()> {
        let len: u64 = fetches.iter().map(|fetch| fetch.range.end - fetch.range.start).sum();
        let permits = if self.is_awaited { 0 } else { len.div_ceil(1 << 20) as u32 };
        let _in_backlog = self.source.context.backlog.try_acquire_many(permits).map_err(|_| no_room())?;
        let (FileOnDrive { file, drive }, directory) = (self.source.opened.clone(), &self.directory);
        let memory_of = |fetch: &Arc<Fetch>| {
            let memory = fetch.result.get().and_then(|it| it.as_ref()?.memory.clone());
            (
                memory.expect("a cached file's fetches are this daemon's own"),
                fetch.range.end - fetch.range.start,
            )
        };
        let parts: Arc<[(SharedMemory, u64)]> = fetches.iter().map(memory_of).collect();
        let (name, own_parts) = (self.claim.name.to_string(), parts.clone());
        let describe = move || {
            let path =
                file.in_cache.as_ref().filter(|_| file.is_unchanged())?.path.as_os_str().as_bytes().into();
            let checksums = own_parts.iter().flat_map(|(memory, len)| memory.checksums(*len)).collect();
            Some(Arc::new(Trailer {
                name,
                path,
                size: file.version.size,
                changed_unix_ns: file.version.changed,
                checksums,
            }))
        };
        let changed =
            || Error::new(libc::ESTALE, "it changed while it was read; try again once it is complete");
        let trailer = drive.syncs.run(describe).await.ok_or_else(changed)?;

        let result = self.write(trailer, &parts).await;
        let (claim, is_written) = (self.claim.clone(), result.is_ok());
        let served = fetches.iter().map(|fetch| fetch.served.get()).sum();
        let end = directory.change(move |open| match is_written {
            true => open.store.commit(&claim, served, len),
            false => open.store.abandon(&claim),
        });
        let ended = end.await;
        result.and(ended)
    }

    /// Makes room, and writes the block durably. That is a transfer like any other, at the lowest priority.
    async fn write(&self, trailer: Arc<Trailer>, parts: &[(SharedMemory, u64)]) -> Result<()> {
        let (context, deadline) = (&self.source.context, Instant::now() + ROOM_TIMEOUT);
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
        let owner = Owner { priority: Priority::Bulk, ..self.source.lane.fetcher };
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
        done.error.map_or(Ok(()), |error| Err(self.directory.report(error.errno, &error)))
    }
}
