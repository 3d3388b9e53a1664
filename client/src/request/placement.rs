//! Which daemons may serve a given file and memory.

use std::{path::PathBuf, sync::Arc};

use gpuferry_gpu::Gpu;
use gpuferry_os::topology::Topology;

use super::{file::filesystem, handle};
use crate::daemons::{Daemons, Destination, Target, gpu_node};
use crate::model::{FileRef, OpenFile, Result};

/// The daemon for some file and memory, and the NUMA nodes of all three.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Placement {
    /// The daemon's socket.
    pub socket: PathBuf,
    /// The node that the daemon is bound to, if any.
    pub daemon_node: Option<u32>,
    /// The nodes of the drives behind the file: several for an array, and none if sysfs does not say.
    pub drive_nodes: Vec<u32>,
    /// The GPU's node, if the memory is on a GPU and sysfs says.
    pub gpu_node: Option<u32>,
    /// Why this is not the nearest daemon; empty if it is.
    pub reason: String,
}

pub(crate) async fn destination<'a>(
    daemons: &Daemons,
    file: &'a FileRef,
    gpu: Option<Gpu>,
) -> Result<Destination<'a>> {
    if daemons.count() == 1 {
        return Ok(Destination::Daemon(0));
    }
    if let Some(file) = file.handle().filter(|file| gpu.is_none() && file.purpose.write.is_some()) {
        return Ok(Destination::Daemon(file.daemon));
    }
    let folder = match file.folder() {
        Some(folder) if daemons.any_serves(folder).await => Some(folder),
        _ => None,
    };
    let filesystem =
        if gpu.is_some() { 0 } else { filesystem(file, &daemons.description_for(folder)).await? };
    Ok(Destination::Nearest { ranking: daemons.rank(gpu, filesystem), folder })
}

pub(super) fn is_open_on(daemons: &Daemons, target: &Target, file: &OpenFile) -> bool {
    Arc::ptr_eq(&target.link, daemons.link(file.daemon))
}

/// Opens a handle's file on the target too. If that fails, moves the target to the handle's own daemon.
pub(super) async fn reopen_on(
    daemons: &Daemons,
    target: &mut Target,
    file: &OpenFile,
) -> Result<Option<Arc<OpenFile>>> {
    let reopened = handle::open_on_other_daemon(target, file).await;
    if let Err(why) = &reopened {
        *target = daemons.fall_back_to(file.daemon, &why.to_string())?;
    }
    Ok(reopened.ok())
}

/// Where a transfer would go now.
pub(crate) async fn describe(daemons: &Daemons, file: &FileRef, gpu: Option<Gpu>) -> Result<Placement> {
    let mut target = daemons.choose(&destination(daemons, file, gpu).await?).await?;
    if let Some(file) = file.handle().filter(|file| !is_open_on(daemons, &target, file)) {
        reopen_on(daemons, &mut target, file).await?;
    }
    let daemon = target.connection.daemon();
    Ok(Placement {
        socket: target.link.socket.clone(),
        daemon_node: daemon.numa_node,
        drive_nodes: Topology::of_host().drive_nodes(filesystem(file, &daemon).await?),
        gpu_node: gpu.and_then(gpu_node),
        reason: target.fallback.map(|it| it.message).unwrap_or_default(),
    })
}
