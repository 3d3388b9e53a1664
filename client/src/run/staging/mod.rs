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

use futures::{StreamExt, future::OptionFuture};
use gpuferry_gpu::Context;
use parking_lot::Mutex;
use pieces::{Part, Piece};
use pool::Pool;
use tokio::sync::Semaphore;

use super::ordering::{Gpus, PriorWork};
use crate::model::{Completion, Device, Error, Result, Settings, cancellable, fall_back};
use crate::proto::{self, Copier, Route, WriteMode};
use crate::request::{
    File, Request, Scope,
    buffers::{AccessMap, register},
    handle,
    quota::{HOST_PIECES_SENT, PINNED_BYTES, PINNED_QUOTA},
};

/// A client's staging buffers: for host memory, and pinned ones for GPU memory.
pub(crate) struct Pools {
    host: Arc<Pool>,
    pinned: Arc<Pool>,
}

impl Default for Pools {
    fn default() -> Self {
        Self { host: Pool::new(pieces::STAGING_BYTES), pinned: Pool::new(PINNED_BYTES) }
    }
}

/// Starts a completion with the reasons for staging. Staging host memory counts as a fallback, whereas
/// copying GPU memory in the client does not.
fn explain(Request { target, transfer, buffers, access, .. }: &Request) -> Result<Completion> {
    let (mut total, route) = (Completion::default(), transfer.settings.route);
    if let Some(why) = access.why_staged(buffers, false) {
        if matches!(route, Route::Staged | Route::Gds) {
            return Err(Error::route_cannot_run(route, why));
        }
        total.reason = format!("staged by the client, since {why}");
        let (kind, message) = ("client_staging", total.reason.clone());
        total.fallbacks.push(match transfer.settings.any_memory {
            true => proto::Fallback { kind: kind.into(), message },
            false => fall_back(target.options().strict, kind, message)?,
        });
    }
    if let Some(why) = access.why_staged(buffers, true) {
        total.add_reason(&format!("staged by the client, since {why}"));
        total.copied_by = Some(Copier::Client);
    }
    Ok(total)
}

pub(super) async fn run(
    request: &Request<'_>,
    pools: &Pools,
    gpus: &Gpus,
    prior_work: &PriorWork,
) -> Result<Completion> {
    let Request { target, transfer, status, quota, access, .. } = request;
    let mut total = explain(request)?;
    let mut pieces = pieces::cut(&transfer.segments, access, target.connection.limits.segments as usize);
    let is_for_gpu = |piece: &Piece| matches!(piece, Piece::Staged(parts) if copy::gpu_of(parts).is_some());
    // A staged read touches the caller's memory only when it copies, so its I/O need not wait for the GPU.
    let _early = if !transfer.settings.writes() && pieces.iter().all(is_for_gpu) && !pieces.is_empty() {
        prior_work.or_permit(&status.cancel, quota.early_reads.acquire()).await?
    } else {
        prior_work.wait(&status.cancel).await.map(|()| None)?
    };

    let (started, start) = (Instant::now(), SystemTime::now());
    let max_in_flight = match pieces.iter().any(is_for_gpu) {
        true => PINNED_QUOTA / pieces::gpu_piece_bytes(&transfer.segments),
        false => 2 * HOST_PIECES_SENT,
    };
    let mut pipeline = Pipeline {
        request,
        pools,
        gpus,
        prior_work,
        max_in_flight,
        host_pieces_sent: Semaphore::new(HOST_PIECES_SENT),
        own_handle: None,
        settings: transfer.settings,
        needing_memory: pieces.len().into(),
        failed: false.into(),
        storage: Mutex::default(),
        copies: Mutex::default(),
    };
    if pieces.is_empty() {
        pieces.push(Piece::Direct(Device::Host, Vec::new()));
    }
    let result = match pieces.len() {
        1 => pipeline.run_all(pieces, &mut total).await,
        _ => pipeline.run_on_handle(pieces, &mut total).await,
    };

    let (mut storage, mut copies) = (pipeline.storage.into_inner(), pipeline.copies.into_inner());
    let first = storage.iter().chain(&copies).map(|&(from, _)| from).min();
    total.timing.start = start;
    total.timing.queued = first.map_or(started.elapsed(), |first| first - started);
    total.timing.storage = covered(&mut storage);
    total.timing.copy = covered(&mut copies);
    total.timing.total = started.elapsed();
    let Err(error) = result else { return Ok(total) };
    // The daemon's message covers only the piece that failed, so restate it for the whole transfer.
    let restated =
        error.file_size().map(|size| proto::Error::past_end(&transfer.file, transfer.end(), size).into());
    Err(restated.unwrap_or(error).with_completion(total))
}

type Spans = Vec<(Instant, Instant)>;

/// The total time during which at least one span was running.
fn covered(spans: &mut Spans) -> Duration {
    spans.sort();
    let mut end = None;
    let not_yet_counted = |&(from, to): &(Instant, Instant)| {
        let from = end.map_or(from, |end| from.max(end));
        end = Some(to.max(from));
        to.saturating_duration_since(from)
    };
    spans.iter().map(not_yet_counted).sum()
}

struct Pipeline<'a> {
    request: &'a Request<'a>,
    pools: &'a Pools,
    gpus: &'a Gpus,
    prior_work: &'a PriorWork,
    max_in_flight: usize,
    host_pieces_sent: Semaphore,
    /// Replaces the request's file, if that had to be opened for the pieces.
    own_handle: Option<File>,
    settings: Settings,
    /// How many pieces of a write still need the caller's memory.
    needing_memory: AtomicUsize,
    failed: AtomicBool,
    storage: Mutex<Spans>,
    copies: Mutex<Spans>,
}

impl Pipeline<'_> {
    /// Runs the pieces in place on one handle, and then carries out the write mode.
    async fn run_on_handle(&mut self, mut pieces: Vec<Piece>, total: &mut Completion) -> Result<()> {
        let Request { target, transfer, status, quota, file, .. } = self.request;
        let end = transfer.end();
        let _permit = cancellable(&status.cancel, quota.open_files.acquire()).await?;
        let handle = match file {
            File::Handle(handle) => handle.clone(),
            File::Named(file) => {
                let bytes = transfer.segments.iter().map(|(_, slice)| slice.len as u64).sum();
                let handle = handle::open(target, file, self.settings.purpose(true), bytes).await?;
                self.own_handle = Some(File::Handle(handle.clone()));
                handle
            }
        };
        self.settings.mode = WriteMode::InPlace;

        // A visible file must not reach its full length while an earlier piece can still fail.
        let grows = self.settings.writes()
            && handle.purpose.write != Some(WriteMode::Atomic)
            && end > handle.state.size;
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
        let ended = match file {
            File::Named(_) => handle::close(target, &handle, syncs).await,
            File::Handle(_) if syncs => {
                self.request.send(file, transfer.settings, Vec::new(), Scope::Piece(None)).await.map(drop)
            }
            File::Handle(_) => Ok(()),
        };
        if syncs {
            total.timing.sync = started.elapsed();
            // Which bytes were lost is not known, so none count as done.
            total.bytes = if ended.is_ok() { total.bytes } else { 0 };
        }
        result.and(ended)
    }

    /// After a failure no new piece starts. Those in flight are still awaited, since they use the memory.
    async fn run_all(&self, pieces: impl IntoIterator<Item = Piece>, total: &mut Completion) -> Result<()> {
        let wanted = pieces.into_iter().take_while(|_| !self.failed.load(Ordering::Relaxed));
        let mut results =
            futures::stream::iter(wanted).map(|piece| self.run_piece(piece)).buffered(self.max_in_flight);
        let mut outcome = Ok(());
        while let Some(result) = results.next().await {
            if outcome.is_ok() {
                if let Some(completion) = result.as_ref().map_or_else(Error::completion, Some) {
                    total.absorb(completion);
                    total.timing.sync += completion.timing.sync;
                }
                self.request.status.advance(total.bytes, false);
                outcome = result.map(drop);
            }
        }
        outcome
    }

    async fn run_piece(&self, piece: Piece) -> Result<Completion> {
        let result = match piece {
            Piece::Direct(_, segments) => {
                self.send(segments, None).await.inspect(|_| self.piece_is_done_with_memory())
            }
            Piece::Staged(parts) => self.run_staged(parts.into()).await,
        };
        result.inspect_err(|_| self.failed.store(true, Ordering::Relaxed))
    }

    async fn run_staged(&self, parts: Arc<[Part]>) -> Result<Completion> {
        let (quota, cancel, gpu) = (&self.request.quota, &self.request.status.cancel, copy::gpu_of(&parts));
        let len = parts.last().map_or(0, |last| last.at + last.slice.len);
        let (pool, share, amount) = match gpu {
            Some(_) => {
                let pool = &self.pools.pinned;
                (pool, &quota.pinned_bytes, pool.size_of_loan(len) as u32)
            }
            None => (&self.pools.host, &quota.staging, 1),
        };
        let _early = self.prior_work.or_permit(cancel, quota.early_bytes.acquire_many(amount)).await?;
        let borrow = async { (share.acquire_many(amount).await, pool.borrow(len, gpu).await) };
        let (_share, loan) = cancellable(cancel, borrow).await?;
        let loan = loan?;

        let (buffer, mut access) = (&loan.staging.buffer, AccessMap::default());
        access.insert(buffer, register(&self.request.target.connection, buffer).await?);
        let in_buffer = |part: &Part| {
            access.segments(part.file_offset, &buffer.slice(loan.offset + part.at, part.slice.len))
        };
        let segments = parts.iter().filter_map(in_buffer).flatten().collect();
        let copy = async |bytes| {
            let (staging, offset, parts) = (loan.staging.clone(), loan.offset, parts.clone());
            let (queue, into_memory) = (gpu.map(|context| self.gpus.queue(context)), !self.settings.writes());
            self.prior_work.wait(cancel).await?;
            let permit = if gpu.is_some() { &quota.gpu_copies } else { &quota.copies }.acquire();
            // A read's copy is never cancelled, since the bytes that it reports as done must be delivered.
            let _permit = if into_memory { permit.await } else { cancellable(cancel, permit).await? };
            let started = Instant::now();
            // SAFETY: `cut` keeps the parts inside the loan, which this piece owns until the copy has ended.
            let copy = move || unsafe {
                let start = staging.buffer.address() + offset as u64;
                copy::run(&parts, start, queue.as_deref(), into_memory, bytes)
            };
            let result = tokio::task::spawn_blocking(copy).await?;
            self.copies.lock().push((started, Instant::now()));
            gpu.inspect(|_| self.request.target.connection.copy_info.note_copy(started));
            result
        };

        if self.settings.writes() {
            copy(u64::MAX).await?;
            self.piece_is_done_with_memory();
        }
        let may_send = async { (self.host_pieces_sent.acquire().await, quota.staging_sent.acquire().await) };
        let permits = cancellable(cancel, OptionFuture::from(gpu.is_none().then_some(may_send))).await?;
        let result = self.send(segments, gpu).await;
        drop(permits);
        let bytes = result.as_ref().map_or_else(Error::bytes_done, |completion| completion.bytes);
        if !self.settings.writes() && bytes > 0 {
            copy(bytes).await?;
        }
        result.map(|completion| Completion { bytes_bounced: completion.bytes, ..completion })
    }

    async fn send(&self, segments: Vec<proto::Segment>, gpu: Option<&Context>) -> Result<Completion> {
        let file = self.own_handle.as_ref().unwrap_or(&self.request.file);
        let scope = Scope::Piece(gpu.map(|context| context.gpu().uuid()));
        let result = self.request.send(file, self.settings, segments, scope).await;
        if let Some(Completion { timing, .. }) = result.as_ref().map_or_else(Error::completion, Some) {
            let end = Instant::now() - timing.sync;
            self.storage.lock().push((end - timing.storage, end));
        }
        result
    }

    fn piece_is_done_with_memory(&self) {
        if self.settings.writes() && self.needing_memory.fetch_sub(1, Ordering::Relaxed) == 1 {
            self.request.status.advance(0, true);
        }
    }
}
