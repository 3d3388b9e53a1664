//! Transfers that the daemon cannot take whole: memory that the client copies, several devices, or too
//! many segments. They go in pieces, several at once, so that the client's copies overlap the I/O.

mod copy;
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
use pool::Pool;

use crate::{
    Buffer, Completion, Copier, Error, FileRef, Result, Route, Transfer, WriteMode,
    completion::fall_back,
    file::Name,
    gpu::Earlier,
    handle::OpenHandle,
    lanes::{Lane, PINNED_BYTES, RING_BYTES},
    link::Core,
    pending::Status,
    proto,
    registration::{Reaches, reach},
    submit::{Sending, send},
    transfer::Settings,
};

const PIECES_AT_ONCE: usize = 4;

/// A client's staging buffers: for host memory, and pinned ones for GPU memory.
#[derive(Clone)]
pub(crate) struct Pools {
    host: Arc<Pool>,
    pinned: Arc<Pool>,
}

impl Default for Pools {
    fn default() -> Self {
        Self { host: Pool::new(pieces::STAGING_BYTES), pinned: Pool::new(PINNED_BYTES) }
    }
}

/// Starts a completion with the reasons for staging. Staging host memory is a fallback, and the client's
/// copy of GPU memory is not.
fn explain(core: &Core, route: Route, buffers: &[Buffer], reaches: &Reaches) -> Result<Completion> {
    let mut total = Completion::default();
    if let Some(why) = reaches.why_unreachable(buffers, false) {
        if matches!(route, Route::Staged | Route::Gds) {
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
    if let Some(why) = reaches.why_unreachable(buffers, true) {
        total.add_reason(&format!("staged by the client, since {why}"));
        total.copied_by = Some(Copier::Client);
    }
    Ok(total)
}

pub(crate) async fn run(
    core: &Core,
    lane: &Lane,
    (transfer, file): (&Transfer, FileRef),
    (buffers, reaches): (&[Buffer], &Reaches),
    earlier: &Earlier,
    status: &Status,
) -> Result<Completion> {
    let mut total = explain(core, transfer.settings.route, buffers, reaches)?;
    let mut pieces = pieces::cut(&transfer.segments, reaches, core.connection.limits.segments as usize);
    let is_for_gpu = |piece: &Piece| matches!(piece, Piece::Staged(parts) if copy::gpu_of(parts).is_some());
    // A read into the client's own buffers touches none of the caller's memory until its copies.
    let _early = if !transfer.settings.writes() && pieces.iter().all(is_for_gpu) && !pieces.is_empty() {
        earlier.or_permit(&status.cancel, lane.early_reads.acquire()).await?
    } else {
        earlier.wait(&status.cancel).await.map(|()| None)?
    };

    let (started, start) = (Instant::now(), SystemTime::now());
    let at_once = match pieces.iter().any(is_for_gpu) {
        true => RING_BYTES / pieces::gpu_piece_bytes(&transfer.segments),
        false => PIECES_AT_ONCE,
    };
    let mut pipeline = Pipeline {
        core,
        lane,
        status,
        earlier,
        at_once,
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
    earlier: &'a Earlier,
    /// How many pieces are under way at once.
    at_once: usize,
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
                Sending::plain(transfer.settings, Vec::new()),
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
            futures::stream::iter(wanted).map(|piece| self.run_piece(piece)).buffered(self.at_once);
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
            Piece::Direct(_, segments) => {
                self.send(Sending::plain(self.settings, segments)).await.inspect(|_| self.took_memory())
            }
            Piece::Staged(parts) => self.run_staged(parts.into()).await,
        };
        result.inspect_err(|_| self.failed.store(true, Ordering::Relaxed))
    }

    async fn run_staged(&self, parts: Arc<[Part]>) -> Result<Completion> {
        let (lane, cancel, gpu) = (self.lane, &self.status.cancel, copy::gpu_of(&parts));
        let len = parts.last().map_or(0, |last| last.at + last.slice.len);
        let (pool, share, amount) = match gpu {
            Some(_) => {
                let pool = &self.core.staging.pinned;
                (pool, &lane.pinned_bytes, pool.size_of_loan(len) as u32)
            }
            None => (&self.core.staging.host, &lane.staging, 1),
        };
        let _early = self.earlier.or_permit(cancel, lane.early_bytes.acquire_many(amount)).await?;
        let borrow = async { (share.acquire_many(amount).await, pool.borrow(len, gpu).await) };
        let (_share, loan) = cancel.run_until_cancelled(borrow).await.ok_or_else(Error::cancelled)?;
        let loan = loan?;

        let (buffer, mut reaches) = (&loan.staging.buffer, Reaches::default());
        reaches.insert(buffer, reach(&self.core.connection, buffer).await?);
        let in_buffer = |part: &Part| {
            reaches.segments(part.file_offset, &buffer.slice(loan.offset + part.at, part.slice.len))
        };
        let mut sending =
            Sending::plain(self.settings, parts.iter().filter_map(in_buffer).flatten().collect());
        sending.copied_to = gpu.map(|context| context.gpu().uuid());
        let copy = async |bytes| {
            let (staging, offset, parts) = (loan.staging.clone(), loan.offset, parts.clone());
            let (queue, into_memory) =
                (gpu.map(|context| self.core.gpus.queue(context)), !self.settings.writes());
            self.earlier.wait(cancel).await?;
            let turn = if gpu.is_some() { &lane.gpu_copies } else { &lane.copies }.acquire();
            // Even a cancelled read delivers the bytes that it reports.
            let _turn = if into_memory {
                turn.await
            } else {
                cancel.run_until_cancelled(turn).await.ok_or_else(Error::cancelled)?
            };
            let started = Instant::now();
            // SAFETY: `cut` keeps the parts inside the loan, which is this piece's alone until the copy has ended.
            let copy = move || unsafe {
                copy::run(
                    &parts,
                    staging.buffer.address() + offset as u64,
                    queue.as_deref(),
                    into_memory,
                    bytes,
                )
            };
            let result = tokio::task::spawn_blocking(copy).await?;
            self.copies.lock().push((started, Instant::now()));
            result
        };

        if self.settings.writes() {
            copy(u64::MAX).await?;
            self.took_memory();
        }
        let result = self.send(sending).await;
        let bytes = result.as_ref().map_or_else(Error::bytes_done, |completion| completion.bytes);
        if !self.settings.writes() && bytes > 0 {
            copy(bytes).await?;
        }
        result.map(|completion| Completion { bytes_bounced: completion.bytes, ..completion })
    }

    async fn send(&self, sending: Sending) -> Result<Completion> {
        let result = send(self.core, self.lane, &self.file, sending, &self.status.cancel).await;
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
