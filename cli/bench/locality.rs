//! Whether a mapping's drive, GPU and daemon are on one NUMA node.

use std::fmt;

use gpuferry_client::Placement;
use serde::{Deserialize, Serialize};

#[derive(Default, Clone, Serialize, Deserialize)]
pub struct Locality {
    /// `None` if fewer than two of the nodes are known.
    local: Option<bool>,
    drive_nodes: Vec<u32>,
    gpu_node: Option<u32>,
    daemon_node: Option<u32>,
    /// Why the daemon is not the nearest.
    reason: String,
}

impl From<Placement> for Locality {
    fn from(Placement { drive_nodes, gpu_node, daemon_node, reason, .. }: Placement) -> Self {
        let known = [&drive_nodes[..], gpu_node.as_slice(), daemon_node.as_slice()].concat();
        let local = (known.len() > 1).then(|| known.iter().all(|&node| node == known[0]));
        Self { local, drive_nodes, gpu_node, daemon_node, reason }
    }
}

impl fmt::Display for Locality {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            ("drive", &self.drive_nodes[..]),
            ("GPU", self.gpu_node.as_slice()),
            ("daemon", self.daemon_node.as_slice()),
        ];
        let part = |(name, nodes): &(&str, &[u32])| {
            format!("{name} {}", Vec::from_iter(nodes.iter().map(u32::to_string)).join("+"))
        };
        let nodes = crate::print::comma_list(parts.iter().filter(|(_, nodes)| !nodes.is_empty()).map(part));
        match self.local {
            None => f.write_str("locality unknown"),
            Some(true) => write!(f, "local (nodes: {nodes})"),
            Some(false) => write!(f, "REMOTE (nodes: {nodes})"),
        }
    }
}
