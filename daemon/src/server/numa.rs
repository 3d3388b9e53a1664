//! Binding the process to a NUMA node.

use std::{fs, io};

use gpuferry_os::topology::{Topology, parse_list};
use rustix::thread::sched_setaffinity;

use crate::base::StartError;

/// Binds the calling thread, and so every thread that it starts afterwards, to a node's CPUs and memory,
/// within its cpuset. If the node has no usable memory, the nearest node that has some is used.
pub fn bind(node: u32) -> Result<(), StartError> {
    let failed = |why: String| StartError::Host(format!("cannot bind to NUMA node {node}: {why}"));
    let host = Topology::of_host();
    let online = host.nodes();
    // A kernel without NUMA has one node, and nothing to bind.
    if online.is_empty() && node == 0 {
        return Ok(());
    }
    if !online.contains(&node) {
        let online = Vec::from_iter(online.iter().map(u32::to_string)).join(", ");
        let online = if online.is_empty() { "none" } else { &online };
        return Err(failed(format!("there is no such node; this host has {online}")));
    }
    let cpus = host.allowed_cpus(node);
    if cpus.count() == 0 {
        let why = "it has no CPU that this process may use; choose another node or widen the cpuset";
        return Err(failed(why.into()));
    }
    sched_setaffinity(None, &cpus).map_err(|error| failed(error.to_string()))?;

    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let allowed = status.lines().find_map(|line| line.strip_prefix("Mems_allowed_list:")).map(parse_list);
    let usable = allowed.unwrap_or_else(|| host.nodes_with_memory());
    let memory = usable.into_iter().min_by_key(|&other| host.distance(node, other)).unwrap_or(node);
    if memory != node {
        tracing::info!("node {node} has no memory that this process may use, so it takes node {memory}'s");
    }
    let mut nodes = vec![0u64; memory as usize / 64 + 1];
    nodes[memory as usize / 64] = 1 << (memory % 64);
    let max_node = nodes.len() * 64 + 1;
    // SAFETY: set_mempolicy reads `max_node - 1` bits, which is exactly `nodes`, and keeps no pointer to them.
    if unsafe { libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_BIND, nodes.as_ptr(), max_node) } != 0 {
        let error = io::Error::last_os_error();
        return Err(failed(format!("set_mempolicy: {error}; a container needs CAP_SYS_NICE")));
    }
    Ok(())
}
