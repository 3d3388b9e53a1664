//! A strict double of `libcuda.so.1`, `libcufile.so.0` and `libnvidia-ml.so.1`, in one library that
//! `with-gpus` links under all three names. README.md lists its rules and settings.
//!
//! Every exported function is `unsafe` on the terms of the NVIDIA call of the same name: the pointers
//! that a caller passes must be valid as that call's documentation demands.
#![allow(non_snake_case, clippy::missing_safety_doc)]

mod context;
mod copy;
mod cufile;
mod device;
mod memory;
mod nvml;
mod settings;
mod stream;

/// A `CUresult`, or a cuFile or NVML code.
type Code = u32;
type Outcome<T = ()> = Result<T, Code>;

const INVALID_VALUE: Code = 1;
const OUT_OF_MEMORY: Code = 2;
const NOT_INITIALIZED: Code = 3;
const NO_DEVICE: Code = 100;
const INVALID_DEVICE: Code = 101;
const INVALID_CONTEXT: Code = 201;
const INVALID_HANDLE: Code = 400;
const NOT_FOUND: Code = 500;
const NOT_READY: Code = 600;
const CONTEXT_IS_DESTROYED: Code = 709;
const ALREADY_REGISTERED: Code = 712;
const NOT_REGISTERED: Code = 713;

/// Ends the process for something that real hardware would answer with corruption or a hang.
fn violation(what: &str) -> ! {
    eprintln!("cuda-double: violation: {what}");
    std::process::abort()
}

/// Where a call puts a result.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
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
    fn set_text(&self, text: &str, capacity: usize) -> Outcome {
        let bytes = text.bytes().take(capacity.checked_sub(1).ok_or(INVALID_VALUE)?).chain([0]);
        bytes.enumerate().try_for_each(|(index, byte)| Self(self.0.wrapping_add(index)).set(byte))
    }
}

/// Exports calls that return a code, each after its injected faults and the given gate.
macro_rules! export {
    ($gate:path; $(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> $crate::Code {
            let call = || -> $crate::Outcome {
                $gate()?;
                $crate::settings::injected_fault(stringify!($name))?;
                $body
            };
            call().err().unwrap_or(0)
        }
    )*};
}
use export;

fn ungated() -> Outcome {
    Ok(())
}
