//! Asks the kernel's scheduler for short time slices.
//!
//! From Linux 6.12, a thread that wakes up preempts one with a longer slice. It gets no larger share of the CPU, so
//! this needs no privilege. Earlier kernels ignore the request.

use std::io;

/// The shortest slice that the kernel allows.
const SHORT_NANOSECONDS: u64 = 100_000;
const SIZE: u32 = size_of::<libc::sched_attr>() as u32;

/// Applies to the calling thread and to those that it starts. It keeps its nice value, and a thread with any policy
/// but the usual one stays as it is.
pub fn shorten() -> io::Result<()> {
    let attributes = libc::sched_attr { sched_runtime: SHORT_NANOSECONDS, ..current()? };
    if attributes.sched_policy != libc::SCHED_OTHER as u32 {
        return Ok(());
    }
    // SAFETY: the kernel only reads the structure, whose size it has filled in itself, during the call.
    check(unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) })
}

fn current() -> io::Result<libc::sched_attr> {
    // SAFETY: the structure holds only integers. The kernel writes at most `SIZE` bytes to it, during the call.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        check(libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, SIZE, 0)).map(|()| attributes)
    }
}

fn check(result: libc::c_long) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

#[test]
fn new_threads_have_the_short_slice_and_the_same_nice_value() {
    let in_new_thread = || {
        let nice = rustix::process::nice(3).unwrap();
        // A kernel that has no slices to choose reports 0.
        let slice = current().unwrap().sched_runtime.min(SHORT_NANOSECONDS);
        shorten().unwrap();
        let inherited = std::thread::spawn(current).join().unwrap().unwrap();
        assert_eq!((inherited.sched_runtime, inherited.sched_nice), (slice, nice));
    };
    std::thread::spawn(in_new_thread).join().unwrap();
}
