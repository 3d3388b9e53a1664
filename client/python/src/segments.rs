//! Converts the Python package's descriptions of memory to the Rust client's segments.

use std::collections::HashMap;

use gpuferry_client::{Buffer, Slice};
use pyo3::{exceptions::PyValueError, intern, prelude::*, types::PyTuple};

use crate::allocation::Allocation;
use crate::inbox::Owners;
use crate::lease::{HOLD_ATTRIBUTE, Hold, Lease, Locator, Span};
use crate::tensors::TensorMemory;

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

impl Range {
    /// Its owner and span, and whether it is on a GPU, unless it is empty.
    pub fn memory(&self) -> Option<(&Py<PyAny>, Span, bool)> {
        (self.len > 0).then_some((&self.owner, (self.address, self.len as u64), self.on_gpu))
    }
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

/// The part of one CUDA allocation that a transfer uses, for memory that has no lease.
struct Group {
    allocation: gpuferry_gpu::Allocation,
    start: u64,
    end: u64,
    owners: Vec<Py<PyAny>>,
}

/// Which buffer a range is in.
enum Place {
    /// A buffer that outlives the transfer, and the range's offset in it.
    Known((Buffer, usize)),
    Group(Span),
    /// Ordinary host memory, which becomes a buffer of its own.
    Private,
}

fn within(buffer: Buffer, address: u64) -> (Buffer, usize) {
    let offset = (address - buffer.address()) as usize;
    (buffer, offset)
}

/// Whether there is ordinary host memory among the ranges, and this package made all of it so.
pub fn is_private_by_design(py: Python<'_>, ranges: &[Range]) -> bool {
    let on_host = ranges.iter().filter(|range| range.len > 0 && !range.on_gpu);
    let mut own = on_host.map(|range| Allocation::find_any(py, range.address, range.len, false));
    own.try_fold(false, |has_private, it| Some(it?.is_private() || has_private)).unwrap_or(false)
}

/// GPU ranges in one allocation become one buffer, so that it is exported and imported once. Also returns the
/// owners of the ranges in known buffers, which the transfer must keep alive itself.
pub fn segments(py: Python<'_>, mut ranges: Vec<Range>) -> PyResult<(Vec<(u64, Slice)>, Owners)> {
    ranges.retain(|range| range.len > 0 && range.run > 0);
    let (mut groups, mut locator) = (HashMap::<Span, Group>::new(), Locator::default());
    let mut place = |range: &Range| -> PyResult<Place> {
        let span = (range.address, range.len as u64);
        if let Some(own) = Allocation::find(py, range.address, range.len, range.on_gpu) {
            return Ok(Place::Known(own.locate(py, range.address)));
        }
        if !range.on_gpu {
            return Ok(Place::Private);
        }
        let hold =
            TensorMemory::storage_or_owner(range.owner.bind(py)).getattr_opt(intern!(py, HOLD_ATTRIBUTE))?;
        if let Some(hold) = hold.and_then(|it| it.cast_into::<Hold>().ok()).filter(|it| it.get().covers(span))
        {
            return hold.get().buffer(py, &mut locator).map(|it| Place::Known(within(it, range.address)));
        }
        let allocation = locator.allocation(py, range.address)?;
        if let Some(lease) = Lease::find(&allocation, span) {
            return Ok(Place::Known(within(lease.buffer.clone(), range.address)));
        }
        let (key, start, end) = (locator.unit(&allocation, span), span.0, span.0.saturating_add(span.1));
        let group = groups.entry(key).or_insert(Group { allocation, start, end, owners: Vec::new() });
        (group.start, group.end) = (group.start.min(start), group.end.max(end));
        group.owners.push(range.owner.clone_ref(py));
        Ok(Place::Group(key))
    };
    let places = ranges.iter().map(&mut place).collect::<PyResult<Vec<_>>>()?;
    let wrap = |(key, Group { allocation, start, end, owners })| {
        // SAFETY: the range is inside one allocation, which the owners of its parts keep allocated.
        (key, unsafe { Buffer::from_allocation(allocation, start, (end - start) as usize, Owners(owners)) })
    };
    let on_gpus = HashMap::<_, _>::from_iter(groups.into_iter().map(wrap));

    let mut borrowers = Owners(Vec::new());
    let mut segments = Vec::with_capacity(ranges.len());
    for (Range { file_offset, address, len, owner, run, stride, .. }, place) in ranges.into_iter().zip(places)
    {
        let (buffer, start) = match place {
            Place::Known(known) => {
                borrowers.0.push(owner);
                known
            }
            Place::Group(key) => within(on_gpus[&key].clone(), address),
            // SAFETY: the buffer keeps the memory's owner, and the package has checked that a read's memory
            // is writable. Concurrent writes from Python can corrupt only the data.
            Place::Private => unsafe {
                (Buffer::from_host_pointer(address as *mut u8, len, Owners(vec![owner])), 0)
            },
        };
        let runs = (0..len).step_by(run).zip(0u64..);
        let offset = |index: u64| file_offset.saturating_add(index.saturating_mul(stride));
        segments.extend(runs.map(|(at, index)| (offset(index), buffer.slice(start + at, run.min(len - at)))));
    }
    Ok((segments, borrowers))
}
