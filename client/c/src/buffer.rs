//! Allocating, registering and releasing memory.

use std::{
    ffi::{c_int, c_void},
    io,
    os::fd::AsRawFd,
    ptr,
};

use futures::channel::oneshot;
use gpuferry_client::{self as client, Client, Device};
use gpuferry_gpu::Allocation;

use crate::abi::{GPU, HOST};
use crate::error::{Error, Result, invalid};
use crate::handle::{self, Handle};
use crate::wait::block_on;

pub struct Buffer {
    pub memory: client::Buffer,
    /// For GPU memory: resolves when the client drops the owner that it was given, which it does once no daemon
    /// has the memory imported. Only then may the caller free it.
    unimported: Option<oneshot::Receiver<()>>,
}

impl Buffer {
    fn on_host(memory: client::Buffer) -> Self {
        Self { memory, unimported: None }
    }

    /// # Safety
    /// The memory stays allocated until [`release`](Self::release) has returned.
    unsafe fn on_gpu(address: u64, size: usize) -> client::Result<Self> {
        let (allocation, (owner, unimported)) = (Allocation::at(address)?, oneshot::channel());
        allocation.check_holds(address, size as u64)?;
        // SAFETY: `release` waits for the owner to be dropped, and the allocation holds the address.
        let memory = unsafe { client::Buffer::from_allocation(allocation, address, size, owner) };
        Ok(Self { memory, unimported: Some(unimported) })
    }

    /// Registers it with the daemon now, so that its first transfer need not.
    fn register(self, client: &Client) -> Result<Self> {
        if let Err(error) = block_on(client.register(&self.memory)) {
            self.release();
            return Err(error.into());
        }
        Ok(self)
    }

    fn release(self) {
        block_on(self.memory.idle());
        drop(self.memory);
        self.unimported.map(block_on);
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuferry_alloc(
    client: *mut Handle<Client>,
    size: usize,
    address: *mut *mut c_void,
    buffer: *mut *mut Handle<Buffer>,
) -> c_int {
    let allocate = || {
        if address.is_null() {
            return Err(invalid!("address is NULL; pass the address of the variable that is to receive it"));
        }
        // SAFETY: `address` is the caller's variable, and the caller keeps the client during the call.
        let client = unsafe {
            address.write(ptr::null_mut());
            handle::borrow("client", client)?
        };
        check_size(size)?;
        let buffer = Buffer::on_host(client::Buffer::new(Device::Host, size)?).register(client)?;
        // SAFETY: as above. The handle owns the memory until it is released.
        unsafe { address.write(buffer.memory.address() as *mut c_void) };
        Ok(buffer)
    };
    // SAFETY: `buffer` is NULL or the caller's variable.
    unsafe { handle::create("buffer", buffer, allocate) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuferry_register(
    client: *mut Handle<Client>,
    kind: u32,
    address: *mut c_void,
    size: usize,
    buffer: *mut *mut Handle<Buffer>,
) -> c_int {
    let wrap = || {
        // SAFETY: the caller keeps the client during the call.
        let client = unsafe { handle::borrow("client", client) }?;
        check_size(size)?;
        if address.is_null() {
            return Err(invalid!("address is NULL; pass the start of the memory"));
        }
        match kind {
            HOST => {
                check_host_memory(address, size)?;
                // SAFETY: the caller owns the memory, and keeps it until `gpuferry_release` has returned.
                Ok(Buffer::on_host(unsafe { client::Buffer::from_host_pointer(address.cast(), size, ()) }))
            }
            // SAFETY: as above.
            GPU => unsafe { Buffer::on_gpu(address as u64, size) }?.register(client),
            _ => Err(invalid!("kind is {kind}; pass GPUFERRY_HOST or GPUFERRY_GPU")),
        }
    };
    // SAFETY: `buffer` is NULL or the caller's variable.
    unsafe { handle::create("buffer", buffer, wrap) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuferry_release(buffer: *mut Handle<Buffer>) {
    // SAFETY: the caller gives the handle up.
    unsafe { handle::free(buffer, Buffer::release) }
}

fn check_size(size: usize) -> Result<()> {
    if size == 0 || size > isize::MAX as usize {
        return Err(invalid!("a buffer cannot have {size} bytes; check the size"));
    }
    Ok(())
}

/// Has the kernel read the first and the last byte. A wrong address or kind of memory then gives an error here,
/// and does not crash one of the client's threads later.
fn check_host_memory(address: *const c_void, size: usize) -> Result<()> {
    let (_reader, writer) = io::pipe().map_err(|cause| {
        let message =
            format!("cannot make a pipe: {cause}; close some files, or raise the limit (ulimit -n)");
        Error::new(cause.raw_os_error().unwrap_or(libc::EIO), message)
    })?;
    // SAFETY: the kernel only reads the byte, and fails if it cannot.
    let is_readable = |byte| unsafe { libc::write(writer.as_raw_fd(), byte, 1) } == 1;
    if is_readable(address) && is_readable(address.wrapping_byte_add(size - 1)) {
        return Ok(());
    }
    let remedy = "check the address and the size, and pass GPUFERRY_GPU for GPU memory";
    Err(invalid!("the {size} bytes at {address:p} are not all host memory; {remedy}"))
}
