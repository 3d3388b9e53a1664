//! The commands that other threads send to an I/O thread.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
    mpsc,
};

use super::{pipeline::PoolKey, ring::Binding};
use crate::base::{Result, Wakeup};
use crate::engine::Arena;
use crate::transfer::{Outcome, Transfer};

/// Takes a transfer back from its drive, once none of its chunks is in flight. It runs `dispatch::finish`.
pub type OnDone = Box<dyn FnOnce(Box<Transfer>, Outcome) + Send>;

pub enum Command {
    Start(Box<Transfer>, OnDone),
    StartRing(Box<Binding>),
    /// The tracker of at least one transfer has been cancelled.
    CheckCancelled,
    /// An allocation of bounce memory has ended.
    AddArena(PoolKey, Result<Arena>),
    /// The pool's GPU has been released, so no transfer will use the pool again.
    RemovePool(PoolKey),
    /// No transfer will use the buffer with this serial number again.
    ForgetBuffer(u64),
    /// The stream with this number has ended, and so have all its transfers.
    ForgetStream(u64),
    /// Asks the thread to clear this flag, to show that it is running.
    Ping(Arc<AtomicBool>),
    Stop,
}

/// The sending end of a lock-free queue of commands. Sending wakes the I/O thread if it is asleep.
#[derive(Clone)]
pub struct Mailbox(Arc<Shared>);

struct Shared {
    queue: mpsc::Sender<Command>,
    /// A request to poll the rings is a flag and not a command, so that a client cannot flood the queue.
    must_poll: AtomicBool,
    wakeup: Arc<Wakeup>,
}

impl Mailbox {
    pub fn new(wakeup: Arc<Wakeup>) -> (Self, mpsc::Receiver<Command>) {
        let (queue, inbox) = mpsc::channel();
        (Self(Arc::new(Shared { queue, must_poll: false.into(), wakeup })), inbox)
    }

    pub fn send(&self, command: Command) {
        // Sending fails only after `Stop`, when the thread has nothing left to do.
        drop(self.0.queue.send(command));
        self.0.wakeup.wake();
    }

    /// A callback that sends a command. It may outlive the drive, so it does not keep the eventfd open.
    pub fn sender_of(&self, command: Command) -> impl FnOnce() + Send + use<> {
        let shared = Arc::downgrade(&self.0);
        move || shared.upgrade().map_or((), |shared| Self(shared).send(command))
    }

    pub fn request_poll(&self) {
        self.0.must_poll.store(true, SeqCst);
        self.0.wakeup.wake();
    }

    pub fn take_poll_request(&self) -> bool {
        self.0.must_poll.load(SeqCst) && self.0.must_poll.swap(false, SeqCst)
    }
}
