//! A strict double of `libcuda.so.1`, `libcufile.so.0` and `libnvidia-ml.so.1`, in one library that
//! `with-gpus` links under all three names. README.md lists its rules and settings.
//!
//! Every exported function is `unsafe` on the terms of the NVIDIA call of the same name: the pointers
//! that a caller passes must be valid as that call's documentation demands.
#![allow(non_snake_case, clippy::missing_safety_doc)]

mod addresses;
mod backing;
mod capture;
mod chunk;
mod clock;
mod codes;
mod context;
mod copy;
mod cufile;
mod device;
mod event;
mod ipc;
mod ipc_socket;
mod log;
mod memory;
mod nvml;
mod pin;
mod pointer;
mod settings;
mod stream;
mod timeline;
mod transfer;
mod vmm;

use std::time::Instant;

use codes::INVALID_VALUE;

/// A `CUresult`, or a cuFile or NVML code.
type Code = u32;
type Outcome<T = ()> = Result<T, Code>;

fn require(condition: bool, code: Code) -> Outcome {
    if condition { Ok(()) } else { Err(code) }
}

/// Ends the process for something that real hardware would answer with corruption or a hang.
fn violation(what: &str) -> ! {
    eprintln!("cuda-double: violation: {what}");
    std::process::abort()
}

/// An array that a call is given.
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T> In<T> {
    /// No call takes an empty array.
    fn slice(&self, count: usize) -> Outcome<&[T]> {
        require(!self.0.is_null() && count > 0, INVALID_VALUE)?;
        // SAFETY: an `In` only ever comes from a C caller, who gives its length and keeps it for the call.
        Ok(unsafe { std::slice::from_raw_parts(self.0, count) })
    }
}

/// Where a call puts a result.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    const NOWHERE: Self = Self(std::ptr::null_mut());

    fn set(&self, value: T) -> Outcome {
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
    fn cast<T>(&self) -> Out<T> {
        Out(self.0.cast())
    }

    fn set_text(&self, text: &str, capacity: usize) -> Outcome {
        let bytes = text.bytes().take(capacity.checked_sub(1).ok_or(INVALID_VALUE)?).chain([0]);
        bytes.enumerate().try_for_each(|(index, byte)| Self(self.0.wrapping_add(index)).set(byte))
    }
}

/// Logs a call to the driver, and spends the host's time on it.
fn charge(name: &str) {
    if name.starts_with("cu") {
        let end = Instant::now() + settings::SETTINGS.call_delay;
        log::log_call(name);
        clock::wait_until(end);
    }
}

/// Exports calls that return a code, each after its cost, one or two gates, and its injected faults.
macro_rules! export {
    ($first:path, $second:path; $(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> $crate::Code {
            $crate::charge(stringify!($name));
            let call = || -> $crate::Outcome {
                $first()?;
                $second()?;
                $crate::settings::injected_fault(stringify!($name))?;
                $body
            };
            call().err().unwrap_or(0)
        }
    )*};
    ($gate:path; $($calls:tt)*) => {
        $crate::export! { $gate, $crate::ungated; $($calls)* }
    };
}
use export;

fn ungated() -> Outcome {
    Ok(())
}
