//! The buffer protocol, in a module that is built for the stable ABI of Python 3.9.
//!
//! The protocol joined the stable ABI in 3.11, so PyO3 leaves it out of such a build. But 3.9 and 3.10, whose
//! ABIs no longer change, have the same structure, the same functions and the same slot number. So this file
//! declares them. Remove it when the oldest supported Python is 3.11.

use std::{
    ffi::{c_char, c_int, c_void},
    mem::MaybeUninit,
};

use pyo3::{ffi::PyObject, prelude::*};

/// Python's `Py_buffer`.
#[repr(C)]
pub struct View {
    address: *mut c_void,
    owner: *mut PyObject,
    len: isize,
    item_size: isize,
    is_read_only: c_int,
    dimensions: c_int,
    format: *mut c_char,
    shape: *mut isize,
    strides: *mut isize,
    suboffsets: *mut isize,
    internal: *mut c_void,
}

/// `PyBUF_SIMPLE`, which asks for contiguous bytes.
const SIMPLE: c_int = 0;

unsafe extern "C" {
    fn PyObject_GetBuffer(object: *mut PyObject, view: *mut View, flags: c_int) -> c_int;
    fn PyBuffer_Release(view: *mut View);
    fn PyBuffer_FillInfo(
        view: *mut View,
        owner: *mut PyObject,
        address: *mut c_void,
        len: isize,
        is_read_only: c_int,
        flags: c_int,
    ) -> c_int;
}

/// The address of the bytes of a contiguous object that has the buffer protocol.
#[pyfunction]
pub fn address_of(view: &Bound<'_, PyAny>) -> PyResult<u64> {
    let mut filled = MaybeUninit::<View>::uninit();
    // SAFETY: the object is live. Python fills in the structure if it returns 0, and it is then released once.
    unsafe {
        if PyObject_GetBuffer(view.as_ptr(), filled.as_mut_ptr(), SIMPLE) != 0 {
            return Err(PyErr::fetch(view.py()));
        }
        let address = filled.assume_init_ref().address as u64;
        PyBuffer_Release(filled.as_mut_ptr());
        Ok(address)
    }
}

/// Fills in a writable view of bytes. The view keeps `owner` alive.
///
/// # Safety
///
/// `view` and `flags` are the arguments of `__getbuffer__`, and `owner` keeps the bytes allocated.
pub unsafe fn fill(
    view: *mut View,
    flags: c_int,
    owner: &Bound<'_, PyAny>,
    (address, len): (u64, usize),
) -> PyResult<()> {
    // SAFETY: Python owns the structure, and the caller vouches for the bytes.
    match unsafe { PyBuffer_FillInfo(view, owner.as_ptr(), address as _, len as isize, 0, flags) } {
        0 => Ok(()),
        _ => Err(PyErr::fetch(owner.py())),
    }
}

/// Makes the C function for a slot from a method. PyO3's own macro does that for every other slot.
macro_rules! slot_function {
    (getbufferproc, $method:path) => {{
        unsafe extern "C" fn get_buffer(
            this: *mut pyo3::ffi::PyObject,
            view: *mut $crate::buffer_protocol::View,
            flags: std::ffi::c_int,
        ) -> std::ffi::c_int {
            // SAFETY: Python holds the GIL while it calls a slot.
            let py = unsafe { pyo3::Python::assume_attached() };
            // SAFETY: these are the slot's own arguments, which Python keeps alive for the call.
            unsafe { $method(py, this, view, flags) }.unwrap_or_else(|error| {
                error.restore(py);
                -1
            })
        }
        get_buffer
    }};
    ($($other:tt)*) => { pyo3::impl_::trampoline::get_trampoline_function!($($other)*) };
}

/// PyO3 with the three names that its code for `__getbuffer__` needs. Name it in `#[pyo3(crate = "...")]`.
pub mod extended_pyo3 {
    pub use pyo3::*;

    pub mod ffi {
        use std::ffi::c_int;

        pub use pyo3::ffi::*;

        pub use crate::buffer_protocol::View as Py_buffer;

        #[expect(non_camel_case_types)]
        pub type getbufferproc = unsafe extern "C" fn(*mut PyObject, *mut Py_buffer, c_int) -> c_int;
    }

    pub mod impl_ {
        pub use pyo3::impl_::*;

        pub mod trampoline {
            pub(crate) use slot_function as get_trampoline_function;
        }
    }
}
