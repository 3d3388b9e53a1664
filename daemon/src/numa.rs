//! Binding the process to a NUMA node.

use std::{fs, io};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::StartError;

/// Binds the calling thread, and so every thread that it starts afterwards, to a node's CPUs (within
/// those it may use) and memory.
pub fn bind(node: u32) -> Result<(), StartError> {
    let failed = |why: String| StartError::Host(format!("cannot bind to NUMA node {node}: {why}"));
    let list = fs::read_to_string(format!("/sys/devices/system/node/node{node}/cpulist")).map_err(|_| {
        let online = fs::read_to_string("/sys/devices/system/node/online").unwrap_or("none".into());
        failed(format!("there is no such node; this host has {}", online.trim()))
    })?;
    let allowed = sched_getaffinity(None).map_err(|error| failed(error.to_string()))?;
    let mut cpus = CpuSet::new();
    parse_list(&list)
        .filter(|&cpu| cpu < CpuSet::MAX_CPU && allowed.is_set(cpu))
        .for_each(|cpu| cpus.set(cpu));
    if cpus.count() == 0 {
        return Err(failed(
            "it has no CPU that this process may use; choose another node or widen the cpuset".into(),
        ));
    }
    sched_setaffinity(None, &cpus).map_err(|error| failed(error.to_string()))?;

    let mut nodes = vec![0u64; node as usize / 64 + 1];
    nodes[node as usize / 64] = 1 << (node % 64);
    // SAFETY: the kernel reads one bit fewer than it is told, all from `nodes`, during the call.
    match unsafe {
        libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_BIND, nodes.as_ptr(), nodes.len() * 64 + 1)
    } {
        0 => Ok(()),
        _ => Err(failed(format!(
            "set_mempolicy: {}; the node needs memory, and a container needs CAP_SYS_NICE",
            io::Error::last_os_error()
        ))),
    }
}

/// The numbers of a list such as `0-3,8`.
fn parse_list(list: &str) -> impl Iterator<Item = usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten()
}

#[test]
fn cpu_lists_parse() {
    assert_eq!(parse_list("0-2,8,10-11\n").collect::<Vec<_>>(), [0, 1, 2, 8, 10, 11]);
    assert_eq!(parse_list("\n").count(), 0);
}
