//! Looks up the drive behind a filesystem in sysfs and procfs. A filesystem is given by its `st_dev`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use procfs_core::process::MountInfo;
use rustix::fs::{AtFlags, CWD, StatxFlags};

use crate::{file::identity, mounts};

fn number(filesystem: u64) -> String {
    format!("{}:{}", rustix::fs::major(filesystem), rustix::fs::minor(filesystem))
}

/// The "major:minor" of the block device that a filesystem is on, if it is on one.
pub(crate) fn block_device(filesystem: u64) -> String {
    // btrfs gives each subvolume a number of its own, which only a mount of that subvolume ties to a device.
    let of_subvolume = || {
        let flags = AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
        let holds_it = |mount: &mounts::Mount| {
            let stat = || rustix::fs::statx(CWD, &mount.point, flags, StatxFlags::empty());
            mount.filesystem == "btrfs" && stat().is_ok_and(|stat| identity(&stat).0 == filesystem)
        };
        Some(rustix::fs::stat(mounts::list().into_iter().find(holds_it)?.source).ok()?.st_rdev)
    };
    number((rustix::fs::major(filesystem) == 0).then(of_subvolume).flatten().unwrap_or(filesystem))
}

/// The sysfs directory of the whole disk or array.
pub fn directory(filesystem: u64) -> Option<PathBuf> {
    let mut device = fs::canonicalize(format!("/sys/dev/block/{}", block_device(filesystem))).ok()?;
    if device.join("partition").exists() {
        device.pop();
    }
    Some(device)
}

/// The kernel's name for the whole disk, or "major:minor" for a mount without one.
pub fn name(filesystem: u64) -> String {
    let named = || Some(directory(filesystem)?.file_name()?.to_string_lossy().into_owned());
    named().unwrap_or_else(|| number(filesystem))
}

/// A name that is valid as a file name and, where possible, survives a reboot, unlike the kernel's numbering.
pub fn lasting_name(filesystem: u64) -> String {
    let of_disk = |disk: PathBuf| {
        ["wwid", "device/wwid", "dm/uuid", "md/uuid", "serial", "device/serial", "loop/backing_file"]
            .iter()
            .find_map(|file| fs::read_to_string(disk.join(file)).ok().filter(|text| !text.trim().is_empty()))
    };
    let of_mount = || describe_mount(&fs::read(mounts::MOUNTINFO).ok()?, &number(filesystem));
    let text = directory(filesystem).map_or_else(of_mount, of_disk).unwrap_or_else(|| name(filesystem));
    let words: Vec<_> =
        text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| !it.is_empty()).collect();
    let joined = words.join("-");
    joined[joined.len().saturating_sub(200)..].into()
}

/// A mount's type and source, and its mount point if the source is no path or address (such as "tmpfs").
fn describe_mount(mountinfo: &[u8], device: &str) -> Option<String> {
    // Each line is parsed alone, so that a malformed one does not hide the others.
    String::from_utf8_lossy(mountinfo).lines().find_map(|line| {
        let mount = MountInfo::from_line(line).ok().filter(|mount| mount.majmin == device)?;
        // procfs gives `None` for both an empty source and "none", which stored profiles' names tell apart.
        let source = mount.mount_source.unwrap_or(if line.contains("  ") { "" } else { "none" }.into());
        let text = format!("{} {source}", mount.fs_type);
        Some(if text.contains(['/', ':']) { text } else { format!("{text} {}", mount.mount_point.display()) })
    })
}

/// The bytes that all processes have read from and written to the whole disk since boot.
pub fn traffic(filesystem: u64) -> Option<(u64, u64)> {
    traffic_at(&directory(filesystem)?)
}

/// [`traffic`], for a disk whose [`directory`] is known. This never waits for a filesystem.
pub fn traffic_at(directory: &Path) -> Option<(u64, u64)> {
    let text = fs::read_to_string(directory.join("stat")).ok()?;
    let sectors = |index| text.split_whitespace().nth(index)?.parse::<u64>().ok();
    Some((sectors(2)? * 512, sectors(6)? * 512))
}

#[test]
fn each_mount_is_described_despite_odd_lines() {
    let mountinfo = b"not a mount\n\
        1 1 0:1 / /caf\xe9 rw - tmpfs tmpfs rw\n\
        2 1 0:2 / /a\\040b rw shared:1 future:x - tmpfs none rw,size=1k\n\
        3 1 0:3 / /c rw - tmpfs  rw\n\
        4 1 0:4 / /cut rw\n\
        5 1 0:5 / /d rw - nfs4 server:/data rw\n\
        6 1 0:5 /sub /e rw - nfs4 server:/data/sub rw\n";
    for (device, expected) in [
        ("0:1", Some("tmpfs tmpfs /caf\u{fffd}")),
        ("0:2", Some(r"tmpfs none /a\040b")),
        ("0:3", Some("tmpfs  /c")),
        ("0:4", None),
        ("0:5", Some("nfs4 server:/data")),
    ] {
        assert_eq!(describe_mount(mountinfo, device).as_deref(), expected);
    }
}
