//! Opening, committing and closing files.

use std::{
    ffi::{c_char, c_int},
    os::fd::BorrowedFd,
};

use gpuferry_client::{Client, Direction, FileRef, Handle as File, Open};

use crate::abi;
use crate::arguments::{self, Versioned};
use crate::buffer::Buffer;
use crate::error::{Error, Result, guard, invalid};
use crate::handle::{self, Handle};
use crate::wait::block_on;

#[repr(C)]
#[derive(Default)]
pub struct OpenOptions {
    pub struct_size: usize,
    pub direction: u32,
    pub mode: u32,
    pub expected_size: u64,
    pub near: *const Handle<Buffer>,
}

// SAFETY: it holds only numbers and raw pointers, and a test finds any padding.
unsafe impl Versioned for OpenOptions {
    const NAME: &str = "gpuferry_open_options";
}

/// # Safety
/// The client, the options and their buffer are each NULL or valid during the call.
unsafe fn open(client: *const Handle<Client>, file: FileRef, options: *const OpenOptions) -> Result<File> {
    // SAFETY: as the caller promised.
    let (client, options) = unsafe { (handle::borrow("client", client)?, arguments::read(options)?) };
    let direction = abi::direction(options.direction)?;
    let mode = abi::mode(options.mode, direction)?;
    let mut open = match direction {
        Direction::Read => Open::read(file),
        Direction::Write => Open::write(file, mode).expected_size(options.expected_size),
    };
    if !options.near.is_null() {
        // SAFETY: as the caller promised.
        open = open.device(unsafe { handle::borrow("near", options.near) }?.memory.device());
    }
    Ok(block_on(client.open(open))?)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuferry_open(
    client: *mut Handle<Client>,
    path: *const c_char,
    options: *const OpenOptions,
    file: *mut *mut Handle<File>,
) -> c_int {
    // SAFETY: the caller keeps every argument valid during the call.
    unsafe {
        handle::create("file", file, || {
            let path = arguments::string(path).ok_or_else(|| invalid!("path is NULL; name a file"))?;
            open(client, path.into(), options)
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuferry_open_fd(
    client: *mut Handle<Client>,
    fd: c_int,
    options: *const OpenOptions,
    file: *mut *mut Handle<File>,
) -> c_int {
    // SAFETY: the caller keeps every argument valid during the call. `fcntl` accepts any number, and shows that
    // the descriptor is open before it is borrowed.
    unsafe {
        handle::create("file", file, || {
            if libc::fcntl(fd, libc::F_GETFD) < 0 {
                let message = format!("descriptor {fd} is not open; check that opening the file succeeded");
                return Err(Error::new(libc::EBADF, message));
            }
            open(client, FileRef::descriptor(BorrowedFd::borrow_raw(fd))?, options)
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuferry_commit(file: *mut Handle<File>) -> c_int {
    guard(|| {
        // SAFETY: the caller gives the handle up.
        block_on(unsafe { handle::take("file", file) }?.commit())?;
        Ok(0)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpuferry_close(file: *mut Handle<File>) {
    // SAFETY: the caller gives the handle up.
    unsafe { handle::free(file, |file| drop(block_on(file.close()))) }
}
