//! Matching this process's paths with the daemon's folders. That goes by filesystem identity, never by
//! text, since containers mount things elsewhere. All of it blocks.

use std::{
    ffi::OsStr,
    fs,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Component, Path, PathBuf},
};

use gpuferry_os::text::printable;
use rustix::fs::{AtFlags, CWD, StatVfsMountFlags, StatxFlags};

use super::local;
use crate::{Error, Result, proto};

/// The innermost folder that holds a path, and the path beneath it.
pub fn holding<'a>(
    daemon: &'a proto::Daemon,
    path: &Path,
    write: bool,
) -> Option<(&'a proto::Folder, PathBuf)> {
    if daemon.folders.is_empty() {
        return None;
    }
    let real = local::real_path(path).ok()?;
    let mut mount = None;
    for ancestor in real.ancestors() {
        let stat =
            match rustix::fs::statx(CWD, ancestor, AtFlags::empty(), StatxFlags::INO | StatxFlags::MNT_ID) {
                Err(_) if ancestor == real => continue,
                result => result.ok()?,
            };
        // Beyond a mount point, the daemon may see another file under the same name.
        if *mount.get_or_insert(stat.stx_mnt_id) != stat.stx_mnt_id {
            return None;
        }
        let identity = (rustix::fs::makedev(stat.stx_dev_major, stat.stx_dev_minor), stat.stx_ino);
        if let Some(folder) =
            daemon.folders.iter().find(|folder| (folder.filesystem, folder.inode) == identity)
        {
            // What is mounted read-only here stays so, however the daemon has it mounted.
            if write && rustix::fs::statvfs(ancestor).ok()?.f_flag.contains(StatVfsMountFlags::RDONLY) {
                return None;
            }
            return Some((
                folder,
                Path::new(if ancestor == real { "." } else { "" }).join(real.strip_prefix(ancestor).ok()?),
            ));
        }
    }
    None
}

/// Where this process sees a path beneath a folder.
pub fn visible_path(daemon: &proto::Daemon, name: &str, path: &Path) -> Result<PathBuf> {
    let folder =
        daemon.folders.iter().find(|folder| folder.name == name).ok_or_else(|| unknown(daemon, name))?;
    let root = Path::new(OsStr::from_bytes(&folder.path));
    if !fs::metadata(root).is_ok_and(|seen| (seen.dev(), seen.ino()) == (folder.filesystem, folder.inode)) {
        return Err(Error::new(
            libc::ENOENT,
            format!(
                "folder {name} is not at {} for this process; give the path where it is mounted",
                printable(root)
            ),
        ));
    }
    let joined = root.join(path);
    let inside = local::real_path(joined.components().as_path()).map_or_else(
        |_| path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)),
        |real| real.starts_with(root),
    );
    if path.is_absolute() || !inside {
        return Err(Error::new(
            libc::EACCES,
            format!(
                "{name}:{} leads outside its folder; use a relative path that stays inside",
                printable(path)
            ),
        ));
    }
    Ok(joined)
}

pub fn unknown(daemon: &proto::Daemon, name: &str) -> Error {
    let known = daemon.folders.iter().map(|folder| folder.name.as_str()).collect::<Vec<_>>().join(", ");
    let (name, known) = (printable(name), if known.is_empty() { "no folder" } else { &known });
    Error::new(
        libc::ENOENT,
        format!(
            "unknown folder '{name}': the daemon serves {known}; for a file with a colon in its name, write ./{name}:..."
        ),
    )
}
