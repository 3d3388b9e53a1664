//! What the package asks the kernel about pages of ordinary memory and of files, without the GIL.

use std::{io, mem, os::fd::RawFd};

use gpuferry_os::pages::Pages;
use pyo3::prelude::*;

/// Each call holds the process's `mmap_lock`, for which every allocation of another thread may have to wait.
const POPULATE_STEP: usize = 2 << 20;

/// Gives advice for the pages that hold a range. If the kernel refuses it, the memory is only slower.
fn advise(address: usize, len: usize, advice: i32) {
    let skew = address % Pages::of_host().base;
    // SAFETY: no advice used here changes the content of memory, and the kernel checks the range.
    unsafe { libc::madvise((address - skew) as *mut _, len + skew, advice) };
}

/// Asks for huge pages in memory that is about to be filled. They are several times cheaper to fault in.
#[pyfunction]
pub fn prefer_huge_pages(py: Python<'_>, address: usize, len: usize) {
    if Pages::of_host().huge.is_some_and(|huge| len >= huge) {
        py.detach(|| advise(address, len, libc::MADV_HUGEPAGE));
    }
}

/// Faults in ranges of memory, each as address and length, so that a later copy into them need not.
#[pyfunction]
pub fn populate(py: Python<'_>, ranges: Vec<(usize, usize)>) {
    py.detach(|| {
        for (address, len) in ranges {
            for done in (0..len).step_by(POPULATE_STEP) {
                advise(address + done, POPULATE_STEP.min(len - done), libc::MADV_POPULATE_WRITE);
            }
        }
    });
}

/// Reads one byte of a file, and returns whether the thread never slept, as it does to wait for a drive or a server.
#[pyfunction]
pub fn reads_without_sleeping(py: Python<'_>, descriptor: RawFd, offset: i64) -> io::Result<bool> {
    // SAFETY: zeros are a valid `rusage`, and the call writes only to that local.
    let sleeps = || unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nvcsw
    };
    py.detach(|| {
        let (before, mut byte) = (sleeps(), 0u8);
        // SAFETY: the call writes at most one byte, to that local.
        match unsafe { libc::pread(descriptor, (&raw mut byte).cast(), 1, offset) } {
            ..0 => Err(io::Error::last_os_error()),
            _ => Ok(sleeps() == before),
        }
    })
}
