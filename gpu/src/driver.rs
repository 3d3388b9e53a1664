//! The table of driver calls.
//!
//! cudarc supplies the types. Its loader is not used, since it would take the toolkit's stub. Nor are its
//! wrappers: they panic on a missing symbol, and return an enum that a newer driver's codes would make
//! undefined behaviour.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    path::PathBuf,
    sync::OnceLock,
};

use cudarc::driver::sys::{
    self, CUDA_MEMCPY2D, CUcontext, CUdevice, CUdeviceptr, CUevent, CUipcMemHandle, CUmemAccessDesc,
    CUmemAllocationHandleType, CUpointer_attribute, CUstream, CUstreamCaptureMode, CUstreamCaptureStatus,
    CUuuid,
};
use libloading::Library;

use crate::{Error, Result, libraries, readiness};

const STUB_LIBRARY: c_uint = 34;
const SYSTEM_NOT_READY: c_uint = 802;

/// `CUmemcpyAttributes`, which is newer than cudarc's types for CUDA 12.2.
#[repr(C)]
pub(crate) struct BatchAttributes {
    pub source_order: u32,
    pub hints: [u32; 4],
    pub overlap_with_compute: u32,
}

/// `cuMemcpyBatchAsync`. The CUDA 13 form has no argument for the index of a failed copy.
#[derive(Clone, Copy)]
#[rustfmt::skip]
#[allow(clippy::type_complexity)]
pub(crate) enum BatchCall {
    Cuda12(unsafe extern "C" fn(*mut u64, *mut u64, *mut usize, usize, *mut BatchAttributes, *mut usize, usize, *mut usize, CUstream) -> c_uint),
    Cuda13(unsafe extern "C" fn(*mut u64, *mut u64, *mut usize, usize, *mut BatchAttributes, *mut usize, usize, CUstream) -> c_uint),
}

macro_rules! calls {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(crate) struct Driver {
            $(pub(crate) $name: unsafe extern "C" fn($($argument),*) -> c_uint,)*
            error_name: unsafe extern "C" fn(c_uint, *mut *const c_char) -> c_uint,
            /// From CUDA 12.8.
            pub(crate) batch: Option<BatchCall>,
            /// `cuCtxRecordEvent`, from CUDA 12.5.
            pub(crate) record_context: Option<unsafe extern "C" fn(CUcontext, CUevent) -> c_uint>,
            /// A stub that was found ahead of this driver.
            pub(crate) stub: Option<PathBuf>,
            _library: Library,
        }

        // Each signature must match cudarc's, which is generated from NVIDIA's header.
        $(const _: unsafe fn($($argument),*) -> sys::CUresult = sys::$name;)*

        impl Driver {
            fn bind(library: Library, version: c_int, stub: Option<PathBuf>) -> Result<Self> {
                // SAFETY: the field types are the calls' C signatures, and the result keeps the library.
                unsafe {
                    let batch = match version {
                        13000.. => symbol(&library, "cuMemcpyBatchAsync_v2").map(BatchCall::Cuda13).ok(),
                        12080.. => symbol(&library, "cuMemcpyBatchAsync").map(BatchCall::Cuda12).ok(),
                        _ => None,
                    };
                    Ok(Self {
                        $($name: symbol(&library, stringify!($name))?,)*
                        error_name: symbol(&library, "cuGetErrorName")?,
                        batch,
                        record_context: symbol(&library, "cuCtxRecordEvent").ok().filter(|_| version >= 12050),
                        stub,
                        _library: library,
                    })
                }
            }
        }
    };
}

calls! {
    cuDriverGetVersion(*mut c_int);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDeviceGetPCIBusId(*mut c_char, c_int, CUdevice);
    cuDeviceGetUuid_v2(*mut CUuuid, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuCtxSynchronize();
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    cuMemHostUnregister(*mut c_void);
    cuMemGetAddressRange_v2(*mut CUdeviceptr, *mut usize, CUdeviceptr);
    cuPointerGetAttributes(c_uint, *mut CUpointer_attribute, *mut *mut c_void, CUdeviceptr);
    cuMemRetainAllocationHandle(*mut u64, *mut c_void);
    cuMemRelease(u64);
    cuMemExportToShareableHandle(*mut c_void, u64, CUmemAllocationHandleType, u64);
    cuMemImportFromShareableHandle(*mut u64, *mut c_void, CUmemAllocationHandleType);
    cuMemAddressReserve(*mut CUdeviceptr, usize, usize, CUdeviceptr, u64);
    cuMemAddressFree(CUdeviceptr, usize);
    cuMemMap(CUdeviceptr, usize, usize, u64, u64);
    cuMemUnmap(CUdeviceptr, usize);
    cuMemSetAccess(CUdeviceptr, usize, *const CUmemAccessDesc, usize);
    cuIpcGetMemHandle(*mut CUipcMemHandle, CUdeviceptr);
    cuIpcOpenMemHandle_v2(*mut CUdeviceptr, CUipcMemHandle, c_uint);
    cuIpcCloseMemHandle(CUdeviceptr);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamDestroy_v2(CUstream);
    cuStreamSynchronize(CUstream);
    cuStreamGetCtx(CUstream, *mut CUcontext);
    cuStreamIsCapturing(CUstream, *mut CUstreamCaptureStatus);
    cuThreadExchangeStreamCaptureMode(*mut CUstreamCaptureMode);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventDestroy_v2(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuEventQuery(CUevent);
    cuEventSynchronize(CUevent);
    cuMemcpy2DAsync_v2(*const CUDA_MEMCPY2D, CUstream);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream);
}

/// # Safety
/// `F` is the symbol's type, and is not used after the library has been dropped.
unsafe fn symbol<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: as the caller promised.
    let found = unsafe { library.get::<F>(name.as_bytes()) };
    found.map(|symbol| *symbol).map_err(|_| Error::NoDriver(format!("libcuda is too old to have {name}")))
}

/// Makes a driver call and turns its code into a `Result`. It must be used in an `unsafe` block.
macro_rules! cuda {
    ($driver:expr, $name:ident($($argument:expr),*)) => {
        $driver.check(stringify!($name), ($driver.$name)($($argument),*))
    };
}
pub(crate) use cuda;

impl Driver {
    /// Loads and initialises the driver. That creates no context. After a failure, each call tries again.
    pub(crate) fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Driver> = OnceLock::new();
        match DRIVER.get() {
            Some(driver) => Ok(driver),
            None => Self::load().map(|driver| DRIVER.get_or_init(|| driver)),
        }
    }

    fn load() -> Result<Self> {
        let mut stub = None;
        for path in libraries::driver_candidates() {
            // SAFETY: loading runs the initialisers of NVIDIA's library, which we trust.
            let Ok(library) = (unsafe { Library::new(&path) }) else { continue };
            readiness::check()?;
            let mut version = 0;
            // SAFETY: these are the calls' C signatures, and only the local is written.
            let code = unsafe {
                symbol::<unsafe extern "C" fn(*mut c_int) -> c_uint>(&library, "cuDriverGetVersion")?(
                    &mut version,
                );
                symbol::<unsafe extern "C" fn(c_uint) -> c_uint>(&library, "cuInit")?(0)
            };
            if code == STUB_LIBRARY {
                // It is unloaded here, so that cuFile does not find it under the driver's name.
                stub.get_or_insert(path);
                continue;
            }
            let driver = Self::bind(library, version, stub)?;
            let Err(error) = driver.check("cuInit", code) else { return Ok(driver) };
            // A driver that has tried to start may have threads running in it.
            std::mem::forget(driver);
            return Err(if code == SYSTEM_NOT_READY {
                Error::NotReady
            } else {
                Error::NoDriver(error.to_string())
            });
        }
        Err(if stub.is_some() {
            Error::OnlyStub
        } else {
            Error::NoDriver(format!("{} cannot be loaded", libraries::DRIVER))
        })
    }

    pub(crate) fn check(&self, call: &'static str, code: c_uint) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let mut text = std::ptr::null();
        // SAFETY: on success the driver points `text` at a static string of its own.
        let name = unsafe { ((self.error_name)(code, &mut text) == 0).then(|| CStr::from_ptr(text)) };
        let name = name.map_or("an unknown error".into(), |name| name.to_string_lossy().into_owned());
        Err(Error::Cuda { call, code, name })
    }
}
