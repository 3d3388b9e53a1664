//! From the package's descriptions of memory to the client's segments.

use std::collections::HashMap;

use gpuferry_client::{Buffer, Slice};
use gpuferry_gpu::DeviceRange;
use pyo3::{exceptions::PyValueError, prelude::*, types::PyTuple};

use crate::{allocation::Allocation, completion::OrRaise, inbox::Owners};

/// Contiguous memory, and where it lies in the file: in runs of `run` bytes, `stride` apart.
pub struct Range {
    file_offset: u64,
    address: u64,
    len: usize,
    on_gpu: bool,
    owner: Py<PyAny>,
    run: usize,
    stride: u64,
}

impl<'py> FromPyObject<'_, 'py> for Range {
    type Error = PyErr;

    /// Takes `(file offset, span)` or `(file offset, span, run, stride)`.
    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let tuple = object.cast::<PyTuple>()?;
        let file_offset = tuple.get_item(0)?.extract::<i64>()?.try_into();
        let file_offset =
            file_offset.map_err(|_| PyValueError::new_err("a file offset cannot be negative"))?;
        let (address, len, on_gpu, owner) = tuple.get_item(1)?.extract()?;
        let (run, stride) = if tuple.len() > 2 {
            (tuple.get_item(2)?.extract()?, tuple.get_item(3)?.extract()?)
        } else {
            (len, 0)
        };
        Ok(Self { file_offset, address, len, on_gpu, owner, run, stride })
    }
}

/// The part of one CUDA allocation that a transfer uses.
struct Group {
    start: u64,
    end: u64,
    owners: Vec<Py<PyAny>>,
}

/// Tensors in one CUDA allocation become one buffer, so that it is exported and imported once.
/// Also returns the owners of memory that is known already, which may be on loan from a pool.
pub fn segments(py: Python<'_>, mut ranges: Vec<Range>) -> PyResult<(Vec<(u64, Slice)>, Owners)> {
    ranges.retain(|range| range.len > 0 && range.run > 0);
    let known: Vec<_> = ranges.iter().map(|it| Allocation::find(py, it.address, it.len, it.on_gpu)).collect();
    let (mut groups, mut keys) = (HashMap::<(u64, u64), Group>::new(), Vec::new());
    for (range, _) in ranges.iter().zip(&known).filter(|(range, known)| range.on_gpu && known.is_none()) {
        let (start, end) = (range.address, range.address + range.len as u64);
        let located = DeviceRange::locate(start, range.len as u64).map_err(Into::into).or_raise(py)?;
        let key = located.allocation().unwrap_or((start, range.len as u64));
        let group = groups.entry(key).or_insert(Group { start, end, owners: Vec::new() });
        (group.start, group.end) = (group.start.min(start), group.end.max(end));
        group.owners.push(range.owner.clone_ref(py));
        keys.push(key);
    }
    let wrap = |(key, Group { start, end, owners })| {
        // SAFETY: the range is inside one allocation, which the owners of its parts keep allocated.
        Ok((key, unsafe { Buffer::from_device_pointer(start, (end - start) as usize, Owners(owners)) }?))
    };
    let on_gpus: HashMap<_, _> =
        groups.into_iter().map(wrap).collect::<gpuferry_client::Result<_>>().or_raise(py)?;

    let mut borrowers = Owners(Vec::new());
    let (mut segments, mut keys) = (Vec::with_capacity(ranges.len()), keys.iter());
    for (Range { file_offset, address, len, on_gpu, owner, run, stride }, known) in
        ranges.into_iter().zip(known)
    {
        let buffer = match known {
            Some(allocation) => {
                borrowers.0.push(owner);
                allocation.buffer(py)
            }
            None if on_gpu => on_gpus[keys.next().expect("each such range has a key")].clone(),
            // SAFETY: the package passes the object that described the memory, having checked that a
            // read's is writable. What Python code does to it meanwhile spoils only its bytes.
            None => unsafe { Buffer::from_host_pointer(address as *mut u8, len, Owners(vec![owner])) },
        };
        let start = (address - buffer.address()) as usize;
        let runs = (0..len).step_by(run).zip(0u64..);
        segments.extend(runs.map(|(at, index)| {
            (
                file_offset.saturating_add(index.saturating_mul(stride)),
                buffer.slice(start + at, run.min(len - at)),
            )
        }));
    }
    Ok((segments, borrowers))
}
