//! How other threads reach an I/O thread.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering, fence},
        mpsc,
    },
    time::Duration,
};

use crossbeam_queue::ArrayQueue;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use super::{
    Binding,
    pool::{Arena, PoolKey},
};
use crate::{Result, scheduler::MOST_IN_FLIGHT, transfer::Transfer};

pub enum Message {
    Start(Box<Transfer>),
    Ring(Box<Binding>),
    /// A ring has new reads.
    Look,
    /// Some transfer's cancel flag has been set.
    Cancelled,
    /// A chunk's `pread` or `pwrite` has returned a count or an errno.
    Stored {
        tag: usize,
        result: Result<u64, i32>,
    },
    /// A chunk's cuFile I/O has ended: at what was needed, at the end of the file, or at an error.
    StoredByCufile {
        tag: usize,
        moved: u64,
        result: Result<()>,
    },
    /// A chunk's GPU copies have ended. The list comes back to be used again.
    Copied {
        tag: usize,
        result: Result<()>,
        copies: Vec<(u64, u64, u64)>,
    },
    /// More bounce memory is ready.
    Grown {
        pool: PoolKey,
        arena: Result<Arc<Arena>>,
    },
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

/// A lock-free queue, with a bell that is rung only when the thread sleeps.
#[derive(Clone)]
pub struct Mailbox(Arc<Shared>);

struct Shared {
    queue: mpsc::Sender<Message>,
    /// For news of chunks, which must not allocate. Each chunk in flight has at most one here.
    results: ArrayQueue<Message>,
    bell: OwnedFd,
    /// Stands for any number of `Look`.
    must_look: AtomicBool,
    sleeping: AtomicBool,
}

/// The I/O thread's end.
pub struct Inbox(mpsc::Receiver<Message>, Mailbox);

impl Inbox {
    pub fn take(&self) -> Option<Message> {
        let shared = &self.1.0;
        let must_look =
            || shared.must_look.load(Ordering::SeqCst) && shared.must_look.swap(false, Ordering::SeqCst);
        shared
            .results
            .pop()
            .or_else(|| self.0.try_recv().ok())
            .or_else(|| must_look().then_some(Message::Look))
    }
}

impl Mailbox {
    pub fn new() -> io::Result<(Self, Inbox)> {
        let (queue, inbox) = mpsc::channel();
        let bell = eventfd(0, EventfdFlags::CLOEXEC)?;
        let results = ArrayQueue::new(MOST_IN_FLIGHT);
        let mailbox =
            Self(Arc::new(Shared { queue, results, bell, must_look: false.into(), sleeping: false.into() }));
        Ok((mailbox.clone(), Inbox(inbox, mailbox)))
    }

    pub fn post(&self, message: Message) {
        self.post_all([message]);
    }

    pub fn post_all(&self, messages: impl IntoIterator<Item = Message>) {
        for message in messages {
            let other = match message {
                Message::Stored { .. } | Message::StoredByCufile { .. } | Message::Copied { .. } => {
                    self.0.results.push(message).err()
                }
                Message::Look => {
                    self.0.must_look.store(true, Ordering::SeqCst);
                    None
                }
                _ => Some(message),
            };
            // Sending fails only after `Stop`, when nothing is left that the thread should hear of.
            other.into_iter().for_each(|message| drop(self.0.queue.send(message)));
        }
        fence(Ordering::SeqCst);
        if self.0.sleeping.swap(false, Ordering::SeqCst) {
            let _ = rustix::io::write(&self.0.bell, &1u64.to_ne_bytes());
        }
    }

    /// Before sleeping, the thread sets this and then looks at its inbox once more.
    pub(super) fn set_sleeping(&self, sleeping: bool) {
        self.0.sleeping.store(sleeping, Ordering::SeqCst);
        fence(Ordering::SeqCst);
    }

    /// An eventfd that becomes readable when there is mail for a sleeping thread.
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.0.bell.as_fd()
    }

    pub fn wait_for_bell(&self, timeout: Option<Duration>) {
        let timeout = timeout.and_then(|time| time.try_into().ok());
        if poll(&mut [PollFd::new(&self.0.bell, PollFlags::IN)], timeout.as_ref()) == Ok(1) {
            let _ = rustix::io::read(&self.0.bell, &mut [0; 8]);
        }
    }
}
