//! Finding a daemon when a client connects.

use std::path::PathBuf;

use gpuferry_os::{
    socket::{RUN_DIRECTORY, abstract_name, address, node_of, side_path},
    topology::Topology,
};

use super::{Daemons, Options, private::PrivateDaemon};
use crate::model::{Result, fall_back};
use crate::wire;

/// Connects to the daemon that the options name, else to one of the host's, else to a new private one.
pub(crate) async fn discover(options: Options) -> Result<Daemons> {
    let connect = Box::new(|socket| Box::pin(wire::connect(socket)) as _);
    if let Some(socket) = options.socket.clone().map(absolute) {
        let first = wire::connect(socket.clone()).await?;
        return Ok(Daemons::new(options, connect, None, vec![socket], first));
    }
    let mut why = format!("no daemon is running under {RUN_DIRECTORY}");
    let mut sockets = options.sockets();
    let mut own_node_first = sockets.clone();
    if let Some(own) = (sockets.len() > 1).then(|| Topology::of_host().own_node()).flatten() {
        own_node_first.sort_by_key(|socket| node_of(socket) != Some(own));
    }
    for socket in own_node_first {
        match wire::connect(socket.clone()).await {
            Ok(first) => {
                // Only daemons that are bound to NUMA nodes can be ranked against each other.
                sockets.retain(|other| *other != socket && node_of(other).and(node_of(&socket)).is_some());
                sockets.insert(0, socket);
                return Ok(Daemons::new(options, connect, None, sockets, first));
            }
            Err(error) => why = error.to_string(),
        }
    }
    let remedy = "To share one between processes, run `gpuferry serve` or set GPUFERRY_SOCKET";
    fall_back(options.strict, "private_daemon", format!("using a private daemon, since {why}. {remedy}"))?;
    let private = PrivateDaemon::new();
    private.start(&options.daemon_command).await?;
    let (sockets, first) = (vec![private.socket.clone()], wire::connect(private.socket.clone()).await?);
    Ok(Daemons::new(options, connect, Some(private), sockets, first))
}

/// Makes a path absolute, so that reconnecting works after a change of directory. An abstract name, and a
/// path that would become too long for a socket, stay as they are.
fn absolute(socket: PathBuf) -> PathBuf {
    let is_usable = |path: &PathBuf| abstract_name(&socket).is_none() && address(&side_path(path)).is_ok();
    std::path::absolute(&socket).ok().filter(is_usable).unwrap_or(socket)
}
