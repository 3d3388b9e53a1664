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
/// Threads running in any pool.
static THREADS: AtomicUsize = AtomicUsize::new(0);

/// A thread pool. Its queue has no limit of its own: credits and the other limits on clients bound it.
#[derive(Clone)]
pub struct Workers(Arc<Pool>);

struct Pool {
    name: &'static str,
    max_threads: usize,
    state: Mutex<State>,
    work: Condvar,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Box<dyn FnOnce() + Send>>,
    /// How many jobs at the front of the queue are urgent.
    urgent: usize,
    threads: usize,
    idle: usize,
    /// A thread has been woken or started, and has not looked at the queue yet.
    is_waking: bool,
}

impl Workers {
    pub fn new(name: &'static str, max_threads: usize) -> Self {
        Self(Arc::new(Pool { name, max_threads, state: Mutex::default(), work: Condvar::new() }))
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
        if !self.0.wake_thread(state) {
            // No thread could be started. Blocking the caller is better than losing the job.
            self.0.state.lock().threads += 1;
            self.0.serve(Duration::ZERO);
        }
    }

    /// Runs a job for a task. The job runs to its end even if the future is dropped.
    pub fn run<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
        &self,
        job: F,
    ) -> impl Future<Output = T> + use<T, F> {
        let (sender, result) = tokio::sync::oneshot::channel();
        self.spawn(move || drop(sender.send(job())));
        async { result.await.expect("a pool runs every job") }
    }

    /// Wraps a value whose drop may block, so that it is dropped on this pool.
    pub fn defer<T: Send + 'static>(&self, value: T) -> Deferred<T> {
        Deferred { value: Some(value), workers: self.clone() }
    }
}

impl Pool {
    /// Wakes or starts a thread if the queue needs one. Threads are woken one at a time, each by the one
    /// before, since a burst of short jobs is usually over before a second thread would have woken.
    /// Returns false if a thread was needed and could not be started.
    fn wake_thread(self: &Arc<Self>, mut state: MutexGuard<'_, State>) -> bool {
        if state.is_waking || state.queue.is_empty() || (state.idle == 0 && state.threads >= self.max_threads)
        {
            return true;
        }
        state.is_waking = true;
        if state.idle > 0 {
            drop(state);
            self.work.notify_one();
            return true;
        }
        state.threads += 1;
        drop(state);
        let pool = self.clone();
        let has_started = thread::Builder::new().name(self.name.into()).spawn(move || pool.run()).is_ok();
        if !has_started {
            let mut state = self.state.lock();
            (state.threads, state.is_waking) = (state.threads - 1, false);
        }
        has_started
    }

    /// Serves the pool until it is idle. The daemon's last pool thread then trims the heap.
    fn run(self: &Arc<Self>) {
        THREADS.fetch_add(1, Ordering::SeqCst);
        self.serve(IDLE_EXIT);
        if THREADS.fetch_sub(1, Ordering::SeqCst) == 1 {
            gpuferry_os::trim_heap();
        }
    }

    fn serve(self: &Arc<Self>, idle_timeout: Duration) {
        let mut state = self.state.lock();
        loop {
            state.is_waking = false;
            while let Some(job) = state.queue.pop_front() {
                state.urgent = state.urgent.saturating_sub(1);
                // The job may block, so another thread must take over the rest of the queue.
                self.wake_thread(state);
                job();
                UNFINISHED.fetch_sub(1, Ordering::SeqCst);
                state = self.state.lock();
            }
            state.idle += 1;
            let timed_out = self.work.wait_for(&mut state, idle_timeout).timed_out();
            state.idle -= 1;
            if timed_out && state.queue.is_empty() {
                state.is_waking = false;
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

    /// Drops the value on the calling thread, if this is the last reference to it.
    pub fn drop_here(self: Arc<Self>) {
        drop(Arc::into_inner(self).map(Self::into_inner));
    }
}

impl<T: Send + 'static> Deref for Deferred<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("the value is taken only when its wrapper is consumed")
    }
}

impl<T: Send + 'static> Drop for Deferred<T> {
    fn drop(&mut self) {
        if let Some(value) = self.value.take() {
            self.workers.spawn(move || drop(value));
        }
    }
}

#[test]
fn jobs_that_block_get_a_thread_each() {
    let workers = Workers::new("test", 8);
    for _ in 0..200 {
        let (barrier, (sender, passed)) = (Arc::new(std::sync::Barrier::new(8)), std::sync::mpsc::channel());
        for (barrier, sender) in std::iter::repeat_n((barrier, sender), 8) {
            workers.spawn(|| {});
            workers.spawn(move || sender.send(barrier.wait()).unwrap());
        }
        assert!((0..8).all(|_| passed.recv_timeout(Duration::from_secs(30)).is_ok()));
    }
}
