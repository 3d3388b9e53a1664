//! Handing chunks to a pool of threads without allocating.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst, fence},
    },
    thread,
    time::Duration,
};

use crossbeam_channel::{Receiver, Sender};

use super::workers::IDLE_EXIT;

/// A thread pool for one kind of blocking call. Its threads start on demand and end when idle.
pub struct CallPool<T>(Arc<Shared<T>>);

struct Shared<T> {
    /// Both ends are kept here, so the channel is never disconnected.
    sender: Sender<T>,
    jobs: Receiver<T>,
    work: fn(T),
    name: &'static str,
    max_threads: usize,
    threads: AtomicUsize,
    unfinished: AtomicUsize,
}

impl<T: Send + 'static> CallPool<T> {
    pub fn new(name: &'static str, max_threads: usize, capacity: usize, work: fn(T)) -> Self {
        let (sender, jobs) = crossbeam_channel::bounded(capacity);
        let (threads, unfinished) = Default::default();
        Self(Arc::new(Shared { sender, jobs, work, name, max_threads, threads, unfinished }))
    }

    /// Blocks while the queue is full.
    pub fn push(&self, job: T) {
        let wanted = (self.0.unfinished.fetch_add(1, SeqCst) + 1).min(self.0.max_threads);
        let _ = self.0.sender.send(job);
        fence(SeqCst);
        let add_one = |threads| (threads < wanted).then_some(threads + 1);
        if self.0.threads.fetch_update(SeqCst, SeqCst, add_one).is_ok() {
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
            while let Ok(job) = self.jobs.recv_timeout(idle_timeout) {
                (self.work)(job);
                self.unfinished.fetch_sub(1, SeqCst);
            }
            self.threads.fetch_sub(1, SeqCst);
            fence(SeqCst);
            // A job that was pushed just now may have started no thread, because this one was still counted.
            if self.jobs.is_empty() {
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
