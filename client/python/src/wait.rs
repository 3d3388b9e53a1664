//! Waits for a future with the GIL released, while still handling Ctrl-C.

use std::{
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use pyo3::{
    exceptions::{PyTimeoutError, PyValueError},
    prelude::*,
};

use crate::inbox;

const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn wait_until<T>(until: Instant, mut poll: impl FnMut() -> Poll<T>) -> Poll<T> {
    loop {
        thread::park_timeout(until.saturating_duration_since(Instant::now()));
        let state = poll();
        if state.is_ready() || Instant::now() >= until {
            return state;
        }
    }
}

/// Waits up to `timeout` without running Python code, since a destructor cannot raise an exception.
pub fn wait_in_destructor(timeout: Duration, future: impl Future<Output = ()> + Send) {
    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Unpark(thread::current()))));
    let mut poll = || future.as_mut().poll(&mut Context::from_waker(&waker));
    if poll().is_pending() {
        Python::try_attach(|py| py.detach(|| wait_until(Instant::now() + timeout, poll).is_ready()));
    }
}

fn timed_out(py: Python<'_>) -> PyErr {
    let message = "the wait timed out; the transfer goes on unless it is cancelled";
    // Before Python 3.11, asyncio and concurrent.futures have timeout errors of their own.
    let combined = || py.import("gpuferry._timeouts")?.call_method1("WaitTimeoutError", (message,));
    match (py.version_info() < (3, 11)).then(combined) {
        Some(Ok(error)) => PyErr::from_value(error),
        _ => PyTimeoutError::new_err(message),
    }
}

/// `timeout` is in seconds. If it passes, or a signal handler raises, the future is dropped.
pub fn wait<T: Send>(
    py: Python<'_>,
    timeout: Option<f64>,
    future: impl Future<Output = T> + Send,
) -> PyResult<T> {
    if timeout.is_some_and(f64::is_nan) {
        return Err(PyValueError::new_err("the timeout is not a number; give seconds, or None"));
    }
    let deadline =
        timeout.and_then(|it| Instant::now().checked_add(Duration::try_from_secs_f64(it.max(0.0)).ok()?));
    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Unpark(thread::current()))));
    let mut poll = || future.as_mut().poll(&mut Context::from_waker(&waker));
    // Poll first, so that a future that is already done does not release the GIL.
    let mut state = poll();
    loop {
        inbox::drain(py);
        if let Poll::Ready(output) = state {
            return Ok(output);
        }
        py.check_signals()?;
        let left = deadline.map_or(SIGNAL_INTERVAL, |it| it.saturating_duration_since(Instant::now()));
        if left.is_zero() {
            return Err(timed_out(py));
        }
        let until = Instant::now() + left.min(SIGNAL_INTERVAL);
        state = py.detach(|| wait_until(until, &mut poll));
    }
}
