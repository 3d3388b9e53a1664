//! What sysfs and procfs say of the drive behind a filesystem, which goes by its `st_dev`.

use std::{fs, path::PathBuf};

pub(crate) fn number(filesystem: u64) -> String {
    format!("{}:{}", rustix::fs::major(filesystem), rustix::fs::minor(filesystem))
}

/// The sysfs directory of the whole disk or array.
pub fn directory(filesystem: u64) -> Option<PathBuf> {
    let mut device = fs::canonicalize(format!("/sys/dev/block/{}", number(filesystem))).ok()?;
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

/// A name that outlasts a reboot where there is one, and can be a file's: disks are numbered as found.
pub fn lasting_name(filesystem: u64) -> String {
    let of_disk = |disk: PathBuf| {
        ["wwid", "device/wwid", "dm/uuid", "md/uuid", "serial", "device/serial", "loop/backing_file"]
            .iter()
            .find_map(|file| fs::read_to_string(disk.join(file)).ok().filter(|text| !text.trim().is_empty()))
    };
    let of_mount = || {
        let mounts = fs::read_to_string("/proc/self/mountinfo").ok()?;
        let line = mounts.lines().find(|line| line.split(' ').nth(2) == Some(&number(filesystem)))?;
        // The filesystem's type and source. A source such as "tmpfs" says nothing, and the mount point does.
        let source = line.split_once(" - ")?.1.rsplit_once(' ')?.0;
        Some(if source.contains(['/', ':']) {
            source.into()
        } else {
            format!("{source} {}", line.split(' ').nth(4)?)
        })
    };
    let text = directory(filesystem).map_or_else(of_mount, of_disk).unwrap_or_else(|| name(filesystem));
    let words: Vec<_> =
        text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| !it.is_empty()).collect();
    let joined = words.join("-");
    joined[joined.len().saturating_sub(200)..].into()
}

/// Bytes that the whole disk has read and written since boot, for anybody.
pub fn traffic(filesystem: u64) -> Option<(u64, u64)> {
    let text = fs::read_to_string(directory(filesystem)?.join("stat")).ok()?;
    let sectors = |index| text.split_whitespace().nth(index)?.parse::<u64>().ok();
    Some((sectors(2)? * 512, sectors(6)? * 512))
}
