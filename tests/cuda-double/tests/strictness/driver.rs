//! Short forms of the driver calls that many tests make.

use std::{
    ffi::CStr,
    mem,
    ptr::null_mut,
    sync::atomic::{AtomicU32, Ordering},
};

use cudarc::driver::sys::{CUresult::*, *};

pub const MIB: usize = 1 << 20;

#[track_caller]
pub fn ok(result: CUresult) {
    assert_eq!(result, CUDA_SUCCESS);
}

pub fn enter() {
    let mut context = null_mut();
    unsafe { [cuInit(0), cuDevicePrimaryCtxRetain(&mut context, 0), cuCtxSetCurrent(context)] }
        .into_iter()
        .for_each(ok);
}

pub fn allocate(len: usize) -> u64 {
    enter();
    let mut address = 0;
    ok(unsafe { cuMemAlloc_v2(&mut address, len) });
    address
}

pub fn stream() -> CUstream {
    let mut stream = null_mut();
    ok(unsafe { cuStreamCreate(&mut stream, 1) });
    stream
}

pub fn first_byte(address: u64) -> u8 {
    let mut byte = 0u8;
    ok(unsafe { cuMemcpyDtoH_v2((&raw mut byte).cast(), address, 1) });
    byte
}

pub fn pinned(value: u8) -> *mut u8 {
    let memory = vec![value; MIB].leak().as_mut_ptr();
    ok(unsafe { cuMemHostRegister_v2(memory.cast(), MIB, 0) });
    memory
}

pub fn context() -> CUcontext {
    let mut context = null_mut();
    ok(unsafe { cuCtxGetCurrent(&mut context) });
    context
}

pub fn event() -> CUevent {
    let mut event = null_mut();
    ok(unsafe { cuEventCreate(&mut event, 0) });
    event
}

pub fn recorded_on(stream: CUstream) -> CUevent {
    let event = event();
    ok(unsafe { cuEventRecord(event, stream) });
    event
}

pub fn read(address: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0u8; len];
    ok(unsafe { cuMemcpyDtoH_v2(bytes.as_mut_ptr().cast(), address, len) });
    bytes
}

pub fn write(address: u64, bytes: &[u8]) -> CUresult {
    unsafe { cuMemcpyHtoD_v2(address, bytes.as_ptr().cast(), bytes.len()) }
}

pub fn attribute(address: u64, attribute: CUpointer_attribute) -> u64 {
    let mut value = 0u64;
    ok(unsafe { cuPointerGetAttribute((&raw mut value).cast(), attribute, address) });
    value
}

pub fn buffer_id(address: u64) -> u64 {
    attribute(address, CUpointer_attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID)
}

/// Stops a stream until `release`.
pub struct Hold(&'static AtomicU32);

impl Hold {
    pub fn new(stream: CUstream) -> Self {
        let (word, mut on_device) = (Box::leak(Box::new(AtomicU32::new(0))), 0);
        ok(unsafe { cuMemHostRegister_v2(word.as_ptr().cast(), 4, 0) });
        ok(unsafe { cuMemHostGetDevicePointer_v2(&mut on_device, word.as_ptr().cast(), 0) });
        ok(unsafe { cuStreamWaitValue32_v2(stream, on_device, 1, 0) });
        Self(word)
    }

    pub fn release(self) {
        self.0.store(1, Ordering::SeqCst);
    }
}

/// A call that is newer than the bindings. `F` is its type.
fn newer<F>(name: &CStr) -> F {
    unsafe {
        let function = libc::dlsym(libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW), name.as_ptr());
        assert!(!function.is_null(), "{name:?}");
        mem::transmute_copy(&function)
    }
}

pub fn record_context(event: CUevent) -> CUresult {
    newer::<extern "C" fn(CUcontext, CUevent) -> CUresult>(c"cuCtxRecordEvent")(context(), event)
}

pub const IN_STREAM_ORDER: u32 = 1;
pub const DURING_THE_CALL: u32 = 2;

/// Copies pieces of (destination, source, size). Giving `failed` picks the call of CUDA 12.8.
pub fn batch(pieces: &[[u64; 3]], order: u32, failed: Option<&mut usize>, stream: CUstream) -> CUresult {
    type List = *const u64;
    type Old =
        extern "C" fn(List, List, List, usize, &[u32; 6], &usize, usize, &mut usize, CUstream) -> CUresult;
    type New = extern "C" fn(List, List, List, usize, &[u32; 6], &usize, usize, CUstream) -> CUresult;
    let lists = [0, 1, 2].map(|field| pieces.iter().map(|piece| piece[field]).collect::<Vec<_>>());
    let [to, from, sizes] = lists.each_ref().map(|list| list.as_ptr());
    let (count, attributes) = (pieces.len(), &[order, 0, 0, 0, 0, 0]);
    match failed {
        Some(failed) => {
            newer::<Old>(c"cuMemcpyBatchAsync")(to, from, sizes, count, attributes, &0, 1, failed, stream)
        }
        None => newer::<New>(c"cuMemcpyBatchAsync_v2")(to, from, sizes, count, attributes, &0, 1, stream),
    }
}
