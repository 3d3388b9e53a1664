//! Sharing a whole allocation with another process, by a CUDA IPC handle.

use std::{
    collections::BTreeMap,
    ffi::c_char,
    sync::{Arc, Weak},
};

use cudarc::driver::sys::{CUipcMem_flags, CUipcMemHandle};
use parking_lot::Mutex;

use crate::allocation::{check_inside, mapping_around};
use crate::driver::{Driver, cuda};
use crate::{Allocation, Context, DeviceRange, Error, Result, Sharing};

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
    /// Exports the allocation around this range. It must not be freed while it is imported.
    pub fn export(&self) -> Result<Export> {
        if Allocation::at(self.address)?.sharing != Some(Sharing::Handle) {
            return Err(Error::NotExportable);
        }
        self.context.run(|driver| {
            let (base, size) = mapping_around(driver, self.address)?;
            let offset = self.address - base;
            check_inside(offset, self.len, size)?;
            let mut handle = CUipcMemHandle { reserved: [0; 64] };
            // SAFETY: only fills in the local.
            unsafe { cuda!(driver, cuIpcGetMemHandle(&mut handle, base)) }?;
            Ok(Export { handle: handle.reserved.map(|byte| byte.to_ne_bytes()[0]), offset })
        })
    }
}

struct Opened {
    address: u64,
    size: u64,
    users: usize,
}

/// One handle's mapping. Its users are counted here, because one close has been seen to unmap the memory
/// for every opener in a process. Its lock keeps a close from racing the next open of the same handle.
type Slot = Mutex<Option<Opened>>;

/// The slots by GPU and handle. No driver call is made under this lock.
static SLOTS: Mutex<BTreeMap<(i32, IpcHandle), Weak<Slot>>> = Mutex::new(BTreeMap::new());

fn slot_of(context: &Context, handle: IpcHandle) -> Arc<Slot> {
    let (key, mut slots) = ((context.gpu().device, handle), SLOTS.lock());
    slots.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
        if slots.len().is_multiple_of(256) {
            slots.retain(|_, slot| slot.strong_count() > 0);
        }
        let slot = Arc::default();
        slots.insert(key, Arc::downgrade(&slot));
        slot
    })
}

/// A range of another process's allocation. While it lives, the allocation outlasts even its owner.
pub struct Import {
    range: DeviceRange,
    slot: Arc<Slot>,
}

impl Import {
    /// Maps the allocation unless it is mapped, and checks the range against its true size.
    pub fn new(context: &Context, export: Export, len: u64) -> Result<Self> {
        let slot = slot_of(context, export.handle);
        let (address, size) = {
            let mut state = slot.lock();
            let opened = match &mut *state {
                Some(opened) => opened,
                None => state.insert(context.run(|driver| open(driver, export.handle))?),
            };
            opened.users += 1;
            (opened.address, opened.size)
        };
        let range =
            DeviceRange { context: context.clone(), address: address.wrapping_add(export.offset), len };
        let import = Self { range, slot };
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
    let (base, size) = mapping_around(driver, address).inspect_err(|_| {
        // SAFETY: nobody else has seen the address.
        let _ = unsafe { cuda!(driver, cuIpcCloseMemHandle(address)) };
    })?;
    Ok(Opened { address, size: base + size - address, users: 0 })
}

impl Drop for Import {
    fn drop(&mut self) {
        let mut state = self.slot.lock();
        let is_last = |opened: &mut Opened| {
            opened.users -= 1;
            opened.users == 0
        };
        if let Some(Opened { address, .. }) = state.take_if(is_last) {
            // SAFETY: this was the last `Import` of it, and copies keep theirs alive until they end.
            let _ = self.range.context.run(|driver| unsafe { cuda!(driver, cuIpcCloseMemHandle(address)) });
        }
    }
}
