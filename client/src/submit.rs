//! Running a transfer: order it with the GPU, register its buffers, and send it whole or in pieces.

use std::{collections::HashMap, sync::Arc};

use gpuferry_gpu::{Context, Event};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    Buffer, Completion, Error, FileRef, Result, Slice, Transfer, WriteMode,
    buffer::Use,
    completion::log_fallback,
    file::Name,
    lanes::Lane,
    link::Core,
    pending::Status,
    placement::Daemons,
    proto,
    registration::{Reach, reach},
    staging,
    transfer::Settings,
};

/// What must finish on a GPU before a transfer starts.
enum Earlier {
    Everything(Context),
    UpTo(Event),
}

/// The part of submitting that happens at once, on the caller's thread. The rest is the returned future.
pub(crate) fn begin(
    daemons: Arc<Daemons>,
    transfer: Transfer,
    status: Arc<Status>,
) -> impl Future<Output = Result<Completion>> {
    let prepared = prepare(&transfer, &status);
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
fn prepare(transfer: &Transfer, status: &Status) -> Result<(Vec<Buffer>, Vec<Earlier>)> {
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
    for context in buffers.iter().filter_map(|buffer| buffer.storage().gpu()) {
        if gpus.iter().all(|known| known.gpu() != context.gpu()) {
            gpus.push(context);
        }
    }
    let earlier = match (transfer.stream, &gpus[..]) {
        (Some(stream), [context]) => {
            let event = Event::new(context)?;
            // SAFETY: the caller of `after_stream` promised a live stream of this GPU at submission.
            unsafe { event.record_raw(stream) }?;
            vec![Earlier::UpTo(event)]
        }
        _ => gpus.into_iter().cloned().map(Earlier::Everything).collect(),
    };
    Ok((buffers, earlier))
}

async fn run(
    daemons: &Daemons,
    transfer: &Transfer,
    (buffers, earlier): (Vec<Buffer>, Vec<Earlier>),
    status: &Arc<Status>,
) -> Result<Completion> {
    if !earlier.is_empty() {
        let wait = tokio::task::spawn_blocking(move || {
            earlier.iter().try_for_each(|earlier| match earlier {
                Earlier::Everything(context) => context.synchronize(),
                Earlier::UpTo(event) => event.synchronize(),
            })
        });
        status.cancel.run_until_cancelled(wait).await.ok_or_else(Error::cancelled)???;
    }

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
    let buffers = &buffers[..];
    if !daemons.has_choice() {
        let work = |core| attempt(core, transfer, buffers, status);
        return daemons.first.attempt(&status.cancel, may_repeat, work).await;
    }
    let gpu = buffers.iter().find_map(|buffer| buffer.storage().gpu()).map(Context::gpu);
    let work = |core, file| async move {
        let mut transfer = transfer.clone();
        transfer.file = file;
        attempt(core, &transfer, buffers, status).await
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
    status: &Arc<Status>,
) -> Result<Completion> {
    let found = futures::future::join_all(buffers.iter().map(|buffer| reach(&core.connection, buffer))).await;
    let reaches = Reaches(
        buffers
            .iter()
            .zip(found)
            .map(|(buffer, reach)| Ok((buffer.identity(), reach?)))
            .collect::<Result<_>>()?,
    );
    let (filesystem, file) = transfer.file.locate(&core.connection, transfer.settings.writes()).await?;
    let (core, lane) =
        (&*core, core.lanes.get(filesystem, transfer.settings.priority, &core.connection.limits));
    let fits = transfer.segments.len() <= core.connection.limits.segments as usize
        && buffers.windows(2).all(|pair| pair[0].device() == pair[1].device());
    let segments = transfer.segments.iter().map(|(file_offset, slice)| reaches.segment(*file_offset, slice));
    match fits.then(|| segments.collect::<Option<Vec<_>>>()).flatten() {
        Some(segments) => {
            send(core, &lane, &file, transfer.settings, segments, Some(status.clone()), &status.cancel).await
        }
        None => Box::pin(staging::run(core, &lane, transfer, file, &reaches, status)).await,
    }
}

/// How the daemon stands with each of a transfer's buffers. It keeps their registrations.
pub(crate) struct Reaches(pub HashMap<usize, Reach>);

impl Reaches {
    /// A range as the daemon knows it, if it can reach it.
    pub fn segment(&self, file_offset: u64, slice: &Slice) -> Option<proto::Segment> {
        let Reach::Registered(registration) = self.0.get(&slice.buffer.identity())? else { return None };
        Some(proto::Segment {
            file_offset,
            buffer: registration.id,
            buffer_offset: slice.offset as u64,
            length: slice.len as u64,
        })
    }
}

/// Has the daemon run one transfer of registered memory.
pub(crate) async fn send(
    core: &Core,
    lane: &Lane,
    file: &FileRef,
    settings: Settings,
    segments: Vec<proto::Segment>,
    progress: Option<Arc<Status>>,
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
        permissions: if on_handle { None } else { purpose.masked_permissions() },
    };
    let completion = Completion::from_wire(connection.transfer(transfer, progress, cancel).await?)?;
    completion.fallbacks.iter().for_each(|fallback| log_fallback(&fallback.kind, &fallback.message));
    Ok(completion)
}
