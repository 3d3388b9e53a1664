//! Checks the read-through cache, and suggests one where it would help.

use std::{os::unix::fs::MetadataExt, path::PathBuf, thread, time::Duration};

use anyhow::Result;
use gpuferry_client::{blocking::Client, proto};
use gpuferry_os::{disk, mounts, text::printable};
use indicatif::HumanBytes;

use super::report::{Finding, Report};
use crate::{cache::describe_directory, print::comma_list};

/// A drive with less free space than this is not worth suggesting.
const MIN_FREE: u64 = 8 << 30;
/// A drive is idle if it moves less than this many bytes while it is watched, which is 200 MB/s.
const IDLE_BYTES: u64 = 40_000_000;
const WATCH_TIME: Duration = Duration::from_millis(200);

pub fn check(report: &mut Report, client: &Client, served: &[proto::Folder]) -> Result<()> {
    let directories = client.stats()?.cache.unwrap_or_default().directories;
    for directory in &directories {
        report.add(match directory.problem.rsplit_once("; ") {
            None => Finding::ok("cache", describe_directory(directory)),
            Some((problem, remedy)) => Finding::warning("cache", problem, remedy),
        });
    }
    if directories.is_empty() && served.iter().any(|folder| folder.cache) {
        let message = "a folder has cache = true, but the daemon was started without a cache";
        report.add(Finding::warning(
            "cache",
            message,
            "restart the daemon, since a reload does not apply [cache]",
        ));
    }
    let is_remote = |folder: &&proto::Folder| folder.filesystem_kind() == proto::FilesystemKind::Network;
    let uncached = comma_list(served.iter().filter(is_remote).filter(|it| !it.cache).map(|it| &it.name));
    if uncached.is_empty() {
        return Ok(());
    }
    let message = format!("{uncached}: each load reads the network filesystem again");
    if !directories.is_empty() {
        report.add(Finding::warning(
            "cache",
            message,
            "if its files are read more than once, set cache = true for it",
        ));
    } else if let drives @ [_, ..] = &idle_drives()[..] {
        let found = comma_list(
            drives.iter().map(|(path, free)| format!("{} ({} free)", printable(path), HumanBytes(*free))),
        );
        let paths = comma_list(drives.iter().map(|(path, _)| format!("{:?}", path.join("gpuferry-cache"))));
        let remedy = format!("set cache = true for it, and add a [cache] table with directories = [{paths}]");
        report.add(Finding::warning(
            "cache",
            format!("{message}, while a local drive is idle: {found}"),
            remedy,
        ));
    }
    Ok(())
}

/// For each local drive that is idle and has room, a mount point and its free space.
fn idle_drives() -> Vec<(PathBuf, u64)> {
    let mut drives = Vec::new();
    // Only a mount of a block device is touched, since a network filesystem may hang.
    for mount in mounts::list().into_iter().filter(|mount| mount.source.starts_with("/dev")) {
        let Some(filesystem) = mount.point.metadata().ok().filter(|it| it.is_dir()).map(|it| it.dev()) else {
            continue;
        };
        let space = rustix::fs::statvfs(&mount.point)
            .ok()
            .filter(|it| !it.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY));
        let free = space.map_or(0, |it| it.f_bavail.saturating_mul(it.f_frsize));
        if let Some((read, written)) = disk::traffic(filesystem).filter(|_| free >= MIN_FREE) {
            drives.push((
                disk::name(filesystem),
                std::cmp::Reverse(free),
                mount.point,
                filesystem,
                read + written,
            ));
        }
    }
    drives.sort();
    drives.dedup_by(|a, b| a.0 == b.0);
    thread::sleep(WATCH_TIME);
    let is_idle = |filesystem, before| {
        disk::traffic(filesystem).is_some_and(|(read, written)| read + written < before + IDLE_BYTES)
    };
    let idle = drives.into_iter().filter(|&(.., filesystem, before)| is_idle(filesystem, before));
    idle.map(|(_, free, path, ..)| (path, free.0)).collect()
}
