//! This process's mounts, and which of them a path is on.

use std::{
    ffi::OsString,
    fs, io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::ffi::OsStringExt,
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{AtFlags, CWD, Mode, OFlags, Statx, StatxFlags},
    io::Errno,
};

/// The kernel's list of mounts. Polling it reports changes.
pub const MOUNTINFO: &str = "/proc/self/mountinfo";

/// One line of [`MOUNTINFO`].
#[derive(Debug, PartialEq)]
#[non_exhaustive]
pub struct Mount {
    /// The kernel reuses an id after an unmount.
    pub id: u64,
    /// The directory of its filesystem that is mounted.
    pub root: PathBuf,
    /// Where it is mounted.
    pub point: PathBuf,
    /// The name of its filesystem's type.
    pub filesystem: OsString,
    /// A device's path, a server's address or any other text.
    pub source: PathBuf,
}

/// The mounts, or none if the kernel does not list them.
pub fn list() -> Vec<Mount> {
    parse(&fs::read(MOUNTINFO).unwrap_or_default())
}

/// A line that is odd, or not UTF-8, hides no other mount.
fn parse(mountinfo: &[u8]) -> Vec<Mount> {
    let mount = |line: &[u8]| {
        let mut fields = line.split(|&byte| byte == b' ');
        let id = str::from_utf8(fields.next()?).ok()?.parse().ok()?;
        let (root, point) = (unescape(fields.nth(2)?)?.into(), unescape(fields.next()?)?);
        fields.find(|field| *field == b"-")?;
        let (filesystem, source) = (unescape(fields.next()?)?, unescape(fields.next()?)?);
        Some(Mount { id, root, point: point.into(), filesystem, source: source.into() })
    };
    mountinfo.split(|&byte| byte == b'\n').filter_map(mount).collect()
}

/// The kernel writes white space and backslashes as a backslash and three octal digits.
fn unescape(field: &[u8]) -> Option<OsString> {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut text = parts.next()?.to_vec();
    for part in parts {
        let (digits, rest) = part.split_at_checked(3)?;
        text.push(u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok()?);
        text.extend(rest);
    }
    Some(OsString::from_vec(text))
}

/// A file, and the mount through which it was reached.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Location {
    /// The [`Mount::id`].
    pub mount: u64,
    /// The file's `st_dev` and `st_ino`.
    pub identity: (u64, u64),
}

impl Location {
    /// What to ask `statx` for.
    pub const WANTED: StatxFlags = StatxFlags::INO.union(StatxFlags::MNT_ID);

    /// `None` if the kernel left the mount out, as it does before Linux 5.8.
    pub fn from_statx(stat: &Statx) -> Option<Self> {
        let (filesystem, inode, _) = crate::file::identity(stat);
        let has_mount = stat.stx_mask & StatxFlags::MNT_ID.bits() != 0;
        has_mount.then_some(Self { mount: stat.stx_mnt_id, identity: (filesystem, inode) })
    }

    /// With `follow`, a link in the last component is followed. This blocks.
    pub fn of(path: &Path, follow: bool) -> io::Result<Self> {
        let flags = if follow { AtFlags::empty() } else { AtFlags::SYMLINK_NOFOLLOW };
        match rustix::fs::statx(CWD, path, flags, Self::WANTED).map(|stat| Self::from_statx(&stat)) {
            Ok(Some(location)) => Ok(location),
            Ok(None) | Err(Errno::NOSYS | Errno::INVAL) => Self::from_procfs(path, follow),
            Err(error) => Err(error.into()),
        }
    }

    fn from_procfs(path: &Path, follow: bool) -> io::Result<Self> {
        let flags = if follow { OFlags::empty() } else { OFlags::NOFOLLOW };
        let file = rustix::fs::open(path, flags | OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let stat = rustix::fs::fstat(&file)?;
        Ok(Self { mount: mount_id(file.as_fd())?, identity: (stat.st_dev, stat.st_ino) })
    }
}

fn mount_id(file: BorrowedFd<'_>) -> io::Result<u64> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_raw_fd()))?;
    Ok(info.lines().find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok()).ok_or(Errno::NOSYS)?)
}

/// Where an open file is in its filesystem, as a path that is the same through every mount of that filesystem.
/// `process` is the PID of one that sees the file's mount.
pub fn place_in_filesystem(file: BorrowedFd<'_>, process: u32) -> Option<PathBuf> {
    let (id, path) = (mount_id(file).ok()?, crate::file::path_of(file).ok()?);
    let mounts = parse(&fs::read(format!("/proc/{process}/mountinfo")).ok()?);
    let mount = mounts.into_iter().find(|mount| mount.id == id)?;
    // NFS always gives "/" as the root, and appends the mounted directory to the source instead.
    let top = mount.source.join(mount.root.strip_prefix("/").ok()?);
    Some(top.join(path.strip_prefix(mount.point).ok()?))
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    #[test]
    fn odd_lines_and_paths_hide_no_mount() {
        let mounts = parse(
            b"not a mount\n\
            21 1 0:1 / /caf\xe9 rw - btrfs /dev/a\\040b rw\n\
            22 1 0:2 / /a\\040b\\012c rw shared:1 future:x - tmpfs none rw,size=1k\n\
            2147483647 1 0:3 / /c rw - tmpfs  rw\n",
        );
        let found = mounts.iter().map(|it| {
            (
                it.id,
                it.point.as_os_str().as_bytes(),
                it.filesystem.to_str().unwrap(),
                it.source.to_str().unwrap(),
            )
        });
        assert_eq!(
            Vec::from_iter(found),
            [
                (21, &b"/caf\xe9"[..], "btrfs", "/dev/a b"),
                (22, b"/a b\nc", "tmpfs", "none"),
                (2147483647, b"/c", "tmpfs", "")
            ]
        );
    }

    #[test]
    fn procfs_gives_the_same_location_as_statx() {
        let location = |path: &str, follow| {
            let found = Location::of(Path::new(path), follow).unwrap();
            assert_eq!(Location::from_procfs(Path::new(path), follow).unwrap(), found);
            found
        };
        assert_ne!(location("/", true).mount, location("/proc", true).mount);
        assert_eq!(location("/proc/self/root", true), location("/", true));
        assert_eq!(location("/proc/self/root", false).mount, location("/proc", true).mount);
    }
}
