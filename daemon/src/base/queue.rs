//! Handing chunks to other threads with no lock and no allocation.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst, fence},
    },
    thread,
    time::Duration,
};

use crossbeam_queue::ArrayQueue;
use rustix::{io::Errno, thread::futex};

use super::workers::IDLE_EXIT;

/// A queue of fixed size, whose consumers sleep on a futex.
pub struct BoundedQueue<T> {
    queue: ArrayQueue<T>,
    /// The futex word, which changes with each push.
    signal: AtomicU32,
    sleepers: AtomicU32,
}

impl<T> BoundedQueue<T> {
    pub fn new(capacity: usize) -> Self {
        Self { queue: ArrayQueue::new(capacity), signal: 0.into(), sleepers: 0.into() }
    }

    /// Blocks while the queue is full.
    pub fn push(&self, mut item: T) {
        while let Err(refused) = self.queue.push(item) {
            item = refused;
            thread::sleep(Duration::from_micros(100));
        }
        self.signal.fetch_add(1, SeqCst);
        if self.sleepers.load(SeqCst) > 0 {
            let _ = futex::wake(&self.signal, futex::Flags::PRIVATE, 1);
        }
    }

    pub fn try_pop(&self) -> Option<T> {
        self.queue.pop()
    }

    /// Waits for an item. Returns `None` if none has come within `idle_timeout`.
    pub fn pop(&self, idle_timeout: Option<Duration>) -> Option<T> {
        let timeout = idle_timeout.and_then(|time| time.try_into().ok());
        loop {
            let seen = self.signal.load(SeqCst);
            if let Some(item) = self.queue.pop() {
                return Some(item);
            }
            self.sleepers.fetch_add(1, SeqCst);
            let woken = futex::wait(&self.signal, futex::Flags::PRIVATE, seen, timeout.as_ref());
            self.sleepers.fetch_sub(1, SeqCst);
            if woken == Err(Errno::TIMEDOUT) {
                return None;
            }
        }
    }
}

/// A thread pool for one kind of blocking call. Its threads start on demand and end when idle.
pub struct CallPool<T>(Arc<Shared<T>>);

struct Shared<T> {
    jobs: BoundedQueue<T>,
    work: fn(T),
    name: &'static str,
    max_threads: usize,
    threads: AtomicUsize,
    unfinished: AtomicUsize,
}

impl<T: Send + 'static> CallPool<T> {
    pub fn new(name: &'static str, max_threads: usize, capacity: usize, work: fn(T)) -> Self {
        let jobs = BoundedQueue::new(capacity);
        Self(Arc::new(Shared { jobs, work, name, max_threads, threads: 0.into(), unfinished: 0.into() }))
    }

    pub fn push(&self, job: T) {
        let wanted = (self.0.unfinished.fetch_add(1, SeqCst) + 1).min(self.0.max_threads);
        self.0.jobs.push(job);
        fence(SeqCst);
        if self
            .0
            .threads
            .fetch_update(SeqCst, SeqCst, |threads| (threads < wanted).then_some(threads + 1))
            .is_ok()
        {
            let shared = self.0.clone();
            if thread::Builder::new().name(self.0.name.into()).spawn(move || shared.serve(IDLE_EXIT)).is_err()
            {
                // No thread could be started. Blocking the caller is better than losing the job.
                self.0.serve(Duration::ZERO);
            }
        }
    }
}

impl<T> Shared<T> {
    fn serve(&self, idle_timeout: Duration) {
        loop {
            while let Some(job) = self.jobs.pop(Some(idle_timeout)) {
                (self.work)(job);
                self.unfinished.fetch_sub(1, SeqCst);
            }
            self.threads.fetch_sub(1, SeqCst);
            fence(SeqCst);
            // A job that was pushed just now may have started no thread, because this one was still counted.
            if self.jobs.queue.is_empty() {
                return;
            }
            self.threads.fetch_add(1, SeqCst);
        }
    }
}

#[test]
fn every_job_is_done_once_through_a_small_queue() {
    let pool = CallPool::new("test", 4, 2, |(number, done): (u32, std::sync::mpsc::Sender<u32>)| {
        done.send(number).unwrap()
    });
    let (done, results) = std::sync::mpsc::channel();
    (0..5000).for_each(|number| pool.push((number, done.clone())));
    drop(done);
    let mut numbers = Vec::from_iter(results);
    numbers.sort();
    assert!(numbers.into_iter().eq(0..5000));
}
