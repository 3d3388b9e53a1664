//! What a training job does with CUDA, through the driver and not through gpuferry.

use std::{
    env,
    path::Path,
    process::Command,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use cudarc::driver::sys::{self, CUresult};
use gpuferry_client::Buffer;
use gpuferry_os::mapping::Mapping;

pub fn gpus() -> Vec<String> {
    gpuferry_gpu::Gpu::all().unwrap_or_default().iter().map(|gpu| gpu.uuid().to_string()).collect()
}

pub fn on_double() -> bool {
    env::var_os("CUDA_DOUBLE_GPUS").is_some()
}

pub const NO_GPU: &str = "no GPU; run under tests/cuda-double/with-gpus";
pub const NOT_DOUBLE: &str = "only the double can be set up for this";

/// Hides the double from a command. Returns whether that leaves it without a driver.
pub fn hide_driver(command: &mut Command) -> bool {
    command.env_remove("LD_LIBRARY_PATH");
    !Path::new("/dev/nvidiactl").exists() && !Path::new("/dev/dxg").exists()
}

#[track_caller]
fn check(result: CUresult) {
    assert_eq!(result, CUresult::CUDA_SUCCESS);
}

/// Makes GPU 0's context current on this thread, for good.
fn enter() {
    let mut context = ptr::null_mut();
    // SAFETY: only a local is written.
    unsafe {
        check(sys::cuInit(0));
        check(sys::cuDevicePrimaryCtxRetain(&mut context, 0));
        check(sys::cuCtxSetCurrent(context));
    }
}

/// A job's allocation on GPU 0.
pub struct Allocation(pub u64);

impl Allocation {
    /// Memory from a pool has no IPC handle.
    pub fn new(len: usize, exportable: bool) -> Self {
        enter();
        let mut address = 0;
        // SAFETY: only a local is written.
        unsafe {
            check(if exportable {
                sys::cuMemAlloc_v2(&mut address, len)
            } else {
                sys::cuMemAllocAsync(&mut address, len, ptr::null_mut())
            });
            check(sys::cuCtxSynchronize());
        }
        Self(address)
    }

    /// A part of it, like a tensor in a caching allocator's block.
    pub fn part(self: &Arc<Self>, offset: usize, len: usize) -> Buffer {
        // SAFETY: the buffer keeps the allocation.
        unsafe { Buffer::from_device_pointer(self.0 + offset as u64, len, self.clone()) }.unwrap()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        enter();
        // SAFETY: nothing uses the memory any more.
        check(unsafe { sys::cuMemFree_v2(self.0) });
    }
}

/// Memory that is mapped in chunks on GPU 0, as PyTorch maps its expandable segments.
pub struct Chunks {
    pub address: u64,
    count: usize,
    exportable: bool,
}

pub const CHUNK: usize = 2 << 20;

impl Chunks {
    pub fn new(count: usize, exportable: bool) -> Arc<Self> {
        enter();
        let mut address = 0;
        // SAFETY: only a local is written.
        check(unsafe { sys::cuMemAddressReserve(&mut address, count * CHUNK, 0, 0, 0) });
        let chunks = Self { address, count, exportable };
        (0..count).for_each(|index| chunks.map(index));
        chunks.into()
    }

    fn map(&self, index: usize) {
        let (address, mut handle) = (self.address + (index * CHUNK) as u64, 0);
        let location =
            sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: 0 };
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        // SAFETY: zeros are valid properties, and the addresses are reserved and not mapped.
        unsafe {
            let mut properties: sys::CUmemAllocationProp = std::mem::zeroed();
            (properties.type_, properties.location) =
                (sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED, location);
            properties.requestedHandleTypes.0 = self.exportable.into();
            check(sys::cuMemCreate(&mut handle, CHUNK, &properties, 0));
            check(sys::cuMemMap(address, CHUNK, 0, handle, 0));
            check(sys::cuMemRelease(handle));
            check(sys::cuMemSetAccess(address, CHUNK, &sys::CUmemAccessDesc { location, flags }, 1));
        }
    }

    fn unmap(&self, index: usize) {
        enter();
        // SAFETY: no transfer uses the chunk.
        check(unsafe { sys::cuMemUnmap(self.address + (index * CHUNK) as u64, CHUNK) });
    }

    /// Puts new memory at a chunk's address.
    pub fn replace(&self, index: usize) {
        self.unmap(index);
        self.map(index);
    }

    pub fn part(self: &Arc<Self>, offset: usize, len: usize) -> Buffer {
        // SAFETY: the buffer keeps the chunks.
        unsafe { Buffer::from_device_pointer(self.address + offset as u64, len, self.clone()) }.unwrap()
    }
}

impl Drop for Chunks {
    fn drop(&mut self) {
        (0..self.count).for_each(|index| self.unmap(index));
        // SAFETY: nothing is mapped there any more.
        check(unsafe { sys::cuMemAddressFree(self.address, self.count * CHUNK) });
    }
}

/// A new non-blocking stream on GPU 0, which is never destroyed.
pub fn new_stream() -> usize {
    enter();
    let mut stream = ptr::null_mut();
    // SAFETY: only a local is written.
    check(unsafe { sys::cuStreamCreate(&mut stream, 1) });
    stream as usize
}

/// A stream whose work cannot start until this is dropped. Whatever waits for the whole GPU waits for
/// that too, so a test that holds a stream runs in a process of its own.
pub struct HeldStream {
    pub raw: usize,
    word: &'static AtomicU32,
}

impl HeldStream {
    pub fn new() -> Self {
        let page = Box::leak(Box::new(Mapping::anonymous(4096).unwrap())).as_ptr();
        let (raw, mut on_gpu) = (new_stream(), 0);
        // SAFETY: the page is never freed, and only the returned reference writes to it.
        unsafe {
            check(sys::cuMemHostRegister_v2(page.cast(), 4096, sys::CU_MEMHOSTREGISTER_DEVICEMAP));
            check(sys::cuMemHostGetDevicePointer_v2(&mut on_gpu, page.cast(), 0));
            check(sys::cuStreamWaitValue32_v2(raw as _, on_gpu, 1, 0));
            Self { raw, word: AtomicU32::from_ptr(page.cast()) }
        }
    }

    /// Queues a fill. The caller keeps the buffer until the stream has run.
    pub fn fill(&self, buffer: &Buffer, value: u8) {
        // SAFETY: as above.
        check(unsafe { sys::cuMemsetD8Async(buffer.address(), value, buffer.len(), self.raw as _) });
    }
}

impl Drop for HeldStream {
    fn drop(&mut self) {
        self.word.store(1, Ordering::SeqCst);
    }
}

/// Runs `work` while a stream is being captured in the global mode, and checks that the capture survives.
pub fn during_capture(work: impl FnOnce(usize)) {
    let (stream, mut graph) = (new_stream(), ptr::null_mut());
    // SAFETY: the stream is live, and only a local is written.
    unsafe {
        check(sys::cuStreamBeginCapture_v2(
            stream as _,
            sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
        ));
        work(stream);
        check(sys::cuStreamEndCapture(stream as _, &mut graph));
    }
}
