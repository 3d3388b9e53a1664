//! A GPU's primary context: the one that CUDA's runtime, and so PyTorch, also uses.

use std::{ptr, sync::Arc};

use cudarc::driver::sys::CUcontext;

use crate::{
    Gpu, Result,
    driver::{Driver, cuda},
};

/// A share of a GPU's primary context. The context costs hundreds of MiB of GPU memory, and goes with
/// the process's last share of it.
#[derive(Clone)]
pub struct Context(Arc<Retained>);

struct Retained {
    driver: &'static Driver,
    gpu: Gpu,
    raw: usize,
}

impl Context {
    /// Creates the context, or shares it if it exists.
    pub fn new(gpu: Gpu) -> Result<Self> {
        let driver = Driver::get()?;
        let mut raw = ptr::null_mut();
        // SAFETY: only fills in the local; `Retained` gives the share back.
        unsafe { cuda!(driver, cuDevicePrimaryCtxRetain(&mut raw, gpu.device)) }?;
        Ok(Self(Arc::new(Retained { driver, gpu, raw: raw as usize })))
    }

    /// The GPU that it is on.
    pub fn gpu(&self) -> Gpu {
        self.0.gpu
    }

    /// Waits for all of this process's work on the GPU.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: takes no pointer.
        self.run(|driver| unsafe { cuda!(driver, cuCtxSynchronize()) })
    }

    /// Runs `calls` with this context current, and leaves the thread's own as it was.
    pub(crate) fn run<T>(&self, calls: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        let driver = self.0.driver;
        // SAFETY: `self` keeps the context alive until after the pop.
        unsafe { cuda!(driver, cuCtxPushCurrent_v2(self.0.raw as CUcontext)) }?;
        let result = calls(driver);
        // SAFETY: pops what was pushed above, into a temporary.
        let _ = unsafe { cuda!(driver, cuCtxPopCurrent_v2(&mut ptr::null_mut())) };
        result
    }
}

impl Drop for Retained {
    fn drop(&mut self) {
        // SAFETY: everything made in the context holds a `Context`, so nothing of ours is left in it.
        let _ = unsafe { cuda!(self.driver, cuDevicePrimaryCtxRelease_v2(self.gpu.device)) };
    }
}
