//! A registry, by address, of the memory that this package allocated. It tells whether a tensor or an array
//! is a view of a buffer that the daemon can keep registered.

use std::{
    collections::BTreeMap,
    io,
    os::fd::AsRawFd,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, Ordering},
    },
};

use gpuferry_client::{Buffer, Device};
use gpuferry_gpu::{Context, Gpu, Pinned};
use gpuferry_os::{
    fork::Generation,
    leased::LeasedMapping,
    mapping::{Mapping, Sharing},
};
use parking_lot::Mutex;
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::slab::{PerProcess, Piece};
use crate::wait::wait;

/// This lock and each allocation's are taken only under the GIL, so neither is ever held during a fork.
static BY_ADDRESS: Mutex<BTreeMap<u64, Weak<Allocation>>> = Mutex::new(BTreeMap::new());

/// What a forked child gets of shared host memory.
#[derive(Clone, Copy, PartialEq)]
pub enum OnFork {
    /// The same pages.
    Share,
    /// A copy, unless that would take much of the memory that is left.
    Copy,
    /// A copy if that is cheap. This suits memory that a child is unlikely to use.
    CopyIfSmall,
    /// The same pages, as copy-on-write.
    CopyOnWrite,
}

pub struct Allocation {
    pub address: u64,
    pub len: usize,
    /// The CUDA ordinal, or `None` for host memory.
    pub gpu: Option<u32>,
    pub on_fork: Mutex<OnFork>,
    /// Whether it is ordinary host memory, which the daemon cannot reach.
    is_private: AtomicBool,
    pinned: OnceLock<(Pinned, Generation)>,
    backing: Mutex<Backing>,
    /// The mapping that holds a host allocation's address.
    mapping: Option<Arc<Mapping>>,
    /// Set if it is a mapping of a file.
    file: OnceLock<Arc<LeasedMapping>>,
}

/// Where transfers find an allocation's bytes.
struct Backing {
    buffer: Arc<PerProcess>,
    offset: usize,
    piece: Option<Piece>,
}

impl From<Piece> for Backing {
    fn from(piece: Piece) -> Self {
        Self { buffer: piece.slab.buffer.clone(), offset: piece.offset, piece: Some(piece) }
    }
}

impl Allocation {
    pub fn new(py: Python<'_>, device: Device, len: usize) -> gpuferry_client::Result<Arc<Self>> {
        let (address, gpu, mapping, backing) = if device == Device::Host {
            let piece = Piece::new(py, len)?;
            (piece.address(), None, Some(piece.slab.mapping.clone()), Backing::from(piece))
        } else {
            let buffer = py.detach(|| Buffer::new(device, len))?;
            let gpu = match buffer.device() {
                Device::Uuid(uuid) => Some(Gpu::by_uuid(uuid)?.ordinal()),
                _ => None,
            };
            (buffer.address(), gpu, None, Backing { buffer: PerProcess::new(buffer), offset: 0, piece: None })
        };
        Ok(Self::register(address, len, gpu, backing, mapping))
    }

    /// Zeroed memory from the heap, which is cheap to allocate.
    pub fn private(_: Python<'_>, len: usize) -> Arc<Self> {
        let mut words = vec![0u128; len / size_of::<u128>() + 1];
        let start = words.as_mut_ptr().cast::<u8>();
        // SAFETY: the buffer keeps the vector, which is long enough and is never used again.
        let buffer = PerProcess::new(unsafe { Buffer::from_host_pointer(start, len, words) });
        let allocation =
            Self::register(start as u64, len, None, Backing { buffer, offset: 0, piece: None }, None);
        allocation.is_private.store(true, Ordering::Relaxed);
        allocation
    }

    /// Ordinary memory that is a mapping of a file, from this offset in the mapping on.
    pub fn of_file(_: Python<'_>, file: Arc<LeasedMapping>, offset: usize) -> Arc<Self> {
        let (address, len) = (file.memory.address() + offset as u64, file.memory.size() - offset);
        // SAFETY: the allocation keeps the mapping, and a transfer of ordinary memory keeps its allocation. The buffer
        // does not, since a forked child never drops one that it has inherited.
        let buffer = PerProcess::new(unsafe { Buffer::from_host_pointer(address as *mut u8, len, ()) });
        let allocation = Self::register(address, len, None, Backing { buffer, offset: 0, piece: None }, None);
        allocation.is_private.store(true, Ordering::Relaxed);
        allocation.file.get_or_init(|| file);
        allocation
    }

    fn register(
        address: u64,
        len: usize,
        gpu: Option<u32>,
        backing: Backing,
        mapping: Option<Arc<Mapping>>,
    ) -> Arc<Self> {
        let (on_fork, is_private) = (OnFork::Share.into(), false.into());
        let (pinned, backing, file) = (OnceLock::new(), backing.into(), OnceLock::new());
        let allocation =
            Arc::new(Self { address, len, gpu, on_fork, is_private, pinned, backing, mapping, file });
        BY_ADDRESS.lock().insert(address, Arc::downgrade(&allocation));
        allocation
    }

    pub fn is_private(&self) -> bool {
        self.is_private.load(Ordering::Relaxed)
    }

    /// The allocation that holds a whole range, if the daemon can reach it.
    pub fn find(py: Python<'_>, address: u64, len: usize, on_gpu: bool) -> Option<Arc<Self>> {
        Self::find_any(py, address, len, on_gpu).filter(|it| !it.is_private())
    }

    /// The allocation that holds a whole range, even if it is private.
    pub fn find_any(_: Python<'_>, address: u64, len: usize, on_gpu: bool) -> Option<Arc<Self>> {
        let found = BY_ADDRESS.lock().range(..=address).next_back()?.1.upgrade()?;
        let fits = address.checked_add(len as u64)? <= found.address + found.len as u64;
        (fits && found.gpu.is_some() == on_gpu).then_some(found)
    }

    /// The shared allocations that a forked child must not share.
    pub fn separated_on_fork(_: Python<'_>) -> Vec<Arc<Self>> {
        let all = Vec::from_iter(BY_ADDRESS.lock().values().filter_map(Weak::upgrade));
        all.into_iter().filter(|it| !it.is_private() && *it.on_fork.lock() != OnFork::Share).collect()
    }

    /// The buffer that holds it.
    pub fn buffer(&self, py: Python<'_>) -> Buffer {
        self.locate(py, self.address).0
    }

    /// The buffer that holds one of its addresses, and the offset there.
    pub fn locate(&self, py: Python<'_>, address: u64) -> (Buffer, usize) {
        let backing = self.backing.lock();
        (backing.buffer.get(py), backing.offset + (address - self.address) as usize)
    }

    /// Turns shared host memory into ordinary memory with the same address and content.
    pub fn make_private(&self, py: Python<'_>) -> PyResult<()> {
        if self.gpu.is_some() || self.pinned.get().is_some() {
            return Err(PyValueError::new_err("only a host buffer that is not pinned can be made private"));
        }
        // The other pieces of a divided slab still need its registration.
        if self.backing.lock().piece.as_ref().is_some_and(|piece| !piece.slab.is_divided) {
            wait(py, None, self.buffer(py).release())?;
        }
        Ok(self.copy_on_write(py)?)
    }

    /// `make_private` without its checks and its wait, for a forked child, which has neither pins nor transfers.
    pub fn copy_on_write(&self, _: Python<'_>) -> io::Result<()> {
        let mut backing = self.backing.lock();
        let shared = backing.piece.as_mut().filter(|piece| !piece.is_private);
        let Some((piece, mapping)) = shared.zip(self.mapping.clone()) else { return Ok(()) };
        // SAFETY: these are the pages that are mapped there already.
        unsafe {
            mapping.remap(self.address, piece.size, &piece.slab.memfd, piece.offset, Sharing::CopyOnWrite)
        }?;
        piece.is_private = true;
        self.is_private.store(true, Ordering::Relaxed);
        // SAFETY: the new buffer keeps the mapping.
        let buffer = unsafe { Buffer::from_host_pointer(self.address as *mut u8, self.len, mapping) };
        // Dropping an undivided slab closes its descriptor, and this mapping keeps its pages.
        let piece = backing.piece.take_if(|piece| piece.slab.is_divided);
        *backing = Backing { buffer: PerProcess::new(buffer), offset: 0, piece };
        Ok(())
    }

    /// Maps another piece, which holds the same bytes, at its address.
    pub fn move_to(&self, _: Python<'_>, piece: Piece) -> io::Result<()> {
        let Some(mapping) = &self.mapping else { return Ok(()) };
        // SAFETY: this crate never borrows an allocation's bytes.
        unsafe { mapping.remap(self.address, piece.size, &piece.slab.memfd, piece.offset, Sharing::Shared) }?;
        *self.backing.lock() = piece.into();
        Ok(())
    }

    pub fn pin(&self, ordinal: u32) -> gpuferry_client::Result<()> {
        if self.pinned.get().is_none() {
            let context = Context::new(Gpu::by_ordinal(ordinal)?)?;
            // SAFETY: `self` keeps the memory mapped, and on drop waits for the GPU and then unpins.
            let pinned = unsafe { Pinned::new(&context, self.address as *mut u8, self.len.max(1)) }?;
            let _ = self.pinned.set((pinned, Generation::current()));
        }
        Ok(())
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        BY_ADDRESS.lock().remove(&self.address);
        // A forked child must not call CUDA.
        match self.pinned.take() {
            Some(pin) if pin.1.is_inherited() => std::mem::forget(pin),
            // PyTorch does not keep foreign memory alive for a copy that it has queued.
            Some((pinned, _)) => pinned.unpin_after_queued_copies(),
            None => {}
        }
    }
}

/// The start of the shared host buffer that holds a range, if one does.
#[pyfunction]
pub fn shared_start(py: Python<'_>, address: u64, len: usize) -> Option<u64> {
    Allocation::find(py, address, len, false).map(|found| found.address)
}

/// If a range is in a shared host buffer from before a fork: its memfd, and the buffer's address.
#[pyfunction]
pub fn inherited_memory(py: Python<'_>, address: u64, len: usize) -> Option<(i32, u64)> {
    let found = Allocation::find(py, address, len, false)?;
    let backing = found.backing.lock();
    let slab = &backing.piece.as_ref()?.slab;
    slab.generation.is_inherited().then(|| (slab.memfd.as_raw_fd(), found.address))
}
