//! A client's claim on an atomic write's temporary file, which keeps the file while no daemon has it open.
//!
//! The claim is a shared lock on one byte of the file's directory. A lock on the file itself would conflict with
//! the daemon's on NFS and SMB, where `flock` and `fcntl` locks are the same thing.

use std::{io, os::fd::BorrowedFd};

use crate::byte_lock::{self, lock};

/// Claims the temporary file with this `unique` number, until `directory` is closed. It must be open to read.
pub fn take(directory: BorrowedFd<'_>, unique: u64) -> io::Result<()> {
    byte_lock::share(directory, unique >> 2)
}

/// Whether a process on this host has claimed the temporary file. `directory` must be open to read.
pub fn exists(directory: BorrowedFd<'_>, unique: u64) -> bool {
    byte_lock::is_held_elsewhere(directory, unique >> 2)
}

/// Whether this process has a POSIX lock on a file, which closing any descriptor of that file would drop.
pub fn has_posix_lock(file: BorrowedFd<'_>) -> bool {
    lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, 0, 0)
        .is_ok_and(|held| held.l_pid as u32 == std::process::id())
}
