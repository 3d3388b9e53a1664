//! GPU memory, and host memory pinned for copies.

use std::ffi::c_void;

use cudarc::driver::sys::{CU_MEMHOSTREGISTER_PORTABLE, CUpointer_attribute};

use crate::{
    Context, Error, Gpu, Result,
    driver::{Driver, cuda},
};

/// An allocation from `cuMemAlloc`, the kind that both CUDA IPC and cuFile accept.
pub struct DeviceMemory {
    range: DeviceRange,
}

impl DeviceMemory {
    /// Allocates uninitialised memory.
    pub fn new(context: &Context, len: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: only fills in the local; `Drop` frees the memory.
        context.run(|driver| unsafe { cuda!(driver, cuMemAlloc_v2(&mut address, len.max(1))) })?;
        Ok(Self { range: DeviceRange { context: context.clone(), address, len: len as u64 } })
    }

    /// Where it is.
    pub fn range(&self) -> &DeviceRange {
        &self.range
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let DeviceRange { context, address, .. } = &self.range;
        // SAFETY: `self` owns the allocation, and whoever used its address kept `self` alive.
        let _ = context.run(|driver| unsafe { cuda!(driver, cuMemFree_v2(*address)) });
    }
}

/// Where some GPU memory is. It keeps the context alive, but not the memory.
#[derive(Clone)]
pub struct DeviceRange {
    /// The context of the GPU that holds it.
    pub context: Context,
    /// Its first byte.
    pub address: u64,
    /// Its length.
    pub len: u64,
}

impl DeviceRange {
    /// Asks the driver which GPU holds memory that someone else allocated.
    pub fn locate(address: u64, len: u64) -> Result<Self> {
        let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
        let ordinal = pointer_attribute(Driver::get()?, attribute, address)
            .map_err(|error| Error::BadRange(format!("address {address:#x} is not GPU memory: {error}")))?;
        Ok(Self { context: Context::new(Gpu::by_ordinal(ordinal)?)?, address, len })
    }
}

/// Reads an attribute that is an integer or a boolean.
pub(crate) fn pointer_attribute(
    driver: &Driver,
    attribute: CUpointer_attribute,
    address: u64,
) -> Result<u32> {
    let mut value = 0u64;
    // SAFETY: the driver only looks the address up, and no attribute is wider than the local.
    unsafe { cuda!(driver, cuPointerGetAttribute((&raw mut value).cast(), attribute, address)) }?;
    Ok(value as u32)
}

/// Keeps host memory page-locked, so that copies to and from it are asynchronous and direct.
pub struct Pinned {
    context: Context,
    address: usize,
}

impl Pinned {
    /// Pins memory for copies in every context.
    ///
    /// # Safety
    /// The memory stays mapped until this is dropped, and no copy uses it by then.
    pub unsafe fn new(context: &Context, start: *mut u8, len: usize) -> Result<Self> {
        // SAFETY: as the caller promised.
        context.run(|driver| unsafe {
            cuda!(driver, cuMemHostRegister_v2(start.cast(), len, CU_MEMHOSTREGISTER_PORTABLE))
        })?;
        Ok(Self { context: context.clone(), address: start as usize })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let start = self.address as *mut c_void;
        // SAFETY: undoes `new`, whose caller keeps the memory mapped until now.
        let _ = self.context.run(|driver| unsafe { cuda!(driver, cuMemHostUnregister(start)) });
    }
}
