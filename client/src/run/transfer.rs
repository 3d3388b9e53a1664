//! A transfer's task, from its submission to its end. The functions are in the order in which they run.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Instant,
};

use gpuferry_gpu::Context;
use tokio_util::task::TaskTracker;

use super::{Shared, ordering::PriorWork, staging};
use crate::daemons::{Attempts, Destination, Target};
use crate::model::{Buffer, Completion, Error, Result, Status, Transfer, Use, cancellable, error};
use crate::proto::{Copier, WriteMode};
use crate::request::{Request, Scope, copier, placement, resume};

/// Claims the transfer's memory now, on the caller's thread. The returned future does the rest.
pub(crate) fn start(
    shared: Arc<Shared>,
    transfer: Transfer,
    status: Arc<Status>,
) -> impl Future<Output = Result<Completion>> {
    let (prepared, submitted) = (prepare(&shared, &transfer, &status), Instant::now());
    let buffers =
        prepared.iter().flat_map(|(buffers, _)| buffers).map(|buffer| &buffer.registrations().transfers);
    let in_use: Vec<_> =
        buffers.chain(transfer.file.handle().map(|handle| &handle.users)).map(TaskTracker::token).collect();
    if let Some(handle) = transfer.file.handle().filter(|_| prepared.is_ok() && transfer.settings.writes()) {
        handle.writes.end.fetch_max(transfer.end(), Ordering::Relaxed);
        handle.writes.has_unsynced.fetch_or(transfer.settings.mode == WriteMode::InPlace, Ordering::Relaxed);
    }
    async move {
        let result = match prepared {
            Ok((buffers, prior_work)) => {
                run(&shared, &transfer, &buffers, &prior_work, &status, submitted).await
            }
            Err(error) => Err(error),
        };
        let failed_write = result.as_ref().err().filter(|_| transfer.settings.writes());
        if let Some((handle, error)) = transfer.file.handle().zip(failed_write) {
            handle.writes.error.get_or_init(|| error.clone());
        }
        // A caller that sees the end may rely on the transfer holding no reference to the memory's owner.
        drop(transfer);
        status.end(&result);
        drop(in_use);
        result
    }
}

/// Checks and claims the memory. Returns each buffer once, and the GPU work to wait for.
fn prepare(shared: &Shared, transfer: &Transfer, status: &Status) -> Result<(Vec<Buffer>, PriorWork)> {
    let settings = &transfer.settings;
    if settings.writes() && settings.mode == WriteMode::Atomic && transfer.file.handle().is_some() {
        return Err(Error::invalid(
            "a write to a handle cannot be atomic by itself; open the handle as atomic, and commit it",
        ));
    }
    for (file_offset, slice) in &transfer.segments {
        slice.check()?;
        if file_offset.saturating_add(slice.len as u64) > i64::MAX as u64 {
            return Err(error!(EFBIG, "file offset {file_offset} is larger than any file can be"));
        }
    }
    let runs = transfer.segments.chunk_by(|a, b| a.1.buffer.identity() == b.1.buffer.identity());
    let mut buffers: Vec<Buffer> = runs.map(|run| run[0].1.buffer.clone()).collect();
    buffers.sort_by_key(Buffer::identity);
    buffers.dedup_by_key(|buffer| buffer.identity());
    let usage = if settings.writes() { Use::Source } else { Use::Destination };
    status.hold(buffers.iter().map(|buffer| buffer.claim(usage)).collect::<Result<_>>()?);

    let mut gpus: Vec<&Context> = Vec::new();
    for memory in buffers.iter().filter_map(|buffer| buffer.storage().gpu_memory()) {
        memory.allocation.check_holds(memory.range.address, memory.range.len)?;
        if gpus.iter().all(|known| known.gpu() != memory.range.context.gpu()) {
            gpus.push(&memory.range.context);
        }
    }
    let prior_work = match &gpus[..] {
        [] => PriorWork::default(),
        // SAFETY: the caller of `after_stream` promised live streams at submission.
        gpus => unsafe { PriorWork::mark(&shared.gpus, gpus, &transfer.streams) }?,
    };
    Ok((buffers, prior_work))
}

/// Makes one attempt, and another each time that the daemon is lost during it.
async fn run(
    shared: &Shared,
    transfer: &Transfer,
    buffers: &[Buffer],
    prior_work: &PriorWork,
    status: &Arc<Status>,
    submitted: Instant,
) -> Result<Completion> {
    let Shared { daemons, quotas, last_directory, .. } = shared;
    let gpu = buffers.iter().find_map(|buffer| buffer.storage().gpu()).map(Context::gpu);
    let find_destination = || Box::pin(placement::destination(daemons, &transfer.file, gpu));
    let destination = match daemons.count() {
        1 => Destination::Daemon(0),
        _ => cancellable(&status.cancel, find_destination()).await??,
    };
    let (mut attempts, mut waits) = (Attempts::new(daemons, destination, &status.cancel), 0);
    loop {
        let mut target = attempts.next().await?;
        let syncs = transfer.settings.writes() && transfer.settings.mode == WriteMode::Sync;
        let may_have_synced = syncs && target.connection.why_lost().is_none();
        let attempt = async {
            let request = Request::resolve(
                daemons,
                quotas,
                &mut target,
                transfer,
                buffers,
                status,
                (last_directory, submitted),
            )
            .await?;
            match gpu {
                None => execute(shared, &request, prior_work).await,
                // Boxed to keep the task of an ordinary transfer small.
                Some(_) => Box::pin(execute_on_gpus(shared, request, prior_work)).await,
            }
        };
        let error = match attempt.await {
            Ok(completion) => return Ok(with_fallback(completion, target)),
            Err(error) => error,
        };
        if Box::pin(shared.read_handles.make_room(&target, &error, &mut waits)).await
            && status.reclaim_memory()
        {
            continue;
        }
        // A daemon that is stopping answers with another errno, and has then synced nothing.
        let is_unanswered = may_have_synced && error.is_daemon_lost && error.errno() == libc::ECONNRESET;
        if let Some(handle) = transfer.file.handle().filter(|_| is_unanswered) {
            resume::note_unanswered_sync(handle);
        }
        attempts.retry_after(target, &error)?;
        if !status.reclaim_memory() {
            let (file, remedy) = (&transfer.file, "its buffer had been given back, so write it again");
            return Err(error!(ECONNRESET, "{error}; the write to {file} may be incomplete and {remedy}"));
        }
    }
}

/// Chooses who copies the GPU buffers, and then executes the request.
async fn execute_on_gpus(
    shared: &Shared,
    mut request: Request<'_>,
    prior_work: &PriorWork,
) -> Result<Completion> {
    let mut may_choose_again = true;
    loop {
        let why_daemon = copier::assign(&mut request).await?;
        let mut result = execute(shared, &request, prior_work).await;
        let completion = result.as_ref().map_or_else(Error::completion, Some);
        let lacks_gds =
            completion.is_some_and(|it| it.fallbacks.iter().any(|fallback| fallback.kind == "no_gds"));
        if lacks_gds {
            request.target.connection.copy_info.forget_offers_of_gds();
        }
        match (&mut result, why_daemon) {
            (Ok(completion), Some(why)) if completion.copied_by == Some(Copier::Daemon) => {
                completion.add_reason(&format!("copied by the daemon, since {why}"));
            }
            // Strict mode refused to fall back from GDS. Now that GDS is ruled out, `auto` may pick the client.
            (Err(error), Some(_)) if lacks_gds && error.errno() == libc::EOPNOTSUPP && may_choose_again => {
                may_choose_again = false;
                continue;
            }
            _ => {}
        }
        return result;
    }
}

/// Sends the request as one command if the daemon can take it whole, and otherwise stages it in pieces.
async fn execute(shared: &Shared, request: &Request<'_>, prior_work: &PriorWork) -> Result<Completion> {
    let Some(segments) = request.whole_segments() else {
        return Box::pin(staging::run(request, &shared.pools, &shared.gpus, prior_work)).await;
    };
    prior_work.wait(&request.status.cancel).await?;
    request.send(&request.file, request.transfer.settings, segments, Scope::Whole).await
}

/// Adds why the transfer did not run on the nearest daemon, if it did not.
fn with_fallback(mut completion: Completion, target: Target) -> Completion {
    if let Some(fallback) = target.fallback {
        let separator = if completion.reason.is_empty() { "" } else { "; " };
        completion.reason.extend([separator, &fallback.message]);
        completion.fallbacks.push(fallback);
    }
    completion
}
