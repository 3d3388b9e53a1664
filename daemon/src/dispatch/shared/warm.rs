//! Brings a block into the cache for a read that waits for that: one that warms a file, or names the `gds` route.

use std::time::Instant;

use gpuferry_proto::{Completion, Error};

use super::fill::{Fill, no_room};
use super::polling::Polling;
use super::server::{Server, unless_cancelled};
use crate::base::Result;
use crate::policy::{
    eviction::Use,
    pieces::{Piece, block_range},
};
use crate::resource::cache::Claimed;
use crate::transfer::cancelled;

impl Server<'_> {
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
    pub async fn bring_into_cache(&self, piece: &Piece) -> Result<bool> {
        let (source, name) = (&self.source, self.source.block(piece.block()));
        let (cache, mut polling) = (&source.context.cache, Polling::new(&source.context, false));
        let served =
            if self.request.warms { piece.len() * u64::from(Use::REUSED.div_ceil(Use::ONCE)) } else { 0 };
        unless_cancelled(self.tracker, self.earn_undelivered(piece)).await?;
        // The permit also bounds the blocks that wait for the cache's drive.
        let _permit = unless_cancelled(self.tracker, source.lane.hits.acquire()).await?;
        let (mut fill, mut _asking, mut was_there, mut failures) = (None, None, true, 0);
        while unless_cancelled(self.tracker, cache.open_block(name, served)).await?.is_none() {
            was_there = false;
            match fill.take() {
                Some(claimed) => match self.fill(piece, claimed, served).await {
                    Ok(true) => return Ok(false),
                    Ok(false) => {}
                    // A directory that has just failed is passed over, so the next claim is in another.
                    Err(error)
                        if error.errno == libc::ECANCELED || failures + 1 == cache.directories().len() =>
                    {
                        return Err(error);
                    }
                    Err(_) => failures += 1,
                },
                None => {
                    unless_cancelled(self.tracker, source.until_written(name.index)).await?;
                    match self.claim(piece) {
                        Ok(claimed) => {
                            fill = Some(Fill { is_awaited: true, ..claimed });
                            continue;
                        }
                        Err(Some(Claimed::InAnotherDaemon(claims) | Claimed::InThisDaemon(claims))) => {
                            _asking = Some(claims.ask())
                        }
                        Err(_) => return Err(self.no_directory()),
                    }
                }
            }
            // Somebody else is filling the block, or the memory is taken. Either ends with time.
            if !unless_cancelled(self.tracker, polling.pause()).await? && !self.request.warms {
                return Err(no_room());
            }
        }
        Ok(was_there)
    }

    /// Has a limited job wait for the bytes of a missing block that are not delivered to it, and so not charged.
    async fn earn_undelivered(&self, piece: &Piece) {
        let (source, block) = (&self.source, block_range(piece.block(), self.source.size()));
        let delivered = if self.request.warms { 0 } else { piece.len() };
        let bytes = (block.end - block.start).saturating_sub(delivered);
        if bytes > 0 && source.job_limit().is_some() {
            let _one_at_a_time = source.lane.earning.lock().await;
            if !source.context.cache.has(source.block(piece.block())).await {
                source.context.router.drives.jobs.pace(source.owner.job_id, bytes).await;
            }
        }
    }

    /// Returns false if there is no memory for the block just now.
    async fn fill(&self, piece: &Piece, fill: Fill, served: u64) -> Result<bool> {
        let (source, range) = (&self.source, block_range(piece.block(), self.source.size()));
        let Some(found) = source.obtain(&range, false, self.wait_for_turn().await?) else {
            // Many small fetches of the block may be what takes the memory.
            source.context.fetches.lock().remove(source.key, &range, |_, holders| holders == 0);
            return Ok(false);
        };
        found[0].0.served.add(served);
        let (sender, result) = tokio::sync::oneshot::channel();
        source.context.spawn(async move { drop(sender.send(fill.run(found).await)) });
        unless_cancelled(self.tracker, result).await?.unwrap_or_else(|_| Err(cancelled())).map(|()| true)
    }

    fn no_directory(&self) -> Error {
        let problems = self.source.context.cache.describe().into_iter().map(|directory| directory.problem);
        problems
            .max()
            .filter(|it| !it.is_empty())
            .map_or_else(no_room, |problem| Error::new(libc::EIO, problem))
    }
}
