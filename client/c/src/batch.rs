//! Submitting a batch of transfers, waiting for it and cancelling it.

use std::{
    ffi::{c_int, c_void},
    sync::OnceLock,
};

use gpuferry_client::{Client, Control, Pending};
use parking_lot::Mutex;

use crate::abi::PENDING;
use crate::arguments;
use crate::completion::{Completion, Outcome};
use crate::error::{guard, invalid};
use crate::handle::{self, Handle};
use crate::transfer::{self, Transfer};
use crate::wait::{self, Deadline};

pub struct Batch(Vec<Submitted>);

struct Submitted {
    /// A `Pending` wakes only one waiter. That waiter holds this lock, and any others wait for the lock.
    pending: Mutex<Pending>,
    /// Cancels the transfer without that lock.
    control: Control,
    outcome: OnceLock<Outcome>,
}

impl Submitted {
    fn new(pending: Pending) -> Self {
        Self { control: pending.control(), pending: pending.into(), outcome: OnceLock::new() }
    }

    /// Only the `Pending` knows of a transfer whose task has panicked.
    fn has_ended(&self) -> bool {
        self.control.has_ended() || self.pending.try_lock().is_some_and(|pending| pending.is_done())
    }

    /// Returns `None` if the transfer has not ended by the deadline.
    fn wait(&self, deadline: Deadline) -> Option<&Outcome> {
        if let Some(outcome) = self.outcome.get() {
            return Some(outcome);
        }
        let time = match deadline {
            // A caller that only looks must not become the thread that polls a ring for the others.
            Deadline::Now if !self.has_ended() => return None,
            Deadline::Now | Deadline::Never => None,
            Deadline::At(time) => Some(time),
        };
        let mut pending = match time {
            Some(time) => self.pending.try_lock_until(time)?,
            None => self.pending.lock(),
        };
        if let Some(outcome) = self.outcome.get() {
            return Some(outcome);
        }
        let result = wait::until(time, &mut *pending)?;
        Some(self.outcome.get_or_init(|| Outcome::new(result)))
    }
}

impl Batch {
    fn cancel(&self) {
        let unfinished = self.0.iter().filter(|transfer| transfer.outcome.get().is_none());
        unfinished.for_each(|transfer| transfer.control.cancel());
    }

    /// Returns whether every transfer has ended by the deadline.
    fn wait(&self, deadline: Deadline) -> bool {
        self.0.iter().all(|transfer| transfer.wait(deadline).is_some())
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuferry_submit(
    client: *mut Handle<Client>,
    transfers: *const Transfer,
    count: usize,
    stream: *mut c_void,
    batch: *mut *mut Handle<Batch>,
) -> c_int {
    let submit = || {
        // SAFETY: the caller keeps the client, the transfers and the stream during the call.
        let (client, transfers) = unsafe {
            (handle::borrow("client", client)?, transfer::read_all(transfers, count, stream as usize)?)
        };
        Ok(Batch(transfers.into_iter().map(|transfer| Submitted::new(client.submit(transfer))).collect()))
    };
    // SAFETY: `batch` is NULL or the caller's variable.
    unsafe { handle::create("batch", batch, submit) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuferry_wait(batch: *mut Handle<Batch>, timeout_ns: i64) -> c_int {
    guard(|| {
        // SAFETY: the caller keeps the batch during the call.
        let batch = unsafe { handle::borrow("batch", batch) }?;
        if !batch.wait(Deadline::after(timeout_ns)) {
            return Ok(PENDING);
        }
        for (index, outcome) in batch.0.iter().filter_map(|transfer| transfer.outcome.get()).enumerate() {
            outcome.result().map_err(|error| error.at("transfer", index))?;
        }
        Ok(0)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuferry_wait_one(
    batch: *mut Handle<Batch>,
    index: usize,
    timeout_ns: i64,
    completion: *mut Completion,
) -> c_int {
    guard(|| {
        // SAFETY: the caller keeps the batch during the call.
        let Batch(transfers) = unsafe { handle::borrow("batch", batch) }?;
        let Some(transfer) = transfers.get(index) else {
            return Err(invalid!("index is {index}, but the batch has {}; count from 0", transfers.len()));
        };
        // SAFETY: the completion is NULL or the caller's variable.
        let size = (!completion.is_null()).then(|| unsafe { arguments::size(completion) }).transpose()?;
        let Some(outcome) = transfer.wait(Deadline::after(timeout_ns)) else { return Ok(PENDING) };
        if let Some(size) = size {
            // SAFETY: as above. The batch owns the strings until it is freed.
            unsafe { arguments::write(completion, size, &outcome.completion()) };
        }
        outcome.result().map(|()| 0)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuferry_cancel(batch: *mut Handle<Batch>) -> c_int {
    guard(|| {
        // SAFETY: the caller keeps the batch during the call.
        unsafe { handle::borrow("batch", batch) }?.cancel();
        Ok(0)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuferry_free_batch(batch: *mut Handle<Batch>) {
    let finish = |batch: Batch| {
        batch.cancel();
        batch.wait(Deadline::Never);
    };
    // SAFETY: the caller gives the handle up.
    unsafe { handle::free(batch, finish) }
}
