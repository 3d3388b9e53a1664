//! A GPU's primary context: the one that CUDA's runtime, and so PyTorch, also uses.

use std::{
    cell::Cell,
    marker::PhantomData,
    ptr,
    sync::{Arc, Weak},
};

use cudarc::driver::sys::{CUcontext, CUstreamCaptureMode};
use parking_lot::Mutex;

use crate::driver::{Driver, cuda};
use crate::{Gpu, Result};

/// A reference to a GPU's primary context. The context costs hundreds of MiB of GPU memory, and is destroyed
/// with the process's last reference.
#[derive(Clone)]
pub struct Context(Arc<Retained>);

struct Retained {
    driver: &'static Driver,
    gpu: Gpu,
    raw: usize,
}

/// The contexts that are retained already, so that a further reference costs no driver call.
static RETAINED: Mutex<Vec<Weak<Retained>>> = Mutex::new(Vec::new());

thread_local! {
    /// The context that this thread has entered, or 0.
    static ENTERED: Cell<usize> = const { Cell::new(0) };
}

/// Keeps a context current on this thread, and the thread exempt from other threads' graph captures.
pub struct Entered<'a> {
    /// What to restore. It is `None` where the thread had entered this context already.
    previous: Option<(usize, CUstreamCaptureMode)>,
    driver: &'a Driver,
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        if let Some((context, mut mode)) = self.previous {
            ENTERED.set(context);
            // SAFETY: undoes the two calls of `enter`, and writes only temporaries.
            unsafe {
                let _ = cuda!(self.driver, cuThreadExchangeStreamCaptureMode(&mut mode));
                let _ = cuda!(self.driver, cuCtxPopCurrent_v2(&mut ptr::null_mut()));
            }
        }
    }
}

impl Context {
    /// Creates the context, or takes a reference if it exists.
    pub fn new(gpu: Gpu) -> Result<Self> {
        let known = RETAINED.lock().clone();
        if let Some(retained) = known.iter().filter_map(Weak::upgrade).find(|it| it.gpu == gpu) {
            return Ok(Self(retained));
        }
        let driver = Driver::get()?;
        let mut raw = ptr::null_mut();
        // SAFETY: only fills in the local; `Retained` releases the context.
        unsafe { cuda!(driver, cuDevicePrimaryCtxRetain(&mut raw, gpu.device)) }?;
        let retained = Arc::new(Retained { driver, gpu, raw: raw as usize });
        let mut known = RETAINED.lock();
        known.retain(|it| it.strong_count() > 0);
        known.push(Arc::downgrade(&retained));
        Ok(Self(retained))
    }

    pub(crate) fn raw(&self) -> CUcontext {
        self.0.raw as CUcontext
    }

    /// The GPU that it is on.
    pub fn gpu(&self) -> Gpu {
        self.0.gpu
    }

    /// Waits for all of this process's work on the GPU. CUDA ends any graph capture that is under way.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: takes no pointer.
        self.run(|driver| unsafe { cuda!(driver, cuCtxSynchronize()) })
    }

    /// Enters the context for several operations, each of which would otherwise do so itself.
    ///
    /// By default, a capture on one thread forbids most calls on all others, and such a call ends it.
    /// The relaxed mode lifts that for this thread.
    pub fn enter(&self) -> Result<Entered<'_>> {
        let driver = self.0.driver;
        let mut entered = Entered { previous: None, driver, _stays_on_its_thread: PhantomData };
        if ENTERED.get() != self.0.raw {
            let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
            // SAFETY: the result borrows `self`, which keeps the context alive until after the pop.
            unsafe { cuda!(driver, cuCtxPushCurrent_v2(self.raw())) }?;
            // SAFETY: only exchanges the local for one of the three modes.
            let exchanged = unsafe { cuda!(driver, cuThreadExchangeStreamCaptureMode(&mut mode)) };
            entered.previous = Some((ENTERED.replace(self.0.raw), mode));
            exchanged?;
        }
        Ok(entered)
    }

    /// Enters the context for the rest of this thread's life, unless it is in one already. This is for a
    /// thread of ours that ends before the context does, or makes no CUDA call after that.
    pub fn dedicate_thread(&self) -> Result<()> {
        if ENTERED.get() == 0 {
            std::mem::forget(self.enter()?);
        }
        Ok(())
    }

    /// Runs `calls` in this context, and leaves the thread as it was.
    pub(crate) fn run<T>(&self, calls: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        calls(self.enter()?.driver)
    }
}

impl Drop for Retained {
    fn drop(&mut self) {
        // SAFETY: everything made in the context holds a `Context`, so nothing of ours is left in it.
        let _ = unsafe { cuda!(self.driver, cuDevicePrimaryCtxRelease_v2(self.gpu.device)) };
    }
}
