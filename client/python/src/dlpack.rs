//! Exports and inspects DLPack capsules, both legacy (0.x) and versioned (1.x).

use std::{ffi::CStr, slice};

use dlpark::{
    DlpackFlags, ManagedTensorBase,
    allocation::fixed::Initialized,
    ffi::{DLDataType, DLDevice, DLManagedTensor, DLManagedTensorVersioned, DLPackVersion},
    metadata::Fixed,
};
use pyo3::{
    exceptions::{PyBufferError, PyTypeError},
    prelude::*,
    types::PyCapsule,
};

use crate::inbox::Owners;

const VERSION: DLPackVersion = DLPackVersion { major: 1, minor: 0 };

pub fn device(gpu: Option<u32>) -> DLDevice {
    gpu.map_or(DLDevice::CPU, |ordinal| DLDevice::cuda(ordinal as i32))
}

/// Memory to export as a one-dimensional tensor of unsigned bytes.
pub struct Export {
    pub address: u64,
    pub len: usize,
    pub gpu: Option<u32>,
    /// Keeps the memory allocated. The consumer may drop it on any thread, without the GIL.
    pub owner: Owners,
}

impl Export {
    pub fn into_capsule(self, py: Python<'_>, versioned: bool) -> PyResult<Bound<'_, PyAny>> {
        if !versioned {
            // SAFETY: the tensor holds `owner`, so the memory stays valid until its deleter runs.
            return unsafe { self.into_tensor::<DLManagedTensor>()?.finish() }.into_pyobject(py);
        }
        let mut tensor = self.into_tensor::<DLManagedTensorVersioned>()?;
        tensor.set_version(VERSION).map_err(|error| PyBufferError::new_err(error.to_string()))?;
        // SAFETY: as above.
        unsafe { tensor.finish() }.into_pyobject(py)
    }

    fn into_tensor<M: ManagedTensorBase>(self) -> PyResult<Initialized<M, 1>> {
        let tensor = Fixed::new([self.len], [1]).initialize_as(Box::new(self.owner));
        let mut tensor = tensor.map_err(|error| PyBufferError::new_err(error.to_string()))?;
        tensor.set_data(self.address as _).set_device(device(self.gpu)).set_dtype(DLDataType::U8);
        Ok(tensor)
    }
}

/// Address, device type, bits in an element, shape, strides in elements, and whether it is read-only.
type Description = (u64, u32, u32, Vec<i64>, Option<Vec<i64>>, bool);

/// Reads a capsule without consuming it, so that Python keeps owning the memory. dlpark's import would take
/// over the producer's deleter, which may need the GIL and so must not run on a client thread.
#[pyfunction]
pub fn describe_capsule(capsule: &Bound<'_, PyAny>) -> PyResult<Description> {
    let pointer = |name: &CStr| capsule.cast::<PyCapsule>().ok()?.pointer_checked(Some(name)).ok();
    // SAFETY: while it lives, a capsule of either name holds the matching structure, whose lists have `ndim`
    // entries. Every versioned structure starts with its version.
    unsafe {
        let versioned = pointer(c"dltensor_versioned")
            .filter(|it| it.cast::<DLPackVersion>().read().is_compatible_with(VERSION))
            .map(|it| it.cast::<DLManagedTensorVersioned>().as_ref());
        let legacy = || pointer(c"dltensor").map(|it| &it.cast::<DLManagedTensor>().as_ref().dl_tensor);
        let tensor = versioned.map(|it| &it.dl_tensor).or_else(legacy);
        let tensor = tensor
            .ok_or(PyTypeError::new_err("__dlpack__ must return an unused capsule of DLPack 0 or 1"))?;
        let [shape, strides] = [tensor.shape, tensor.strides].map(|start| {
            (!start.is_null()).then(|| slice::from_raw_parts(start, tensor.ndim.max(0) as usize).to_vec())
        });
        let address = tensor.data as u64 + tensor.byte_offset;
        let bits = u32::from(tensor.dtype.bits) * u32::from(tensor.dtype.lanes);
        let read_only = versioned.is_some_and(|it| it.flags.contains(DlpackFlags::READ_ONLY));
        Ok((address, tensor.device.device_type.0, bits, shape.unwrap_or_default(), strides, read_only))
    }
}
