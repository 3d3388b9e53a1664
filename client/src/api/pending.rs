//! A submitted transfer.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use tokio::{sync::oneshot, task::JoinHandle};

use super::thread::ClientThread;
use crate::model::{Completion, Error, Result, Status};
use crate::run::ring::{ReadId, Ring};

/// Waits for one of this crate's futures. It ignores tokio's cooperative budget, since a calling task that
/// has used up its budget would wait forever.
pub(super) fn block_on<T>(future: impl Future<Output = T>) -> T {
    futures::executor::block_on(tokio::task::unconstrained(future))
}

/// A transfer under way: await it, or call [`wait`](Self::wait). If it is dropped, the transfer still
/// runs to its end and keeps its memory until then, and a failure is logged.
#[must_use = "a transfer's failure shows only in its result"]
pub struct Pending {
    pub(super) runner: Runner,
    pub(super) control: Control,
    pub(super) thread: Arc<ClientThread>,
}

pub(super) enum Runner {
    Task(JoinHandle<Result<Completion>>),
    Ring(ReadId, oneshot::Receiver<Result<Completion>>),
    /// The client was closed.
    NotStarted,
}

/// Cancels and observes a transfer. Unlike its [`Pending`], this can be cloned and shared between threads.
#[derive(Clone)]
pub struct Control {
    pub(super) status: Arc<Status>,
    pub(super) ring: Option<Arc<Ring>>,
}

impl Control {
    fn ring(&self) -> Option<&Ring> {
        self.ring.as_deref().filter(|ring| !ring.generation.is_inherited())
    }

    /// Asks the transfer to stop. It still ends exactly once, with `ECANCELED` unless it was too far along.
    pub fn cancel(&self) {
        self.status.cancel.cancel();
        self.ring().filter(|_| !self.has_ended()).into_iter().for_each(|ring| ring.abort.cancel());
    }

    /// Whether it has ended, and no longer touches its memory.
    pub fn has_ended(&self) -> bool {
        self.ring().into_iter().for_each(Ring::reap);
        self.status.has_ended()
    }

    /// Bytes moved so far, updated up to ten times a second.
    pub fn progress(&self) -> u64 {
        self.status.bytes()
    }

    /// Resolves once its memory may be changed: for a write, often well before the data is durable.
    /// From then on the write cannot be sent again, so it fails if the daemon is lost. A forked child cannot
    /// follow its parent's transfer, so there this resolves at once.
    pub async fn reusable(&self) {
        while !self.status.generation.is_inherited() {
            let reusable = self.status.became_reusable.notified();
            self.ring().into_iter().for_each(Ring::park);
            if self.status.return_memory() {
                return;
            }
            reusable.await;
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
            Runner::Ring(..) | Runner::NotStarted => self.control.has_ended(),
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
        let Self { runner, control, thread } = &mut *self;
        let result = match (runner, control.ring()) {
            // A forked child has no thread that could finish the task.
            (Runner::Task(task), _) if task.is_finished() || !thread.generation.is_inherited() => {
                std::task::ready!(Pin::new(task).poll(context))?
            }
            (Runner::Ring(read, result), Some(ring)) => {
                ring.reap();
                let Poll::Ready(result) = Pin::new(result).poll(context) else {
                    // Spinning by waking itself lets the executor run other tasks between polls.
                    if ring.should_spin(*read, context.waker()) {
                        context.waker().wake_by_ref();
                    }
                    return Poll::Pending;
                };
                result.unwrap_or_else(|_| Err(Error::closed()))
            }
            _ => Err(Error::closed()),
        };
        if result.is_err() {
            self.control.status.mark_error_seen();
        }
        Poll::Ready(result)
    }
}
