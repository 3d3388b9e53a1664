//! The client's own streams and events on one GPU.

use std::sync::Arc;

use gpuferry_gpu::{Context, CopyKind, Event, Result, Stream};
use parking_lot::Mutex;

pub(crate) struct GpuQueue {
    /// One stream per direction, since a GPU has a copy engine for each. They never wait for other streams.
    streams: [Mutex<Option<Arc<Stream>>>; 2],
    spare_events: Mutex<Vec<Event>>,
    pub context: Context,
}

impl GpuQueue {
    pub fn new(context: Context) -> Self {
        Self { streams: Default::default(), spare_events: Mutex::default(), context }
    }

    pub fn take_event(&self) -> Result<Event> {
        let spare = self.spare_events.lock().pop();
        spare.map_or_else(|| Event::new(&self.context), Ok)
    }

    pub fn recycle_event(&self, event: Event) {
        self.spare_events.lock().push(event);
    }

    fn stream(&self, to_gpu: bool) -> Result<Arc<Stream>> {
        let mut stream = self.streams[usize::from(to_gpu)].lock();
        match &*stream {
            Some(stream) => Ok(stream.clone()),
            None => Ok(stream.insert(Stream::new(&self.context)?.into()).clone()),
        }
    }

    /// Runs copies, each given as (destination, source, length), and waits for them. Several threads
    /// may do so at once, which keeps the stream busy.
    ///
    /// # Safety
    /// The memory is on this GPU and the host as `to_gpu` says, and stays valid during the call.
    pub unsafe fn copy(&self, to_gpu: bool, copies: impl IntoIterator<Item = (u64, u64, u64)>) -> Result<()> {
        let _entered = self.context.enter()?;
        let (stream, event) = (self.stream(to_gpu)?, self.take_event()?);
        let kind = if to_gpu { CopyKind::HostToDevice } else { CopyKind::DeviceToHost };
        // SAFETY: as the caller promised. The copies are waited for below, even after an error.
        let queued = unsafe { stream.copy(kind, copies) };
        let result = queued.and_then(|()| stream.record(&event)).and_then(|()| event.synchronize());
        self.recycle_event(event);
        result.inspect_err(|_| drop(stream.synchronize()))
    }
}
