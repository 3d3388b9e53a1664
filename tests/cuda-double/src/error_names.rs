//! The calls that name a result code.

use std::{ffi::c_char, ptr};

use crate::{
    Code, Out, Outcome,
    codes::{INVALID_VALUE, name_of},
    export, ungated,
};

fn describe(code: Code, text: Out<*const c_char>) -> Outcome {
    let name = name_of(code);
    text.set(name.map_or(ptr::null(), |name| name.as_ptr().cast()))?;
    name.map(drop).ok_or(INVALID_VALUE)
}

export! { ungated;
    fn cuGetErrorName(code: u32, name: Out<*const c_char>) {
        describe(code, name)
    }

    fn cuGetErrorString(code: u32, text: Out<*const c_char>) {
        describe(code, text)
    }
}
