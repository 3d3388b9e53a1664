//! Threads that have a table of descriptors to themselves.
//!
//! A stuck filesystem can block whoever closes one of its files, and can keep a killed process's table open.
//! Neither affects a thread whose own table holds no such file.

use std::{
    fs, io,
    os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
    sync::mpsc,
    thread,
};

/// Runs `work` on a new thread, with all signals blocked. Its table holds the standard streams and `moved`,
/// which leave the shared table. If the kernel or a seccomp profile refuses, the thread uses the shared one.
///
/// # Safety
/// `work` must use and drop no other descriptor that exists now, and hand none to another thread by its number.
pub unsafe fn spawn(
    name: &str,
    moved: Vec<OwnedFd>,
    work: impl FnOnce(Vec<OwnedFd>) + Send + 'static,
) -> io::Result<()> {
    let numbers = Vec::from_iter(moved.iter().map(AsRawFd::as_raw_fd));
    let (report, has_own_table) = mpsc::channel();
    let kept = numbers.clone();
    thread::Builder::new().name(name.into()).spawn(move || {
        // SAFETY: as the caller promised, this thread uses no other descriptor.
        let _ = report.send(unsafe { keep_only(kept) });
        work(moved);
    })?;
    if has_own_table.recv() == Ok(true) {
        // SAFETY: the thread owns the copies in its own table, which leaves these without an owner.
        numbers.into_iter().for_each(|number| drop(unsafe { OwnedFd::from_raw_fd(number) }));
    }
    Ok(())
}

/// Returns whether the calling thread has got a table of its own.
///
/// # Safety
/// From here on, the thread uses no descriptor of the shared table but the standard streams and `kept`.
unsafe fn keep_only(mut kept: Vec<RawFd>) -> bool {
    kept.extend(0..3);
    kept.sort();
    // SAFETY: only the local is written. Descriptors are closed only in the new table, where nothing owns them.
    // Signals are blocked first, since their handlers write to descriptors.
    unsafe {
        let mut all = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, std::ptr::null_mut());
        let above = kept[kept.len() - 1] + 1;
        if libc::syscall(libc::SYS_close_range, above, u32::MAX, libc::CLOSE_RANGE_UNSHARE) != 0 {
            return keep_only_by_listing(&kept);
        }
        for gap in kept.windows(2).filter(|pair| pair[1] - pair[0] > 1) {
            libc::syscall(libc::SYS_close_range, gap[0] + 1, gap[1] - 1, 0);
        }
    }
    true
}

/// [`keep_only`] for kernels before Linux 5.9, which lack `close_range`.
///
/// # Safety
/// As for [`keep_only`].
unsafe fn keep_only_by_listing(kept: &[RawFd]) -> bool {
    let list = || {
        let entries = fs::read_dir("/proc/thread-self/fd").ok()?.flatten();
        Some(Vec::from_iter(entries.filter_map(|entry| entry.file_name().to_str()?.parse::<RawFd>().ok())))
    };
    // A copy of the table that could not be listed would keep every file open.
    // SAFETY: the call gives this thread a copy of the table, and changes nothing else.
    if list().is_none() || unsafe { libc::unshare(libc::CLONE_FILES) } != 0 {
        return false;
    }
    for number in list().into_iter().flatten().filter(|number| !kept.contains(number)) {
        // SAFETY: nothing owns it in the new table, where no other thread can open a file meanwhile.
        unsafe { libc::close(number) };
    }
    true
}
