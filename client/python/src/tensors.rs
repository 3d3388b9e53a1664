//! What a transfer owes to the tensors that it uses: their bytes stay allocated, autograd learns of a read,
//! and a read fails if its tensor has given up the bytes.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use parking_lot::Mutex;
use pyo3::{
    call::PyCallArgs, exceptions::PyValueError, intern, prelude::*, sync::PyOnceLock, types::PyString,
};

use crate::allocation::{Allocation, OnFork};
use crate::completion::os_error;
use crate::lease::{HOLD_ATTRIBUTE, Span};
use crate::storage::{FixedSize, KeptBytes, Storage};

/// The owner in a tensor's span. It keeps the bytes of an ordinary host storage allocated.
#[pyclass(frozen)]
pub struct TensorMemory {
    storage: Storage,
    span: Span,
    /// The tensor, if a read will fill it.
    destination: Option<Py<PyAny>>,
    /// Whether, at the start, a tensor used the storage that is neither the destination's base nor a view of it.
    had_aliases: bool,
    /// Whether it is host memory that PyTorch shares with other processes.
    #[pyo3(get)]
    is_shared: bool,
    _kept: Option<KeptBytes>,
}

#[pymethods]
impl TensorMemory {
    #[new]
    fn new(
        storage: &Bound<'_, PyAny>,
        address: u64,
        nbytes: u64,
        on_gpu: bool,
        destination: Option<Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let (py, increment_versions) = (storage.py(), prepare(storage.py())?);
        let (storage, span) = (Storage::new(storage)?, (address, nbytes));
        if nbytes > 0 && !storage.holds(py, span)? {
            return Err(PyValueError::new_err(
                "the tensor's storage has been freed or shrunk; gather or allocate it first",
            ));
        }
        let is_shared = !on_gpu && storage.is_shared(py)?;
        let _kept = (!on_gpu && !is_shared).then(|| KeptBytes::new(py, &storage)).flatten();
        let mut had_aliases = false;
        if let Some(tensor) = &destination {
            increment_versions.call1(py, ((tensor,),))?;
            had_aliases = ask(intern!(py, "has_aliases"), (tensor, &storage.object))?;
        }
        Ok(Self { storage, span, destination: destination.map(Bound::unbind), had_aliases, is_shared, _kept })
    }

    #[getter]
    fn storage(&self, py: Python<'_>) -> Py<PyAny> {
        self.storage.object.clone_ref(py)
    }
}

impl TensorMemory {
    /// The storage behind a span's owner if it is a tensor's, and otherwise the owner.
    pub fn storage_or_owner<'a, 'py>(owner: &'a Bound<'py, PyAny>) -> &'a Bound<'py, PyAny> {
        owner.cast::<Self>().map_or(owner, |memory| memory.get().storage.object.bind(owner.py()))
    }

    /// Whether any tensor can still see what the read delivered.
    fn is_in_place(&self, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
        let py = tensor.py();
        if !self.storage.holds(py, self.span)? {
            return Ok(false);
        }
        let storage = &self.storage.object;
        if tensor.call_method0(intern!(py, "data_ptr"))?.extract::<u64>()? != self.span.0 {
            return ask(intern!(py, "has_tensors"), (storage,));
        }
        // SAFETY: `tensor` is a live object, and this thread holds the GIL.
        let is_kept = unsafe { pyo3::ffi::Py_REFCNT(tensor.as_ptr()) } > 1;
        Ok(is_kept
            || !ask(intern!(py, "is_abandoned"), (tensor, storage, self.had_aliases))?
            || self.has_other_owner(py)?)
    }

    /// Whether something other than a tensor may see the bytes, such as an array or another process.
    fn has_other_owner(&self, py: Python<'_>) -> PyResult<bool> {
        let is_from_empty = Allocation::find_any(py, self.span.0, self.span.1 as usize, false)
            .is_some_and(|it| *it.on_fork.lock() == OnFork::Copy);
        Ok(self.is_shared
            || !(is_from_empty || self.storage.object.call_method0(py, "resizable")?.is_truthy(py)?))
    }
}

/// Calls a function of `gpuferry._storages`.
fn ask<'py>(function: &Bound<'py, PyString>, arguments: impl PyCallArgs<'py>) -> PyResult<bool> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let py = function.py();
    let module = MODULE.get_or_try_init(py, || py.import("gpuferry._storages").map(Bound::unbind))?;
    module.bind(py).call_method1(function, arguments)?.is_truthy()
}

/// The function that tells autograd of changed tensors. The first call also has the package find the fields of
/// a storage.
fn prepare(py: Python<'_>) -> PyResult<&Py<PyAny>> {
    static INCREMENT_VERSIONS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let prepare = || py.import("gpuferry._storages")?.call_method0("prepare").map(Bound::unbind);
    INCREMENT_VERSIONS.get_or_try_init(py, prepare)
}

fn moved(py: Python<'_>) -> PyErr {
    let message = "the tensor was resized, freed or given other memory during its transfer; \
                   wait for the transfer before changing the tensor";
    os_error(py, libc::ESTALE, message, 0)
}

/// The tensors of one transfer, until it has finished with their memory.
#[derive(Default)]
pub struct Tensors {
    /// It is locked only under the GIL.
    in_use: Mutex<InUse>,
    has_moved: AtomicBool,
}

#[derive(Default)]
struct InUse {
    fixed: Vec<FixedSize>,
    destinations: Vec<Py<TensorMemory>>,
}

impl Tensors {
    /// Takes each range's owner and span, and whether it is on a GPU. Returns `None` if there is nothing to do.
    pub fn new<'a>(
        py: Python<'_>,
        ranges: impl Iterator<Item = (&'a Py<PyAny>, Span, bool)>,
    ) -> PyResult<Option<Arc<Self>>> {
        let mut in_use = InUse::default();
        for (owner, span, on_gpu) in ranges {
            let memory = owner.bind(py).cast::<TensorMemory>().ok();
            let storage = TensorMemory::storage_or_owner(owner.bind(py));
            // These are the storages whose bytes the owner does not keep.
            if memory.is_some_and(|it| it.get().is_shared) || (on_gpu && storage.hasattr(HOLD_ATTRIBUTE)?) {
                let storage = Storage::new(storage)?;
                in_use.fixed.extend(FixedSize::new(py, &storage));
                if !storage.holds(py, span)? {
                    return Err(moved(py));
                }
            }
            let destination = memory.filter(|it| it.get().destination.is_some());
            in_use.destinations.extend(destination.map(|it| it.clone().unbind()));
        }
        let is_needed = !in_use.fixed.is_empty() || !in_use.destinations.is_empty();
        Ok(is_needed.then(|| Arc::new(Self { in_use: in_use.into(), has_moved: false.into() })))
    }

    /// Gives the tensors back. Only the first call does anything.
    pub fn finish(&self, py: Python<'_>) {
        let InUse { fixed, destinations } = std::mem::take(&mut *self.in_use.lock());
        drop(fixed);
        let filled = || destinations.iter().filter_map(|it| Some((it.get(), it.get().destination.as_ref()?)));
        if filled().any(|(memory, tensor)| !memory.is_in_place(tensor.bind(py)).unwrap_or(false)) {
            self.has_moved.store(true, Ordering::Relaxed);
        }
        // A forward pass may have saved a tensor while it was being filled.
        if !destinations.is_empty() {
            let tensors = Vec::from_iter(filled().map(|(_, tensor)| tensor));
            if let Err(error) = prepare(py).and_then(|increment| increment.call1(py, (tensors,))) {
                error.write_unraisable(py, None);
            }
        }
    }

    /// Fails if a tensor lacks the bytes that were read for it. It must follow `finish`.
    pub fn check(&self, py: Python<'_>) -> PyResult<()> {
        if self.has_moved.load(Ordering::Relaxed) { Err(moved(py)) } else { Ok(()) }
    }
}
