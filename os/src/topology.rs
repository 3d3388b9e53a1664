//! Reads from sysfs which NUMA node each CPU, drive and GPU is on.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use rustix::thread::{CpuSet, sched_getaffinity};

/// Stacks of block devices are never deeper than this.
const MAX_LAYERS: u32 = 16;

/// A sysfs tree. Results omit unknown nodes: a node of -1, a network mount, or a kernel without NUMA.
pub struct Topology(PathBuf);

impl Topology {
    /// The topology of this host.
    pub fn of_host() -> Self {
        Self("/sys".into())
    }

    fn list(&self, name: &str) -> Vec<u32> {
        parse_list(&fs::read_to_string(self.0.join("devices/system/node").join(name)).unwrap_or_default())
    }

    /// The nodes that are online.
    pub fn nodes(&self) -> Vec<u32> {
        self.list("online")
    }

    /// The nodes that have memory.
    pub fn nodes_with_memory(&self) -> Vec<u32> {
        self.list("has_memory")
    }

    /// A node's CPUs.
    pub fn cpus(&self, node: u32) -> Vec<u32> {
        self.list(&format!("node{node}/cpulist"))
    }

    /// Those of a node's CPUs that the calling thread may use.
    pub fn allowed_cpus(&self, node: u32) -> CpuSet {
        let (allowed, mut cpus) = (sched_getaffinity(None).unwrap_or_default(), CpuSet::new());
        let own = self.cpus(node).into_iter().map(|cpu| cpu as usize);
        own.filter(|&cpu| cpu < CpuSet::MAX_CPU && allowed.is_set(cpu)).for_each(|cpu| cpus.set(cpu));
        cpus
    }

    /// The node that the calling thread is bound to, if its CPUs are all on one.
    pub fn own_node(&self) -> Option<u32> {
        let mut nodes = self.nodes().into_iter().filter(|&node| self.allowed_cpus(node).count() > 0);
        nodes.next().filter(|_| nodes.next().is_none())
    }

    /// The firmware's distance between two nodes: 0 from a node to itself, and `u32::MAX` if unknown.
    pub fn distance(&self, from: u32, to: u32) -> u32 {
        let listed = || {
            let row = fs::read_to_string(self.0.join(format!("devices/system/node/node{from}/distance")));
            let column = self.nodes().iter().position(|&node| node == to)?;
            row.ok()?.split_whitespace().nth(column)?.parse().ok()
        };
        if from == to { 0 } else { listed().unwrap_or(u32::MAX) }
    }

    /// The node of a PCI device, by an address such as `0000:3B:00.0`.
    pub fn pci_node(&self, address: &str) -> Option<u32> {
        // Some NVIDIA APIs pad the domain to eight digits.
        let (domain, rest) = address.split_once(':')?;
        let name = format!("{:04x}:{}", u32::from_str_radix(domain, 16).ok()?, rest.to_ascii_lowercase());
        self.node_above(&self.0.join("bus/pci/devices").join(name))
    }

    /// The nodes of the drives behind the filesystem with this `st_dev`.
    pub fn drive_nodes(&self, filesystem: u64) -> Vec<u32> {
        let mut nodes = BTreeSet::new();
        self.descend(&self.0.join("dev/block").join(crate::disk::block_device(filesystem)), 0, &mut nodes);
        nodes.into_iter().collect()
    }

    fn descend(&self, device: &Path, layer: u32, nodes: &mut BTreeSet<u32>) {
        let Ok(mut device) = fs::canonicalize(device) else { return };
        if device.join("partition").exists() {
            device.pop();
        }
        nodes.extend(self.node_above(&device));
        // RAID and device-mapper devices list their members in `slaves`. A multipath NVMe namespace is in its
        // subsystem's directory, next to links to the controllers.
        let is_shared = device.components().any(|part| part.as_os_str() == "nvme-subsystem");
        let entries = |directory: PathBuf| fs::read_dir(directory).into_iter().flatten().flatten();
        let controllers = entries(device.join("..")).map(|entry| entry.path());
        let controllers = controllers.filter(|path| is_shared && path.join("cntlid").exists());
        nodes.extend(controllers.filter_map(|path| self.node_above(&path)));
        for member in entries(device.join("slaves")).filter(|_| layer < MAX_LAYERS) {
            self.descend(&member.path(), layer + 1, nodes);
        }
    }

    /// The node of a device, or else of its nearest ancestor that has one.
    fn node_above(&self, device: &Path) -> Option<u32> {
        let node = |path: &Path| fs::read_to_string(path.join("numa_node")).ok()?.trim().parse().ok();
        fs::canonicalize(device).ok()?.ancestors().find_map(node)
    }
}

/// The numbers of a list such as `0-3,8`.
pub fn parse_list(list: &str) -> Vec<u32> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten().map(u32::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each line is a file and its text, or with `->` a link and its target.
    const TREE: &str = "
        devices/system/node/online 0-1,4
        devices/system/node/has_memory 0,4
        devices/system/node/node1/cpulist 2-3,6
        devices/system/node/node4/distance 80 40 10
        devices/pci0/a/numa_node 0
        devices/pci0/a/nvme/nvme0/numa_node -1
        devices/pci0/a/nvme/nvme0/nvme0n1/nvme0n1p1/partition 1
        devices/pci1/b/numa_node 1
        devices/pci1/b/nvme/nvme1/cntlid 1
        devices/pci2/c/numa_node -1
        devices/pci2/c/virtio0/block/vda/size 1
        devices/virtual/nvme-subsystem/subsys1/nvme1n1/size 1
        devices/virtual/nvme-subsystem/subsys1/nvme1 -> devices/pci1/b/nvme/nvme1
        devices/virtual/block/md0/md0p1/partition 1
        devices/virtual/block/md0/slaves/a -> devices/pci0/a/nvme/nvme0/nvme0n1/nvme0n1p1
        devices/virtual/block/md0/slaves/b -> devices/virtual/nvme-subsystem/subsys1/nvme1n1
        devices/virtual/block/dm-0/slaves/md0p1 -> devices/virtual/block/md0/md0p1
        dev/block/259:1 -> devices/pci0/a/nvme/nvme0/nvme0n1/nvme0n1p1
        dev/block/259:2 -> devices/virtual/nvme-subsystem/subsys1/nvme1n1
        dev/block/253:0 -> devices/virtual/block/dm-0
        dev/block/254:0 -> devices/pci2/c/virtio0/block/vda
        bus/pci/devices/0000:3b:00.0 -> devices/pci1/b";

    fn with_tree(test: impl FnOnce(Topology)) {
        let root = tempfile::tempdir().unwrap();
        for (name, rest) in TREE.lines().filter_map(|line| line.trim().split_once(' ')) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            match rest.strip_prefix("-> ") {
                Some(target) => std::os::unix::fs::symlink(root.path().join(target), path).unwrap(),
                None => fs::write(path, format!("{rest}\n")).unwrap(),
            }
        }
        test(Topology(root.path().into()));
    }

    #[test]
    fn drives_are_found_through_partitions_multipath_arrays_and_mappings() {
        with_tree(|host| {
            let nodes = |major, minor| host.drive_nodes(rustix::fs::makedev(major, minor));
            assert_eq!([nodes(259, 1), nodes(259, 2), nodes(253, 0)], [vec![0], vec![1], vec![0, 1]]);
            assert!(nodes(254, 0).is_empty() && nodes(0, 40).is_empty());
        });
    }

    #[test]
    fn nodes_may_have_gaps_and_lack_cpus_or_memory() {
        with_tree(|host| {
            assert_eq!(
                (host.nodes_with_memory(), host.cpus(1), host.cpus(4)),
                (vec![0, 4], vec![2, 3, 6], vec![])
            );
            assert_eq!([0, 1, 4, 7].map(|to| host.distance(4, to)), [80, 40, 0, u32::MAX]);
            assert_eq!(
                ["00000000:3B:00.0", "0000:3c:00.0", ""].map(|it| host.pci_node(it)),
                [Some(1), None, None]
            );
        });
    }
}
