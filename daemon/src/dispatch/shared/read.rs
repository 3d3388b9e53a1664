//! The task of a read that is shared or cached, or may become so.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream::FuturesUnordered};
use gpuferry_os::filesystem::Kind;
use gpuferry_proto::{Error, GDS_RANGE, Progress};

use super::context::Context;
use super::fill::no_room;
use super::server::{Server, unless_cancelled};
use super::source::Source;
use super::tally::Tally;
use crate::dispatch::file::FileOnDrive;
use crate::drive::Drive;
use crate::policy::{
    Extent,
    pieces::{self, BLOCK, Piece},
    route,
};
use crate::resource::OpenFile;
use crate::transfer::{Request, Ticket, Tracker};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
/// Below this many bytes a second, a copy through shared memory hides behind the source's own time.
const SLOW_RATE: u64 = 500_000_000;

/// Whether even a lone reader's bytes are kept for a moment, for readers that start a little later.
pub fn is_slow(file: &OpenFile, drive: &Drive) -> bool {
    file.filesystem_kind == Kind::Network && drive.rate() < SLOW_RATE
}

pub fn not_cached(file: &OpenFile) -> Error {
    let remedy = "set cache = true for a folder that holds it, and name a mount beneath a folder as a folder of its own";
    Error::new(libc::EINVAL, format!("{} is in no folder that the daemon caches; {remedy}", file.label))
}

pub struct Read {
    pub context: Arc<Context>,
    pub request: Request,
    pub opened: FileOnDrive,
    pub tracker: Arc<Tracker>,
}

impl Read {
    pub async fn run(mut self, ticket: Ticket) {
        if self.request.warms {
            // This extent has no memory.
            Extent { file: 0, address: 0, len: self.opened.file.version.size, buffer: 0 }
                .push_onto(&mut self.request.extents);
        }
        let mut tally = Tally::default();
        {
            let (mut work, mut reported) = (pin!(self.read_all(&mut tally)), 0);
            while tokio::time::timeout(PROGRESS_INTERVAL, &mut work).await.is_err() {
                if self.tracker.bytes() > reported {
                    reported = self.tracker.bytes();
                    ticket.progress(Progress { bytes: reported, reusable: false });
                }
            }
        }
        if let Some(error) = tally.error() {
            self.explain(error);
        }
        // Before the client sees the completion, its buffers and its file must have been let go.
        drop(self);
        let completion = tally.into_completion(&ticket);
        ticket.complete(completion);
    }

    /// Restates the error of a part for the whole read.
    fn explain(&self, error: &mut Error) {
        let label = &self.opened.file.label;
        if let Some(size) = error.file_size {
            *error = Error::past_end(label, pieces::hull(&self.request.extents).end, size);
        } else if self.request.warms && error.errno != libc::ECANCELED {
            error.message = format!("cannot cache {label}: {error}");
        }
    }

    fn wants_sharing(&self) -> bool {
        let FileOnDrive { file, drive } = &self.opened;
        file.in_cache.is_some() || self.tracker.is_contested() || is_slow(file, drive)
    }

    async fn read_all(&self, tally: &mut Tally) {
        let (mut position, len, mut may_share) = (0, self.request.len(), true);
        while position < len && tally.error().is_none() {
            if !(may_share && self.wants_sharing()) {
                position = self.read_directly(position, may_share, tally).await;
                continue;
            }
            match unless_cancelled(&self.tracker, Source::new(&self.context, &self.request, &self.opened))
                .await
            {
                Ok(Ok(source)) => position = self.read_by_pieces(source, position, tally).await,
                Ok(Err(why)) if self.request.warms => {
                    tally.fail(0, Error::new(libc::ESTALE, format!("{why}; try again")))
                }
                Ok(Err(why)) => {
                    may_share = false;
                    if self.opened.file.in_cache.is_some() {
                        self.context.counters.miss_bytes.add(len);
                        tally.add_reason(&format!("the file was not cached, since {why}"));
                    }
                }
                Err(error) => tally.fail(position, error),
            }
        }
    }

    /// Reads the rest as one ordinary transfer, and returns the position that it has reached. With `may_share`, it
    /// stops early if another client comes to want the same bytes.
    async fn read_directly(&self, position: u64, may_share: bool, tally: &mut Tally) -> u64 {
        let (router, part) = (&self.context.router, self.tracker.new_part());
        let request = self.request.part(pieces::rest(&self.request.extents, position).collect());
        let mut transfer = pin!(router.run(request, self.opened.clone(), part.clone()));
        let mut done = tokio::select! {
            biased;
            done = &mut transfer => done,
            () = self.tracker.until(Tracker::is_contested), if may_share => {
                part.cancel();
                router.drives.notify_cancelled();
                transfer.await
            }
        };
        done.error.take_if(|error| {
            error.errno == libc::ECANCELED && part.is_cancelled() && !self.tracker.is_cancelled()
        });
        part.advance(done.bytes, Instant::now());
        let (timing, end) = (done.timing.unwrap_or_default(), position + done.bytes);
        tally.add_storage_time(
            part.received + Duration::from_nanos(timing.queued_ns),
            Duration::from_nanos(timing.storage_ns),
        );
        tally.add(position, done);
        end
    }

    /// Serves many pieces at once, for as long as sharing is wanted. Returns the position that it has reached.
    async fn read_by_pieces(&self, source: Arc<Source>, mut position: u64, tally: &mut Tally) -> u64 {
        let (request, started) = (&self.request, Instant::now());
        let has_small_ranges = route::average_range(&request.extents) < GDS_RANGE;
        let lane = source.lane.clone();
        let (_busy, is_sequential) = lane.begin_read(source.key, pieces::hull(&request.extents));
        let server = &Server { source, request, tracker: &self.tracker, has_small_ranges, is_sequential };
        let serve = |piece: Piece| async move {
            (
                piece.position,
                if request.warms { server.warm(&piece).await } else { server.serve(&piece).await },
            )
        };
        let (mut pieces, mut running) = (pieces::pieces(&request.extents, position), FuturesUnordered::new());
        loop {
            // A limited job's fetches are at most about a quarter of a second ahead of what it has been given.
            let allowed =
                server.source.job_limit().map_or(usize::MAX, |rate| (rate / 4 / BLOCK + 2) as usize);
            while running.len() < allowed.min(self.context.lanes.hit_depth + super::lanes::DEPTH)
                && tally.error().is_none()
                && self.wants_sharing()
                && let Some(piece) = pieces.next()
            {
                position += piece.len();
                running.push(serve(piece));
            }
            let Some((start, done)) = running.next().await else { break };
            tally.add(start, done);
        }
        tally.add_storage_time(started, started.elapsed());
        if request.warms && tally.error().is_none() {
            self.check_all_cached(&server.source, tally).await;
        }
        position
    }

    /// A file that is larger than the cache has displaced its own first blocks.
    async fn check_all_cached(&self, source: &Source, tally: &mut Tally) {
        for index in 0..source.size().div_ceil(BLOCK) {
            if !self.context.cache.has(source.block(index)).await {
                return tally.fail(index * BLOCK, no_room());
            }
        }
    }
}
