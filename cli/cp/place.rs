//! A source or a destination, and what is there now.

use std::{
    ffi::OsStr,
    fmt, fs, io,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow};
use gpuferry_client::{Device, FileRef, Open, blocking::Client};
use gpuferry_os::text::printable;
use rustix::fs::FileType;

#[derive(Clone)]
pub struct Place {
    pub file: FileRef,
    /// Where this process sees it. A folder of the daemon's need not be mounted here, and single files are
    /// copied all the same.
    path: Result<PathBuf, gpuferry_client::Error>,
    /// The path as it was typed, without any `FOLDER:`.
    typed: PathBuf,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Entry {
    pub kind: FileType,
    pub permissions: u32,
    pub size: u64,
    /// In nanoseconds since the Unix epoch.
    pub modified: i128,
    /// Its filesystem and inode.
    pub identity: (u64, u64),
    /// What a device file stands for.
    pub device: u64,
}

impl Entry {
    pub fn at(path: &Path, follow: bool) -> io::Result<Self> {
        let found = if follow { fs::metadata(path) } else { fs::symlink_metadata(path) }?;
        Ok(Self {
            kind: FileType::from_raw_mode(found.mode()),
            permissions: found.mode() & 0o7777,
            size: found.size(),
            modified: i128::from(found.mtime()) * 1_000_000_000 + i128::from(found.mtime_nsec()),
            identity: (found.dev(), found.ino()),
            device: found.rdev(),
        })
    }
}

impl Place {
    pub fn new(client: &Client, operand: &OsStr) -> Result<Self> {
        let (file, known) = (FileRef::from(operand), client.as_async());
        // If only another of the host's daemons serves the folder, `place` discovers it.
        let path = known.local_path(&file).or_else(|error| {
            client.place(&file, Device::Host).map_err(|_| error).and_then(|_| known.local_path(&file))
        });
        if !known.is_in_named_folder(&file) {
            return Ok(Self::local(path?));
        }
        let after_colon = operand.as_bytes().splitn(2, |&byte| byte == b':').last().unwrap_or_default();
        Ok(Self { file, path, typed: OsStr::from_bytes(after_colon).into() })
    }

    pub fn local(path: PathBuf) -> Self {
        Self { file: FileRef::local(&path), typed: path.clone(), path: Ok(path) }
    }

    pub fn path(&self) -> Result<&Path> {
        Ok(self.path.as_deref().map_err(Clone::clone)?)
    }

    pub fn typed(&self) -> &Path {
        &self.typed
    }

    /// The last component as `basename` gives it, which may be `.`. That also stands for `..` and the root.
    pub fn name(&self) -> &OsStr {
        let last = self.typed.as_os_str().as_bytes().rsplit(|&byte| byte == b'/').find(|it| !it.is_empty());
        OsStr::from_bytes(last.filter(|name| *name != b"..").unwrap_or(b"."))
    }

    pub fn join(&self, relative: impl AsRef<Path>) -> Result<Self> {
        let path = self.path.clone().map(|path| path.join(&relative));
        Ok(Self { file: self.file.join(&relative)?, path, typed: self.typed.join(relative) })
    }

    /// `None` if nothing is there. The daemon, which is asked where this process cannot look, always follows links.
    pub fn examine(&self, client: &Client, follow: bool) -> Result<Option<Entry>> {
        if let Ok(path) = &self.path {
            return match Entry::at(path, follow) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
                found => found.map(Some).map_err(|error| anyhow!("cannot examine {self}: {error}")),
            };
        }
        let (kind, state) = match client.open(Open::read(&self.file)) {
            Ok(handle) => (FileType::RegularFile, handle.state()),
            Err(error) if error.errno() == libc::EISDIR => (FileType::Directory, Default::default()),
            Err(error) if error.errno() == libc::ENOENT => return Ok(None),
            Err(error) => return Err(error.into()),
        };
        let (permissions, size, identity) = (state.permissions, state.size, (state.filesystem, state.inode));
        Ok(Some(Entry {
            kind,
            permissions,
            size,
            modified: state.modified_unix_ns.into(),
            identity,
            device: 0,
        }))
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.typed.as_os_str().is_empty() && self.path.as_ref().is_ok_and(|it| *it == self.typed) {
            true => f.write_str("''"),
            false => self.file.fmt(f),
        }
    }
}

/// The context of an error about a path.
pub fn cannot(verb: &str, path: &Path) -> String {
    format!("cannot {verb} {}", printable(path))
}
