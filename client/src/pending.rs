//! A submitted transfer.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    task::{Context, Poll},
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, oneshot},
    task::JoinHandle,
};
use tokio_util::sync::CancellationToken;

use crate::{
    Client, Completion, Error, Result,
    blocking::block_on,
    buffer::Claim,
    ring::{Place, Ring},
};

/// What a transfer's task and its [`Pending`] share.
#[derive(Default)]
pub(crate) struct Status {
    pub cancel: CancellationToken,
    memory: Mutex<Memory>,
    freed: Notify,
    bytes: AtomicU64,
}

#[derive(Default)]
struct Memory {
    claims: Vec<Claim>,
    /// The attempt under way needs it no more.
    is_free: bool,
    /// The caller has been told so, and may have changed it.
    is_given_back: bool,
    has_ended: bool,
    unseen_failure: Option<Error>,
}

impl Drop for Status {
    fn drop(&mut self) {
        if let Some(error) =
            self.memory.get_mut().unseen_failure.take().filter(|it| it.errno() != libc::ECANCELED)
        {
            tracing::warn!("a transfer that nobody waited for has failed: {error}");
        }
    }
}

impl Status {
    pub fn hold(&self, claims: Vec<Claim>) {
        self.memory.lock().claims = claims;
    }

    pub fn advance(&self, bytes: u64, reusable: bool) {
        self.bytes.fetch_max(bytes, Ordering::Relaxed);
        if reusable {
            self.memory.lock().is_free = true;
            self.freed.notify_waiters();
        }
    }

    pub fn end(&self, result: &Result<Completion>) {
        {
            let mut memory = self.memory.lock();
            memory.claims.clear();
            (memory.has_ended, memory.unseen_failure) = (true, result.as_ref().err().cloned());
        }
        self.advance(result.as_ref().map_or(0, |completion| completion.bytes), true);
    }

    /// Takes the memory for another attempt, unless the caller has it back.
    pub fn take_again(&self) -> bool {
        let mut memory = self.memory.lock();
        memory.is_free = memory.is_given_back;
        !memory.is_given_back
    }

    fn give_back(&self) -> bool {
        let mut memory = self.memory.lock();
        if memory.is_free {
            memory.is_given_back = true;
            memory.claims.clear();
        }
        memory.is_free
    }
}

/// A transfer under way: await it, or call [`wait`](Self::wait). If it is dropped, the transfer still
/// runs to its end and keeps its memory until then, and a failure is logged.
#[must_use = "a transfer's failure shows only in its result"]
pub struct Pending {
    pub(crate) runner: Runner,
    pub(crate) control: Control,
    pub(crate) _client: Client,
}

pub(crate) enum Runner {
    Task(JoinHandle<Result<Completion>>),
    Ring(Place, oneshot::Receiver<Result<Completion>>),
    /// The client could not start it.
    Nobody,
}

/// All of a [`Pending`] but its result, for other threads to hold.
#[derive(Clone)]
pub struct Control(pub(crate) Arc<Status>, pub(crate) Option<Arc<Ring>>);

impl Control {
    fn ring(&self) -> Option<&Ring> {
        self.1.as_deref().filter(|ring| !ring.generation.is_inherited())
    }

    /// Asks it to stop. It still ends once, with `ECANCELED` unless it was too far along.
    pub fn cancel(&self) {
        self.0.cancel.cancel();
        self.ring().filter(|_| !self.has_ended()).into_iter().for_each(|ring| ring.abort.cancel());
    }

    /// Whether it has ended, and no longer touches its memory.
    pub fn has_ended(&self) -> bool {
        self.ring().into_iter().for_each(Ring::reap);
        self.0.memory.lock().has_ended
    }

    /// Bytes moved so far, updated up to ten times a second.
    pub fn progress(&self) -> u64 {
        self.0.bytes.load(Ordering::Relaxed)
    }

    /// Resolves once its memory may be changed: for a write, often well before the data is durable.
    /// From then on the write cannot be sent again, so it fails if the daemon is lost.
    pub async fn reusable(&self) {
        loop {
            let freed = self.0.freed.notified();
            self.ring().into_iter().for_each(Ring::park);
            if self.0.give_back() {
                return;
            }
            freed.await;
        }
    }
}

impl Pending {
    /// A way to cancel and observe it while something else waits for it.
    pub fn control(&self) -> Control {
        self.control.clone()
    }

    /// See [`Control::cancel`].
    pub fn cancel(&self) {
        self.control.cancel();
    }

    /// Whether it has ended.
    pub fn is_done(&self) -> bool {
        match &self.runner {
            Runner::Task(task) => task.is_finished(),
            Runner::Ring(..) | Runner::Nobody => self.control.has_ended(),
        }
    }

    /// See [`Control::progress`].
    pub fn progress(&self) -> u64 {
        self.control.progress()
    }

    /// See [`Control::reusable`].
    pub async fn reusable(&self) {
        self.control.reusable().await;
    }

    /// Blocks until its memory may be changed.
    pub fn wait_reusable(&self) {
        block_on(self.reusable());
    }

    /// Blocks until it ends.
    pub fn wait(self) -> Result<Completion> {
        block_on(self)
    }
}

impl Future for Pending {
    type Output = Result<Completion>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { runner, control, .. } = &mut *self;
        let result = match (runner, control.ring()) {
            (Runner::Task(task), _) => std::task::ready!(Pin::new(task).poll(context))?,
            (Runner::Ring(place, result), Some(ring)) => {
                ring.reap();
                let Poll::Ready(result) = Pin::new(result).poll(context) else {
                    // Spinning through the executor leaves it free to run other tasks between looks.
                    if ring.keep_looking(*place, context.waker()) {
                        context.waker().wake_by_ref();
                    }
                    return Poll::Pending;
                };
                result.unwrap_or_else(|_| Err(Error::closed()))
            }
            _ => Err(Error::closed()),
        };
        if result.is_err() {
            self.control.0.memory.lock().unseen_failure = None;
        }
        Poll::Ready(result)
    }
}
