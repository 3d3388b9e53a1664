//! The table of driver calls.
//!
//! cudarc finds the library and supplies the types. Its own wrappers are not called: they panic on a
//! missing symbol, and return an enum that a newer driver's codes would make undefined behaviour.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    sync::OnceLock,
};

use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUdeviceptr, CUevent, CUipcMemHandle, CUpointer_attribute, CUstream, CUuuid,
};

use crate::{Error, Result};

macro_rules! calls {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(crate) struct Driver {
            $(pub(crate) $name: unsafe extern "C" fn($($argument),*) -> c_uint,)*
            error_name: unsafe extern "C" fn(c_uint, *mut *const c_char) -> c_uint,
        }

        // Each signature must match cudarc's, which is generated from NVIDIA's header.
        $(const _: unsafe fn($($argument),*) -> sys::CUresult = sys::$name;)*

        impl Driver {
            fn bind() -> Result<Self> {
                // SAFETY: the field types are the calls' C signatures.
                unsafe {
                    Ok(Self { $($name: symbol(stringify!($name))?,)* error_name: symbol("cuGetErrorName")? })
                }
            }
        }
    };
}

calls! {
    cuInit(c_uint);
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
    cuPointerGetAttribute(*mut c_void, CUpointer_attribute, CUdeviceptr);
    cuIpcGetMemHandle(*mut CUipcMemHandle, CUdeviceptr);
    cuIpcOpenMemHandle_v2(*mut CUdeviceptr, CUipcMemHandle, c_uint);
    cuIpcCloseMemHandle(CUdeviceptr);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamDestroy_v2(CUstream);
    cuStreamSynchronize(CUstream);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventDestroy_v2(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuEventSynchronize(CUevent);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream);
}

/// # Safety
/// The library is present, and `F` is the symbol's type.
unsafe fn symbol<F: Copy>(name: &str) -> Result<F> {
    // SAFETY: as the caller promised; cudarc never unloads the library.
    let found = unsafe { sys::culib().get::<F>(name.as_bytes()) };
    found.map(|symbol| *symbol).map_err(|_| Error::NoDriver(format!("libcuda is too old to have {name}")))
}

/// Makes a driver call and turns its code into a `Result`. It must stand in an `unsafe` block.
macro_rules! cuda {
    ($driver:expr, $name:ident($($argument:expr),*)) => {
        $driver.check(stringify!($name), ($driver.$name)($($argument),*))
    };
}
pub(crate) use cuda;

impl Driver {
    /// Loads and initialises the driver, once. That creates no context.
    pub(crate) fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
        DRIVER.get_or_init(Self::load).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        // SAFETY: loading runs the initialisers of NVIDIA's library, which we trust.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::NoDriver("libcuda.so.1 cannot be loaded".into()));
        }
        let driver = Self::bind()?;
        // SAFETY: takes no pointer.
        unsafe { cuda!(driver, cuInit(0)) }.map_err(|error| Error::NoDriver(error.to_string()))?;
        Ok(driver)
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
