//! Asynchronous copies, and events that mark their end.

use std::ptr;

use cudarc::driver::sys::{CUevent, CUevent_flags, CUstream, CUstream_flags, CUstreamCaptureStatus};
use parking_lot::Mutex;

use crate::{Context, CopyKind, Error, Result, copies::CopyLists, driver::cuda};

/// A stream that neither waits for nor holds up the default stream.
pub struct Stream {
    context: Context,
    raw: usize,
    lists: Mutex<CopyLists>,
}

impl Stream {
    /// Creates a stream.
    pub fn new(context: &Context) -> Result<Self> {
        let mut raw = ptr::null_mut();
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: only fills in the local.
        context.run(|driver| unsafe { cuda!(driver, cuStreamCreate(&mut raw, flags)) })?;
        Ok(Self { context: context.clone(), raw: raw as usize, lists: Mutex::default() })
    }

    /// Queues copies, each given as (destination, source, length), in few calls and in no particular order.
    /// After an error, some may still be queued.
    ///
    /// # Safety
    /// All the memory is of the stated kind, and stays valid and otherwise untouched until the stream
    /// has been waited for, directly or by an event recorded after this.
    pub unsafe fn copy(
        &self,
        kind: CopyKind,
        copies: impl IntoIterator<Item = (u64, u64, u64)>,
    ) -> Result<()> {
        // SAFETY: as the caller promised; `self` keeps the stream alive.
        self.context
            .run(|driver| unsafe { self.lists.lock().queue(driver, self.raw as CUstream, kind, copies) })
    }

    /// Records `event` after everything queued so far.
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

/// A stream of the caller's, for as long as it is borrowed.
#[derive(Debug, Clone, Copy)]
pub struct ForeignStream(usize);

impl ForeignStream {
    /// # Safety
    /// While the result is in use, `raw` is a live `CUstream` or one of CUDA's numbers for a default stream.
    pub unsafe fn new(raw: usize) -> Self {
        Self(raw)
    }

    /// Whether it belongs to this context. Every context has the default streams.
    pub fn is_in(self, context: &Context) -> Result<bool> {
        const LAST_DEFAULT_STREAM: usize = 2;
        if self.0 <= LAST_DEFAULT_STREAM {
            return Ok(true);
        }
        let mut owner = ptr::null_mut();
        // SAFETY: the stream is live, and only the local is written.
        context.run(|driver| unsafe { cuda!(driver, cuStreamGetCtx(self.0 as CUstream, &mut owner)) })?;
        Ok(owner == context.raw())
    }

    /// Records `event` on this stream. A stream that is being captured is refused, since the event would
    /// become part of the graph, and querying it would then invalidate the capture.
    pub fn record(self, event: &Event) -> Result<()> {
        const CAPTURE_IMPLICIT: u32 = 906;
        event.context.run(|driver| {
            let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
            // SAFETY: the stream is live, and the driver puts one of the three states in the local.
            match unsafe { cuda!(driver, cuStreamIsCapturing(self.0 as CUstream, &mut status)) } {
                // SAFETY: the stream is live.
                Ok(()) if status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE => unsafe {
                    event.record_raw(self.0)
                },
                Ok(()) | Err(Error::Cuda { code: CAPTURE_IMPLICIT, .. }) => Err(Error::Capturing),
                Err(error) => Err(error),
            }
        })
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

    /// Records this event on a stream that this crate does not own.
    ///
    /// # Safety
    /// `stream` is a live `CUstream`, or one of CUDA's numbers for a default stream.
    pub unsafe fn record_raw(&self, stream: usize) -> Result<()> {
        // SAFETY: as the caller promised; `self` keeps the event alive.
        self.context
            .run(|driver| unsafe { cuda!(driver, cuEventRecord(self.raw as CUevent, stream as CUstream)) })
    }

    /// Records this event after all of the process's work on the GPU so far. Returns false, having done
    /// nothing, before CUDA 12.5. As with [`Context::synchronize`], CUDA ends any graph capture under way.
    pub fn record_everything(&self) -> Result<bool> {
        self.context.run(|driver| {
            let Some(record) = driver.record_context else { return Ok(false) };
            // SAFETY: `self` keeps the event and its context alive.
            driver.check("cuCtxRecordEvent", unsafe { record(self.context.raw(), self.raw as CUevent) })?;
            Ok(true)
        })
    }

    /// Whether the work before the event has finished. This does not wait.
    pub fn is_done(&self) -> Result<bool> {
        const NOT_READY: u32 = 600;
        // SAFETY: `self` keeps the event alive.
        self.context.run(|driver| match unsafe { (driver.cuEventQuery)(self.raw as CUevent) } {
            NOT_READY => Ok(false),
            code => driver.check("cuEventQuery", code).map(|()| true),
        })
    }

    /// Waits for the work before the event.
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
