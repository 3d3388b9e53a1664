//! What a training job does with CUDA, through the driver and not through gpuferry.

use std::{env, path::Path, process::Command, ptr};

use cudarc::driver::sys::{self, CUresult};
use gpuferry_client::Buffer;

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
    pub fn part(self: &std::sync::Arc<Self>, offset: usize, len: usize) -> Buffer {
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

/// Queues many fills of a buffer on a new non-blocking stream, the last with `value`. Returns the stream.
pub fn queue_fills(buffer: &Buffer, value: u8) -> usize {
    enter();
    let mut stream = ptr::null_mut();
    // SAFETY: the caller keeps the buffer until the stream has run.
    unsafe {
        check(sys::cuStreamCreate(&mut stream, 1));
        for step in (0..20).rev() {
            check(sys::cuMemsetD8Async(buffer.address(), value.wrapping_add(step), buffer.len(), stream));
        }
    }
    stream as usize
}
