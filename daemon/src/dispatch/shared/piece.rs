//! Serves one piece of a read: from the cache, from a fetch, or failing those from the source itself.

use std::{ops::Range, sync::Arc, time::Instant};

use futures::future::join_all;
use gpuferry_proto::{Completion, Error, GDS_RANGE, Route, Stage, Tuning};
use tokio::sync::OwnedSemaphorePermit;

use super::context::{Fetch, Fetched};
use super::fetch::{Found, Polling};
use super::fill::{Fill, no_room};
use super::source::Source;
use super::tally::add_part;
use crate::base::Result;
use crate::dispatch::file::FileOnDrive;
use crate::policy::{
    Extent,
    eviction::Use,
    pieces::{Piece, block_range},
};
use crate::resource::cache::Claimed;
use crate::transfer::{Request, Tracker, cancelled};

/// A read, as each of its pieces sees it.
pub struct Server<'a> {
    pub source: Arc<Source>,
    pub request: &'a Request,
    pub tracker: &'a Arc<Tracker>,
    /// Whether its ranges are too small to justify fetching the rest of their blocks at full speed.
    pub has_small_ranges: bool,
}

/// Waits for something that touches none of the reader's memory.
pub async fn unless_cancelled<T>(tracker: &Tracker, future: impl Future<Output = T>) -> Result<T> {
    tokio::select! {
        biased;
        () = tracker.until(Tracker::is_cancelled) => Err(cancelled()),
        value = future => Ok(value),
    }
}

/// Where a piece's bytes are to be had.
enum Located {
    /// The cache has served them already.
    Served(Completion),
    /// With the fill that this piece must start, if it has claimed the block.
    Fetches(Vec<Found>, Option<Fill>),
    Source,
}

impl Server<'_> {
    /// The completion's `bytes` are those of the piece that are done, from its start.
    pub async fn serve(&self, piece: &Piece) -> Completion {
        let done = match self.share(piece).await {
            Ok(Some(done)) => done,
            Ok(None) => {
                let request = Request {
                    cached: self.source.fills_page_cache,
                    ..self.request.part(piece.extents.clone())
                };
                self.source
                    .context
                    .router
                    .run(request, self.source.opened.clone(), self.tracker.new_part())
                    .await
            }
            Err(error) => Completion { error: Some(error), ..Completion::default() },
        };
        let counters = &self.source.context.counters;
        counters.hits.add((done.bytes_from_cache > 0).into());
        counters.hit_bytes.add(done.bytes_from_cache);
        counters.bytes_shared.add(done.bytes_shared);
        counters.miss_bytes.add(if self.source.is_cached() { done.bytes - done.bytes_from_cache } else { 0 });
        done
    }

    /// `None` if the piece must be read from the source.
    async fn share(&self, piece: &Piece) -> Result<Option<Completion>> {
        let (context, range) = (&self.source.context, piece.range(self.source.size()));
        // A lone reader must not pay for the gaps between its ranges.
        let is_sparse = piece.len() < (range.end - range.start) / 2;
        if is_sparse && !self.source.is_cached() && !self.tracker.is_contested() {
            return Ok(None);
        }
        // Shared memory is host memory, so a piece that must take the gds route waits until its block is cached.
        if self.request.route == Route::Gds {
            return match self.read_cached(piece).await? {
                None if self.bring_into_cache(piece).await.is_ok() => {
                    Ok(self.read_cached(piece).await?.map(|done| Completion { bytes_from_cache: 0, ..done }))
                }
                done => Ok(done),
            };
        }
        match self.locate(piece, &range).await? {
            Located::Served(done) => Ok(Some(done)),
            Located::Source => Ok(None),
            Located::Fetches(found, fill) => {
                let wanted = |fetch: &Fetch| piece.within(&fetch.range).iter().map(|extent| extent.len).sum();
                found.iter().for_each(|(fetch, _)| fetch.served.add(wanted(fetch)));
                if let Some((fill, found)) = fill.map(|fill| (fill, found.clone())) {
                    context.spawn(async move { drop(fill.run(found).await) });
                }
                self.copy_fetched(piece, &found).await
            }
        }
    }

    async fn locate(&self, piece: &Piece, range: &Range<u64>) -> Result<Located> {
        let (source, name, polling) = (&self.source, self.source.block(piece.block()), Polling::start());
        let is_small = self.has_small_ranges
            && range.end - range.start < GDS_RANGE
            && *range != block_range(name.index, source.size());
        let (mut permit, mut fill) = (None, None);
        loop {
            // Each wait below gives somebody else the time to fetch the block or to cache it.
            let found = source.find(range).filter(|_| fill.is_none());
            if let Some(found) = found {
                return Ok(Located::Fetches(found, None));
            }
            if source.is_cached()
                && let Some(done) = self.read_cached(piece).await?
            {
                return Ok(Located::Served(done));
            }
            if permit.is_none() {
                permit = source.lane.fetches.clone().try_acquire_owned().ok();
            }
            if permit.is_none() {
                permit = Some(self.wait_for_turn().await?);
                continue;
            }
            let small = is_small.then(|| source.lane.small_fills.clone().try_acquire_owned().ok());
            if fill.is_some() || !source.is_cached() || matches!(small, Some(None)) {
                break;
            }
            match self.claim(piece, small.flatten()) {
                Ok(claimed) => fill = Some(claimed),
                Err(Some(Claimed::InAnotherDaemon))
                    if !is_small && unless_cancelled(self.tracker, polling.pause()).await? => {}
                Err(_) => break,
            }
        }
        let found = permit.and_then(|permit| source.obtain(range, false, permit));
        if found.is_none() && fill.is_some() {
            source.context.counters.skipped_fills.add(1);
        }
        Ok(found.map_or(Located::Source, |found| Located::Fetches(found, fill)))
    }

    async fn wait_for_turn(&self) -> Result<OwnedSemaphorePermit> {
        let permit = unless_cancelled(self.tracker, self.source.lane.fetches.clone().acquire_owned()).await?;
        Ok(permit.expect("the semaphore is never closed"))
    }

    /// Fails with whoever has the block's claim, or with `None` if no directory works.
    fn claim(&self, piece: &Piece, small: Option<OwnedSemaphorePermit>) -> Result<Fill, Option<Claimed>> {
        let (source, context) = (self.source.clone(), &self.source.context);
        match context.cache.claim(source.block(piece.block())) {
            Some((directory, Claimed::Now(claim))) => Ok(Fill {
                source,
                directory,
                claim: claim.into(),
                small,
                is_awaited: false,
                _token: context.fills.token(),
            }),
            other => Err(other.map(|(_, claimed)| claimed)),
        }
    }

    /// Runs a transfer from one of the daemon's own files. `None` means that it failed through that file's fault.
    async fn run(&self, request: Request, file: FileOnDrive) -> Result<Option<Completion>> {
        // The client's tuning is meant for its own file's drive.
        let (request, tracker) = (Request { tuning: Tuning::default(), ..request }, self.tracker.new_part());
        let done = self.source.context.router.run(request, file, tracker.clone()).await;
        let Some(error) = done.error else { return Ok(Some(done)) };
        tracker.advance(0, Instant::now());
        // These two mean a cancel, and a refusal of the route or of a fallback.
        if matches!(error.errno, libc::ECANCELED | libc::EOPNOTSUPP) { Err(error) } else { Ok(None) }
    }

    /// `None` if the block is not in the cache, or was bad.
    async fn read_cached(&self, piece: &Piece) -> Result<Option<Completion>> {
        let (source, name) = (&self.source, self.source.block(piece.block()));
        let open = async {
            (source.lane.hits.acquire().await, source.context.cache.open_block(name, piece.len()).await)
        };
        let (_permit, Some((directory, block))) = unless_cancelled(self.tracker, open).await? else {
            return Ok(None);
        };
        let extents = piece.within(&block_range(name.index, source.size()));
        let done = self.run(Request { cached: false, ..self.request.part(extents) }, block).await?;
        if done.is_none() {
            unless_cancelled(self.tracker, directory.verify(name)).await?;
        }
        Ok(done.map(|done| Completion { bytes_from_cache: done.bytes, ..done }))
    }

    /// Waits for the fetches, and copies from them. `None` if one has failed or would take too long.
    async fn copy_fetched(&self, piece: &Piece, found: &[Found]) -> Result<Option<Completion>> {
        let has_lower_priority = |fetch: &Fetch| fetch.owner.rank() > self.request.owner.rank();
        if found.iter().any(|(fetch, _)| !fetch.result.initialized() && has_lower_priority(fetch)) {
            return Ok(None);
        }
        let mut total = Completion::default();
        for copied in join_all(found.iter().map(|found| self.copy_from(piece, found))).await {
            let Some(done) = copied? else { return Ok(None) };
            add_part(&mut total, done);
        }
        Ok(Some(total))
    }

    async fn copy_from(&self, piece: &Piece, (fetch, is_own): &Found) -> Result<Option<Completion>> {
        let (was_ready, extents) = (fetch.result.initialized(), piece.within(&fetch.range));
        self.tracker.enter(Stage::Storage);
        let Some(fetched) = unless_cancelled(self.tracker, self.wait_for(fetch, *is_own)).await? else {
            return Ok(None);
        };
        let Ok(drive) = self.source.context.router.drives.memory() else { return Ok(None) };
        let route = if self.request.gpu.is_some() { Route::Staged } else { Route::Host };
        let request = Request { route, cached: true, ..self.request.part(extents) };
        let Some(mut done) = self.run(request, FileOnDrive { file: fetched.file.clone(), drive }).await?
        else {
            return Ok(None);
        };
        done.reason = Vec::from_iter(done.fallbacks.iter().map(|it| it.message.as_str())).join("; ");
        done.bytes_bounced = done.bytes;
        if fetched.memory.is_none() || !(*is_own || fetch.is_ahead) {
            // A block that is on its way to the cache's drive counts as cached.
            *(if was_ready && self.source.is_cached() {
                &mut done.bytes_from_cache
            } else {
                &mut done.bytes_shared
            }) = done.bytes;
        }
        Ok(Some(done))
    }

    /// `None` if the fetch has failed, or is somebody else's and the file has changed.
    async fn wait_for<'f>(&self, fetch: &'f Fetch, is_own: bool) -> Option<&'f Fetched> {
        // The server is asked while the fetch runs, unless it turns out only later to be another daemon's.
        (is_own || self.source.is_current().await).then_some(())?;
        let fetched = fetch.result.wait().await.as_ref()?;
        (fetched.memory.is_some() || self.source.is_current().await).then_some(fetched)
    }

    /// Makes sure that a piece's block is in the cache, and marks it as in use. The piece has no memory.
    pub async fn warm(&self, piece: &Piece) -> Completion {
        match self.bring_into_cache(piece).await {
            Ok(was_there) => {
                self.tracker.new_part().advance(piece.len(), Instant::now());
                Completion {
                    bytes: piece.len(),
                    bytes_from_cache: piece.len() * u64::from(was_there),
                    ..Completion::default()
                }
            }
            Err(error) => Completion { error: Some(error), ..Completion::default() },
        }
    }

    /// Returns whether the block was there already.
    async fn bring_into_cache(&self, piece: &Piece) -> Result<bool> {
        let (source, name, polling) = (&self.source, self.source.block(piece.block()), Polling::start());
        let (cache, range) = (&source.context.cache, block_range(name.index, source.size()));
        let served =
            if self.request.warms { piece.len() * u64::from(Use::REUSED.div_ceil(Use::ONCE)) } else { 0 };
        // The permit also bounds the blocks that wait for the cache's drive.
        let _permit = unless_cancelled(self.tracker, source.lane.hits.acquire()).await?;
        let (mut fill, mut was_there) = (None, true);
        while unless_cancelled(self.tracker, cache.open_block(name, served)).await?.is_none() {
            was_there = false;
            if let Some(claimed) = fill.take() {
                if let Some(found) = source.obtain(&range, false, self.wait_for_turn().await?) {
                    found[0].0.served.add(served);
                    let (sender, result) = tokio::sync::oneshot::channel();
                    source.context.spawn(async move { drop(sender.send(Fill::run(claimed, found).await)) });
                    return unless_cancelled(self.tracker, result)
                        .await?
                        .unwrap_or_else(|_| Err(cancelled()))
                        .map(|()| false);
                }
            } else {
                match self.claim(piece, None) {
                    Ok(claimed) => {
                        fill = Some(Fill { is_awaited: true, ..claimed });
                        continue;
                    }
                    Err(None) => return Err(no_directory(source)),
                    Err(Some(_)) => {}
                }
            }
            // Somebody else is filling the block, or the memory is taken. Either ends with time.
            if !unless_cancelled(self.tracker, polling.pause()).await? && !self.request.warms {
                return Err(no_room());
            }
        }
        Ok(was_there)
    }
}

fn no_directory(source: &Source) -> Error {
    let problems = source.context.cache.describe().into_iter().map(|directory| directory.problem);
    problems
        .max()
        .filter(|problem| !problem.is_empty())
        .map_or_else(no_room, |problem| Error::new(libc::EIO, problem))
}

/// The extent of a read that warms a file. It has no memory.
pub fn whole_file(size: u64) -> Extent {
    Extent { file: 0, address: 0, len: size, buffer: 0 }
}
