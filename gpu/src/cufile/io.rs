//! Files and GPU memory registered with cuFile, and I/O between them.

use std::{
    ffi::c_void,
    io,
    os::fd::{AsRawFd, OwnedFd},
    ptr,
};

use gpuferry_cufile_sys as sys;

use super::{CuFile, driver::check};
use crate::{Context, DeviceMemory, Error, Result};

/// nvidia-fs pins GPU memory in pages of this size.
const GPU_PAGE: u64 = 64 << 10;

/// A bounce buffer in GPU memory for cuFile. NVIDIA does not document that cuFile accepts imported memory.
pub struct Arena {
    cufile: CuFile,
    address: u64,
    len: u64,
    /// Why cuFile did not register it. I/O then still works, through cuFile's own bounce buffers.
    pub unregistered: Option<Error>,
    _memory: DeviceMemory,
}

impl Arena {
    /// Allocates and registers `len` bytes; nvidia-fs maps at most 16 MiB at a time.
    pub fn new(cufile: &CuFile, len: usize) -> Result<Self> {
        let mut memory = DeviceMemory::new(cufile.context(), len)?;
        if !memory.range().address.is_multiple_of(GPU_PAGE) {
            memory = DeviceMemory::new(cufile.context(), len + GPU_PAGE as usize)?;
        }
        let address = memory.range().address.next_multiple_of(GPU_PAGE);
        let registered = cufile.run(|library| {
            // SAFETY: the arena owns the memory, and deregisters it before freeing it.
            check("cuFileBufRegister", unsafe { library.cuFileBufRegister(address as _, len, 0) })
        });
        Ok(Self {
            cufile: cufile.clone(),
            address,
            len: len as u64,
            unregistered: registered.err(),
            _memory: memory,
        })
    }

    /// The context of its GPU.
    pub fn context(&self) -> &Context {
        self.cufile.context()
    }

    /// Its first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// An address inside it as cuFile wants it: the exact registered base and an offset, or for
    /// unregistered memory the address itself.
    fn split(&self, address: u64, len: u64) -> Result<(*mut c_void, i64)> {
        if address < self.address || address.saturating_add(len) > self.address + self.len {
            return Err(Error::BadRange("cuFile I/O outside its bounce buffer".into()));
        }
        let base = if self.unregistered.is_none() { self.address } else { address };
        Ok((base as _, (address - base) as i64))
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        if self.unregistered.is_none() {
            let base = self.address as _;
            // SAFETY: I/O borrows the arena, so none is in flight. Freeing first could deadlock nvidia-fs.
            let _ = self
                .cufile
                .run(|library| check("cuFileBufDeregister", unsafe { library.cuFileBufDeregister(base) }));
        }
    }
}

/// A file registered with cuFile.
pub struct File {
    cufile: CuFile,
    handle: usize,
    _descriptor: OwnedFd,
}

impl File {
    /// Registers a descriptor that has `O_DIRECT`, and none of `O_NOFOLLOW`, `O_NONBLOCK` and `O_APPEND`.
    pub fn new(cufile: &CuFile, descriptor: OwnedFd) -> Result<Self> {
        let mut description =
            sys::CUfileDescr_t { type_: sys::CU_FILE_HANDLE_TYPE_OPAQUE_FD, ..Default::default() };
        description.handle.fd = descriptor.as_raw_fd();
        let mut handle = ptr::null_mut();
        cufile.run(|library| {
            // SAFETY: both pointers are to locals; the descriptor stays open until after `Drop` deregisters it.
            check("cuFileHandleRegister", unsafe {
                library.cuFileHandleRegister(&mut handle, &mut description)
            })
        })?;
        Ok(Self { cufile: cufile.clone(), handle: handle as usize, _descriptor: descriptor })
    }

    /// Reads into the arena at `address`. The count may be short, and is 0 at the end of the file.
    /// This is not ordered with any stream.
    pub fn read(&self, arena: &Arena, address: u64, len: u64, offset: u64) -> Result<u64> {
        let (base, at) = arena.split(address, len)?;
        arena.cufile.run(|library| {
            // SAFETY: the range is inside the arena, which is borrowed until the call returns.
            count("cuFileRead", unsafe {
                library.cuFileRead(self.handle as _, base, len as usize, offset as i64, at)
            })
        })
    }

    /// Writes from the arena at `address`. The count may be short. This is not ordered with any stream.
    pub fn write(&self, arena: &Arena, address: u64, len: u64, offset: u64) -> Result<u64> {
        let (base, at) = arena.split(address, len)?;
        arena.cufile.run(|library| {
            // SAFETY: the range is inside the arena, which is borrowed until the call returns.
            count("cuFileWrite", unsafe {
                library.cuFileWrite(self.handle as _, base, len as usize, offset as i64, at)
            })
        })
    }
}

/// A failure is a negated cuFile code, or -1 with either an errno or a cuFile code in `errno`.
fn count(call: &'static str, returned: isize) -> Result<u64> {
    let code = match returned {
        0.. => return Ok(returned as u64),
        -1 => io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO).unsigned_abs(),
        _ => returned.unsigned_abs() as u32,
    };
    Err(Error::CuFile { call, code })
}

impl Drop for File {
    fn drop(&mut self) {
        let _ = self.cufile.run(|library| {
            // SAFETY: I/O borrows the file, so none is in flight.
            unsafe { library.cuFileHandleDeregister(self.handle as _) };
            Ok(())
        });
    }
}
