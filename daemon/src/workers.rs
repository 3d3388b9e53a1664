//! Bounded pools of threads for calls that block. Threads start on demand and end when idle.

use std::{
    collections::VecDeque,
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex, MutexGuard};

pub const IDLE_EXIT: Duration = Duration::from_secs(5);

/// Jobs queued or running in any pool.
static UNFINISHED: AtomicUsize = AtomicUsize::new(0);

/// A pool. Its queue is bounded by what feeds it: credits, limits and chunks in flight.
#[derive(Clone)]
pub struct Workers(Arc<Pool>);

struct Pool {
    name: &'static str,
    most_threads: usize,
    state: Mutex<State>,
    work: Condvar,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Box<dyn FnOnce() + Send>>,
    /// How many at the front of the queue are urgent.
    urgent: usize,
    threads: usize,
    idle: usize,
}

impl Workers {
    pub fn new(name: &'static str, most_threads: usize) -> Self {
        Self(Arc::new(Pool { name, most_threads, state: Mutex::default(), work: Condvar::new() }))
    }

    pub fn spawn(&self, job: impl FnOnce() + Send + 'static) {
        self.queue(false, job);
    }

    /// An urgent job goes ahead of those that are not.
    pub fn queue(&self, is_urgent: bool, job: impl FnOnce() + Send + 'static) {
        UNFINISHED.fetch_add(1, Ordering::SeqCst);
        let mut state = self.0.state.lock();
        let place = if is_urgent { state.urgent } else { state.queue.len() };
        state.queue.insert(place, Box::new(job));
        state.urgent += usize::from(is_urgent);
        let wants_thread = state.queue.len() > state.idle && state.threads < self.0.most_threads;
        state.threads += usize::from(wants_thread);
        drop(state);
        self.0.work.notify_one();
        if wants_thread {
            let pool = self.0.clone();
            if thread::Builder::new().name(self.0.name.into()).spawn(move || pool.serve(IDLE_EXIT)).is_err() {
                // Out of threads: blocking the caller is better than losing the job.
                self.0.serve(Duration::ZERO);
            }
        }
    }

    /// Wraps a value whose drop may block, so that it is dropped on this pool.
    pub fn defer<T: Send + 'static>(&self, value: T) -> Deferred<T> {
        Deferred { value: Some(value), workers: self.clone() }
    }
}

impl Pool {
    fn serve(&self, patience: Duration) {
        let mut state = self.state.lock();
        loop {
            while let Some(job) = state.queue.pop_front() {
                state.urgent = state.urgent.saturating_sub(1);
                MutexGuard::unlocked(&mut state, job);
                UNFINISHED.fetch_sub(1, Ordering::SeqCst);
            }
            state.idle += 1;
            let timed_out = self.work.wait_for(&mut state, patience).timed_out();
            state.idle -= 1;
            if timed_out && state.queue.is_empty() {
                state.threads -= 1;
                return;
            }
        }
    }
}

/// Waits until no pool has work, or until the deadline.
pub fn wait_until_idle(deadline: Instant) {
    while UNFINISHED.load(Ordering::SeqCst) > 0 && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(1));
    }
}

/// A value that is dropped on a pool, never on the I/O or socket thread that happens to hold it last.
pub struct Deferred<T: Send + 'static> {
    value: Option<T>,
    workers: Workers,
}

impl<T: Send + 'static> Deferred<T> {
    pub fn into_inner(mut self) -> T {
        self.value.take().expect("the value is taken only once")
    }

    /// Drops the value here and now, if this is its last holder.
    pub fn drop_here(self: Arc<Self>) {
        drop(Arc::into_inner(self).map(Self::into_inner));
    }
}

impl<T: Send + 'static> Deref for Deferred<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("the value is taken only as this goes")
    }
}

impl<T: Send + 'static> Drop for Deferred<T> {
    fn drop(&mut self) {
        if let Some(value) = self.value.take() {
            self.workers.spawn(move || drop(value));
        }
    }
}
