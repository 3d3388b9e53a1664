//! What the driver knows of the allocation that holds an address.

use std::ffi::c_void;

use cudarc::driver::sys::{CUmemAllocationHandleType, CUpointer_attribute};

use crate::driver::{Driver, cuda};
use crate::memory::SHARING_UNIT;
use crate::{Context, DeviceRange, Error, Gpu, Result};

/// How another process can import an allocation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Sharing {
    /// By one CUDA IPC handle, as memory from `cuMemAlloc`.
    Handle,
    /// By a descriptor for each mapped chunk, as PyTorch's expandable segments.
    Descriptors,
}

/// One allocation of the driver's, which is a whole segment of PyTorch's. It keeps the context alive,
/// but not the memory.
#[derive(Clone)]
pub struct Allocation {
    /// The context of the GPU that holds it.
    pub context: Context,
    /// A number that no other allocation of this process ever has. It may stay the same when a chunk
    /// is mapped anew.
    pub id: u64,
    /// Its first byte. For memory that is mapped in chunks, this may be that of the reserved addresses.
    pub base: u64,
    /// Its length.
    pub size: u64,
    /// `None` for pooled and managed memory, and for chunks that have only fabric handles.
    pub sharing: Option<Sharing>,
}

impl Allocation {
    /// Looks an address up, in one call that needs no context and cannot disturb a graph capture.
    pub fn at(address: u64) -> Result<Self> {
        use CUpointer_attribute::*;
        const ON_DEVICE: u64 = 2;
        let mut attributes = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_BUFFER_ID,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
            CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
        ];
        let (driver, mut values) = (Driver::get()?, [0u64; 7]);
        let mut places = values.each_mut().map(|value| std::ptr::from_mut(value).cast::<c_void>());
        let unknown = |why: &str| Error::BadRange(format!("address {address:#x} is not GPU memory: {why}"));
        // SAFETY: the driver only looks the address up, and no attribute is wider than its local.
        unsafe {
            cuda!(driver, cuPointerGetAttributes(7, attributes.as_mut_ptr(), places.as_mut_ptr(), address))
        }
        .map_err(|error| unknown(&error.to_string()))?;
        let [memory_type, ordinal, id, base, size, has_handle, handle_types] = values;
        if memory_type == 0 {
            return Err(unknown("it was never allocated, or has been freed"));
        }
        let descriptor = u64::from(CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR.0);
        let sharing = match memory_type {
            ON_DEVICE if has_handle != 0 => Some(Sharing::Handle),
            ON_DEVICE if handle_types & descriptor != 0 => Some(Sharing::Descriptors),
            _ => None,
        };
        Ok(Self { context: Context::new(Gpu::by_ordinal(ordinal as u32)?)?, id, base, size, sharing })
    }

    /// A range of this allocation. The bounds are not checked.
    pub fn range(&self, address: u64, len: u64) -> DeviceRange {
        DeviceRange { context: self.context.clone(), address, len }
    }

    /// Whether importing it could expose other allocations. The driver carves allocations from
    /// blocks of 2 MiB, and an IPC handle exposes whole blocks.
    pub fn may_expose_neighbours(&self) -> bool {
        self.sharing == Some(Sharing::Handle) && !self.size.is_multiple_of(SHARING_UNIT)
    }

    /// Refuses a range that starts in an allocation from `cuMemAlloc` and ends outside it.
    pub fn check_holds(&self, address: u64, len: u64) -> Result<()> {
        match self.sharing {
            Some(Sharing::Handle) => check_inside(address.wrapping_sub(self.base), len, self.size),
            _ => Ok(()),
        }
    }
}

impl DeviceRange {
    /// Asks the driver which GPU holds memory that someone else allocated.
    pub fn locate(address: u64, len: u64) -> Result<Self> {
        Ok(Allocation::at(address)?.range(address, len))
    }

    /// The base and size of the allocation, or of the one mapped chunk, that holds all of this range.
    pub fn allocation(&self) -> Option<(u64, u64)> {
        let (base, size) = self.context.run(|driver| mapping_around(driver, self.address)).ok()?;
        check_inside(self.address - base, self.len, size).ok().map(|()| (base, size))
    }
}

/// The base and size of an allocation, or of one chunk of memory that is mapped in chunks.
pub(crate) fn mapping_around(driver: &Driver, address: u64) -> Result<(u64, u64)> {
    let (mut base, mut size) = (0, 0);
    // SAFETY: only fills in the locals.
    unsafe { cuda!(driver, cuMemGetAddressRange_v2(&mut base, &mut size, address)) }?;
    Ok((base, size as u64))
}

pub(crate) fn check_inside(offset: u64, len: u64, size: u64) -> Result<()> {
    if offset.checked_add(len).is_none_or(|end| end > size) {
        return Err(Error::BadRange(format!(
            "{len} bytes at offset {offset} lie outside the GPU allocation of {size} bytes; check the length"
        )));
    }
    Ok(())
}
