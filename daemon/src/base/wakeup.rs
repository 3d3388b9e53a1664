//! Waking a thread that sleeps on an eventfd. No system call is made unless the thread is asleep.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering, fence},
    },
    time::Duration,
};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

pub struct Wakeup {
    eventfd: OwnedFd,
    sleeping: AtomicBool,
}

impl Wakeup {
    pub fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { eventfd: eventfd(0, EventfdFlags::CLOEXEC)?, sleeping: false.into() }))
    }

    /// Call this after putting something in one of the thread's queues.
    pub fn wake(&self) {
        fence(Ordering::SeqCst);
        if self.sleeping.swap(false, Ordering::SeqCst) {
            let _ = rustix::io::write(&self.eventfd, &1u64.to_ne_bytes());
        }
    }

    /// Before sleeping, the thread sets this and then checks its queues once more.
    pub fn set_sleeping(&self, sleeping: bool) {
        self.sleeping.store(sleeping, Ordering::SeqCst);
        fence(Ordering::SeqCst);
    }

    /// Becomes readable when the sleeping thread should wake.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.eventfd.as_fd()
    }

    pub fn wait(&self, timeout: Option<Duration>) {
        let timeout = timeout.and_then(|time| time.try_into().ok());
        if poll(&mut [PollFd::new(&self.eventfd, PollFlags::IN)], timeout.as_ref()) == Ok(1) {
            let _ = rustix::io::read(&self.eventfd, &mut [0; 8]);
        }
    }
}
