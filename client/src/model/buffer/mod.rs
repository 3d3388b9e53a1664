//! Memory that transfers read and write.

mod access;
mod device;
mod registration;
mod storage;

use std::{
    any::Any,
    fmt,
    os::fd::OwnedFd,
    sync::{Arc, atomic::Ordering},
};

pub use access::{Bytes, BytesMut};
pub(crate) use access::{Claim, Use};
pub use device::Device;
use gpuferry_gpu::{Allocation, Context, DeviceMemory};
use gpuferry_os::mapping::Mapping;
use parking_lot::Mutex;
pub(crate) use registration::{Registration, Registrations};
pub(crate) use storage::{GpuMemory, Location, Storage};

use super::{Error, Result};

/// Host or GPU memory. Clones share it, and transfers keep it alive until they end.
///
/// A buffer belongs to no client: it is registered with a daemon on first use, and unregistered when its last
/// clone is dropped.
#[derive(Clone)]
pub struct Buffer(Arc<Inner>);

struct Inner {
    storage: Arc<Storage>,
    /// How many claims of each `Use` are held.
    claims: Mutex<[usize; 4]>,
    registrations: Registrations,
}

impl Buffer {
    /// Allocates memory that the daemon can reach. Host memory is zeroed, shared, and on huge pages
    /// where the kernel allows. GPU memory is not initialised.
    pub fn new(device: Device, len: usize) -> Result<Self> {
        let Some(gpu) = device.gpu()? else {
            return Ok(Self::with_mapping(len)?.0);
        };
        let memory = DeviceMemory::new(&Context::new(gpu)?, len)?;
        let address = memory.range().address;
        // SAFETY: the buffer owns the memory.
        let buffer = unsafe { Self::from_device_pointer(address, len, memory) }?;
        buffer.set_long_lived(true);
        Ok(buffer)
    }

    /// [`new`](Self::new) for host memory. It also returns the memfd and its mapping.
    #[doc(hidden)]
    pub fn with_mapping(len: usize) -> Result<(Self, Arc<OwnedFd>, Arc<Mapping>)> {
        let (memfd, mapping) = Mapping::shareable(len).map_err(|cause| {
            let error = Error::os(format!("cannot allocate {len} bytes of shared memory"), cause);
            let remedy = match error.errno() {
                libc::ENOMEM => "; the machine or the cgroup has less left, so check the size or free some",
                libc::EMFILE => "; close some files, or raise the limit (ulimit -n)",
                _ => "",
            };
            Error::new(error.errno(), format!("{error}{remedy}"))
        })?;
        let (memfd, mapping) = (Arc::new(memfd), Arc::new(mapping));
        let location = Location::Shared(memfd.clone());
        Ok((Self::from_storage(mapping.address(), len, location, mapping.clone()), memfd, mapping))
    }

    /// Wraps ordinary host memory. The daemon cannot reach it, so the client stages its bytes.
    ///
    /// # Safety
    /// The memory is valid until `owner` is dropped, and writable if a read goes into it. While a transfer or
    /// a guard of this buffer uses the memory, nothing else accesses it in a conflicting way.
    pub unsafe fn from_host_pointer(start: *mut u8, len: usize, owner: impl Any + Send + Sync) -> Self {
        Self::from_storage(start as u64, len, Location::Private, owner)
    }

    /// Wraps GPU memory that something else allocated, such as a tensor. Either the daemon imports it, or
    /// the client copies: see [`Transfer::copy`](crate::Transfer::copy).
    ///
    /// # Safety
    /// The memory stays allocated until `owner` is dropped, which is after every daemon has unregistered it,
    /// or until [`Client::release`](crate::Client::release) has returned for each client that used it.
    pub unsafe fn from_device_pointer(
        address: u64,
        len: usize,
        owner: impl Any + Send + Sync,
    ) -> Result<Self> {
        // SAFETY: as the caller promised.
        Ok(unsafe { Self::from_allocation(Allocation::at(address)?, address, len, owner) })
    }

    /// [`from_device_pointer`](Self::from_device_pointer), for a caller who has looked the address up.
    ///
    /// # Safety
    /// The same as for `from_device_pointer`, and `allocation` is the one that holds `address`.
    #[doc(hidden)]
    pub unsafe fn from_allocation(
        allocation: Allocation,
        address: u64,
        len: usize,
        owner: impl Any + Send + Sync,
    ) -> Self {
        let memory =
            GpuMemory { range: allocation.range(address, len as u64), allocation, long_lived: false.into() };
        Self::from_storage(address, len, Location::Gpu(memory), owner)
    }

    /// Says whether GPU memory is meant for many transfers. If so, [`Copier::Auto`](crate::Copier::Auto)
    /// ignores the one-time cost of importing it. [`new`](Self::new) and
    /// [`Client::register`](crate::Client::register) set this.
    pub fn set_long_lived(&self, is_long_lived: bool) {
        if let Some(memory) = self.storage().gpu_memory() {
            memory.long_lived.store(is_long_lived, Ordering::Relaxed);
        }
    }

    /// Waits until no transfer uses it.
    pub async fn idle(&self) {
        self.registrations().idle().await;
    }

    /// Waits until no transfer uses it and every client's daemons have unregistered it. It can be used again.
    pub async fn release(&self) {
        self.registrations().release(|_| true).await;
    }

    fn from_storage(address: u64, len: usize, location: Location, owner: impl Any + Send + Sync) -> Self {
        Self::sharing(Arc::new(Storage { address, len, _owner: Box::new(owner), location }))
    }

    /// A second buffer over the same memory, which shares none of this one's transfers, guards and
    /// registrations. A forked child uses this in place of a buffer that it inherited.
    ///
    /// # Safety
    /// No guard of either buffer is held while the other is used in a way that conflicts.
    pub unsafe fn alias(&self) -> Self {
        Self::sharing(self.0.storage.clone())
    }

    fn sharing(storage: Arc<Storage>) -> Self {
        Self(Arc::new(Inner { storage, claims: Default::default(), registrations: Default::default() }))
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.0.storage.len
    }

    /// Whether its length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its first byte's address, on its device.
    pub fn address(&self) -> u64 {
        self.0.storage.address
    }

    /// [`Device::Host`], or its GPU's UUID.
    pub fn device(&self) -> Device {
        self.0.storage.gpu().map_or(Device::Host, |context| Device::Uuid(context.gpu().uuid()))
    }

    /// A part of it. The range is checked when it is used.
    pub fn slice(&self, offset: usize, len: usize) -> Slice {
        Slice { buffer: self.clone(), offset, len }
    }

    pub(crate) fn storage(&self) -> &Arc<Storage> {
        &self.0.storage
    }

    pub(crate) fn registrations(&self) -> &Registrations {
        &self.0.registrations
    }

    /// An id that all clones share, and that no other live buffer has.
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.0) as usize
    }
}

impl From<Vec<u8>> for Buffer {
    /// The daemon cannot reach heap memory, so the client stages its bytes.
    fn from(mut bytes: Vec<u8>) -> Self {
        Self::from_storage(bytes.as_mut_ptr() as u64, bytes.len(), Location::Private, bytes)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes on {})", self.len(), self.device())
    }
}

/// A range of a buffer.
#[derive(Debug, Clone)]
pub struct Slice {
    pub(crate) buffer: Buffer,
    pub(crate) offset: usize,
    pub(crate) len: usize,
}

impl Slice {
    pub(crate) fn range(&self) -> std::ops::Range<u64> {
        self.offset as u64..(self.offset + self.len) as u64
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { buffer, offset, len } = self;
        if offset.checked_add(*len).is_none_or(|end| end > buffer.len()) {
            return Err(Error::invalid(format!(
                "{len} bytes at offset {offset} lie outside their buffer of {} bytes; shorten the range or use a larger buffer",
                buffer.len()
            )));
        }
        Ok(())
    }
}

impl From<&Buffer> for Slice {
    fn from(buffer: &Buffer) -> Self {
        buffer.slice(0, buffer.len())
    }
}
