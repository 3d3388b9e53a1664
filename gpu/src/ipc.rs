//! Sharing GPU memory between processes.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    ffi::c_char,
};

use cudarc::driver::sys::{CUipcMem_flags, CUipcMemHandle, CUpointer_attribute};
use parking_lot::Mutex;

use crate::{
    Context, DeviceRange, Error, Result,
    driver::{Driver, cuda},
    memory::pointer_attribute,
};

/// Names a whole allocation to another process. An address that is used again gets a new handle.
pub type IpcHandle = [u8; 64];

/// What another process needs to reach a range.
#[derive(Debug, Clone, Copy)]
pub struct Export {
    /// The allocation.
    pub handle: IpcHandle,
    /// Where the range starts in it.
    pub offset: u64,
}

impl DeviceRange {
    /// The base and size of the allocation that holds all of this range. Memory that was mapped in
    /// pieces may have none.
    pub fn allocation(&self) -> Option<(u64, u64)> {
        let (base, size) = self.context.run(|driver| allocation_around(driver, self.address)).ok()?;
        check_inside(self.address - base, self.len, size).ok().map(|()| (base, size))
    }

    /// Exports the allocation around this range. It must not be freed while it is imported.
    pub fn export(&self) -> Result<Export> {
        self.context.run(|driver| {
            let capable = CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE;
            if pointer_attribute(driver, capable, self.address)? == 0 {
                return Err(Error::NotExportable);
            }
            let (base, size) = allocation_around(driver, self.address)?;
            let offset = self.address - base;
            check_inside(offset, self.len, size)?;
            let mut handle = CUipcMemHandle { reserved: [0; 64] };
            // SAFETY: only fills in the local.
            unsafe { cuda!(driver, cuIpcGetMemHandle(&mut handle, base)) }?;
            Ok(Export { handle: handle.reserved.map(|byte| byte.to_ne_bytes()[0]), offset })
        })
    }
}

fn allocation_around(driver: &Driver, address: u64) -> Result<(u64, u64)> {
    let (mut base, mut size) = (0, 0);
    // SAFETY: only fills in the locals.
    unsafe { cuda!(driver, cuMemGetAddressRange_v2(&mut base, &mut size, address)) }?;
    Ok((base, size as u64))
}

fn check_inside(offset: u64, len: u64, size: u64) -> Result<()> {
    if offset.checked_add(len).is_none_or(|end| end > size) {
        return Err(Error::BadRange(format!(
            "{len} bytes at offset {offset} lie outside the GPU allocation of {size} bytes; check the length"
        )));
    }
    Ok(())
}

struct Opened {
    address: u64,
    size: u64,
    users: usize,
}

/// Open handles by GPU. They are counted here because one close has been seen to unmap the memory for
/// every opener in a process. The lock also keeps a close from racing the next open of the same handle.
static OPENED: Mutex<BTreeMap<(i32, IpcHandle), Opened>> = Mutex::new(BTreeMap::new());

/// A range of another process's allocation. While it lives, the allocation outlasts even its owner.
pub struct Import {
    range: DeviceRange,
    handle: IpcHandle,
}

impl Import {
    /// Maps the allocation unless it is mapped, and checks the range against its true size.
    pub fn new(context: &Context, export: Export, len: u64) -> Result<Self> {
        let (address, size) = match OPENED.lock().entry((context.gpu().device, export.handle)) {
            Entry::Occupied(mut entry) => {
                entry.get_mut().users += 1;
                (entry.get().address, entry.get().size)
            }
            Entry::Vacant(entry) => {
                let opened = entry.insert(context.run(|driver| open(driver, export.handle))?);
                (opened.address, opened.size)
            }
        };
        let range =
            DeviceRange { context: context.clone(), address: address.wrapping_add(export.offset), len };
        let import = Self { range, handle: export.handle };
        check_inside(export.offset, len, size)?;
        Ok(import)
    }

    /// Where the range is in this process.
    pub fn range(&self) -> &DeviceRange {
        &self.range
    }
}

fn open(driver: &Driver, handle: IpcHandle) -> Result<Opened> {
    let handle = CUipcMemHandle { reserved: handle.map(|byte| c_char::from_ne_bytes([byte])) };
    let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
    let mut address = 0;
    // SAFETY: only fills in the local.
    unsafe { cuda!(driver, cuIpcOpenMemHandle_v2(&mut address, handle, flags)) }?;
    let (base, size) = allocation_around(driver, address).inspect_err(|_| {
        // SAFETY: nobody else has seen the address.
        let _ = unsafe { cuda!(driver, cuIpcCloseMemHandle(address)) };
    })?;
    Ok(Opened { address, size: base + size - address, users: 1 })
}

impl Drop for Import {
    fn drop(&mut self) {
        let context = &self.range.context;
        let mut opened = OPENED.lock();
        if let Entry::Occupied(mut entry) = opened.entry((context.gpu().device, self.handle)) {
            entry.get_mut().users -= 1;
            if entry.get().users == 0 {
                let address = entry.remove().address;
                // SAFETY: this was the last `Import` of it, and copies keep theirs alive until they end.
                let _ = context.run(|driver| unsafe { cuda!(driver, cuIpcCloseMemHandle(address)) });
            }
        }
    }
}
