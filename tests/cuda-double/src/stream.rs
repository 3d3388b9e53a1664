//! Streams and events.
//!
//! Queued work is done as late as CUDA allows: when somebody waits for it, or else long after it was
//! due. Code that forgets to wait therefore sees stale bytes every time, not once in a while.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc, Once,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::{INVALID_HANDLE, NOT_READY, Out, Outcome, context::current, export, settings::SETTINGS};

type Work = Box<dyn FnOnce() + Send>;

/// Work in order, each piece with the time when it is due. Those times rise strictly.
pub struct Queue {
    gpu: usize,
    work: Mutex<VecDeque<(Instant, Work)>>,
}

/// A point in a queue: all the work that is due by then.
#[derive(Clone)]
struct Mark(Arc<Queue>, Instant);

#[derive(Default)]
struct Tables {
    /// Every queue with its GPU's default one first. Blocking streams share that.
    queues: Vec<Arc<Queue>>,
    streams: BTreeMap<usize, Arc<Queue>>,
    events: BTreeMap<usize, (usize, Option<Mark>)>,
}

static TABLES: Mutex<Tables> =
    Mutex::new(Tables { queues: Vec::new(), streams: BTreeMap::new(), events: BTreeMap::new() });
static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(0x1000);

impl Tables {
    fn new_queue(&mut self, gpu: usize) -> Arc<Queue> {
        let queue = Arc::new(Queue { gpu, work: Mutex::default() });
        self.queues.push(queue.clone());
        queue
    }

    fn default_queue(&mut self, gpu: usize) -> Arc<Queue> {
        self.queues.iter().find(|queue| queue.gpu == gpu).cloned().unwrap_or_else(|| self.new_queue(gpu))
    }
}

impl Queue {
    pub fn push(&self, cost: Duration, work: impl FnOnce() + Send + 'static) {
        static LANDER: Once = Once::new();
        LANDER.call_once(|| drop(thread::spawn(land_overdue_work)));
        let mut queued = self.work.lock();
        let start = queued.back().map_or(Instant::now(), |(due, _)| Instant::now().max(*due));
        queued.push_back((start + cost + Duration::from_nanos(1), Box::new(work)));
    }

    fn mark(self: &Arc<Self>) -> Mark {
        Mark(self.clone(), self.work.lock().back().map_or(Instant::now(), |(due, _)| *due))
    }

    pub fn finish(self: &Arc<Self>) {
        self.mark().wait();
    }

    fn run_until(&self, time: Instant) {
        loop {
            let mut queued = self.work.lock();
            if queued.front().is_none_or(|(due, _)| *due > time) {
                return;
            }
            // Under the lock, so that no other waiter returns while it is half done.
            queued.pop_front().into_iter().for_each(|(_, work)| work());
        }
    }
}

impl Mark {
    fn wait(&self) {
        thread::sleep(self.1.saturating_duration_since(Instant::now()));
        self.0.run_until(self.1);
    }

    fn query(&self) -> Outcome {
        if self.1 > Instant::now() {
            return Err(NOT_READY);
        }
        self.wait();
        Ok(())
    }
}

fn land_overdue_work() {
    loop {
        thread::sleep(SETTINGS.landing_delay / 2);
        let queues = TABLES.lock().queues.clone();
        if let Some(time) = Instant::now().checked_sub(SETTINGS.landing_delay) {
            queues.iter().for_each(|queue| queue.run_until(time));
        }
    }
}

/// The queue of a stream of the current context. 0, 1 and 2 are the default streams.
pub fn queue(stream: usize) -> Outcome<Arc<Queue>> {
    let gpu = current()?;
    let mut tables = TABLES.lock();
    match stream {
        0..=2 => Ok(tables.default_queue(gpu)),
        _ => tables.streams.get(&stream).filter(|queue| queue.gpu == gpu).cloned().ok_or(INVALID_HANDLE),
    }
}

pub fn finish_all(gpu: usize) {
    let queues = TABLES.lock().queues.clone();
    queues.iter().filter(|queue| queue.gpu == gpu).for_each(Queue::finish);
}

pub fn destroy_all(gpu: usize) {
    let mut tables = TABLES.lock();
    tables.queues.retain(|queue| queue.gpu != gpu);
    tables.streams.retain(|_, queue| queue.gpu != gpu);
    tables.events.retain(|_, (owner, _)| *owner != gpu);
}

/// What an event stands for: nothing, until it is recorded.
fn recorded(event: usize) -> Outcome<Option<Mark>> {
    Ok(TABLES.lock().events.get(&event).ok_or(INVALID_HANDLE)?.1.clone())
}

export! { current;
    fn cuStreamCreate(stream: Out<usize>, flags: u32) {
        const NON_BLOCKING: u32 = 1;
        let (gpu, handle) = (current()?, NEXT_HANDLE.fetch_add(1, Ordering::Relaxed));
        let mut tables = TABLES.lock();
        let default = tables.default_queue(gpu);
        let queue = if flags & NON_BLOCKING == 0 { default } else { tables.new_queue(gpu) };
        tables.streams.insert(handle, queue);
        stream.set(handle)
    }

    fn cuStreamDestroy_v2(stream: usize) {
        TABLES.lock().streams.remove(&stream).map(drop).ok_or(INVALID_HANDLE)
    }

    fn cuStreamSynchronize(stream: usize) {
        queue(stream).map(|queue| queue.finish())
    }

    fn cuStreamQuery(stream: usize) {
        queue(stream)?.mark().query()
    }

    fn cuEventCreate(event: Out<usize>, _flags: u32) {
        let (gpu, handle) = (current()?, NEXT_HANDLE.fetch_add(1, Ordering::Relaxed));
        TABLES.lock().events.insert(handle, (gpu, None));
        event.set(handle)
    }

    fn cuEventDestroy_v2(event: usize) {
        TABLES.lock().events.remove(&event).map(drop).ok_or(INVALID_HANDLE)
    }

    fn cuEventRecord(event: usize, stream: usize) {
        let mark = queue(stream)?.mark();
        let mut tables = TABLES.lock();
        let (_, slot) = tables.events.get_mut(&event).filter(|(gpu, _)| *gpu == mark.0.gpu).ok_or(INVALID_HANDLE)?;
        *slot = Some(mark);
        Ok(())
    }

    fn cuEventSynchronize(event: usize) {
        recorded(event).map(|mark| mark.iter().for_each(Mark::wait))
    }

    fn cuEventQuery(event: usize) {
        recorded(event)?.iter().try_for_each(Mark::query)
    }
}
