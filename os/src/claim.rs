//! A client's claim on an atomic write's temporary file, which keeps the file while no daemon has it open.
//!
//! The claim is a shared lock on one byte of the file's directory. A lock on the file itself would conflict with
//! the daemon's on NFS and SMB, where `flock` and `fcntl` locks are the same thing.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
};

/// Claims the temporary file with this `unique` number, until `directory` is closed. It must be open to read.
pub fn take(directory: BorrowedFd<'_>, unique: u64) -> io::Result<()> {
    lock(directory, libc::F_OFD_SETLK, libc::F_RDLCK, unique >> 2, 1).map(drop)
}

/// Whether a process on this host has claimed the temporary file. `directory` must be open to read.
pub fn exists(directory: BorrowedFd<'_>, unique: u64) -> bool {
    lock(directory, libc::F_OFD_GETLK, libc::F_WRLCK, unique >> 2, 1)
        .is_ok_and(|held| i32::from(held.l_type) != libc::F_UNLCK)
}

/// Whether this process has a POSIX lock on a file, which closing any descriptor of that file would drop.
pub fn has_posix_lock(file: BorrowedFd<'_>) -> bool {
    lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, 0, 0)
        .is_ok_and(|held| held.l_pid as u32 == std::process::id())
}

fn lock(file: BorrowedFd<'_>, command: i32, kind: i32, start: u64, l_len: i64) -> io::Result<libc::flock> {
    let (l_type, l_whence, l_start) = (kind as _, libc::SEEK_SET as _, start as _);
    let mut lock = libc::flock { l_type, l_whence, l_start, l_len, l_pid: 0 };
    // SAFETY: both commands take a `flock`, and use it only during the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) } {
        0 => Ok(lock),
        _ => Err(io::Error::last_os_error()),
    }
}
