//! Makes other threads' writes to a range of memory wait, so that it can be copied and replaced without losing any.
//!
//! The range is made read-only, and a handler of `SIGSEGV` repeats a write that faults until it succeeds. A system
//! call that writes there meanwhile fails with `EFAULT`. The handler is installed only when it is first needed.

use std::{
    ffi::c_void,
    io, mem, ptr,
    sync::atomic::{AtomicPtr, AtomicU64, Ordering},
    thread,
    time::Duration,
};

use rustix::{
    mm::{MprotectFlags, mprotect},
    time::{ClockId, clock_gettime},
};

/// A fault can reach the handler well after the range is writable again, so faults are repeated for this much longer.
const GRACE_SECONDS: u64 = 5;
/// From asm-generic/siginfo.h: the page is mapped, but does not allow the access.
const SEGV_ACCERR: i32 = 2;

/// Until when a refused access is repeated, by `seconds`.
static REPEAT_UNTIL: AtomicU64 = AtomicU64::new(0);
/// The action that the handler replaced. It is never freed.
static REPLACED: AtomicPtr<libc::sigaction> = AtomicPtr::new(ptr::null_mut());

fn seconds() -> u64 {
    clock_gettime(ClockId::Monotonic).tv_sec as u64
}

extern "C" fn on_fault(signal: i32, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `info`, `REPLACED` was set before this handler, and the calls are signal-safe.
    unsafe {
        let code = (*info).si_code;
        if code == SEGV_ACCERR && seconds() < REPEAT_UNTIL.load(Ordering::SeqCst) {
            return thread::sleep(Duration::from_micros(100));
        }
        // The fault is somebody else's. It happens again on return, unless a process sent the signal.
        libc::sigaction(signal, REPLACED.load(Ordering::SeqCst), ptr::null_mut());
        if code <= 0 {
            libc::raise(signal);
        }
    }
}

fn install_handler() {
    let handler = on_fault as *const () as usize;
    // SAFETY: zeros are a valid action, and the calls use only these locals.
    unsafe {
        let (mut current, mut own): (libc::sigaction, libc::sigaction) = mem::zeroed();
        libc::sigaction(libc::SIGSEGV, ptr::null(), &mut current);
        if current.sa_sigaction != handler {
            REPLACED.store(Box::into_raw(current.into()), Ordering::SeqCst);
            (own.sa_sigaction, own.sa_flags) = (handler, libc::SA_SIGINFO | libc::SA_ONSTACK);
            libc::sigaction(libc::SIGSEGV, &own, ptr::null_mut());
        }
    }
}

/// Runs `replace` while nothing can change the range. It must map writable memory there, or fail.
///
/// # Safety
/// The range is whole pages of a writable mapping that the caller owns. Only one thread calls this at a time.
pub(crate) unsafe fn while_held(
    address: *mut u8,
    len: usize,
    replace: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    REPEAT_UNTIL.store(u64::MAX, Ordering::SeqCst);
    install_handler();
    // SAFETY: as the caller promised.
    let protect = |flags| unsafe { mprotect(address.cast(), len, flags) };
    let result = protect(MprotectFlags::READ).map_err(Into::into).and_then(|()| replace());
    if result.is_err() {
        let _ = protect(MprotectFlags::READ | MprotectFlags::WRITE);
    }
    REPEAT_UNTIL.store(seconds() + GRACE_SECONDS, Ordering::SeqCst);
    result
}
