//! The live state of one submitted transfer, which its task and the caller share.

use std::sync::{
    OnceLock,
    atomic::{AtomicU64, Ordering},
};

use futures::FutureExt;
use gpuferry_os::fork::Generation;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{Claim, Completion, Error, Result};

#[derive(Default)]
pub(crate) struct Status {
    pub cancel: CancellationToken,
    /// Notified when the transfer no longer needs its memory.
    pub became_reusable: Notify,
    /// For a write in place to a path: the identity of the file that the path named before the first attempt.
    pub first_file: OnceLock<Option<(u64, u64, u64)>>,
    state: Mutex<(Stage, Vec<Claim>)>,
    bytes: AtomicU64,
    pub generation: Generation,
}

#[derive(Default)]
enum Stage {
    #[default]
    UsingMemory,
    /// The current attempt has finished with the memory, but the caller has not been told.
    Reusable,
    /// The caller has been told and may have changed the memory, so the transfer cannot be retried.
    Returned,
    /// Holds the error, if any, until the caller has seen it.
    Ended(Option<Error>),
}

impl Status {
    /// Keeps the claims on the transfer's buffers until it ends or the caller takes the memory back.
    pub fn hold(&self, claims: Vec<Claim>) {
        self.state.lock().1 = claims;
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    pub fn advance(&self, bytes: u64, reusable: bool) {
        self.bytes.fetch_max(bytes, Ordering::Relaxed);
        if reusable {
            if let (stage @ Stage::UsingMemory, _) = &mut *self.state.lock() {
                *stage = Stage::Reusable;
            }
            self.became_reusable.notify_waiters();
        }
    }

    pub fn end(&self, result: &Result<Completion>) {
        self.advance(result.as_ref().map_or(0, |completion| completion.bytes), false);
        *self.state.lock() = (Stage::Ended(result.as_ref().err().cloned()), Vec::new());
        self.became_reusable.notify_waiters();
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.state.lock().0, Stage::Ended(_))
    }

    pub fn mark_error_seen(&self) {
        if let (Stage::Ended(error), _) = &mut *self.state.lock() {
            *error = None;
        }
    }

    /// Takes the memory for another attempt. Returns false if the caller already has it back.
    pub fn reclaim_memory(&self) -> bool {
        let (stage, _) = &mut *self.state.lock();
        if let Stage::Reusable = stage {
            *stage = Stage::UsingMemory;
        }
        matches!(stage, Stage::UsingMemory)
    }

    /// Returns the memory to the caller, or false if the transfer still needs it.
    pub fn return_memory(&self) -> bool {
        let mut state = self.state.lock();
        if let Stage::Reusable = state.0 {
            *state = (Stage::Returned, Vec::new());
        }
        !matches!(state.0, Stage::UsingMemory)
    }
}

impl Drop for Status {
    fn drop(&mut self) {
        if let (Stage::Ended(Some(error)), _) = self.state.get_mut()
            && error.errno() != libc::ECANCELED
        {
            tracing::warn!(
                "a transfer that nobody waited for has failed: {error}. Wait for each transfer's result, and repeat this one"
            );
        }
    }
}

/// Runs a future. If the token is cancelled first, drops the future and fails with `ECANCELED`.
pub(crate) fn cancellable<F: Future>(
    cancel: &CancellationToken,
    future: F,
) -> impl Future<Output = Result<F::Output>> {
    cancel.run_until_cancelled(future).map(|output| output.ok_or_else(Error::cancelled))
}
