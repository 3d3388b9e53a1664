//! The commands that other threads send to an I/O thread.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
    mpsc,
};

use super::{pool::PoolKey, ring::Binding};
use crate::{
    base::{Result, Wakeup},
    engine::Arena,
    transfer::{Outcome, Transfer},
};

/// Takes a transfer back from its drive, when no chunk of it is in flight any more.
pub type OnDone = Box<dyn FnOnce(Box<Transfer>, Outcome) + Send>;

pub enum Command {
    Start(Box<Transfer>, OnDone),
    StartRing(Box<Binding>),
    /// A ring has new reads.
    PollRings,
    /// Some transfer's cancel flag has been set.
    CheckCancelled,
    /// More bounce memory is ready.
    AddArena(PoolKey, Result<Arc<Arena>>),
    /// No transfer will use the buffer with this serial number again.
    ForgetBuffer(u64),
    /// No transfer will use the GPU with this serial number again.
    ForgetGpu(u64),
    /// The stream with this number has no transfer left, and will have none.
    ForgetStream(u64),
    /// Asks the thread to clear this flag, as a sign of life.
    Ping(Arc<AtomicBool>),
    Stop,
}

/// A lock-free queue of commands, which wakes the I/O thread if it sleeps.
#[derive(Clone)]
pub struct Mailbox(Arc<Shared>);

struct Shared {
    queue: mpsc::Sender<Command>,
    /// Stands for any number of `PollRings`, so that a client cannot fill the queue with them.
    must_poll: AtomicBool,
    wakeup: Arc<Wakeup>,
}

/// The I/O thread's end.
pub struct Inbox(mpsc::Receiver<Command>, Arc<Shared>);

impl Inbox {
    pub fn take(&self) -> Option<Command> {
        let flag = &self.1.must_poll;
        let must_poll = || flag.load(Ordering::SeqCst) && flag.swap(false, Ordering::SeqCst);
        self.0.try_recv().ok().or_else(|| must_poll().then_some(Command::PollRings))
    }
}

impl Mailbox {
    pub fn new(wakeup: Arc<Wakeup>) -> (Self, Inbox) {
        let (queue, inbox) = mpsc::channel();
        let shared = Arc::new(Shared { queue, must_poll: false.into(), wakeup });
        (Self(shared.clone()), Inbox(inbox, shared))
    }

    pub fn send(&self, command: Command) {
        match command {
            Command::PollRings => self.0.must_poll.store(true, Ordering::SeqCst),
            // Sending fails only after `Stop`, when the thread has nothing left to do.
            _ => drop(self.0.queue.send(command)),
        }
        self.0.wakeup.wake();
    }

    /// A callback that sends a command. It may outlive the drive, so it does not keep the eventfd open.
    pub fn sender_of(&self, command: Command) -> impl FnOnce() + Send + use<> {
        let shared = Arc::downgrade(&self.0);
        move || shared.upgrade().map_or((), |shared| Self(shared).send(command))
    }
}
