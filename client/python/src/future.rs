//! `gpuferry.Future`, and what lets an event loop wait for one.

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

use crate::{
    completion::{Completion, OrRaise},
    wait::wait,
};

/// A transfer under way. Call `result`, or await it.
///
/// It keeps its memory alive until it ends, also if this is dropped. A failure that nobody asks for is logged.
#[pyclass(frozen, weakref, module = "gpuferry")]
pub struct Future {
    /// Left alone in a forked child, where the thread that it belongs to is missing.
    own: ManuallyDrop<(Shared<Pending>, Control)>,
    generation: Generation,
}

impl Future {
    pub fn new(pending: Pending) -> Self {
        let control = pending.control();
        Self { own: ManuallyDrop::new((pending.shared(), control)), generation: Generation::current() }
    }

    fn own(&self) -> PyResult<&(Shared<Pending>, Control)> {
        match self.generation.is_inherited() {
            true => {
                Err(PyRuntimeError::new_err("this transfer belongs to the parent process; wait for it there"))
            }
            false => Ok(&self.own),
        }
    }
}

impl Drop for Future {
    fn drop(&mut self) {
        if !self.generation.is_inherited() {
            // SAFETY: it is dropped only here, and not used again.
            unsafe { ManuallyDrop::drop(&mut self.own) };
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
        Ok((&wait(py, timeout, self.own()?.0.clone())?.or_raise(py)?).into())
    }

    /// Whether it has ended, well or not.
    fn done(&self) -> PyResult<bool> {
        Ok(self.own()?.1.has_ended())
    }

    /// Asks it to stop, and returns False if it has ended already. It still ends only once its memory
    /// is no longer touched: with ECANCELED, unless it was too far along.
    fn cancel(&self) -> PyResult<bool> {
        self.own()?.1.cancel();
        Ok(!self.done()?)
    }

    /// Bytes moved so far, updated up to ten times a second.
    #[getter]
    fn progress(&self) -> PyResult<u64> {
        Ok(self.own()?.1.progress())
    }

    /// Waits until its memory may be changed: for a write, often well before the data is durable.
    /// From then on a write cannot be sent again, so it fails if the daemon is lost.
    #[pyo3(signature = (timeout = None))]
    fn wait_reusable(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        wait(py, timeout, self.own()?.1.reusable())
    }

    /// `wait_reusable` as a coroutine.
    fn reusable(this: Bound<'_, Self>) -> PyResult<Bound<'_, PyAny>> {
        this.py().import("gpuferry._asyncio")?.call_method1("reusable", (this,))
    }

    fn __await__(this: Bound<'_, Self>) -> PyResult<Bound<'_, PyAny>> {
        this.py().import("gpuferry._asyncio")?.call_method1("result", (this,))?.call_method0("__await__")
    }

    fn _subscribe(&self, bell: &Bell, token: u64, until_reusable: bool) -> PyResult<Subscription> {
        let (pending, control) = self.own()?.clone();
        let future = if until_reusable {
            async move { control.reusable().await }.boxed()
        } else {
            pending.map(drop).boxed()
        };
        Ok(Subscription(
            Mutex::new(future.fuse().boxed()),
            Waker::from(Arc::new(Ring(bell.0.clone(), token))),
        ))
    }
}

struct Rung {
    tokens: Mutex<Vec<u64>>,
    event: OwnedFd,
}

struct Ring(Arc<Rung>, u64);

impl Wake for Ring {
    fn wake(self: Arc<Self>) {
        self.0.tokens.lock().push(self.1);
        let _ = rustix::io::write(&self.0.event, &1u64.to_ne_bytes());
    }
}

/// A descriptor that becomes readable when a subscription may have news.
#[pyclass(frozen)]
pub struct Bell(Arc<Rung>);

#[pymethods]
impl Bell {
    #[new]
    fn new() -> std::io::Result<Self> {
        Ok(Self(Arc::new(Rung {
            tokens: Mutex::default(),
            event: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        })))
    }

    fn fileno(&self) -> i32 {
        self.0.event.as_raw_fd()
    }

    /// The tokens of the subscriptions that rang.
    fn take(&self) -> Vec<u64> {
        let _ = rustix::io::read(&self.0.event, &mut [0; 8]);
        std::mem::take(&mut self.0.tokens.lock())
    }
}

#[pyclass(frozen)]
pub struct Subscription(Mutex<BoxFuture<'static, ()>>, Waker);

#[pymethods]
impl Subscription {
    /// Whether the wait is over. If not, the bell will ring.
    fn poll(&self) -> bool {
        self.0.lock().poll_unpin(&mut Context::from_waker(&self.1)).is_ready()
    }
}
