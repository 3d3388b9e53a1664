//! Ordering a transfer after the GPU work that was queued before it, with no thread waiting in CUDA.
//!
//! A CUDA event marks that work, and one thread polls the events. The client's own streams never wait on such
//! an event: a copy queued behind the caller's work could not be cancelled, and would delay every later copy.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, mpsc},
    thread::{self, ThreadId},
    time::{Duration, Instant},
};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use gpuferry_gpu::{Context, Event, ForeignStream};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::model::{Error, GpuQueue, Result, cancellable};

/// The pause between polls is a sixteenth of the time since the latest event, within these bounds.
const PAUSES: [Duration; 2] = [Duration::from_micros(20), Duration::from_micros(500)];

/// A GPU, one of its streams (`None` for all its work), and the submitting thread. Events with the same
/// source finish in order, so only the oldest is polled.
type Source = (u32, Option<usize>, ThreadId);

/// A client's CUDA streams and events. They are created on first use, and live as long as the client.
#[derive(Default)]
pub(crate) struct Gpus {
    watcher: Watcher,
    queues: Mutex<Vec<Arc<GpuQueue>>>,
}

impl Gpus {
    pub fn queue(&self, context: &Context) -> Arc<GpuQueue> {
        let mut queues = self.queues.lock();
        let known = queues.iter().find(|queue| queue.context.gpu() == context.gpu()).cloned();
        known.unwrap_or_else(|| {
            queues.push(Arc::new(GpuQueue::new(context.clone())));
            queues[queues.len() - 1].clone()
        })
    }
}

struct Watched {
    source: Source,
    queue: Arc<GpuQueue>,
    event: Event,
    done: oneshot::Sender<Result<()>>,
}

/// The polling thread. It starts with the first event that is not done at once.
#[derive(Default)]
struct Watcher(Mutex<Option<(mpsc::Sender<Watched>, thread::JoinHandle<()>)>>);

impl Watcher {
    fn watch(&self, watched: Watched) -> Result<()> {
        let mut running = self.0.lock();
        let (sender, _) = match &mut *running {
            Some(running) => running,
            None => {
                let (sender, arrivals) = mpsc::channel();
                let thread =
                    thread::Builder::new().name("gpuferry-events".into()).spawn(move || poll(&arrivals));
                running.insert((sender, thread.map_err(|error| Error::os("cannot start a thread", error))?))
            }
        };
        sender.send(watched).map_err(|_| Error::closed())
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.get_mut().take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

fn poll(arrivals: &mpsc::Receiver<Watched>) {
    let (mut sources, mut latest) = (HashMap::<Source, VecDeque<Watched>>::new(), Instant::now());
    loop {
        let pause = if sources.is_empty() {
            Duration::MAX
        } else {
            (latest.elapsed() / 16).clamp(PAUSES[0], PAUSES[1])
        };
        match arrivals.recv_timeout(pause) {
            Ok(first) => {
                latest = Instant::now();
                for watched in std::iter::once(first).chain(arrivals.try_iter()) {
                    sources.entry(watched.source).or_default().push_back(watched);
                }
            }
            Err(mpsc::RecvTimeoutError::Timeout) => {}
            Err(mpsc::RecvTimeoutError::Disconnected) => return,
        }
        sources.retain(|_, waiting| {
            while let Some(oldest) = waiting.pop_front() {
                let state = oldest.event.is_done();
                if matches!(state, Ok(false)) && !oldest.done.is_closed() {
                    waiting.push_front(oldest);
                    return true;
                }
                oldest.queue.recycle_event(oldest.event);
                let _ = oldest.done.send(state.map(drop).map_err(Into::into));
            }
            false
        });
    }
}

/// The GPU work that must finish before a transfer touches its memory, or `None` if it has all finished.
#[derive(Default)]
pub(crate) struct PriorWork(Option<Shared<BoxFuture<'static, Result<()>>>>);

impl PriorWork {
    /// Marks the work that the streams hold now. On a GPU that has none of the streams, it marks all work.
    ///
    /// # Safety
    /// Each stream is a live `CUstream`, or one of CUDA's numbers for a default stream.
    pub unsafe fn mark(gpus: &Gpus, contexts: &[&Context], streams: &[usize]) -> Result<Self> {
        let (mut events, mut unmarked) = (Vec::new(), Vec::new());
        for &context in contexts {
            let (queue, _entered) = (gpus.queue(context), context.enter()?);
            let mut watch = |stream, event: Event| {
                if event.is_done()? {
                    queue.recycle_event(event);
                    return Ok(());
                }
                let (done, result) = oneshot::channel();
                events.push(result);
                let source = (context.gpu().ordinal(), stream, thread::current().id());
                gpus.watcher.watch(Watched { source, queue: queue.clone(), event, done })
            };
            let mut has_stream = false;
            for &raw in streams {
                // SAFETY: as the caller promised.
                let stream = unsafe { ForeignStream::new(raw) };
                if stream.is_in(context)? {
                    let event = queue.take_event()?;
                    stream.record(&event)?;
                    watch(Some(raw), event)?;
                    has_stream = true;
                }
            }
            if !has_stream {
                let event = queue.take_event()?;
                if event.record_everything()? {
                    watch(None, event)?;
                } else {
                    queue.recycle_event(event);
                    unmarked.push(context.clone());
                }
            }
        }
        let is_pending = !(events.is_empty() && unmarked.is_empty());
        let finished = async move {
            for event in events {
                event.await.map_err(|_| Error::closed())??;
            }
            // Before CUDA 12.5, no event can stand for all of a context's work.
            for context in unmarked {
                tokio::task::spawn_blocking(move || context.synchronize()).await??;
            }
            Ok(())
        };
        Ok(Self(is_pending.then(|| finished.boxed().shared())))
    }

    pub async fn wait(&self, cancel: &CancellationToken) -> Result<()> {
        let Some(finished) = &self.0 else { return Ok(()) };
        if let Some(result) = finished.clone().now_or_never() {
            return result;
        }
        cancellable(cancel, finished.clone()).await?
    }

    /// Waits for the GPU work to finish, or for a permit to run ahead of it, whichever comes first.
    pub async fn or_permit<T>(
        &self,
        cancel: &CancellationToken,
        permit: impl Future<Output = T>,
    ) -> Result<Option<T>> {
        tokio::select! {
            biased;
            finished = self.wait(cancel) => finished.map(|()| None),
            permit = permit => Ok(Some(permit)),
        }
    }
}
