//! Locks on single bytes of a file. Each belongs to an open file description, and ends when that is closed, so a
//! process that dies holds none. No call here waits.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
};

/// Takes a lock that others may hold too. The file must be open to read.
pub fn share(file: BorrowedFd<'_>, byte: u64) -> io::Result<()> {
    lock(file, libc::F_OFD_SETLK, libc::F_RDLCK, byte, 1).map(drop)
}

/// Takes a lock that nobody else may hold, or fails with `WouldBlock`. The file must be open to write.
pub fn take(file: BorrowedFd<'_>, byte: u64) -> io::Result<()> {
    lock(file, libc::F_OFD_SETLK, libc::F_WRLCK, byte, 1).map(drop)
}

/// Gives up a lock of either kind.
pub fn release(file: BorrowedFd<'_>, byte: u64) -> io::Result<()> {
    lock(file, libc::F_OFD_SETLK, libc::F_UNLCK, byte, 1).map(drop)
}

/// Whether another open file description has a lock of either kind on the byte.
pub fn is_held_elsewhere(file: BorrowedFd<'_>, byte: u64) -> bool {
    lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte, 1)
        .is_ok_and(|held| i32::from(held.l_type) != libc::F_UNLCK)
}

pub(crate) fn lock(
    file: BorrowedFd<'_>,
    command: i32,
    kind: i32,
    start: u64,
    l_len: i64,
) -> io::Result<libc::flock> {
    let (l_type, l_whence, l_start) = (kind as _, libc::SEEK_SET as _, start as _);
    let mut lock = libc::flock { l_type, l_whence, l_start, l_len, l_pid: 0 };
    // SAFETY: both commands take a `flock`, and use it only during the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) } {
        0 => Ok(lock),
        _ => Err(io::Error::last_os_error()),
    }
}
