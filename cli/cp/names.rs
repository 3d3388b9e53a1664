//! Makes the directories, links and device files of a copy, and finishes them once the files are there.

use std::{
    collections::BTreeSet,
    fs::{self, DirBuilder, File, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use gpuferry_os::{
    file::{open_directory, umask},
    text::printable,
};
use rustix::fs::{CWD, FileType, Mode};

use super::place::{Entry, cannot};
use super::progress::Progress;
use crate::print::count;

#[derive(Default)]
pub struct Names {
    /// The directories whose new names are not durable yet.
    changed: BTreeSet<PathBuf>,
    /// The new directories that their owner is not to write to in the end, with their permissions.
    read_only: Vec<(PathBuf, u32)>,
    links: Vec<PathBuf>,
}

impl Names {
    /// The new directory stays writable until `finish`.
    pub fn make_directory(&mut self, path: &Path, like: Entry) -> Result<Entry> {
        let mode = like.permissions & 0o1777;
        let made = DirBuilder::new().mode(mode | 0o700).create(path).and_then(|()| Entry::at(path, true));
        let made = made.with_context(|| cannot("make", path))?;
        self.sync_later(path);
        if mode & 0o700 != 0o700 {
            self.read_only.push((path.into(), made.permissions & !(0o700 & !(mode & !umask()))));
        }
        Ok(made)
    }

    /// Copies a link, a pipe, a socket or a device file. Like a regular file, it replaces an old one atomically.
    pub fn copy_special(&mut self, source: &Path, like: Entry, target: &Path, replaces: bool) -> Result<()> {
        let make = |path: &Path| match like.kind {
            FileType::Symlink => symlink(fs::read_link(source)?, path),
            kind => {
                Ok(rustix::fs::mknodat(CWD, path, kind, Mode::from_raw_mode(like.permissions), like.device)?)
            }
        };
        let replace = || {
            let temporary = target.with_file_name(format!(".gpuferry-link-{:016x}", rand::random::<u64>()));
            make(&temporary)?;
            fs::rename(&temporary, target).inspect_err(|_| drop(fs::remove_file(&temporary)))
        };
        if replaces { replace() } else { make(target) }.with_context(|| cannot("make", target))?;
        self.links.extend((like.kind == FileType::Symlink).then(|| target.into()));
        Ok(())
    }

    /// Has `finish` sync the directory that holds a path. Returns false if that is not possible.
    pub fn sync_later(&mut self, path: &Path) -> bool {
        let directory = parent_of(path);
        self.changed.contains(directory)
            || (open_directory(CWD, directory).is_ok() && self.changed.insert(directory.into()))
    }

    /// Makes the names durable, sets the last permissions, and warns of links that lead nowhere.
    pub fn finish(self, progress: &Progress) {
        let dangling = Vec::from_iter(self.links.iter().filter(|link| link.try_exists().is_ok_and(|it| !it)));
        if let Some(first) = dangling.first() {
            tracing::warn!(
                "the copy has {} to nothing, such as {}; to get the files that the links point to, remove the copy and add -L",
                count(dangling.len() as u64, "dangling link"),
                printable(first)
            );
        }
        for directory in &self.changed {
            progress.report(sync(directory).with_context(|| cannot("sync", directory)));
        }
        for (directory, mode) in self.read_only.into_iter().rev() {
            let set = fs::set_permissions(&directory, Permissions::from_mode(mode));
            progress.report(set.with_context(|| cannot("set the permissions of", &directory)));
        }
    }
}

/// Syncs a directory, unless its filesystem does not support that.
fn sync(directory: &Path) -> io::Result<()> {
    match File::open(directory).and_then(|opened| opened.sync_all()) {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
        result => result,
    }
}

pub fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
