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
    lock(directory, libc::F_OFD_SETLK, libc::F_RDLCK, unique).map(drop)
}

/// Whether a process on this host has claimed the temporary file. `directory` must be open to read.
pub fn exists(directory: BorrowedFd<'_>, unique: u64) -> bool {
    lock(directory, libc::F_OFD_GETLK, libc::F_WRLCK, unique).is_ok_and(|held| held != libc::F_UNLCK)
}

fn lock(directory: BorrowedFd<'_>, command: i32, kind: i32, unique: u64) -> io::Result<i32> {
    let (l_type, l_whence, l_start) = (kind as _, libc::SEEK_SET as _, (unique >> 2) as _);
    let mut lock = libc::flock { l_type, l_whence, l_start, l_len: 1, l_pid: 0 };
    // SAFETY: both commands take a `flock`, and use it only during the call.
    match unsafe { libc::fcntl(directory.as_raw_fd(), command, &mut lock) } {
        0 => Ok(lock.l_type.into()),
        _ => Err(io::Error::last_os_error()),
    }
}
