//! The native connection behind `gpuferry.Client`, and its watches.

use std::{ffi::OsString, path::PathBuf, str::FromStr, sync::Arc};

use futures::FutureExt;
use gpuferry_client::{self as client, Client, Direction, FileRef, Open, Options, Transfer, proto};
use gpuferry_os::text::printable;
use parking_lot::Mutex;
use pyo3::{exceptions::PyValueError, prelude::*, pybacked::PyBackedStr, types::PyInt};

use crate::buffer::Buffer;
use crate::captures::streams_to_follow;
use crate::completion::{Completion, OrRaise};
use crate::descriptors::duplicate;
use crate::future::Future;
use crate::handle::Handle;
use crate::inbox;
use crate::lease::{Hold, Locator};
use crate::segments::{Range, is_private_by_design, segments};
use crate::tensors::Tensors;
use crate::wait::wait;

fn parse_named<T: FromStr<Err = String>>(what: &str, text: &str) -> PyResult<T> {
    text.parse().map_err(|why| PyValueError::new_err(format!("unknown {what} '{}': {why}", printable(text))))
}

/// Block size, queue depth, parallelism, single submission and sequential requests.
type Tuning = (u32, u32, u32, Option<bool>, Option<bool>);

/// Route, direction, transfers, errors, fallbacks, bytes, and bytes bounced.
type Traffic = (&'static str, &'static str, u64, u64, u64, u64, u64);

#[pyclass(frozen)]
pub struct Connection(Client);

impl Connection {
    /// Takes a handle, a descriptor, or a path. A transfer keeps the second value, which is a descriptor's
    /// duplicate, so that other transfers can share it.
    fn file(&self, file: &Bound<'_, PyAny>) -> PyResult<(FileRef, Option<Arc<FileRef>>)> {
        if let Ok(handle) = file.cast::<Handle>() {
            return Ok((handle.get().file(file.py(), &self.0)?, None));
        }
        if file.is_instance_of::<PyInt>() {
            return duplicate(file).map(|shared| (FileRef::clone(&shared), Some(shared)));
        }
        Ok((file.extract::<PathBuf>()?.into(), None))
    }
}

#[pymethods]
impl Connection {
    #[new]
    fn new(
        py: Python<'_>,
        socket: Option<PathBuf>,
        strict: Option<bool>,
        daemon_command: Vec<OsString>,
    ) -> PyResult<Self> {
        inbox::start_logging();
        let mut options = socket.map_or_else(Options::default, Options::at);
        options.strict = strict.unwrap_or(options.strict);
        options.daemon_command = daemon_command;
        wait(py, None, Client::connect_with(options))?.or_raise(py).map(Self)
    }

    #[getter]
    fn socket(&self) -> OsString {
        self.0.socket().into()
    }

    #[getter]
    fn is_private(&self) -> bool {
        self.0.is_private()
    }

    #[getter]
    fn shares_reads(&self) -> bool {
        self.0.daemon().shares_reads
    }

    #[getter]
    fn pid(&self) -> u32 {
        self.0.daemon().pid
    }

    /// `names` is the direction, the write mode, the priority, the route and the copier.
    #[expect(clippy::too_many_arguments)]
    #[pyo3(signature = (file, ranges, names, streams, tuning, cached, any_memory = false, replace_name = false, shared = false))]
    fn submit(
        &self,
        file: &Bound<'_, PyAny>,
        ranges: Vec<Range>,
        names: (PyBackedStr, PyBackedStr, PyBackedStr, PyBackedStr, PyBackedStr),
        streams: Vec<usize>,
        tuning: Option<Tuning>,
        cached: bool,
        any_memory: bool,
        replace_name: bool,
        shared: bool,
    ) -> PyResult<Future> {
        let (direction, mode, priority, route, copy) = names;
        let (block_size, queue_depth, parallelism, single_submit, sequential_requests) =
            tuning.unwrap_or_default();
        let tuning =
            proto::Tuning { block_size, queue_depth, parallelism, single_submit, sequential_requests };
        // This may wait, so it comes before the memory is checked.
        let (py, (file, duplicate)) = (file.py(), self.file(file)?);
        let tensors = Tensors::new(py, ranges.iter().filter_map(Range::memory))?;
        let any_memory = any_memory || is_private_by_design(py, &ranges);
        let (segments, owners) = segments(py, ranges)?;
        let finish = tensors.clone().map(|tensors| inbox::CallOnDrop::new(move |py| tensors.finish(py)));
        let mut transfer = Transfer::new(parse_named::<Direction>("direction", &direction)?, file)
            .mode(parse_named("mode", &mode)?)
            .priority(parse_named("priority", &priority)?)
            .route(parse_named("route", &route)?)
            .copy(parse_named("copy", &copy)?)
            .tuning(tuning)
            .cached(cached)
            .sharing(if shared { proto::Sharing::Expected } else { proto::Sharing::Auto })
            .any_memory(any_memory)
            .replace_name(replace_name)
            .segments(segments)
            .keep((finish, owners, duplicate));
        for stream in streams_to_follow(py, streams) {
            // SAFETY: the Python package has just got this stream from the memory's owner, so it is live.
            transfer = unsafe { transfer.after_stream(stream) };
        }
        Ok(Future::new(self.0.submit(transfer), tensors))
    }

    #[pyo3(signature = (file, mode, expected_size, device, replace_name = false))]
    fn open(
        &self,
        file: &Bound<'_, PyAny>,
        mode: &str,
        expected_size: u64,
        device: &str,
        replace_name: bool,
    ) -> PyResult<Handle> {
        let open = match mode {
            "read" => Open::read(self.file(file)?.0),
            mode => Open::write(self.file(file)?.0, parse_named("mode", mode)?).expected_size(expected_size),
        };
        let open = open.device(parse_named("device", device)?).replace_name(replace_name);
        Handle::open(file.py(), &self.0, open, mode == "read")
    }

    fn is_in_named_folder(&self, path: PathBuf) -> bool {
        self.0.is_in_named_folder(&path.into())
    }

    fn local_path(&self, file: &Bound<'_, PyAny>) -> PyResult<OsString> {
        Ok(self.0.local_path(&self.file(file)?.0).or_raise(file.py())?.into())
    }

    fn register(&self, py: Python<'_>, buffer: &Buffer) -> PyResult<bool> {
        wait(py, None, self.0.register(&buffer.allocation.buffer(py)))?.or_raise(py)
    }

    fn release(&self, py: Python<'_>, buffer: &Buffer) -> PyResult<()> {
        wait(py, None, self.0.release(&buffer.allocation.buffer(py)))?.or_raise(py)
    }

    fn register_held(&self, py: Python<'_>, hold: &Hold) -> PyResult<bool> {
        let buffer = hold.buffer(py, &mut Locator::default())?;
        let is_reachable = wait(py, None, self.0.register(&buffer))?.or_raise(py)?;
        hold.count_registration(true);
        Ok(is_reachable)
    }

    fn release_held(&self, py: Python<'_>, hold: &Hold) -> PyResult<()> {
        let buffer = hold.count_registration(false);
        buffer.map_or(Ok(()), |buffer| wait(py, None, self.0.release(&buffer))?.or_raise(py))
    }

    fn gds_is_possible(&self, file: &Bound<'_, PyAny>, device: &str) -> PyResult<bool> {
        let (py, file, device) = (file.py(), self.file(file)?.0, parse_named("device", device)?);
        wait(py, None, self.0.gds_is_possible(&file, device))?.or_raise(py)
    }

    /// The daemon's CPU time in seconds, and its traffic.
    fn stats(&self, py: Python<'_>) -> PyResult<(f64, Vec<Traffic>)> {
        let stats = wait(py, None, self.0.stats())?.or_raise(py)?;
        let row = |it: &proto::Traffic| {
            let (route, direction) = (it.route().name(), it.direction().name());
            (route, direction, it.transfers, it.errors, it.fallbacks, it.bytes, it.bytes_bounced)
        };
        Ok((stats.cpu_ns as f64 / 1e9, stats.traffic.iter().map(row).collect()))
    }

    fn watch(&self, py: Python<'_>) -> PyResult<Watch> {
        Ok(Watch(wait(py, None, self.0.watch())?.or_raise(py)?.into(), self.0.clone()))
    }

    #[getter]
    fn has_closed(&self) -> bool {
        self.0.is_closed() && self.0.disconnect().now_or_never().is_some()
    }

    /// Stops accepting transfers. The connection closes once those in flight have completed.
    fn begin_closing(&self) {
        self.0.disconnect().now_or_never();
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, None, self.0.disconnect())
    }
}

#[pyclass]
pub struct Watch(Mutex<client::Watch>, Client);

#[pymethods]
impl Watch {
    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__(&mut self, py: Python<'_>) -> PyResult<Option<Completion>> {
        match wait(py, None, self.0.get_mut().next())? {
            Err(_) if self.1.is_closed() => Ok(None),
            event => Ok(event.or_raise(py)?.map(Into::into)),
        }
    }
}
