//! Descriptor helpers.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    path::PathBuf,
};

use rustix::{
    fs::{Advice, FileType, Mode, OFlags, Statx, StatxTimestamp},
    io::Errno,
};

/// Opens the file again with the same access mode. The new open file description has its own `O_DIRECT` flag.
pub fn reopen(file: impl AsFd, direct: bool) -> io::Result<OwnedFd> {
    let mut flags = rustix::fs::fcntl_getfl(&file)? & OFlags::ACCMODE | OFlags::CLOEXEC;
    flags.set(OFlags::DIRECT, direct);
    Ok(rustix::fs::open(format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()), flags, Mode::empty())?)
}

/// An open file's path, without symbolic links, in the mount namespace in which it was opened.
pub fn path_of(file: impl AsFd) -> io::Result<PathBuf> {
    std::fs::read_link(format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()))
}

/// Flags that keep an open from blocking on a FIFO or adopting a terminal. Follow with [`settle`].
pub const CAUTIOUS: OFlags = OFlags::NONBLOCK.union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

/// Clears `O_NONBLOCK`, which cuFile refuses and which makes io_uring fail where it should wait. With
/// `direct`, also turns `O_DIRECT` on if the filesystem allows it.
pub fn settle(file: impl AsFd, direct: bool) -> io::Result<()> {
    // overlay accepts the flag whatever lies beneath it, and refuses the next call that reaches the real file.
    let is_honoured = || rustix::fs::fadvise(&file, 0, None, Advice::Normal) != Err(Errno::INVAL);
    if !(direct && rustix::fs::fcntl_setfl(&file, OFlags::DIRECT).is_ok() && is_honoured()) {
        rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
    }
    Ok(())
}

/// Opens a directory so that it can be listed, locked and synced, which `O_PATH` does not allow.
pub fn open_directory(parent: impl AsFd, path: impl rustix::path::Arg) -> rustix::io::Result<OwnedFd> {
    rustix::fs::openat(parent, path, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
}

/// Fails unless the file is regular, with the errno that `open` gives for such a file.
pub fn require_regular(kind: FileType) -> io::Result<()> {
    match kind {
        FileType::RegularFile => Ok(()),
        FileType::Directory => Err(Errno::ISDIR.into()),
        _ => Err(Errno::NXIO.into()),
    }
}

/// What tells one file from another: its `st_dev`, its inode, and its creation time or else 0.
pub fn identity(stat: &Statx) -> (u64, u64, u64) {
    (rustix::fs::makedev(stat.stx_dev_major, stat.stx_dev_minor), stat.stx_ino, unix_ns(stat.stx_btime))
}

/// Nanoseconds since the Unix epoch.
pub fn unix_ns(time: StatxTimestamp) -> u64 {
    (time.tv_sec as u64).wrapping_mul(1_000_000_000).wrapping_add(time.tv_nsec.into())
}

/// The errno to report for a failed open, and its cause with the remedy.
pub fn explain_open(error: &io::Error) -> (i32, String) {
    let remedy = match Errno::from_io_error(error) {
        Some(Errno::NXIO) => {
            return (libc::EINVAL, "it is not a regular file, and only those can be transferred".into());
        }
        Some(Errno::NOENT) => "; check the path",
        Some(Errno::ISDIR) => "; name a file",
        Some(Errno::ACCESS) => "; check its permissions, and its directory's",
        Some(Errno::AGAIN) => "; another process holds a lease on it, so try again",
        Some(Errno::MFILE) => "; raise the limit (ulimit -n, LimitNOFILE)",
        Some(Errno::NOSPC | Errno::DQUOT) => "; free some space",
        _ => "",
    };
    (error.raw_os_error().unwrap_or(libc::EINVAL), format!("{error}{remedy}"))
}

/// This process's umask. The `umask` call can read it only by changing it, which would race with other
/// threads. If it cannot be read at all, the result is 077, which keeps new files private.
pub fn umask() -> u32 {
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
    status
        .lines()
        .find_map(|line| u32::from_str_radix(line.strip_prefix("Umask:")?.trim(), 8).ok())
        .or_else(umask_of_new_thread)
        .unwrap_or(0o077)
}

/// The fallback where `/proc` omits the umask, as under gVisor: a thread unshares its umask and reads that.
fn umask_of_new_thread() -> Option<u32> {
    // SAFETY: this gives the new thread its own copy of the umask and the working directory, and nothing else.
    let read =
        || (unsafe { libc::unshare(libc::CLONE_FS) } == 0).then(|| rustix::process::umask(Mode::empty()));
    Some(std::thread::Builder::new().spawn(read).ok()?.join().ok()??.as_raw_mode())
}

/// Raises this process's soft limit on open files to the hard limit.
pub fn raise_open_file_limit() {
    use rustix::process::{Resource, getrlimit, setrlimit};
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    // On failure the old limit stands, and opens past it report EMFILE.
    let _ = setrlimit(Resource::Nofile, limit);
}

const TEMPORARY_PREFIX: &str = ".gpuferry-";

/// A name for an atomic write's temporary file. `origin` identifies the boot and the mount that created it.
pub fn temporary_name(origin: u64, unique: u64) -> String {
    format!("{TEMPORARY_PREFIX}{origin:016x}-{unique:016x}.tmp")
}

/// The `origin` of a name from [`temporary_name`]. Such names are reserved: the daemon deletes stale ones.
pub fn temporary_boot(name: &[u8]) -> Option<u64> {
    temporary_numbers(name).map(|(origin, _)| origin)
}

/// The `origin` and `unique` of a name from [`temporary_name`].
pub fn temporary_numbers(name: &[u8]) -> Option<(u64, u64)> {
    let middle = str::from_utf8(name).ok()?.strip_prefix(TEMPORARY_PREFIX)?.strip_suffix(".tmp")?;
    let (origin, unique) = middle.split_once('-')?;
    let (origin, unique) = (u64::from_str_radix(origin, 16).ok()?, u64::from_str_radix(unique, 16).ok()?);
    (temporary_name(origin, unique).as_bytes() == name).then_some((origin, unique))
}

#[test]
fn a_new_thread_reads_the_umask_and_leaves_it_as_it_is() {
    let before = umask();
    assert_eq!((umask_of_new_thread(), umask()), (Some(before), before));
}
