//! Which daemons may serve a given file and memory.

use std::{path::PathBuf, sync::Arc};

use gpuferry_gpu::Gpu;
use gpuferry_os::topology::Topology;

use super::{file::filesystem, handle};
use crate::{
    daemons::{Daemons, Destination, Target, gpu_node},
    model::{FileKind, FileRef, OpenFile, Result},
};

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
    let (filesystem, folder) = match &file.0 {
        _ if daemons.count() == 1 => return Ok(Destination::Daemon(0)),
        FileKind::Handle(file) if gpu.is_none() && file.purpose.write.is_some() => {
            return Ok(Destination::Daemon(file.daemon));
        }
        FileKind::Handle(file) => (file.state.filesystem, None),
        FileKind::Named(name) => {
            let folder = match name.folder() {
                Some(folder) if daemons.any_serves(folder).await => Some(folder),
                _ => None,
            };
            (
                if gpu.is_some() { 0 } else { filesystem(name, &daemons.description_for(folder)).await? },
                folder,
            )
        }
    };
    Ok(Destination::Nearest { ranking: daemons.rank(gpu, filesystem), folder })
}

/// Returns the handle to use on the target, which opens the file there if another daemon has it open. If
/// that fails, the target is changed to that other daemon.
pub(super) async fn handle_on(
    daemons: &Daemons,
    target: &mut Target,
    file: &Arc<OpenFile>,
) -> Result<Arc<OpenFile>> {
    if !Arc::ptr_eq(&target.link, daemons.link(file.daemon)) {
        match handle::open_on_other_daemon(target, file).await {
            Ok(other) => return Ok(other),
            Err(why) => *target = daemons.detour(file.daemon, &why.to_string())?,
        }
    }
    Ok(file.clone())
}

/// Where a transfer would go now.
pub(crate) async fn describe(daemons: &Daemons, file: &FileRef, gpu: Option<Gpu>) -> Result<Placement> {
    let mut target = daemons.choose(&destination(daemons, file, gpu).await?).await?;
    let filesystem = match &file.0 {
        FileKind::Handle(file) => handle_on(daemons, &mut target, file).await?.state.filesystem,
        FileKind::Named(name) => filesystem(name, &target.connection.daemon()).await?,
    };
    Ok(Placement {
        socket: target.link.socket.clone(),
        daemon_node: target.connection.daemon().numa_node,
        drive_nodes: Topology::of_host().drive_nodes(filesystem),
        gpu_node: gpu.and_then(gpu_node),
        reason: target.detour.map(|it| it.message).unwrap_or_default(),
    })
}
