//! Transfers that the daemon cannot take whole: memory that it cannot reach, several devices, or too
//! many segments. They go in pieces, several at once, so that the client's copies overlap the I/O.

mod pieces;
mod pool;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::{Duration, Instant, SystemTime},
};

use futures::StreamExt;
use parking_lot::Mutex;
use pieces::{Part, Piece};
pub(crate) use pool::Pool;

use crate::{
    Completion, Error, FileRef, Result, Route, Transfer, WriteMode,
    completion::fall_back,
    file::Name,
    handle::OpenHandle,
    lanes::Lane,
    link::Core,
    pending::Status,
    proto,
    registration::{Reach, reach},
    submit::{Reaches, send},
    transfer::Settings,
};

const PIECES_AT_ONCE: usize = 4;

pub(crate) async fn run(
    core: &Core,
    lane: &Lane,
    transfer: &Transfer,
    file: FileRef,
    reaches: &Reaches,
    status: &Status,
) -> Result<Completion> {
    let (started, start) = (Instant::now(), SystemTime::now());
    let mut total = Completion::default();
    if let Some(why) = reaches
        .0
        .values()
        .find_map(|reach| if let Reach::Unreachable(why) = reach { Some(why) } else { None })
    {
        if let route @ (Route::Staged | Route::Gds) = transfer.settings.route {
            return Err(Error::new(
                libc::EOPNOTSUPP,
                format!("the {route} route cannot run, since {why}; the auto route can"),
            ));
        }
        total.reason = format!("staged by the client, since {why}");
        fall_back(core.strict, "client_staging", &total.reason)?;
        total
            .fallbacks
            .push(proto::Fallback { kind: "client_staging".into(), message: total.reason.clone() });
    }

    let mut pieces = pieces::cut(&transfer.segments, reaches, core.connection.limits.segments as usize);
    let mut pipeline = Pipeline {
        core,
        lane,
        status,
        file,
        settings: transfer.settings,
        needing_memory: pieces.len().into(),
        failed: false.into(),
        storage: Mutex::default(),
        copies: Mutex::default(),
    };
    let result = match pieces.len() {
        0 | 1 => {
            pipeline
                .run_all([pieces.pop().unwrap_or(Piece::Direct(crate::Device::Host, Vec::new()))], &mut total)
                .await
        }
        _ => pipeline.run_on_handle(pieces, transfer, &mut total).await,
    };

    let (mut storage, mut copies) = (pipeline.storage.into_inner(), pipeline.copies.into_inner());
    let first = storage.iter().chain(&copies).map(|&(from, _)| from).min();
    total.timing.start = start;
    total.timing.queued = first.map_or(started.elapsed(), |first| first - started);
    total.timing.storage = covered(&mut storage);
    total.timing.copy = covered(&mut copies);
    total.timing.total = started.elapsed();
    let Err(error) = result else { return Ok(total) };
    // The daemon knows only what one piece needed.
    let restated =
        error.file_size().map(|size| proto::Error::past_end(&transfer.file, transfer.end(), size).into());
    Err(restated.unwrap_or(error).with(total))
}

type Spans = Vec<(Instant, Instant)>;

/// How long at least one of the spans lasted.
fn covered(spans: &mut Spans) -> Duration {
    spans.sort();
    let mut end = None;
    spans
        .iter()
        .map(|&(from, to)| {
            let from = end.map_or(from, |end| from.max(end));
            end = Some(to.max(from));
            to.saturating_duration_since(from)
        })
        .sum()
}

struct Pipeline<'a> {
    core: &'a Core,
    lane: &'a Lane,
    status: &'a Status,
    file: FileRef,
    settings: Settings,
    /// Pieces of a write that have yet to take their bytes from the caller's memory.
    needing_memory: AtomicUsize,
    failed: AtomicBool,
    storage: Mutex<Spans>,
    copies: Mutex<Spans>,
}

impl Pipeline<'_> {
    /// Runs the pieces in place on one handle, and then carries out the write mode.
    async fn run_on_handle(
        &mut self,
        mut pieces: Vec<Piece>,
        transfer: &Transfer,
        total: &mut Completion,
    ) -> Result<()> {
        let end = transfer.end();
        let turn = self.lane.turns.acquire();
        let _turn = self.status.cancel.run_until_cancelled(turn).await.ok_or_else(Error::cancelled)?;
        let (handle, is_ours) = match &self.file.0 {
            Name::Handle(handle) => (handle.clone(), false),
            _ => {
                let bytes = transfer.segments.iter().map(|(_, slice)| slice.len as u64).sum();
                (OpenHandle::open(self.core, &self.file, self.settings.purpose(true), bytes).await?, true)
            }
        };
        self.file = FileRef(Name::Handle(handle.clone()));
        self.settings.mode = WriteMode::InPlace;

        // A visible file must not reach its full length while an earlier piece can still fail.
        let grows =
            self.settings.writes() && handle.mode != Some(WriteMode::Atomic) && end > handle.state.size;
        let reaches_end = |piece: &Piece| piece.ranges().iter().any(|(offset, len)| offset + len == end);
        let held_back = grows.then(|| pieces.iter().rposition(reaches_end)).flatten();
        let bytes_before = |index| pieces[..index].iter().flat_map(Piece::ranges).map(|(_, len)| len).sum();
        let longest_prefix = held_back.map_or(u64::MAX, bytes_before);
        let last = held_back.map(|index| pieces.remove(index));
        let mut result = self.run_all(pieces, total).await;
        if result.is_ok() {
            result = self.run_all(last, total).await;
        }
        if result.is_err() {
            total.bytes = total.bytes.min(longest_prefix);
        }

        let syncs =
            result.is_ok() && transfer.settings.writes() && transfer.settings.mode != WriteMode::InPlace;
        let started = Instant::now();
        let ended = match (is_ours, syncs) {
            (true, _) => handle.close(self.core, syncs).await,
            (false, true) => send(
                self.core,
                self.lane,
                &self.file,
                transfer.settings,
                Vec::new(),
                None,
                &self.status.cancel,
            )
            .await
            .map(drop),
            (false, false) => Ok(()),
        };
        if syncs {
            total.timing.sync = started.elapsed();
            // Which bytes were lost is not known, so none count as done.
            total.bytes = if ended.is_ok() { total.bytes } else { 0 };
        }
        result.and(ended)
    }

    /// After a failure no piece starts, but those in flight are waited for: they still use memory.
    async fn run_all(&self, pieces: impl IntoIterator<Item = Piece>, total: &mut Completion) -> Result<()> {
        let wanted = pieces.into_iter().take_while(|_| !self.failed.load(Ordering::Relaxed));
        let mut results =
            futures::stream::iter(wanted).map(|piece| self.run_piece(piece)).buffered(PIECES_AT_ONCE);
        let mut outcome = Ok(());
        while let Some(result) = results.next().await {
            if outcome.is_ok() {
                if let Some(completion) = result.as_ref().map_or_else(Error::completion, Some) {
                    total.absorb(completion);
                    total.timing.sync += completion.timing.sync;
                }
                self.status.advance(total.bytes, false);
                outcome = result.map(drop);
            }
        }
        outcome
    }

    async fn run_piece(&self, piece: Piece) -> Result<Completion> {
        let result = match piece {
            Piece::Direct(_, segments) => self.send(segments).await.inspect(|_| self.took_memory()),
            Piece::Staged(parts) => self.run_staged(parts.into()).await,
        };
        result.inspect_err(|_| self.failed.store(true, Ordering::Relaxed))
    }

    async fn run_staged(&self, parts: Arc<[Part]>) -> Result<Completion> {
        let loan = self.core.staging.borrow(self.lane);
        let loan = self.status.cancel.run_until_cancelled(loan).await.ok_or_else(Error::cancelled)??;
        let buffer = &loan.staging.buffer;
        let reaches = Reaches([(buffer.identity(), reach(&self.core.connection, buffer).await?)].into());
        let segments = parts
            .iter()
            .filter_map(|part| reaches.segment(part.file_offset, &buffer.slice(part.at, part.slice.len)))
            .collect();
        let copy = async |bytes| {
            let (staging, parts, into_memory) =
                (loan.staging.clone(), parts.clone(), !self.settings.writes());
            let turn = self.lane.copies.acquire();
            // Even a cancelled read delivers the bytes that it reports.
            let _turn = if into_memory {
                turn.await
            } else {
                self.status.cancel.run_until_cancelled(turn).await.ok_or_else(Error::cancelled)?
            };
            let started = Instant::now();
            let result =
                tokio::task::spawn_blocking(move || staging.copy(&parts, into_memory, bytes)).await?;
            self.copies.lock().push((started, Instant::now()));
            result
        };

        if self.settings.writes() {
            copy(u64::MAX).await?;
            self.took_memory();
        }
        let result = self.send(segments).await;
        if !self.settings.writes() {
            copy(result.as_ref().map_or_else(Error::bytes_done, |completion| completion.bytes)).await?;
        }
        result.map(|completion| Completion { bytes_bounced: completion.bytes, ..completion })
    }

    async fn send(&self, segments: Vec<proto::Segment>) -> Result<Completion> {
        let result =
            send(self.core, self.lane, &self.file, self.settings, segments, None, &self.status.cancel).await;
        if let Some(Completion { timing, .. }) = result.as_ref().map_or_else(Error::completion, Some) {
            let end = Instant::now() - timing.sync;
            self.storage.lock().push((end - timing.storage, end));
        }
        result
    }

    fn took_memory(&self) {
        if self.settings.writes() && self.needing_memory.fetch_sub(1, Ordering::Relaxed) == 1 {
            self.status.advance(0, true);
        }
    }
}
