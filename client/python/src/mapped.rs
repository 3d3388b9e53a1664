//! Buffers that are mappings of a file in the page cache.

use std::{
    io,
    os::fd::{BorrowedFd, RawFd},
    sync::Arc,
};

use gpuferry_os::leased::Lease;
use pyo3::prelude::*;

use crate::allocation::Allocation;
use crate::buffer::Buffer;

/// A file whose mappings keep their bytes, whatever is done to the file later.
#[pyclass(frozen)]
pub struct MappableFile(Arc<Lease>);

#[pymethods]
impl MappableFile {
    /// Raises OSError if that cannot be ensured for this file.
    #[new]
    fn new(py: Python<'_>, descriptor: RawFd) -> io::Result<Self> {
        // SAFETY: the package keeps the descriptor open during the call.
        py.detach(|| Lease::take(unsafe { BorrowedFd::borrow_raw(descriptor) })).map(Self)
    }

    /// Ordinary, copy-on-write memory with these bytes of the file. Raises OSError once a writer has come.
    fn map(&self, py: Python<'_>, offset: u64, nbytes: usize) -> io::Result<Buffer> {
        let skew = offset as usize % rustix::param::page_size();
        let mapping = py.detach(|| self.0.map(offset - skew as u64, nbytes + skew))?;
        let allocation = Allocation::of_file(py, mapping, skew);
        Ok(Buffer { address: allocation.address, nbytes, allocation })
    }
}
