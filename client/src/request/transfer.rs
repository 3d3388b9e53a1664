//! One attempt at a transfer on one connection, and the commands that it sends.

use std::{sync::Arc, time::Instant};

use futures::future::join_all;
use gpuferry_gpu::Uuid;

use super::buffers::{AccessMap, register};
use super::file::{LastDirectory, Located, identity_of, may_be_in};
use super::placement::{is_open_on, reopen_on};
use super::quota::{Quota, Quotas};
use super::{handle, leases};
use crate::daemons::{Daemons, Target};
use crate::model::{
    Buffer, Completion, FileKind, OpenFile, Result, Settings, Status, Transfer, cancellable, error,
    log_fallback,
};
use crate::proto::{self, Copier, Opening, Segment, file::Source};

pub(crate) struct Request<'a> {
    pub target: &'a Target,
    pub transfer: &'a Transfer,
    /// Each of the transfer's buffers, once.
    pub buffers: &'a [Buffer],
    pub status: &'a Arc<Status>,
    pub file: File,
    pub filesystem: u64,
    pub quota: Arc<Quota>,
    /// Covers the host buffers at first. `copier::assign` adds the GPU buffers.
    pub access: AccessMap,
}

/// A file as one daemon knows it.
pub(crate) enum File {
    Named(Box<Located>),
    Handle(Arc<OpenFile>),
}

/// How much of a request one command carries.
#[derive(Clone, Copy)]
pub(crate) enum Scope {
    /// All of it, so the daemon's progress events are the request's progress.
    Whole,
    /// One piece of it. If the client copies that piece to or from a GPU, this is the GPU.
    Piece(Option<Uuid>),
}

impl<'a> Request<'a> {
    /// Registers the host buffers and finds the file. If the file is a handle that cannot be opened on the
    /// target, the target becomes the handle's own daemon.
    pub async fn resolve(
        daemons: &Daemons,
        quotas: &Quotas,
        target: &'a mut Target,
        transfer: &'a Transfer,
        buffers: &'a [Buffer],
        status: &'a Arc<Status>,
        earlier_lookup: (&LastDirectory, Instant),
    ) -> Result<Self> {
        let reopened = match transfer.file.handle().filter(|file| !is_open_on(daemons, target, file)) {
            Some(file) => cancellable(&status.cancel, Box::pin(reopen_on(daemons, target, file))).await??,
            None => None,
        };
        let (connection, mut access) = (&target.connection, AccessMap::default());
        let on_host = || buffers.iter().filter(|buffer| buffer.storage().gpu().is_none());
        for (buffer, result) in on_host().zip(join_all(on_host().map(|it| register(connection, it))).await) {
            access.insert(buffer, result?);
        }
        let (mut file, filesystem) = match &transfer.file.0 {
            FileKind::Handle(file) => (File::Handle(reopened.unwrap_or(file.clone())), file.state.filesystem),
            FileKind::Named(name) => {
                let holds_file = |folder: &proto::Folder| may_be_in(name, folder);
                if connection.awaits_folder(holds_file) {
                    // Boxed to keep the task of an ordinary transfer small.
                    cancellable(&status.cancel, Box::pin(connection.wait_for_folder(holds_file))).await??;
                }
                let (file, filesystem) =
                    Located::new(name, connection, transfer.settings.purpose(false), earlier_lookup).await?;
                (File::Named(Box::new(file)), filesystem)
            }
        };
        let quota = quotas.get(filesystem, transfer.settings.priority, &connection.limits);
        if let File::Named(file) = &mut file
            && transfer.settings.purpose(false).writes_in_place()
        {
            cancellable(&status.cancel, Box::pin(keep_to_first_file(file, target, &quota, status))).await??;
        }
        Ok(Self { target, transfer, buffers, status, file, filesystem, quota, access })
    }

    /// The request's segments, if one command can carry them: all registered, on one device, and few enough.
    pub fn whole_segments(&self) -> Option<Vec<Segment>> {
        if self.buffers.windows(2).any(|pair| pair[0].device() != pair[1].device()) {
            return None;
        }
        let mut segments = Vec::with_capacity(self.transfer.segments.len());
        for (file_offset, slice) in &self.transfer.segments {
            segments.extend(self.access.segments(*file_offset, slice)?);
        }
        (segments.len() <= self.target.connection.limits.segments as usize).then_some(segments)
    }

    /// Waits for credits, sends a command, and waits for its completion. `file` is the request's own, or a
    /// handle to the same file.
    pub async fn send(
        &self,
        file: &File,
        settings: Settings,
        segments: Vec<Segment>,
        scope: Scope,
    ) -> Result<Completion> {
        let purpose = settings.purpose(false);
        if !(purpose.writes_in_place() && matches!(file, File::Named(_))) {
            return self.send_once(file, settings, segments, scope).await;
        }
        // Boxed to keep the task of an ordinary transfer small.
        Box::pin(leases::wait_for_holder(purpose, || self.send_once(file, settings, segments.clone(), scope)))
            .await
    }

    async fn send_once(
        &self,
        file: &File,
        settings: Settings,
        segments: Vec<Segment>,
        scope: Scope,
    ) -> Result<Completion> {
        let (connection, cancel) = (&self.target.connection, &self.status.cancel);
        let cost_now = || {
            let is_plain_read = !settings.writes() && !settings.cached;
            let opening = match file {
                File::Handle(_) => Opening::Nothing,
                File::Named(file) if is_plain_read && file.is_in_folder(&connection.daemon()) => {
                    Opening::FolderRead
                }
                File::Named(_) => Opening::Other,
            };
            proto::credit_cost(segments.len(), opening)
        };
        // Credits are taken before the file is opened, so they bound this process's descriptors too.
        let _credits = loop {
            let cost = cost_now();
            let credits = async {
                let in_quota = self.quota.credits.acquire_many(cost.min(self.quota.max_credits)).await;
                connection.credits(settings.priority, cost).await.map(|credits| (in_quota, credits))
            };
            let credits = cancellable(cancel, credits).await??;
            // A reload of the daemon's folders may have changed the cost meanwhile.
            if cost_now() == cost {
                break credits;
            }
        };
        // A daemon that does not know the request would report that it has warmed an empty file.
        if settings.warms && !connection.daemon().shares_reads {
            return Err(error!(
                ENOSYS,
                "this daemon has no cache; use one that is configured with a [cache] table"
            ));
        }
        let purpose = settings.purpose(false);
        let (source, permissions) = match file {
            File::Handle(file) => (
                Source::Handle(cancellable(cancel, handle::id(self.target, file, Some(&self.quota))).await??),
                None,
            ),
            File::Named(file) => {
                (Box::pin(file.to_source(connection, purpose)).await?, purpose.masked_permissions())
            }
        };
        let (progress, copied_to) = match scope {
            Scope::Whole => (Some(self.status.clone()), None),
            Scope::Piece(gpu) => (None, gpu),
        };
        let transfer = proto::Transfer {
            file: Some(proto::File { source: Some(source) }),
            direction: settings.direction.into(),
            segments,
            device: String::new(),
            route: settings.route.into(),
            mode: settings.mode.into(),
            priority: settings.priority.into(),
            tuning: Some(settings.tuning),
            strict: self.target.options().strict,
            allow_misaligned: settings.any_memory,
            cached: settings.cached,
            sharing: settings.sharing.into(),
            warm: settings.warms,
            skip_directory_sync: settings.skips_directory_sync,
            copy: copied_to.map_or(Copier::Auto, |_| Copier::Client).into(),
            copy_device: copied_to.map(|gpu| gpu.to_string()).unwrap_or_default(),
            client_copy_ns: copied_to.map_or(0, |_| connection.copy_info.take_copy_time().as_nanos() as u64),
            permissions,
        };
        let completion = connection.transfer(transfer, progress, cancel).await?;
        let unexpected =
            completion.fallbacks.iter().filter(|it| !settings.any_memory || it.kind != "misaligned");
        unexpected.for_each(|fallback| log_fallback(&fallback.kind, &fallback.message));
        Ok(completion)
    }
}

/// Notes which file a path names before a write's first attempt, and confines later attempts to that file. If
/// the write creates the file or this process cannot see it, a later attempt takes whatever the path names.
async fn keep_to_first_file(
    file: &mut Located,
    target: &Target,
    quota: &Quota,
    status: &Status,
) -> Result<()> {
    if let Some(first) = status.first_file.get() {
        file.conditions.same_as = first.map(|(filesystem, inode, birth_unix_ns)| proto::FileState {
            filesystem,
            inode,
            birth_unix_ns,
            ..Default::default()
        });
        return Ok(());
    }
    let first = match file.identity {
        Some(identity) => identity,
        None => {
            let (name, daemon) = (file.name.clone(), target.connection.daemon());
            let permit = quota.lookups.clone().acquire_owned().await;
            tokio::task::spawn_blocking(move || (identity_of(&name, &daemon), permit)).await?.0
        }
    };
    status.first_file.get_or_init(|| first);
    Ok(())
}
