//! `gpuferry.Future`, and what lets an event loop or a thread wait for many.

use std::{
    mem::ManuallyDrop,
    os::fd::{AsRawFd, OwnedFd},
    sync::Arc,
    task::{Context, Wake, Waker},
};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use gpuferry_client::{Control, Pending};
use gpuferry_os::fork::Generation;
use parking_lot::Mutex;
use pyo3::{exceptions::PyRuntimeError, prelude::*};
use rustix::event::{EventfdFlags, eventfd};

use crate::completion::{Completion, OrRaise};
use crate::inbox;
use crate::tensors::Tensors;
use crate::wait::wait;

/// A transfer in flight. Call `result`, or await it.
///
/// The transfer keeps its memory alive until it ends, even if this is dropped. An unretrieved error is
/// logged.
#[pyclass(frozen, weakref, module = "gpuferry")]
pub struct Future {
    /// Never used or dropped in a forked child, which lacks the thread that serves it.
    inner: ManuallyDrop<(Shared<Pending>, Control)>,
    generation: Generation,
    tensors: Option<Arc<Tensors>>,
}

impl Future {
    pub fn new(pending: Pending, tensors: Option<Arc<Tensors>>) -> Self {
        let control = pending.control();
        Self {
            inner: ManuallyDrop::new((pending.shared(), control)),
            generation: Generation::current(),
            tensors,
        }
    }

    /// Gives the tensors back, once the transfer has finished with their memory. The inbox would do so later.
    fn finish(&self, py: Python<'_>) {
        self.tensors.iter().for_each(|tensors| tensors.finish(py));
    }

    fn inner(&self) -> PyResult<&(Shared<Pending>, Control)> {
        let inherited =
            || PyRuntimeError::new_err("this transfer belongs to the parent process; wait for it there");
        (!self.generation.is_inherited()).then_some(&*self.inner).ok_or_else(inherited)
    }
}

impl Drop for Future {
    fn drop(&mut self) {
        if !self.generation.is_inherited() {
            // SAFETY: it is dropped only here, and not used again.
            unsafe { ManuallyDrop::drop(&mut self.inner) };
        }
    }
}

#[pymethods]
impl Future {
    /// Waits for the end, and returns the completion or raises the matching OSError, whose
    /// `bytes_done` is the prefix that did arrive. After `timeout` seconds it raises TimeoutError,
    /// and the transfer goes on.
    #[pyo3(signature = (timeout = None))]
    fn result(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Completion> {
        let result = wait(py, timeout, self.inner()?.0.clone())?;
        self.finish(py);
        let completion = result.or_raise(py)?;
        self.tensors.iter().try_for_each(|tensors| tensors.check(py))?;
        Ok((&completion).into())
    }

    /// Whether it has ended, successfully or not.
    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        let has_ended = self.inner()?.1.has_ended();
        if has_ended {
            inbox::drain(py);
            self.finish(py);
        }
        Ok(has_ended)
    }

    /// Requests cancellation, and returns False if it has already ended. It ends only once nothing accesses
    /// its memory: with ECANCELED, unless it was too far along.
    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        let was_pending = !self.done(py)?;
        self.inner()?.1.cancel();
        Ok(was_pending)
    }

    /// Bytes moved so far, updated up to ten times a second.
    #[getter]
    fn progress(&self) -> PyResult<u64> {
        Ok(self.inner()?.1.progress())
    }

    /// Waits until its memory may be changed: for a write, often well before the data is durable.
    /// From then on a write cannot be sent again, so it fails if the daemon is lost. An array, a
    /// `bytearray` or an `mmap` can be resized or closed only after the end.
    #[pyo3(signature = (timeout = None))]
    fn wait_reusable(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        wait(py, timeout, self.inner()?.1.reusable()).map(|()| self.finish(py))
    }

    /// Calls `callback` with this future once it has ended: now if it has, and otherwise on a thread of the
    /// package, in the order of adding. An exception that it raises is logged.
    fn add_done_callback(this: Bound<'_, Self>, callback: Bound<'_, PyAny>) -> PyResult<()> {
        this.py().import("gpuferry._callbacks")?.call_method1("add", (this, callback)).map(drop)
    }

    /// `wait_reusable` as a coroutine.
    fn reusable(this: Bound<'_, Self>) -> PyResult<Bound<'_, PyAny>> {
        this.py().import("gpuferry._asyncio")?.call_method1("reusable", (this,))
    }

    fn __await__(this: Bound<'_, Self>) -> PyResult<Bound<'_, PyAny>> {
        this.py().import("gpuferry._asyncio")?.call_method1("result", (this,))?.call_method0("__await__")
    }

    fn _subscribe(&self, notifier: &Notifier, token: u64, until_reusable: bool) -> PyResult<Subscription> {
        let (pending, control) = self.inner()?.clone();
        let future = if until_reusable {
            async move { control.reusable().await }.boxed()
        } else {
            pending.map(drop).boxed()
        };
        let waker = Waker::from(Arc::new(TokenWaker(notifier.0.clone(), token)));
        Ok(Subscription(Mutex::new(future.fuse().boxed()), waker))
    }
}

struct WakeQueue {
    tokens: Mutex<Vec<u64>>,
    event: OwnedFd,
}

struct TokenWaker(Arc<WakeQueue>, u64);

impl Wake for TokenWaker {
    fn wake(self: Arc<Self>) {
        self.0.tokens.lock().push(self.1);
        let _ = rustix::io::write(&self.0.event, &1u64.to_ne_bytes());
    }
}

/// An eventfd that becomes readable when a subscription should be polled again.
#[pyclass(frozen)]
pub struct Notifier(Arc<WakeQueue>);

#[pymethods]
impl Notifier {
    #[new]
    fn new() -> std::io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new(WakeQueue { tokens: Mutex::default(), event })))
    }

    fn fileno(&self) -> i32 {
        self.0.event.as_raw_fd()
    }

    /// Takes the tokens of the subscriptions that were woken.
    fn take(&self) -> Vec<u64> {
        let _ = rustix::io::read(&self.0.event, &mut [0; 8]);
        std::mem::take(&mut self.0.tokens.lock())
    }
}

#[pyclass(frozen)]
pub struct Subscription(Mutex<BoxFuture<'static, ()>>, Waker);

#[pymethods]
impl Subscription {
    /// Whether the wait is over. If not, the notifier becomes readable when this should be called again.
    fn poll(&self) -> bool {
        self.0.lock().poll_unpin(&mut Context::from_waker(&self.1)).is_ready()
    }
}
