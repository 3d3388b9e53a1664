//! Opening a file in this process, to pass it to the daemon. Everything here blocks.

use std::{
    ffi::OsStr,
    fs, io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use gpuferry_os::{
    file::{CAUTIOUS, reopen, settle},
    text::printable,
};
use rustix::{
    fs::{FileType, Mode, OFlags},
    io::Errno,
};

use crate::model::{Error, LocalPath, Name, Purpose, Result};
use crate::proto::{self, WriteMode};

/// A path without symbolic links. Its last component need not exist.
pub fn real_path(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..40 {
        let missing = match fs::canonicalize(&path) {
            // A path can exist and have no real path: a link under /proc to a deleted file, for example.
            Err(error) if error.kind() == io::ErrorKind::NotFound && !path.exists() => error,
            result => return result,
        };
        let names_directory = path.as_os_str().as_bytes().ends_with(b"/");
        let (Some(parent), Some(name), false) = (path.parent(), path.file_name(), names_directory) else {
            return Err(missing);
        };
        match fs::read_link(&path) {
            Ok(target) => path = parent.join(target),
            Err(_) => return Ok(fs::canonicalize(parent)?.join(name)),
        }
    }
    Err(Errno::LOOP.into())
}

/// [`real_path`], except that with `keep_name` a link in the last component is not followed.
pub fn resolve(path: &Path, keep_name: bool) -> io::Result<PathBuf> {
    let is_last = |name: &&OsStr| keep_name && path.as_os_str().as_bytes().ends_with(name.as_bytes());
    match path.parent().zip(path.file_name().filter(is_last)) {
        Some((parent, name)) => Ok(fs::canonicalize(parent)?.join(name)),
        None => real_path(path),
    }
}

/// The `st_dev` of a descriptor, or of a path or its nearest existing ancestor. It is 0 if unknown.
pub fn filesystem(name: &Name) -> u64 {
    let stat = match name {
        Name::Descriptor(file) => rustix::fs::fstat(file).ok(),
        Name::Local(local) => local.absolute.ancestors().find_map(|path| rustix::fs::stat(path).ok()),
        Name::Ambiguous(_) | Name::InFolder(..) => None,
    };
    stat.map_or(0, |stat| stat.st_dev)
}

/// The descriptors that the daemon needs, and the path to use for them in messages.
pub type Opened = (Vec<OwnedFd>, PathBuf);

pub fn open(local: &LocalPath, purpose: Purpose, may_create: bool) -> Result<Opened> {
    let create = if may_create { OFlags::CREATE } else { OFlags::empty() };
    let open = || {
        if purpose.write == Some(WriteMode::Atomic) {
            let real = resolve(&local.absolute, purpose.replaces_name)?;
            return Ok((vec![directory_of(&real)?], real));
        }
        let open = |flags| {
            rustix::fs::open(&local.absolute, flags | CAUTIOUS, Mode::from_raw_mode(purpose.permissions))
        };
        let file = match purpose.write {
            None => open(OFlags::RDONLY),
            Some(_) if purpose.as_handle => {
                open(OFlags::RDWR | create).or_else(|_| open(OFlags::WRONLY | create))
            }
            Some(_) => open(OFlags::WRONLY | create),
        }?;
        require_regular(&file)?;
        settle(&file, !purpose.needs_buffered())?;
        let direct = purpose.needs_buffered().then(|| reopen(&file, true).ok()).flatten();
        let may_sync = purpose.write.is_some_and(|mode| purpose.as_handle || mode == WriteMode::Sync);
        let directory = may_sync.then(|| directory_of(&real_path(&local.absolute).ok()?).ok()).flatten();
        Ok(([Some(file), direct, directory].into_iter().flatten().collect(), local.given.clone()))
    };
    open().map_err(|error: io::Error| match error.kind() {
        io::ErrorKind::NotFound if !may_create => {
            proto::Error::not_the_same_file(printable(&local.given)).into()
        }
        _ => explain(&local.given, error),
    })
}

/// Reopens the caller's descriptor, direct and buffered as needed, so that its own flags stay unchanged.
pub fn reopen_both(file: &OwnedFd, purpose: Purpose) -> Result<Opened> {
    let name =
        fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap_or("a passed descriptor".into());
    let open = || {
        require_regular(file)?;
        let direct = reopen(file, true).ok();
        let buffered = (direct.is_none() || purpose.needs_buffered())
            .then(|| reopen(file, false).or_else(|_| file.try_clone()));
        Ok(direct.into_iter().chain(buffered.transpose()?).collect())
    };
    Ok((open().map_err(|error| explain(&name, error))?, name))
}

fn directory_of(real: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    Ok(rustix::fs::open(real.parent().ok_or(Errno::ISDIR)?, flags, Mode::empty())?)
}

fn require_regular(file: &OwnedFd) -> io::Result<()> {
    gpuferry_os::file::require_regular(FileType::from_raw_mode(rustix::fs::fstat(file)?.st_mode))
}

fn explain(path: &Path, error: io::Error) -> Error {
    let (errno, why) = gpuferry_os::file::explain_open(&error);
    Error::new(errno, format!("cannot open {}: {why}", printable(path)))
}
