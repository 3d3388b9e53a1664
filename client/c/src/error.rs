//! The one error convention: a negative errno, and a message that the calling thread can fetch.

use std::{
    cell::Cell,
    ffi::{c_char, c_int},
    fmt,
    panic::{AssertUnwindSafe, catch_unwind},
};

pub type Result<T> = std::result::Result<T, Error>;

pub struct Error {
    errno: c_int,
    message: String,
}

/// An `EINVAL` from a format string.
macro_rules! invalid {
    ($($message:tt)*) => {
        $crate::error::Error::new(libc::EINVAL, format!($($message)*))
    };
}
pub(crate) use invalid;

impl Error {
    pub fn new(errno: c_int, message: impl Into<String>) -> Self {
        // No failure may look like a success or a timeout, whatever number a daemon sends.
        Self { errno: if errno > 0 { errno } else { libc::EIO }, message: message.into() }
    }

    /// Names the element of an array that the error is about.
    pub fn at(self, element: impl fmt::Display, index: usize) -> Self {
        Self { message: format!("{element} {index}: {}", self.message), ..self }
    }
}

impl From<gpuferry_client::Error> for Error {
    fn from(error: gpuferry_client::Error) -> Self {
        Self::new(error.errno(), error.to_string())
    }
}

const MESSAGE_BYTES: usize = 4096;

thread_local! {
    /// An array has no destructor, so it still works in C++ destructors that run while the thread exits.
    static MESSAGE: Cell<[u8; MESSAGE_BYTES]> = const { Cell::new([0; MESSAGE_BYTES]) };
}

/// Runs the body of an exported function. An error or a panic becomes a negative errno and a message.
pub fn guard(body: impl FnOnce() -> Result<c_int>) -> c_int {
    let result = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let cause = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        Err(Error::new(libc::EIO, format!("gpuferry failed internally ({cause}); please report this bug")))
    });
    result.unwrap_or_else(report)
}

#[cold]
fn report(Error { errno, message }: Error) -> c_int {
    let (mut bytes, len) = ([0; MESSAGE_BYTES], message.floor_char_boundary(MESSAGE_BYTES - 1));
    bytes[..len].copy_from_slice(&message.as_bytes()[..len]);
    MESSAGE.set(bytes);
    -errno
}

#[unsafe(no_mangle)]
pub extern "C" fn gpuferry_last_error() -> *const c_char {
    MESSAGE.with(|message| message.as_ptr().cast_const().cast())
}
