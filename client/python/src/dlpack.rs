//! DLPack capsules, in the layout of its versions 0.x and 1.x.

use std::{
    ffi::{CStr, c_void},
    ptr, slice,
};

use pyo3::{exceptions::PyTypeError, ffi, prelude::*};

use crate::{buffer::Buffer, inbox::Owners};

const PLAIN: &CStr = c"dltensor";
const VERSIONED: &CStr = c"dltensor_versioned";
const READ_ONLY: u64 = 1;

#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Plain {
    tensor: Tensor,
    context: *mut Context,
    deleter: unsafe extern "C" fn(*mut Self),
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut Context,
    deleter: unsafe extern "C" fn(*mut Self),
    flags: u64,
    tensor: Tensor,
}

/// What an exported tensor points into, and what keeps its memory.
struct Context {
    shape_and_stride: [i64; 2],
    _owner: Owners,
}

pub fn device(gpu: Option<u32>) -> (i32, i32) {
    gpu.map_or((1, 0), |ordinal| (2, ordinal as i32))
}

unsafe extern "C" fn delete_plain(tensor: *mut Plain) {
    // SAFETY: `export` leaked both boxes, and DLPack calls this once.
    drop(unsafe { Box::from_raw(Box::from_raw(tensor).context) });
}

unsafe extern "C" fn delete_versioned(tensor: *mut Versioned) {
    // SAFETY: `export` leaked both boxes, and DLPack calls this once.
    drop(unsafe { Box::from_raw(Box::from_raw(tensor).context) });
}

/// The pointer in a capsule of this name. A consumer renames a capsule when it takes the tensor over.
fn contents<T>(capsule: *mut ffi::PyObject, name: &CStr) -> Option<*mut T> {
    // SAFETY: callers hold the GIL and a live object, and the second call follows a successful check.
    unsafe {
        (ffi::PyCapsule_IsValid(capsule, name.as_ptr()) == 1)
            .then(|| ffi::PyCapsule_GetPointer(capsule, name.as_ptr()).cast())
    }
}

unsafe extern "C" fn delete_unused(capsule: *mut ffi::PyObject) {
    // SAFETY: under its first name, the capsule still owns the tensor that `export` made.
    unsafe {
        contents(capsule, PLAIN).into_iter().for_each(|tensor| delete_plain(tensor));
        contents(capsule, VERSIONED).into_iter().for_each(|tensor| delete_versioned(tensor));
    }
}

/// A buffer as one dimension of unsigned bytes.
pub fn export<'py>(
    py: Python<'py>,
    buffer: &Buffer,
    owner: Owners,
    versioned: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let context = Box::leak(Box::new(Context { shape_and_stride: [buffer.nbytes as i64, 1], _owner: owner }));
    let tensor = Tensor {
        data: buffer.address as _,
        device: device(buffer.allocation.gpu).into(),
        dimensions: 1,
        code: 1,
        bits: 8,
        lanes: 1,
        shape: &context.shape_and_stride[0],
        strides: &context.shape_and_stride[1],
        byte_offset: 0,
    };
    let (pointer, name): (*mut c_void, _) = match versioned {
        true => (
            Box::into_raw(Box::new(Versioned {
                version: [1, 0],
                context,
                deleter: delete_versioned,
                flags: 0,
                tensor,
            }))
            .cast(),
            VERSIONED,
        ),
        false => (Box::into_raw(Box::new(Plain { tensor, context, deleter: delete_plain })).cast(), PLAIN),
    };
    // SAFETY: the name is static, and the capsule or its consumer frees the boxes.
    unsafe {
        Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(pointer, name.as_ptr(), Some(delete_unused)))
    }
}

/// Address, device type, bits in an element, shape, strides in elements, and whether it is read-only.
type Description = (u64, i32, u32, Vec<i64>, Option<Vec<i64>>, bool);

/// Looks into a capsule without taking it over, so it goes on owning the memory.
#[pyfunction]
pub fn describe_capsule(capsule: &Bound<'_, PyAny>) -> PyResult<Description> {
    // SAFETY: a capsule of either name holds that structure, whose lists have `dimensions` entries,
    // for as long as it lives. Every version starts with its number.
    unsafe {
        let versioned =
            contents::<Versioned>(capsule.as_ptr(), VERSIONED).filter(|&it| ptr::read(it.cast::<u32>()) == 1);
        let (tensor, flags) = match (versioned, contents::<Plain>(capsule.as_ptr(), PLAIN)) {
            (Some(managed), _) => (&(*managed).tensor, (*managed).flags),
            (_, Some(managed)) => (&(*managed).tensor, 0),
            _ => return Err(PyTypeError::new_err("__dlpack__ returned no unused capsule of DLPack 0 or 1")),
        };
        let list = |start: *const i64| {
            (!start.is_null())
                .then(|| slice::from_raw_parts(start, tensor.dimensions.max(0) as usize).to_vec())
        };
        let (address, bits) =
            (tensor.data as u64 + tensor.byte_offset, u32::from(tensor.bits) * u32::from(tensor.lanes));
        Ok((
            address,
            tensor.device[0],
            bits,
            list(tensor.shape).unwrap_or_default(),
            list(tensor.strides),
            flags & READ_ONLY != 0,
        ))
    }
}
