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
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::{Client, Completion, Result, blocking::block_on, buffer::Claim};

/// What a transfer's task and its [`Pending`] share.
#[derive(Default)]
pub(crate) struct Status {
    pub cancel: CancellationToken,
    pub claims: Mutex<Vec<Claim>>,
    reusable: CancellationToken,
    bytes: AtomicU64,
}

impl Status {
    pub fn advance(&self, bytes: u64, reusable: bool) {
        self.bytes.fetch_max(bytes, Ordering::Relaxed);
        if reusable {
            self.claims.lock().clear();
            self.reusable.cancel();
        }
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
    pub async fn reusable(&self) {
        self.status.reusable.cancelled().await;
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
