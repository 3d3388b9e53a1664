//! `gpuferry.Handle`.

use gpuferry_client::{self as client, Client, FileRef, Open};
use gpuferry_os::fork::Generation;
use parking_lot::Mutex;
use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
};

use crate::completion::{OrRaise, os_error};
use crate::wait::wait;

/// A file that is open for many transfers. Give it to `read` or `write` in place of a path.
///
/// As a context manager it commits, or after an exception closes. A forked child may use a handle that only
/// reads.
#[pyclass(frozen, module = "gpuferry")]
pub struct Handle {
    /// The file's length when it was opened.
    #[pyo3(get)]
    size: u64,
    /// Whether its reads go through the read-through cache.
    #[pyo3(get)]
    uses_cache: bool,
    /// It is locked only under the GIL, and is `None` once the file is closed.
    open: Mutex<Option<Opened>>,
}

struct Opened {
    handle: client::Handle,
    generation: Generation,
    /// How a forked child opens the file for itself, if the handle only reads.
    again: Option<Open>,
}

impl Opened {
    /// Returns the handle if it is this process's. A parent's must not be closed, or even dropped.
    fn into_own(self) -> Option<client::Handle> {
        if self.generation.is_inherited() {
            std::mem::forget(self.handle);
            return None;
        }
        Some(self.handle)
    }
}

fn closed() -> PyErr {
    PyValueError::new_err("the file is closed; open it again")
}

fn belongs_to_parent(py: Python<'_>) -> PyErr {
    let message = "the parent process opened this file for writing; open it in this process instead";
    os_error(py, libc::EBADF, message, 0)
}

impl Handle {
    pub fn open(py: Python<'_>, client: &Client, open: Open, only_reads: bool) -> PyResult<Self> {
        let again = only_reads.then(|| open.clone());
        let handle = wait(py, None, client.open(open))?.or_raise(py)?;
        let (size, uses_cache, generation) =
            (handle.state().size, handle.state().cache, Generation::current());
        Ok(Self { size, uses_cache, open: Mutex::new(Some(Opened { handle, generation, again })) })
    }

    /// The open file. In a forked child, the first call opens it again and checks that it is the same.
    pub fn file(&self, py: Python<'_>, client: &Client) -> PyResult<FileRef> {
        let (again, was, name) = match &*self.open.lock() {
            None => return Err(closed()),
            Some(open) if !open.generation.is_inherited() => return Ok((&open.handle).into()),
            Some(open) => (open.again.clone(), open.handle.state(), FileRef::from(&open.handle).to_string()),
        };
        let again = again.ok_or_else(|| belongs_to_parent(py))?;
        let handle = match wait(py, None, client.open(again.clone()))? {
            Ok(handle) if handle.state().identity() == was.identity() => handle,
            Err(error) if error.errno() != libc::ENOENT => return Err(error).or_raise(py),
            _ => {
                let remedy = "open it in this process, or give `open` a descriptor";
                let message = format!("{name} was replaced or removed after the parent opened it; {remedy}");
                return Err(os_error(py, libc::ESTALE, &message, 0));
            }
        };
        // Another thread may have opened or closed it during the wait.
        if let Some(open) = self.open.lock().as_mut().filter(|open| open.generation.is_inherited()) {
            let own = Opened { handle, generation: Generation::current(), again: Some(again) };
            std::mem::replace(open, own).into_own();
        }
        self.file(py, client)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.open.get_mut().take().and_then(Opened::into_own);
    }
}

#[pymethods]
impl Handle {
    /// Waits for its transfers, carries out its write mode, and closes it. It fails, and an atomic
    /// write leaves the old file, if any write to it failed.
    fn commit(&self, py: Python<'_>) -> PyResult<()> {
        let open = self.open.lock().take().ok_or_else(closed)?;
        let only_reads = open.again.is_some();
        match open.into_own() {
            Some(handle) => wait(py, None, handle.commit())?.or_raise(py),
            None if only_reads => Ok(()),
            None => Err(belongs_to_parent(py)),
        }
    }

    /// Waits for its transfers and closes it. An atomic write is discarded.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let handle = self.open.lock().take().and_then(Opened::into_own);
        handle.map_or(Ok(()), |handle| wait(py, None, handle.close())?.or_raise(py))
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __exit__(
        &self,
        py: Python<'_>,
        kind: Option<Py<PyAny>>,
        _value: Py<PyAny>,
        _traceback: Py<PyAny>,
    ) -> PyResult<()> {
        if kind.is_none() && self.open.lock().is_some() { self.commit(py) } else { self.close(py) }
    }

    fn __repr__(&self) -> String {
        let describe = |Opened { handle, .. }: &Opened| {
            format!("{}, inode {}", FileRef::from(handle), handle.state().inode)
        };
        format!("<gpuferry.Handle of {}>", self.open.lock().as_ref().map_or("a closed file".into(), describe))
    }

    fn __reduce__(&self) -> PyResult<()> {
        Err(PyTypeError::new_err("cannot pickle a gpuferry.Handle; send the path, and open it in the worker"))
    }
}
