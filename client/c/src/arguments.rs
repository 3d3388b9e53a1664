//! Reading the caller's strings, arrays and structs, and writing its structs. All of that memory is the
//! caller's, and is used only during the call.

use std::{
    ffi::{CStr, OsStr, c_char},
    os::unix::ffi::OsStrExt,
    ptr, slice,
};

use crate::error::{Error, Result, invalid};

/// No version of any struct will be larger, so a larger size is taken for memory that was not initialised.
const MAX_STRUCT_BYTES: usize = 4096;

/// A struct of `gpuferry.h` that can gain fields at its end.
///
/// # Safety
/// It is `repr(C)` with no padding, starts with its size as a `usize`, and is valid with any bytes.
pub unsafe trait Versioned: Default {
    const NAME: &str;
}

/// # Safety
/// `text` is NULL or a C string that outlives the result.
pub unsafe fn string<'a>(text: *const c_char) -> Option<&'a OsStr> {
    // SAFETY: as the caller promised.
    (!text.is_null()).then(|| OsStr::from_bytes(unsafe { CStr::from_ptr(text) }.to_bytes()))
}

/// Refuses an array that cannot exist.
pub fn check_array<T>(name: &str, start: *const T, count: usize, stride: usize) -> Result<()> {
    if count > 0 && start.is_null() {
        return Err(invalid!("{name} is NULL, but its count is {count}; point it at an array"));
    }
    if count.checked_mul(stride).is_none_or(|bytes| bytes > isize::MAX as usize) {
        return Err(invalid!("{name} cannot have {count} elements; check the count"));
    }
    Ok(())
}

/// The size that the caller's version of a struct has.
///
/// # Safety
/// `theirs` points to at least the struct's first field.
pub unsafe fn size<T: Versioned>(theirs: *const T) -> Result<usize> {
    // SAFETY: as the caller promised.
    let size = unsafe { theirs.cast::<usize>().read_unaligned() };
    if size == 0 || size > MAX_STRUCT_BYTES || !size.is_multiple_of(align_of::<T>()) {
        return Err(invalid!("struct_size is {size}; set it to sizeof({})", T::NAME));
    }
    Ok(size)
}

/// Copies the caller's struct. Fields that an older one lacks are zero, as are all fields for NULL. A newer
/// one is refused if it sets a field that this library would ignore.
///
/// # Safety
/// `theirs` is NULL or points to as many bytes as its first field says.
pub unsafe fn read<T: Versioned>(theirs: *const T) -> Result<T> {
    let mut ours = T::default();
    if theirs.is_null() {
        return Ok(ours);
    }
    // SAFETY: as the caller promised.
    let bytes = unsafe { slice::from_raw_parts(theirs.cast::<u8>(), size(theirs)?) };
    let (known, unknown) = bytes.split_at(bytes.len().min(size_of::<T>()));
    if unknown.iter().any(|&byte| byte != 0) {
        let (name, version) = (T::NAME, env!("CARGO_PKG_VERSION"));
        let cause = format!("the {name} sets a field that libgpuferry {version} does not have");
        return Err(Error::new(libc::E2BIG, format!("{cause}; upgrade the library, or leave that field 0")));
    }
    // SAFETY: `known` is no longer than the local, which is valid with any bytes.
    unsafe { ptr::copy_nonoverlapping(known.as_ptr(), (&raw mut ours).cast(), known.len()) };
    Ok(ours)
}

/// Fills the caller's struct, apart from its size. Fields that only a newer one has become zero.
///
/// # Safety
/// `theirs` points to `size` writable bytes, and [`size`] returned that number.
pub unsafe fn write<T: Versioned>(theirs: *mut T, size: usize, ours: &T) {
    let (first, known) = (size_of::<usize>(), size.min(size_of::<T>()));
    let (to, from) = (theirs.cast::<u8>(), ptr::from_ref(ours).cast::<u8>());
    // SAFETY: `first <= known <= size`, and `ours` has at least `known` bytes.
    unsafe {
        ptr::copy_nonoverlapping(from.add(first), to.add(first), known - first);
        to.add(known).write_bytes(0, size - known);
    }
}
