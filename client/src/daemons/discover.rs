//! Finding a daemon when a client connects.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use futures::future::BoxFuture;
use gpuferry_os::{
    socket::{RUN_DIRECTORY, abstract_name, address, node_of, side_path},
    topology::Topology,
};

use super::{Daemons, Options, link::Connector, private::PrivateDaemon};
use crate::{
    model::{Result, fall_back},
    wire::{self, Connection},
};

/// Connects to daemons that something else starts and restarts.
struct SharedDaemons;

impl Connector for SharedDaemons {
    fn connect<'a>(&'a self, socket: &'a Path) -> BoxFuture<'a, Result<Arc<Connection>>> {
        Box::pin(wire::connect(socket))
    }
}

/// Connects to the daemon that the options name, else to one of the host's, else to a new private one.
pub(crate) async fn discover(options: Options) -> Result<Daemons> {
    if let Some(socket) = options.socket.clone().map(absolute) {
        let connection = wire::connect(&socket).await?;
        return Ok(Daemons::new(options, Arc::new(SharedDaemons), (socket, connection), Vec::new()));
    }
    let mut why = format!("no daemon is running under {RUN_DIRECTORY}");
    let sockets = options.sockets();
    let mut own_node_first = sockets.clone();
    if let Some(own) = (sockets.len() > 1).then(|| Topology::of_host().own_node()).flatten() {
        own_node_first.sort_by_key(|socket| node_of(socket) != Some(own));
    }
    for socket in own_node_first {
        match wire::connect(&socket).await {
            Ok(connection) => {
                // Only daemons that are bound to NUMA nodes can be ranked against each other.
                let is_other = |it: &PathBuf| *it != socket && node_of(it).and(node_of(&socket)).is_some();
                let others = sockets.into_iter().filter(is_other).collect();
                return Ok(Daemons::new(options, Arc::new(SharedDaemons), (socket, connection), others));
            }
            Err(error) => why = error.to_string(),
        }
    }
    fall_back(options.strict, "private_daemon", &format!("using a private daemon, since {why}"))?;
    let (private, socket) =
        (Arc::new(PrivateDaemon::new(&options.daemon_command)), PrivateDaemon::new_socket());
    let connection = private.connect(&socket).await?;
    let mut daemons = Daemons::new(options, private.clone(), (socket, connection), Vec::new());
    daemons.private = Some(private);
    Ok(daemons)
}

/// Makes a path absolute, so that reconnecting works after a change of directory. An abstract name, and a
/// path that would become too long for a socket, stay as they are.
fn absolute(socket: PathBuf) -> PathBuf {
    let is_usable = |path: &PathBuf| abstract_name(&socket).is_none() && address(&side_path(path)).is_ok();
    std::path::absolute(&socket).ok().filter(is_usable).unwrap_or(socket)
}
