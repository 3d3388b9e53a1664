//! Results and errors as Python sees them.

use std::{ffi::OsString, os::unix::ffi::OsStringExt, time::SystemTime};

use gpuferry_client::{self as client, proto};
use pyo3::{exceptions::PyOSError, prelude::*};

/// Where a transfer's time went, in seconds. Storage and copy overlap, so the parts can add up to more
/// than the total.
#[pyclass(frozen, get_all, module = "gpuferry")]
#[derive(Debug, Clone, Default)]
pub struct Timing {
    /// When it started, as `time.time()` counts.
    start: f64,
    /// From the start to its first I/O or copy.
    queued: f64,
    /// While it had file I/O in flight.
    storage: f64,
    /// While it had a copy in flight.
    copy: f64,
    /// The time spent making it durable.
    sync: f64,
    /// From start to completion.
    total: f64,
}

/// How a transfer ran. The fields from `path` on are set only by `Client.watch`.
#[pyclass(frozen, get_all, module = "gpuferry")]
#[derive(Default)]
pub struct Completion {
    /// Bytes done: all of them on success.
    bytes: u64,
    /// Bytes that passed through a bounce buffer, the daemon's or the client's.
    bytes_bounced: u64,
    /// Bytes that came from the read-through cache.
    bytes_from_cache: u64,
    /// Bytes that came from a read that another transfer had started.
    bytes_shared: u64,
    /// "host", "staged" or "gds".
    route: &'static str,
    /// Who copied to or from the GPU: "daemon" or "client". None for host memory.
    copied_by: Option<&'static str>,
    /// "io_uring", "threads" or "cufile".
    engine: &'static str,
    /// Why this route and copier were chosen, and every fallback.
    reason: String,
    /// The stable names of the fallbacks.
    fallbacks: Vec<String>,
    /// Where the time went.
    timing: Timing,
    /// The file, as its client named it.
    path: Option<OsString>,
    /// The folder; empty for a file that was passed as a descriptor.
    folder: Option<String>,
    /// "host" or a GPU's UUID.
    device: Option<String>,
    /// "read" or "write".
    direction: Option<&'static str>,
    /// "urgent", "normal" or "bulk".
    priority: Option<&'static str>,
    /// The client's process.
    pid: Option<u32>,
    /// The client's GPUFERRY_JOB, or else its cgroup or user.
    job: Option<String>,
    /// Why it failed, if it did.
    error: Option<String>,
    /// Completions dropped before this one, because the watcher was slow.
    missed: u64,
}

impl From<&client::Completion> for Completion {
    fn from(done: &client::Completion) -> Self {
        let time = done.timing;
        let start = time.start.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let [start, queued, storage, copy, sync, total] =
            [start, time.queued, time.storage, time.copy, time.sync, time.total].map(|it| it.as_secs_f64());
        Self {
            bytes: done.bytes,
            bytes_bounced: done.bytes_bounced,
            bytes_from_cache: done.bytes_from_cache,
            bytes_shared: done.bytes_shared,
            route: done.route.name(),
            copied_by: done.copied_by.map(client::Copier::name),
            engine: done.engine.name(),
            reason: done.reason.clone(),
            fallbacks: done.fallbacks.iter().map(|it| it.kind.clone()).collect(),
            timing: Timing { start, queued, storage, copy, sync, total },
            ..Self::default()
        }
    }
}

impl From<proto::WatchResponse> for Completion {
    fn from(mut event: proto::WatchResponse) -> Self {
        let mut done = event.completion.take().unwrap_or_default();
        Self {
            error: done.error.take().map(|error| error.message),
            direction: Some(event.direction().name()),
            priority: Some(event.priority().name()),
            path: Some(OsString::from_vec(event.path)),
            folder: Some(event.folder),
            device: Some(event.device),
            pid: Some(event.pid),
            job: Some(event.job),
            missed: event.missed,
            ..Self::from(&client::Completion::from(done))
        }
    }
}

#[pymethods]
impl Timing {
    fn __repr__(&self) -> String {
        let Self { queued, storage, copy, sync, total, .. } = self;
        format!(
            "Timing(queued={queued:.6}, storage={storage:.6}, copy={copy:.6}, sync={sync:.6}, total={total:.6})"
        )
    }
}

#[pymethods]
impl Completion {
    fn __repr__(&self) -> String {
        let Self { bytes, route, copied_by, engine, reason, timing, .. } = self;
        let copied_by = copied_by.map_or("None".into(), |name| format!("{name:?}"));
        format!(
            "Completion(bytes={bytes}, route={route:?}, copied_by={copied_by}, engine={engine:?}, reason={reason:?}, timing={})",
            timing.__repr__()
        )
    }
}

pub trait OrRaise<T> {
    /// Converts an error to the `OSError` subclass for its errno, with the attribute `bytes_done`.
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for client::Result<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| os_error(py, error.errno(), &error.to_string(), error.bytes_done()))
    }
}

pub fn os_error(py: Python<'_>, errno: i32, message: &str, bytes_done: u64) -> PyErr {
    let exception = py.get_type::<PyOSError>().call1((errno, message));
    let completed = exception.and_then(|it| it.setattr("bytes_done", bytes_done).map(|()| it));
    completed.map_or_else(|error| error, PyErr::from_value)
}
