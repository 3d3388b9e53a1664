//! The opaque handles. The caller owns each from the call that returns it until the call that frees it.

use std::{ffi::c_int, ptr};

use gpuferry_os::fork::Generation;

use crate::error::{Error, Result, guard, invalid};

pub struct Handle<T> {
    value: T,
    generation: Generation,
}

/// Runs the body of a function that returns a handle in `*out`, which is NULL after a failure.
///
/// # Safety
/// `out` is NULL or writable.
pub unsafe fn create<T: Send + Sync>(
    name: &str,
    out: *mut *mut Handle<T>,
    body: impl FnOnce() -> Result<T>,
) -> c_int {
    guard(|| {
        if out.is_null() {
            return Err(invalid!("{name} is NULL; pass the address of the variable that is to receive it"));
        }
        // SAFETY: as the caller promised.
        unsafe { out.write(ptr::null_mut()) };
        let handle = Box::new(Handle { value: body()?, generation: Generation::current() });
        // SAFETY: as the caller promised.
        unsafe { out.write(Box::into_raw(handle)) };
        Ok(0)
    })
}

/// # Safety
/// `handle` is NULL, or came from [`create`] and is not freed while the result is in use.
pub unsafe fn borrow<'a, T>(name: &str, handle: *const Handle<T>) -> Result<&'a T> {
    // SAFETY: as the caller promised.
    let Some(handle) = (unsafe { handle.as_ref() }) else {
        return Err(invalid!("{name} is NULL; check that the call that made it succeeded"));
    };
    if handle.generation.is_inherited() {
        let remedy = "connect again after a fork, and make new handles";
        return Err(Error::new(libc::ENOTCONN, format!("{name} belongs to the parent process; {remedy}")));
    }
    Ok(&handle.value)
}

/// Frees a handle and returns its value. A forked child leaks the parent's handles instead, since their locks
/// may be held by threads that the child does not have.
///
/// # Safety
/// `handle` is NULL, or came from [`create`] and is not used again.
pub unsafe fn take<T>(name: &str, handle: *mut Handle<T>) -> Result<T> {
    // SAFETY: as the caller promised, and `borrow` refuses NULL.
    unsafe {
        borrow(name, handle)?;
        Ok(Box::from_raw(handle).value)
    }
}

/// Runs the body of a function that frees a handle and cannot fail. It leaves the thread's message as it is, so
/// that a caller can clean up before it reports an error.
///
/// # Safety
/// The same as for [`take`].
pub unsafe fn free<T>(handle: *mut Handle<T>, body: impl FnOnce(T)) {
    guard(|| {
        // SAFETY: as the caller promised.
        if let Ok(value) = unsafe { take("the handle", handle) } {
            body(value);
        }
        Ok(0)
    });
}
