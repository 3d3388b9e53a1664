//! Asynchronous copies, and events that mark their end.

use std::ptr;

use cudarc::driver::sys::{CUevent, CUevent_flags, CUstream, CUstream_flags};

use crate::{Context, Result, driver::cuda};

/// Where a copy's two ends are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CopyKind {
    /// From host memory to the GPU.
    HostToDevice,
    /// From the GPU to host memory.
    DeviceToHost,
    /// Within the GPU.
    DeviceToDevice,
}

/// A stream that neither waits for nor holds up the default stream.
pub struct Stream {
    context: Context,
    raw: usize,
}

impl Stream {
    /// Creates a stream.
    pub fn new(context: &Context) -> Result<Self> {
        let mut raw = ptr::null_mut();
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: only fills in the local.
        context.run(|driver| unsafe { cuda!(driver, cuStreamCreate(&mut raw, flags)) })?;
        Ok(Self { context: context.clone(), raw: raw as usize })
    }

    /// Queues copies, each given as (destination, source, length). After an error, those before it
    /// are still queued.
    ///
    /// # Safety
    /// All the memory is of the stated kind, and stays valid and otherwise untouched until the stream
    /// has been waited for, directly or by an event recorded after this.
    pub unsafe fn copy(
        &self,
        kind: CopyKind,
        copies: impl IntoIterator<Item = (u64, u64, u64)>,
    ) -> Result<()> {
        let stream = self.raw as CUstream;
        self.context.run(|driver| {
            copies.into_iter().try_for_each(|(to, from, len)| {
                let len = len as usize;
                // SAFETY: as the caller promised.
                unsafe {
                    match kind {
                        CopyKind::HostToDevice => {
                            cuda!(driver, cuMemcpyHtoDAsync_v2(to, from as _, len, stream))
                        }
                        CopyKind::DeviceToHost => {
                            cuda!(driver, cuMemcpyDtoHAsync_v2(to as _, from, len, stream))
                        }
                        CopyKind::DeviceToDevice => {
                            cuda!(driver, cuMemcpyDtoDAsync_v2(to, from, len, stream))
                        }
                    }
                }
            })
        })
    }

    /// Makes `event` stand for everything queued so far.
    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: `self` keeps the stream alive.
        unsafe { event.record_raw(self.raw) }
    }

    /// Waits for everything queued so far.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: `self` keeps the stream alive.
        self.context.run(|driver| unsafe { cuda!(driver, cuStreamSynchronize(self.raw as CUstream)) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: `self` owns the stream; the driver lets queued work finish.
        let _ = self.context.run(|driver| unsafe { cuda!(driver, cuStreamDestroy_v2(self.raw as CUstream)) });
    }
}

/// A point in a stream. Waiting for it sleeps instead of spinning.
pub struct Event {
    context: Context,
    raw: usize,
}

impl Event {
    /// Creates an event.
    pub fn new(context: &Context) -> Result<Self> {
        let mut raw = ptr::null_mut();
        let flags =
            CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32 | CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: only fills in the local.
        context.run(|driver| unsafe { cuda!(driver, cuEventCreate(&mut raw, flags)) })?;
        Ok(Self { context: context.clone(), raw: raw as usize })
    }

    /// Makes this stand for everything queued so far on someone else's stream.
    ///
    /// # Safety
    /// `stream` is a live `CUstream`, or one of CUDA's numbers for a default stream.
    pub unsafe fn record_raw(&self, stream: usize) -> Result<()> {
        // SAFETY: as the caller promised; `self` keeps the event alive.
        self.context
            .run(|driver| unsafe { cuda!(driver, cuEventRecord(self.raw as CUevent, stream as CUstream)) })
    }

    /// Waits for the work that it stands for.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: `self` keeps the event alive.
        self.context.run(|driver| unsafe { cuda!(driver, cuEventSynchronize(self.raw as CUevent)) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: `self` owns the event.
        let _ = self.context.run(|driver| unsafe { cuda!(driver, cuEventDestroy_v2(self.raw as CUevent)) });
    }
}
