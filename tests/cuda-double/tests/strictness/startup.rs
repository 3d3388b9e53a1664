//! Initialisation, contexts, versions and the stub library.

use std::{
    env,
    ffi::{CStr, CString},
    fs,
    ptr::null,
};

use cudarc::driver::sys::{CUresult::*, *};

use crate::{child::*, driver::*};

#[test]
fn calls_need_initialisation_and_this_threads_context() {
    passes(&[], || {
        let try_to_allocate = || unsafe { cuMemAlloc_v2(&mut 0, MIB) };
        assert_eq!(try_to_allocate(), CUDA_ERROR_NOT_INITIALIZED);
        enter();
        ok(try_to_allocate());
        assert_eq!(std::thread::spawn(try_to_allocate).join().unwrap(), CUDA_ERROR_INVALID_CONTEXT);
        ok(unsafe { cuDevicePrimaryCtxRelease_v2(0) });
        assert_eq!(try_to_allocate(), CUDA_ERROR_CONTEXT_IS_DESTROYED);
    });
}

#[test]
fn a_forked_child_cannot_use_cuda() {
    passes(&[], || unsafe {
        enter();
        let (child, mut status) = (libc::fork(), 0);
        if child == 0 {
            libc::_exit(cuInit(0) as i32);
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
        assert_eq!(libc::WEXITSTATUS(status), CUDA_ERROR_NOT_INITIALIZED as i32);
    });
}

#[test]
fn initialisation_fails_until_the_fabric_is_up_and_may_stay_failed() {
    for (retry, expected) in [("never", CUDA_ERROR_SYSTEM_NOT_READY), ("works", CUDA_SUCCESS)] {
        passes(&[("FABRIC_FILE", "fabric"), ("INIT_RETRY", retry)], || unsafe {
            if env::var("ROLE").unwrap() == "later" {
                return ok(cuInit(0));
            }
            assert_eq!(cuInit(0), CUDA_ERROR_SYSTEM_NOT_READY);
            assert_eq!(cuDeviceGetCount(&mut 0), CUDA_ERROR_NOT_INITIALIZED);
            fs::write("fabric", "").unwrap();
            assert_eq!(cuInit(0), expected);
            assert_passed(&this_test("later").output().unwrap());
        });
    }
}

#[test]
fn calls_newer_than_the_driver_are_refused() {
    for (version, supported) in [("12020", 0), ("12050", 1), ("12080", 2), ("13000", 3)] {
        passes(&[("VERSION", version)], || {
            let (pieces, mut reported) = ([[allocate(MIB), pinned(1) as u64, 1]], 0);
            ok(unsafe { cuDriverGetVersion(&mut reported) });
            assert_eq!(reported.to_string(), version);
            let results = [
                record_context(event()),
                batch(&pieces, IN_STREAM_ORDER, Some(&mut 0), stream()),
                batch(&pieces, IN_STREAM_ORDER, None, stream()),
            ];
            assert_eq!(
                results,
                [0, 1, 2].map(|call| if call < supported { CUDA_SUCCESS } else { CUDA_ERROR_NOT_SUPPORTED })
            );
        });
    }
}

#[test]
fn errors_have_names() {
    passes(&[], || unsafe {
        for code in
            [CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_SYSTEM_NOT_READY, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED]
        {
            let mut name = null();
            ok(cuGetErrorName(code, &mut name));
            assert_eq!(CStr::from_ptr(name).to_str().unwrap(), format!("{code:?}"));
        }
    });
}

#[test]
fn the_stub_fails_every_call_and_is_off_the_loaders_path() {
    passes(&[], || unsafe {
        ok(cuInit(0));
        let path = CString::new(env::var("CUDA_DOUBLE_STUBS").unwrap() + "/libcuda.so").unwrap();
        let stub = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
        for name in [c"cuInit", c"cuDriverGetVersion", c"cuGetErrorName", c"cuMemAlloc_v2"] {
            let call: Option<extern "C" fn(usize, usize) -> CUresult> =
                std::mem::transmute(libc::dlsym(stub, name.as_ptr()));
            assert_eq!(call.unwrap()(0, 0), CUDA_ERROR_STUB_LIBRARY);
        }
    });
}
