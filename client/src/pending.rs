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
use tokio::{sync::Notify, task::JoinHandle};
use tokio_util::sync::CancellationToken;

use crate::{Client, Completion, Result, blocking::block_on, buffer::Claim};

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

    pub fn end(&self, bytes: u64) {
        self.memory.lock().claims.clear();
        self.advance(bytes, true);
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
/// runs to its end and keeps its memory until then.
#[must_use = "a transfer's failure shows only in its result"]
pub struct Pending {
    pub(crate) task: JoinHandle<Result<Completion>>,
    pub(crate) status: Arc<Status>,
    pub(crate) _client: Client,
}

impl Pending {
    /// Asks it to stop. It still ends once, with `ECANCELED` unless it was too far along.
    pub fn cancel(&self) {
        self.status.cancel.cancel();
    }

    /// Whether it has ended.
    pub fn is_done(&self) -> bool {
        self.task.is_finished()
    }

    /// Bytes moved so far, updated up to ten times a second.
    pub fn progress(&self) -> u64 {
        self.status.bytes.load(Ordering::Relaxed)
    }

    /// Resolves once its memory may be changed: for a write, often well before the data is durable.
    /// From then on the write cannot be sent again, so it fails if the daemon is lost.
    pub async fn reusable(&self) {
        loop {
            let freed = self.status.freed.notified();
            if self.status.give_back() {
                return;
            }
            freed.await;
        }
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
        Pin::new(&mut self.task).poll(context)?
    }
}
