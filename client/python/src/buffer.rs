//! `gpuferry.Buffer`.

use std::{ffi::c_int, sync::Arc};

use gpuferry_client::Device;
use pyo3::{
    exceptions::{PyAttributeError, PyBufferError, PyTypeError, PyValueError},
    prelude::*,
    types::{PyBytes, PyDict, PySlice},
};

use crate::allocation::{Allocation, OnFork};
use crate::buffer_protocol::{self, View};
use crate::completion::OrRaise;
use crate::dlpack;
use crate::inbox::Owners;
use crate::slab::alias;

/// Memory that the daemon can access: shared host memory, or memory on a GPU.
///
/// `torch.frombuffer`, `numpy.frombuffer` and `memoryview` view a host buffer, and `from_dlpack` views either
/// kind. A slice is a view too. The memory is freed when no view or transfer uses it.
#[pyclass(frozen, weakref, module = "gpuferry")]
pub struct Buffer {
    pub allocation: Arc<Allocation>,
    /// The address of its first byte, on its device.
    #[pyo3(get)]
    pub address: u64,
    /// Its length in bytes.
    #[pyo3(get)]
    pub nbytes: usize,
}

impl Buffer {
    /// Its buffer and its offset there. The buffer is an alias, so that transfers in flight on other ranges do
    /// not make a copy fail.
    fn locate(&self, py: Python<'_>) -> (gpuferry_client::Buffer, usize) {
        let (buffer, offset) = self.allocation.locate(py, self.address);
        (alias(&buffer), offset)
    }
}

#[pyfunction]
pub fn alloc(py: Python<'_>, nbytes: usize, device: &str) -> PyResult<Buffer> {
    let device: Device = device.parse().map_err(PyValueError::new_err)?;
    let allocation = Allocation::new(py, device, nbytes).or_raise(py)?;
    Ok(Buffer { address: allocation.address, nbytes, allocation })
}

/// A small buffer of ordinary memory. Strict mode allows its transfers, since the user did not choose it.
#[pyfunction]
pub fn alloc_private(py: Python<'_>, nbytes: usize) -> Buffer {
    let allocation = Allocation::private(py, nbytes);
    Buffer { address: allocation.address, nbytes, allocation }
}

/// The CUDA ordinal of the GPU that holds an address.
#[pyfunction]
pub fn gpu_of(py: Python<'_>, address: u64) -> PyResult<u32> {
    Ok(gpuferry_gpu::Allocation::at(address).map_err(Into::into).or_raise(py)?.context.gpu().ordinal())
}

#[pymethods]
#[pyo3(crate = "buffer_protocol::extended_pyo3")]
impl Buffer {
    /// "cpu", or "cuda:N".
    #[getter]
    fn device(&self) -> String {
        self.allocation.gpu.map_or("cpu".into(), |ordinal| format!("cuda:{ordinal}"))
    }

    /// Page-locks a host buffer for CUDA, so that copies to and from GPUs are direct and can be asynchronous.
    /// It uses the given GPU's context. Returns the buffer.
    #[pyo3(signature = (device = 0))]
    fn pin(this: Bound<'_, Self>, device: u32) -> PyResult<Bound<'_, Self>> {
        let allocation = &this.get().allocation;
        if allocation.gpu.is_some() {
            return Err(PyValueError::new_err("only a host buffer can be pinned"));
        }
        this.py().detach(|| allocation.pin(device)).or_raise(this.py())?;
        Ok(this)
    }

    /// Its span, as the package describes memory, unless it is on a GPU.
    fn _host_span(this: Bound<'_, Self>) -> Option<(u64, usize, bool, Bound<'_, Self>)> {
        let Self { allocation, address, nbytes } = this.get();
        allocation.gpu.is_none().then(|| (*address, *nbytes, false, this.clone()))
    }

    /// Turns the whole allocation into ordinary memory, which holds no descriptor and is copied on write after
    /// a fork. It waits for the allocation's transfers, and for the daemons to release it.
    fn _make_private(&self, py: Python<'_>) -> PyResult<()> {
        self.allocation.make_private(py)
    }

    /// Says what a forked child gets of the whole host allocation.
    fn _on_fork(&self, action: &str) -> PyResult<()> {
        *self.allocation.on_fork.lock() = match action {
            "copy" => OnFork::Copy,
            "copy_if_small" => OnFork::CopyIfSmall,
            "copy_on_write" => OnFork::CopyOnWrite,
            _ => return Err(PyValueError::new_err("give copy, copy_if_small or copy_on_write")),
        };
        Ok(())
    }

    fn __reduce__(&self) -> PyResult<()> {
        Err(PyTypeError::new_err(
            "cannot pickle a gpuferry.Buffer; allocate it in the worker, or send bytes()",
        ))
    }

    fn __len__(&self) -> usize {
        self.nbytes
    }

    fn __repr__(&self) -> String {
        format!("<gpuferry.Buffer of {} bytes on {}>", self.nbytes, self.device())
    }

    fn __getitem__(&self, range: &Bound<'_, PySlice>) -> PyResult<Self> {
        let range = range.indices(self.nbytes as isize)?;
        if range.step != 1 {
            return Err(PyValueError::new_err("a slice of a buffer has no step; use a tensor or an array"));
        }
        Ok(Self {
            allocation: self.allocation.clone(),
            address: self.address + range.start as u64,
            nbytes: range.slicelength,
        })
    }

    fn __setitem__(
        &self,
        py: Python<'_>,
        range: &Bound<'_, PySlice>,
        bytes: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let target = self.__getitem__(range)?;
        let bytes = pyo3::types::PyMemoryView::from(bytes)?.call_method0("tobytes")?;
        let bytes: &[u8] = bytes.extract()?;
        if bytes.len() != target.nbytes {
            let message = format!("{} bytes cannot fill a slice of {}", bytes.len(), target.nbytes);
            return Err(PyValueError::new_err(message));
        }
        let (buffer, offset) = target.locate(py);
        py.detach(|| buffer.copy_from(offset, bytes)).or_raise(py)
    }

    fn __bytes__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let (buffer, offset) = self.locate(py);
        PyBytes::new_with(py, self.nbytes, |bytes| py.detach(|| buffer.copy_to(offset, bytes)).or_raise(py))
    }

    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut View, flags: c_int) -> PyResult<()> {
        let Self { allocation, address, nbytes } = this.get();
        if allocation.gpu.is_some() {
            return Err(PyBufferError::new_err(
                "the host cannot view GPU memory; use from_dlpack, or bytes() for a copy",
            ));
        }
        // SAFETY: the view takes a reference to `this`, which keeps the memory.
        unsafe { buffer_protocol::fill(view, flags, this.as_any(), (*address, *nbytes)) }
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.allocation
            .gpu
            .ok_or_else(|| PyAttributeError::new_err("a host buffer has no __cuda_array_interface__"))?;
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("shape", (self.nbytes,))?;
        interface.set_item("typestr", "|u1")?;
        interface.set_item("strides", py.None())?;
        interface.set_item("data", (self.address, false))?;
        Ok(interface)
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        dlpack::device(self.allocation.gpu).into()
    }

    /// `stream` is ignored: gpuferry leaves no work queued on any stream for the consumer to wait for.
    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        this: Bound<'py, Self>,
        stream: Option<Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (buffer, _) = (this.get(), stream);
        let (kind, id) = buffer.__dlpack_device__();
        if copy == Some(true) || dl_device.is_some_and(|device| device != (kind as i32, id)) {
            return Err(PyBufferError::new_err(
                "a buffer is exported only as it is; copy the result instead",
            ));
        }
        let owner = Owners(vec![this.clone().into_any().unbind()]);
        dlpack::Export { address: buffer.address, len: buffer.nbytes, gpu: buffer.allocation.gpu, owner }
            .into_capsule(this.py(), max_version.is_some_and(|(major, _)| major >= 1))
    }
}
