//! Finds out where a piece's bytes are to be had, and starts their fetch if nobody has them.

use std::{ops::Range, time::Duration};

use gpuferry_proto::{Completion, GDS_RANGE, Priority};

use super::fetch::Found;
use super::fill::Fill;
use super::polling::Polling;
use super::server::{Server, unless_cancelled};
use crate::base::Result;
use crate::policy::pieces::{Piece, block_range};
use crate::resource::cache::Claimed;

/// A piece waits this long until its block can be kept, and otherwise reads the source itself. That is enough for
/// every piece that a sequential reader has in flight.
const MAX_WAIT_FOR_WRITER: Duration = Duration::from_millis(1250);

pub enum Located {
    /// The cache has served the piece already.
    Served(Completion),
    /// The fetches to copy from, or none to read the source. The piece must start the fill, if it has one.
    Missed(Vec<Found>, Option<Fill>),
}

impl Server<'_> {
    /// The range to fetch for a piece. `None` if a fetch would only delay a lone reader: the piece is small, or the
    /// gaps between its ranges are larger than they are.
    fn range_to_fetch(&self, piece: &Piece) -> Option<Range<u64>> {
        let (range, block) =
            (piece.range(self.source.size()), block_range(piece.block(), self.source.size()));
        let len = range.end - range.start;
        let is_small = self.has_small_ranges && len < GDS_RANGE;
        if piece.len() < len / 2 && self.source.job_limit().is_some() {
            return None;
        }
        if self.tracker.is_contested()
            || (range == block && len < GDS_RANGE)
            || !(is_small || piece.len() < len / 2)
        {
            return Some(range);
        }
        Some(block).filter(|_| is_small && self.is_sequential && self.source.job_limit().is_none())
    }

    pub async fn locate(&self, piece: &Piece) -> Result<Located> {
        let (source, to_fetch) = (&self.source, self.range_to_fetch(piece));
        if !source.is_cached() {
            let Some(range) = to_fetch else { return Ok(Located::Missed(Vec::new(), None)) };
            let found = match source.find(&range) {
                Some(found) => Some(found),
                None => source.obtain(&range, false, self.wait_for_turn().await?),
            };
            return Ok(Located::Missed(found.unwrap_or_default(), None));
        }
        let mut polling = Polling::new(&source.context, self.request.owner.priority == Priority::Urgent);
        let (wanted, mut permit, mut fill, mut _asking) = (piece.range(source.size()), None, None, None);
        let mut is_claimed_here = false;
        // Each wait in this loop gives somebody else the time to fetch the block or to cache it.
        loop {
            if let Some(found) = source.find(&wanted) {
                return Ok(Located::Missed(found, fill));
            }
            if let Some(done) = self.read_cached(piece).await? {
                return Ok(Located::Served(done));
            }
            // Another daemon may have finished the block just before this one claimed it, so it was looked up again.
            if is_claimed_here {
                break;
            }
            let wait = source.time_until_written(piece.block());
            if wait > MAX_WAIT_FOR_WRITER {
                return Ok(Located::Missed(Vec::new(), None));
            }
            if to_fetch.is_some() && permit.is_none() {
                permit = source.lane.fetches.clone().try_acquire_owned().ok().filter(|_| wait.is_zero());
                if permit.is_none() {
                    unless_cancelled(self.tracker, source.until_written(piece.block())).await?;
                    permit = Some(self.wait_for_turn().await?);
                    continue;
                }
            }
            // Too many blocks are waiting to be completed. This one will be when it is read again.
            let place = source.lane.deferred.clone().try_acquire_owned().ok();
            if place.is_none() && to_fetch.is_none() {
                break;
            }
            match self.claim(piece) {
                Ok(claimed) => (fill, is_claimed_here) = (Some(Fill { deferred: place, ..claimed }), true),
                Err(Some(Claimed::InThisDaemon(_))) => is_claimed_here = true,
                Err(Some(Claimed::InAnotherDaemon(claims))) if to_fetch.is_some() => {
                    _asking = Some(claims.ask());
                    if !unless_cancelled(self.tracker, polling.pause()).await? {
                        break;
                    }
                }
                Err(_) => break,
            }
        }
        let found = to_fetch.zip(permit).and_then(|(range, permit)| source.obtain(&range, false, permit));
        Ok(Located::Missed(found.unwrap_or_default(), fill))
    }
}
