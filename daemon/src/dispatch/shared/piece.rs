//! Serves one piece of a read: from the cache, from a fetch, or failing those from the source itself.

use futures::future::join_all;
use gpuferry_proto::{Completion, Route, Stage};

use super::context::{Fetch, Fetched};
use super::fetch::Found;
use super::locate::Located;
use super::server::{Server, unless_cancelled};
use super::tally::add_part;
use crate::base::Result;
use crate::dispatch::file::FileOnDrive;
use crate::policy::{Owner, pieces::Piece};
use crate::transfer::Request;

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
        // Shared memory is host memory, so a piece that must take the gds route waits until its block is cached.
        if self.request.route == Route::Gds {
            return match self.read_cached(piece).await? {
                None if self.bring_into_cache(piece).await.is_ok() => {
                    Ok(self.read_cached(piece).await?.map(|done| Completion { bytes_from_cache: 0, ..done }))
                }
                done => Ok(done),
            };
        }
        let (found, fill) = match self.locate(piece).await? {
            Located::Served(done) => return Ok(Some(done)),
            Located::Missed(found, fill) => (found, fill),
        };
        let wanted = |fetch: &Fetch| piece.within(&fetch.range).iter().map(|extent| extent.len).sum();
        found.iter().for_each(|(fetch, _)| fetch.served.add(wanted(fetch)));
        if let Some((fill, found)) = fill.map(|fill| (fill, found.clone())) {
            self.source.context.spawn(async move { drop(fill.run(found).await) });
        }
        if found.is_empty() { Ok(None) } else { self.copy_fetched(piece, &found).await }
    }

    /// Waits for the fetches, and copies from them. `None` if one has failed or would take too long.
    async fn copy_fetched(&self, piece: &Piece, found: &[Found]) -> Result<Option<Completion>> {
        let own = self.source.owner;
        let is_slower =
            |other: Owner| other.rank() > own.rank() || other.limit.is_some_and(|it| Some(it) != own.limit);
        if found.iter().any(|(fetch, _)| !fetch.result.initialized() && is_slower(fetch.owner)) {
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
}
