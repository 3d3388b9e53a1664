//! How much more memory this process can get.

use std::{fs, path::Path};

/// The bytes that are not known to be out of reach: the machine's memory, or the limit of a cgroup if that is
/// lower, less what cannot be reclaimed there, plus free swap. An allocation beyond it invokes the OOM killer.
pub fn obtainable() -> u64 {
    obtainable_under(Path::new("/"))
}

fn obtainable_under(root: &Path) -> u64 {
    let read = |path: &Path| fs::read_to_string(path).unwrap_or_default();
    let machine = read(&root.join("proc/meminfo"));
    let kib = |names: &[&str]| sum(&machine, names) * 1024;
    let taken = kib(&["AnonPages:", "Shmem:", "Hugetlb:"]);
    let mut least =
        Some(kib(&["MemTotal:"])).filter(|&total| total > 0).unwrap_or(u64::MAX).saturating_sub(taken);
    for line in read(&root.join("proc/self/cgroup")).lines() {
        let (mount, limit, used, group) = match Vec::from_iter(line.splitn(3, ':'))[..] {
            [_, "", group] => ("sys/fs/cgroup", "memory.max", ["anon", "shmem"], group),
            [_, "memory", group] => {
                ("sys/fs/cgroup/memory", "memory.limit_in_bytes", ["total_rss", "total_shmem"], group)
            }
            _ => continue,
        };
        for folder in Path::new(group.trim_start_matches('/')).ancestors().map(|it| root.join(mount).join(it))
        {
            if let Ok(limit) = read(&folder.join(limit)).trim().parse::<u64>() {
                least = least.min(limit.saturating_sub(sum(&read(&folder.join("memory.stat")), &used)));
            }
        }
    }
    least.saturating_add(kib(&["SwapFree:"]))
}

/// Adds up the numbers of those lines whose first word is one of the names.
fn sum(text: &str, names: &[&str]) -> u64 {
    let value = |line: &str| {
        let mut words = line.split_whitespace();
        words.next().filter(|name| names.contains(name)).and(words.next())?.parse::<u64>().ok()
    };
    text.lines().filter_map(value).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_counts_less_what_cannot_be_reclaimed() {
        let root = tempfile::tempdir().unwrap();
        let with = |path: &str, text: &str| {
            fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), text).unwrap();
            obtainable_under(root.path())
        };
        assert_eq!(with("proc/self/cgroup", "4:memory:/old\n0::/job/step\n"), u64::MAX);
        let machine = "MemTotal: 100 kB\nCached: 60 kB\nAnonPages: 20 kB\nShmem: 10 kB\nSwapFree: 1 kB\n";
        assert_eq!(with("proc/meminfo", machine), 71 << 10);
        assert_eq!(with("sys/fs/cgroup/job/step/memory.max", "max\n"), 71 << 10);
        assert_eq!(with("sys/fs/cgroup/job/memory.max", "40960\n"), 41 << 10);
        assert_eq!(with("sys/fs/cgroup/job/memory.stat", "anon 1024\nfile 9000\nshmem 2048\n"), 38 << 10);
        assert_eq!(with("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "8192\n"), 9 << 10);
    }
}
