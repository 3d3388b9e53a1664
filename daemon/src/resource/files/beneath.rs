//! Resolving a path without leaving its folder.

use std::{
    os::fd::{BorrowedFd, OwnedFd},
    sync::LazyLock,
};

use rustix::{
    fs::{CWD, Mode, OFlags, ResolveFlags},
    io::{Errno, Result},
};

use super::walk;

/// gVisor and Linux before 5.6 lack openat2, and older seccomp profiles refuse it.
static HAS_OPENAT2: LazyLock<bool> = LazyLock::new(|| {
    let probe =
        rustix::fs::openat2(CWD, "/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::empty());
    let Err(error @ (Errno::NOSYS | Errno::PERM)) = probe else { return true };
    tracing::info!("openat2 is not available ({error}), so paths are resolved one component at a time");
    false
});

/// Opens a path. One that would leave `root`, in whatever way, gives `EXDEV`.
pub fn open(root: BorrowedFd<'_>, path: &[u8], flags: OFlags, mode: Mode) -> Result<OwnedFd> {
    let mode = if flags.contains(OFlags::CREATE) { mode } else { Mode::empty() };
    if !*HAS_OPENAT2 {
        return walk::open(root, path, flags, mode);
    }
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS;
    // openat2 fails with EAGAIN if a rename anywhere on the host races with its resolving of a `..`.
    let mut tries = (0..64).map(|_| rustix::fs::openat2(root, path, flags | OFlags::CLOEXEC, mode, resolve));
    tries.find(|result| !matches!(result, Err(Errno::AGAIN | Errno::INTR))).unwrap_or(Err(Errno::AGAIN))
}

/// A path's directory, with its last slash, and its name.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    path.split_at(path.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1))
}

/// The directory and name that a path leads to. The name need not exist, and is a link only without `follow`.
pub fn locate(root: BorrowedFd<'_>, path: &[u8], follow: bool) -> Result<(OwnedFd, Vec<u8>)> {
    let mut path = path.to_vec();
    for _ in 0..40 {
        let (parent, name) = split(&path);
        if matches!(name, b"" | b"." | b"..") {
            return open(root, &path, OFlags::PATH, Mode::empty()).and(Err(Errno::ISDIR));
        }
        let directory =
            open(root, &[parent, b"."].concat(), OFlags::PATH | OFlags::DIRECTORY, Mode::empty())?;
        if !follow {
            return Ok((directory, name.to_vec()));
        }
        match rustix::fs::readlinkat(&directory, name, Vec::new()) {
            Ok(target) if target.as_bytes().starts_with(b"/") => return Err(Errno::XDEV),
            Ok(target) => path = [parent, target.as_bytes()].concat(),
            Err(Errno::INVAL | Errno::NOENT) => return Ok((directory, name.to_vec())),
            Err(error) => return Err(error),
        }
    }
    Err(Errno::LOOP)
}
