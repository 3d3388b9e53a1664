//! Running a transfer: order it with the GPU, register its buffers, and send it whole or in pieces.

use std::sync::Arc;

use gpuferry_gpu::Context;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    Buffer, Completion, Copier, Error, FileRef, Result, Transfer, Uuid, WriteMode,
    buffer::Use,
    completion::log_fallback,
    file::Name,
    gpu::{self, Earlier},
    lanes::Lane,
    link::Core,
    pending::Status,
    placement::Daemons,
    proto,
    registration::{Reaches, reach},
    staging,
    transfer::Settings,
};

/// The part of submitting that happens at once, on the caller's thread. The rest is the returned future.
pub(crate) fn begin(
    daemons: Arc<Daemons>,
    transfer: Transfer,
    status: Arc<Status>,
) -> impl Future<Output = Result<Completion>> {
    let prepared = prepare(&daemons, &transfer, &status);
    let handle = if let Name::Handle(handle) = &transfer.file.0 { Some(handle.clone()) } else { None };
    let buffers =
        prepared.iter().flat_map(|(buffers, _)| buffers).map(|buffer| &buffer.registrations().transfers);
    let in_use: Vec<_> =
        buffers.chain(handle.as_ref().map(|handle| &handle.users)).map(TaskTracker::token).collect();
    async move {
        let result = async { run(&daemons, &transfer, prepared?, &status).await }.await;
        if let (Some(handle), Err(error), true) = (handle, &result, transfer.settings.writes()) {
            handle.failed.get_or_init(|| error.clone());
        }
        // Whoever sees the end may count on the memory's owner having been let go.
        drop(transfer);
        status.end(&result);
        drop(in_use);
        result
    }
}

/// Checks and claims the memory. Returns each buffer once, and the GPU work to wait for.
fn prepare(daemons: &Daemons, transfer: &Transfer, status: &Status) -> Result<(Vec<Buffer>, Earlier)> {
    let settings = &transfer.settings;
    if settings.writes() && settings.mode == WriteMode::Atomic && matches!(transfer.file.0, Name::Handle(_)) {
        return Err(Error::invalid(
            "a write to a handle cannot be atomic by itself; open the handle as atomic, and commit it",
        ));
    }
    for (file_offset, slice) in &transfer.segments {
        slice.check()?;
        if file_offset.saturating_add(slice.len as u64) > i64::MAX as u64 {
            return Err(Error::new(
                libc::EFBIG,
                format!("file offset {file_offset} is larger than any file can be"),
            ));
        }
    }
    let runs = transfer.segments.chunk_by(|a, b| a.1.buffer.identity() == b.1.buffer.identity());
    let mut buffers: Vec<Buffer> = runs.map(|run| run[0].1.buffer.clone()).collect();
    buffers.sort_by_key(Buffer::identity);
    buffers.dedup_by_key(|buffer| buffer.identity());
    let usage = if settings.writes() { Use::Source } else { Use::Destination };
    status.hold(buffers.iter().map(|buffer| buffer.claim(usage)).collect::<Result<_>>()?);

    let mut gpus: Vec<&Context> = Vec::new();
    for place in buffers.iter().filter_map(|buffer| buffer.storage().gpu_place()) {
        place.allocation.check_holds(place.range.address, place.range.len)?;
        if gpus.iter().all(|known| known.gpu() != place.range.context.gpu()) {
            gpus.push(&place.range.context);
        }
    }
    let earlier = match &gpus[..] {
        [] => Earlier::default(),
        // SAFETY: the caller of `after_stream` promised live streams at submission.
        gpus => unsafe { Earlier::mark(&daemons.first.current().gpus, gpus, &transfer.streams) }?,
    };
    Ok((buffers, earlier))
}

async fn run(
    daemons: &Daemons,
    transfer: &Transfer,
    (buffers, earlier): (Vec<Buffer>, Earlier),
    status: &Arc<Status>,
) -> Result<Completion> {
    let may_repeat = |lost: &Error| match status.take_again() {
        true => Ok(()),
        false => Err(Error::new(
            libc::ECONNRESET,
            format!(
                "{lost}; the write to {} may be incomplete and its buffer had been given back, so write it again",
                transfer.file
            ),
        )),
    };
    let (buffers, earlier) = (&buffers[..], &earlier);
    if !daemons.has_choice() {
        let work = |core| attempt(core, transfer, buffers, earlier, status);
        return daemons.first.attempt(&status.cancel, may_repeat, work).await;
    }
    let gpu = buffers.iter().find_map(|buffer| buffer.storage().gpu()).map(Context::gpu);
    let work = |core, file| async move {
        let mut transfer = transfer.clone();
        transfer.file = file;
        attempt(core, &transfer, buffers, earlier, status).await
    };
    // Boxed, or the task of every transfer would be as large as this.
    let placed = Box::pin(daemons.attempt((&transfer.file, gpu), &status.cancel, may_repeat, work));
    let (mut completion, choice) = placed.await?;
    choice.explain(&mut completion);
    Ok(completion)
}

async fn attempt(
    core: Arc<Core>,
    transfer: &Transfer,
    buffers: &[Buffer],
    earlier: &Earlier,
    status: &Arc<Status>,
) -> Result<Completion> {
    let (core, connection, mut reaches) = (&*core, &core.connection, Reaches::default());
    let on_host = || buffers.iter().filter(|buffer| buffer.storage().gpu().is_none());
    for (buffer, found) in
        on_host().zip(futures::future::join_all(on_host().map(|it| reach(connection, it))).await)
    {
        reaches.insert(buffer, found?);
    }
    let (filesystem, file) = transfer.file.locate(connection, transfer.settings.writes()).await?;
    let lane = core.lanes.get(filesystem, transfer.settings.priority, &connection.limits);
    if on_host().count() == buffers.len() {
        return dispatch(core, &lane, (transfer, file), (buffers, &reaches), earlier, status).await;
    }

    let on_gpus = async {
        let mut is_second_try = false;
        loop {
            let why_daemon =
                gpu::assign(core, transfer, (buffers, filesystem), &mut reaches, &status.cancel).await?;
            let mut result =
                dispatch(core, &lane, (transfer, file.clone()), (buffers, &reaches), earlier, status).await;
            let completion = result.as_ref().map_or_else(Error::completion, Some);
            let lacks_gds =
                completion.is_some_and(|it| it.fallbacks.iter().any(|fallback| fallback.kind == "no_gds"));
            if lacks_gds {
                connection.copies.forget_offers_of_gds().await;
            }
            match (&mut result, why_daemon) {
                (Ok(completion), Some(why)) if completion.copied_by == Some(Copier::Daemon) => {
                    completion.add_reason(&format!("copied by the daemon, since {why}"));
                }
                // Strict mode has refused the staged route. With that known, `auto` may choose the client.
                (Err(error), Some(_)) if lacks_gds && error.errno() == libc::EOPNOTSUPP && !is_second_try => {
                    is_second_try = true;
                    continue;
                }
                _ => {}
            }
            return result;
        }
    };
    // Boxed, or the task of every transfer would be as large as this.
    Box::pin(on_gpus).await
}

/// Sends a transfer whole if the daemon can take it so, and else in pieces.
async fn dispatch(
    core: &Core,
    lane: &Lane,
    (transfer, file): (&Transfer, FileRef),
    (buffers, reaches): (&[Buffer], &Reaches),
    earlier: &Earlier,
    status: &Arc<Status>,
) -> Result<Completion> {
    let whole = || {
        let mut segments = Vec::with_capacity(transfer.segments.len());
        for (file_offset, slice) in &transfer.segments {
            segments.extend(reaches.segments(*file_offset, slice)?);
        }
        (segments.len() <= core.connection.limits.segments as usize).then_some(segments)
    };
    match buffers.windows(2).all(|pair| pair[0].device() == pair[1].device()).then(whole).flatten() {
        Some(segments) => {
            earlier.wait(&status.cancel).await?;
            let sending =
                Sending { progress: Some(status.clone()), ..Sending::plain(transfer.settings, segments) };
            send(core, lane, &file, sending, &status.cancel).await
        }
        None => {
            Box::pin(staging::run(core, lane, (transfer, file), (buffers, reaches), earlier, status)).await
        }
    }
}

/// One transfer of registered memory, as the daemon gets it.
pub(crate) struct Sending {
    settings: Settings,
    segments: Vec<proto::Segment>,
    progress: Option<Arc<Status>>,
    /// The GPU that the client copies these host buffers to or from.
    pub copied_to: Option<Uuid>,
}

impl Sending {
    pub fn plain(settings: Settings, segments: Vec<proto::Segment>) -> Self {
        Self { settings, segments, progress: None, copied_to: None }
    }
}

/// Has the daemon run a transfer.
pub(crate) async fn send(
    core: &Core,
    lane: &Lane,
    file: &FileRef,
    Sending { settings, segments, progress, copied_to }: Sending,
    cancel: &CancellationToken,
) -> Result<Completion> {
    let connection = &core.connection;
    let on_handle = matches!(file.0, Name::Handle(_));
    let cost_now = || {
        let is_plain_read = !settings.writes() && !settings.cached;
        let opening = match () {
            () if on_handle => proto::Opening::Nothing,
            () if is_plain_read && file.is_in_folder(&connection.daemon()) => proto::Opening::FolderRead,
            () => proto::Opening::Other,
        };
        proto::credit_cost(segments.len(), opening)
    };
    // The file is opened only with credits in hand, which bounds this process's descriptors too.
    let _credits = loop {
        let cost = cost_now();
        let credits = async {
            let in_lane = lane.credits.acquire_many(cost.min(lane.most_credits)).await;
            connection.credits(settings.priority, cost).await.map(|credits| (in_lane, credits))
        };
        let credits = cancel.run_until_cancelled(credits).await.ok_or_else(Error::cancelled)??;
        // The folders may have been reloaded meanwhile.
        if cost_now() == cost {
            break credits;
        }
    };
    let purpose = settings.purpose(false);
    let file = match &file.0 {
        Name::Handle(handle) => {
            proto::File { source: Some(proto::file::Source::Handle(handle.id_on(core).await?)) }
        }
        _ => Box::pin(file.send(connection, purpose)).await?,
    };
    let transfer = proto::Transfer {
        file: Some(file),
        direction: settings.direction.into(),
        segments,
        device: String::new(),
        route: settings.route.into(),
        mode: settings.mode.into(),
        priority: settings.priority.into(),
        tuning: Some(settings.tuning),
        strict: core.strict,
        cached: settings.cached,
        copy: copied_to.map_or(Copier::Auto, |_| Copier::Client).into(),
        copy_device: copied_to.map(|gpu| gpu.to_string()).unwrap_or_default(),
        permissions: if on_handle { None } else { purpose.masked_permissions() },
    };
    let completion = Completion::from_wire(connection.transfer(transfer, progress, cancel).await?)?;
    completion.fallbacks.iter().for_each(|fallback| log_fallback(&fallback.kind, &fallback.message));
    Ok(completion)
}
