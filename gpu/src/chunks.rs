//! Sharing memory that is mapped in chunks, such as PyTorch's expandable segments. Each chunk travels
//! as a descriptor, and the importer maps them side by side.

use std::{
    ffi::c_void,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

use cudarc::driver::sys::{
    CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationHandleType, CUmemLocation, CUmemLocationType,
};

use crate::allocation::{check_inside, mapping_around};
use crate::driver::{Driver, cuda};
use crate::{Context, DeviceRange, Error, Result};

const DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// One mapped chunk of this process. It keeps the physical memory, but not the mapping.
pub struct Chunk {
    context: Context,
    handle: u64,
    /// Where it was mapped when it was looked up.
    pub address: u64,
    /// Its length.
    pub size: u64,
}

fn retain(driver: &Driver, address: u64) -> Result<u64> {
    let mut handle = 0;
    // SAFETY: only looks the address up and fills in the local. The caller releases the handle.
    unsafe { cuda!(driver, cuMemRetainAllocationHandle(&mut handle, address as *mut c_void)) }?;
    Ok(handle)
}

impl Chunk {
    /// The chunks that a range touches, in order.
    pub fn all_in(range: &DeviceRange) -> Result<Vec<Self>> {
        range.context.run(|driver| {
            let (mut chunks, mut next) = (Vec::new(), range.address);
            while chunks.is_empty() || next - range.address < range.len {
                let (address, size) = mapping_around(driver, next)?;
                chunks.push(Self {
                    context: range.context.clone(),
                    handle: retain(driver, next)?,
                    address,
                    size,
                });
                next = address + size;
            }
            Ok(chunks)
        })
    }

    /// A new descriptor by which another process can import it.
    pub fn export(&self) -> Result<OwnedFd> {
        let mut descriptor: i32 = -1;
        let place = (&raw mut descriptor).cast();
        // SAFETY: the driver puts a new descriptor in the local, and the caller becomes its only owner.
        self.context.run(|driver| unsafe {
            cuda!(driver, cuMemExportToShareableHandle(place, self.handle, DESCRIPTOR, 0))?;
            Ok(OwnedFd::from_raw_fd(descriptor))
        })
    }

    /// Whether this chunk is still mapped at its address. The driver cannot reuse a handle that is retained.
    pub fn is_still_mapped(&self) -> bool {
        let compare = |driver: &Driver| {
            let current = retain(driver, self.address)?;
            // SAFETY: releases the reference that was just taken.
            unsafe { cuda!(driver, cuMemRelease(current)) }.map(|()| current == self.handle)
        };
        self.context.run(compare).unwrap_or(false)
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        // SAFETY: `self` owns one reference to the handle.
        let _ = self.context.run(|driver| unsafe { cuda!(driver, cuMemRelease(self.handle)) });
    }
}

/// Another process's chunks, mapped side by side. They stay allocated while this lives.
pub struct ImportedChunks {
    range: DeviceRange,
    base: u64,
    reserved: u64,
    /// The sizes of the chunks that have been mapped, from the base on.
    mapped: Vec<u64>,
}

impl ImportedChunks {
    /// Maps chunks, each given as its descriptor and size, for a range that starts at `offset` in the
    /// first. The driver refuses to map more than a chunk holds.
    pub fn new(context: &Context, chunks: &[(BorrowedFd<'_>, u64)], offset: u64, len: u64) -> Result<Self> {
        let reserved =
            chunks.iter().try_fold(0u64, |sum, &(_, size)| sum.checked_add(size).filter(|_| size > 0));
        let reserved = reserved.ok_or_else(|| {
            Error::BadRange("a chunk's size is zero or too large; give the driver's".into())
        })?;
        check_inside(offset, len, reserved)?;
        context.run(|driver| {
            let mut base = 0;
            // SAFETY: only fills in the local; `Drop` frees the addresses.
            unsafe { cuda!(driver, cuMemAddressReserve(&mut base, reserved as usize, 0, 0, 0)) }?;
            let range = DeviceRange { context: context.clone(), address: base + offset, len };
            let mut import = Self { range, base, reserved, mapped: Vec::new() };
            chunks.iter().try_for_each(|&(descriptor, size)| import.map_next(driver, descriptor, size))?;
            let location = CUmemLocation {
                type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
                id: context.gpu().device,
            };
            let access =
                CUmemAccessDesc { location, flags: CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
            // SAFETY: `import` owns the mapped addresses, and the description is a local.
            unsafe { cuda!(driver, cuMemSetAccess(base, reserved as usize, &access, 1)) }?;
            Ok(import)
        })
    }

    fn map_next(&mut self, driver: &Driver, descriptor: BorrowedFd<'_>, size: u64) -> Result<()> {
        let (address, mut handle) = (self.base + self.mapped.iter().sum::<u64>(), 0);
        let descriptor = descriptor.as_raw_fd() as usize as *mut c_void;
        // SAFETY: the addresses are reserved and unused. The mapping keeps the memory without the handle.
        unsafe {
            cuda!(driver, cuMemImportFromShareableHandle(&mut handle, descriptor, DESCRIPTOR))?;
            let mapped = cuda!(driver, cuMemMap(address, size as usize, 0, handle, 0));
            let _ = cuda!(driver, cuMemRelease(handle));
            mapped?;
        }
        self.mapped.push(size);
        Ok(())
    }

    /// Where the range is in this process.
    pub fn range(&self) -> &DeviceRange {
        &self.range
    }
}

impl Drop for ImportedChunks {
    fn drop(&mut self) {
        // SAFETY: `self` owns the mappings and their addresses, and copies keep it alive until they end.
        let _ = self.range.context.run(|driver| unsafe {
            let mut address = self.base;
            for &size in &self.mapped {
                let _ = cuda!(driver, cuMemUnmap(address, size as usize));
                address += size;
            }
            cuda!(driver, cuMemAddressFree(self.base, self.reserved as usize))
        });
    }
}
