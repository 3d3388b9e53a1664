//! GPU memory, and host memory pinned for copies.

use std::{
    collections::BTreeMap,
    ffi::c_void,
    sync::{Arc, Weak},
};

use cudarc::driver::sys::CU_MEMHOSTREGISTER_PORTABLE;
use parking_lot::Mutex;

use crate::{Context, Result, driver::cuda};

/// The driver shares memory in blocks of this size, so allocations are made in multiples of it.
pub(crate) const SHARING_UNIT: u64 = 2 << 20;

/// Allocations up to this size share a block.
const SMALL: u64 = SHARING_UNIT / 2;

/// A block that small allocations are taken from, and how much of it is used. Freed space is not reused.
type OpenBlock = (Weak<Block>, u64);

/// Keyed by GPU and allocation size. If sizes were mixed, each long-lived small allocation could end up
/// keeping a whole block alive.
static OPEN_BLOCKS: Mutex<BTreeMap<(i32, u64), OpenBlock>> = Mutex::new(BTreeMap::new());

struct Block {
    context: Context,
    address: u64,
}

impl Block {
    fn new(context: &Context, len: u64) -> Result<Arc<Self>> {
        let (size, mut address) = (len.checked_next_multiple_of(SHARING_UNIT).unwrap_or(len), 0);
        // SAFETY: only fills in the local; `Drop` frees the memory.
        context.run(|driver| unsafe { cuda!(driver, cuMemAlloc_v2(&mut address, size as usize)) })?;
        Ok(Arc::new(Self { context: context.clone(), address }))
    }

    /// A block with room for `len` more bytes, and where they start in it.
    fn with_room(context: &Context, len: u64) -> Result<(Arc<Self>, u64)> {
        let len = len.max(512).next_power_of_two();
        let key = (context.gpu().device, len);
        if let Some((block, used)) = OPEN_BLOCKS.lock().get_mut(&key)
            && *used + len <= SHARING_UNIT
            && let Some(block) = block.upgrade()
        {
            return Ok((block, std::mem::replace(used, *used + len)));
        }
        let block = Self::new(context, SHARING_UNIT)?;
        OPEN_BLOCKS.lock().insert(key, (Arc::downgrade(&block), len));
        Ok((block, 0))
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `self` owns the allocation, and whoever used its addresses kept `self` alive.
        let _ = self.context.run(|driver| unsafe { cuda!(driver, cuMemFree_v2(self.address)) });
    }
}

/// Memory from `cuMemAlloc`, the kind that both CUDA IPC and cuFile accept.
pub struct DeviceMemory {
    range: DeviceRange,
    _block: Arc<Block>,
}

impl DeviceMemory {
    /// Allocates uninitialised memory. Sharing it exposes no memory that came from anywhere else.
    pub fn new(context: &Context, len: usize) -> Result<Self> {
        let len = len as u64;
        let (block, offset) =
            if len <= SMALL { Block::with_room(context, len)? } else { (Block::new(context, len)?, 0) };
        let range = DeviceRange { context: context.clone(), address: block.address + offset, len };
        Ok(Self { range, _block: block })
    }

    /// Where it is.
    pub fn range(&self) -> &DeviceRange {
        &self.range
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

    /// Unpins memory on which others may have queued copies, on streams that are not known here.
    ///
    /// Synchronising the device would end any graph capture. Freeing GPU memory also waits for the
    /// queued work, which PyTorch's allocator relies on, and leaves a capture alone. The device is
    /// synchronised only if the GPU has no memory left.
    pub fn unpin_after_queued_copies(self) {
        if Block::new(&self.context, SHARING_UNIT).is_err() {
            let _ = self.context.synchronize();
        }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let start = self.address as *mut c_void;
        // SAFETY: undoes `new`, whose caller keeps the memory mapped until now.
        let _ = self.context.run(|driver| unsafe { cuda!(driver, cuMemHostUnregister(start)) });
    }
}
