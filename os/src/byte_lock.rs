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
    is_any_held_elsewhere(file, byte, 1)
}

/// A `len` of 0 means every byte from `start` on.
fn is_any_held_elsewhere(file: BorrowedFd<'_>, start: u64, len: i64) -> bool {
    lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, start, len)
        .is_ok_and(|held| i32::from(held.l_type) != libc::F_UNLCK)
}

/// Heartbeats use the bytes from here on.
const HEARTBEATS: u64 = 3 << 61;

/// Shows that this process is running, by moving a lock to the byte for the current second. Unlike other locks, that
/// tells a process that has been stopped from one that has not, and it needs no I/O.
pub fn beat(file: BorrowedFd<'_>) -> io::Result<()> {
    let second = crate::host_time().as_secs() + 1;
    share(file, HEARTBEATS + second)?;
    lock(file, libc::F_OFD_SETLK, libc::F_UNLCK, HEARTBEATS, second as i64).map(drop)
}

/// Whether another open file description has had a [`beat`] in about this many of the last seconds.
pub fn has_beaten_elsewhere(file: BorrowedFd<'_>, seconds: u64) -> bool {
    let first = HEARTBEATS + (crate::host_time().as_secs() + 1).saturating_sub(seconds);
    is_any_held_elsewhere(file, first, 0)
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

#[test]
fn a_heartbeat_is_seen_only_by_others_and_only_for_a_while() {
    use std::os::fd::AsFd;

    let file = tempfile::NamedTempFile::new().unwrap();
    let (own, other) = (file.as_fd(), file.reopen().unwrap());
    assert!(!has_beaten_elsewhere(other.as_fd(), 60));
    beat(own).unwrap();
    assert_eq!([own, other.as_fd()].map(|file| has_beaten_elsewhere(file, 60)), [false, true]);
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert!(!has_beaten_elsewhere(other.as_fd(), 0));
}
