//! The arguments and results of calls from C.

use crate::codes::{Code, INVALID_VALUE};

pub type Outcome<T = ()> = Result<T, Code>;

pub fn require(condition: bool, code: Code) -> Outcome {
    if condition { Ok(()) } else { Err(code) }
}

/// Ends the process for something that real hardware would answer with corruption or a hang.
pub fn violation(what: &str) -> ! {
    eprintln!("cuda-double: violation: {what}");
    std::process::abort()
}

/// An array that a call is given.
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T> In<T> {
    /// No call takes an empty array.
    pub fn slice(&self, count: usize) -> Outcome<&[T]> {
        require(!self.0.is_null() && count > 0, INVALID_VALUE)?;
        // SAFETY: an `In` only ever comes from a C caller, who gives its length and keeps it for the call.
        Ok(unsafe { std::slice::from_raw_parts(self.0, count) })
    }
}

/// Where a call puts a result.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub const NOWHERE: Self = Self(std::ptr::null_mut());

    pub fn set(&self, value: T) -> Outcome {
        if self.0.is_null() {
            return Err(INVALID_VALUE);
        }
        // SAFETY: an `Out` only ever comes from a C caller, who owns the place for the whole call.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }
}

impl Out<u8> {
    /// For a `void *`, whose real type another argument gives.
    pub fn cast<T>(&self) -> Out<T> {
        Out(self.0.cast())
    }

    pub fn set_text(&self, text: &str, capacity: usize) -> Outcome {
        let bytes = text.bytes().take(capacity.checked_sub(1).ok_or(INVALID_VALUE)?).chain([0]);
        bytes.enumerate().try_for_each(|(index, byte)| Self(self.0.wrapping_add(index)).set(byte))
    }
}
