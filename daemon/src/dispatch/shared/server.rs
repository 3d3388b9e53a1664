//! A read as its pieces see it, and the steps that all kinds of piece share.

use std::{sync::Arc, time::Instant};

use gpuferry_proto::{Completion, Tuning};
use tokio::sync::OwnedSemaphorePermit;

use super::{fill::Fill, source::Source};
use crate::base::Result;
use crate::dispatch::file::FileOnDrive;
use crate::policy::pieces::{Piece, block_range};
use crate::resource::cache::Claimed;
use crate::transfer::{Request, Tracker, cancelled};

pub struct Server<'a> {
    pub source: Arc<Source>,
    pub request: &'a Request,
    pub tracker: &'a Arc<Tracker>,
    /// Whether its ranges are small on average, and not just at their ends.
    pub has_small_ranges: bool,
    /// Whether it is one of a run of reads that each begin where the last ended.
    pub is_sequential: bool,
}

/// Waits for something that touches none of the reader's memory.
pub async fn unless_cancelled<T>(tracker: &Tracker, future: impl Future<Output = T>) -> Result<T> {
    tokio::select! {
        biased;
        () = tracker.until(Tracker::is_cancelled) => Err(cancelled()),
        value = future => Ok(value),
    }
}

impl Server<'_> {
    pub async fn wait_for_turn(&self) -> Result<OwnedSemaphorePermit> {
        unless_cancelled(self.tracker, self.source.lane.turn()).await
    }

    /// Fails with whoever has the block's claim, or with `None` if no directory works.
    pub fn claim(&self, piece: &Piece) -> Result<Fill, Option<Claimed>> {
        match self.source.context.cache.claim(self.source.block(piece.block())) {
            Some((directory, Claimed::Now(claim))) => Ok(Fill::new(self.source.clone(), directory, claim)),
            other => Err(other.map(|(_, claimed)| claimed)),
        }
    }

    /// Runs a transfer from one of the daemon's own files. `None` means that it failed through that file's fault.
    pub async fn run(&self, request: Request, file: FileOnDrive) -> Result<Option<Completion>> {
        // The client's tuning is meant for its own file's drive.
        let (request, tracker) = (Request { tuning: Tuning::default(), ..request }, self.tracker.new_part());
        let done = self.source.context.router.run(request, file, tracker.clone()).await;
        let Some(error) = done.error else { return Ok(Some(done)) };
        tracker.advance(0, Instant::now());
        // These two mean a cancel, and a refusal of the route or of a fallback.
        if matches!(error.errno, libc::ECANCELED | libc::EOPNOTSUPP) { Err(error) } else { Ok(None) }
    }

    /// `None` if the block is not in the cache, or was bad.
    pub async fn read_cached(&self, piece: &Piece) -> Result<Option<Completion>> {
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
}
