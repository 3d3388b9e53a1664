//! Where the bytes of device memory live: a memfd, mapped at an address that only the double knows.

use std::{
    fs::File,
    os::{
        fd::{AsRawFd, FromRawFd},
        unix::fs::MetadataExt,
    },
    ptr,
};

use crate::{
    Outcome,
    codes::{INVALID_VALUE, OUT_OF_MEMORY},
    require,
};

/// The memory of one GPU.
pub const CAPACITY: usize = 16 << 30;
const SEALS: i32 = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW;

pub fn map(len: usize, access: i32, flags: i32, descriptor: i32) -> Outcome<usize> {
    // SAFETY: the kernel picks an unused range.
    match unsafe { libc::mmap(ptr::null_mut(), len, access, flags, descriptor, 0) } {
        libc::MAP_FAILED => Err(OUT_OF_MEMORY),
        address => Ok(address as usize),
    }
}

/// The kernel keeps the bytes for as long as any process maps them or holds a descriptor.
pub struct Backing {
    /// The address of the first byte, which follows the file's header.
    pub start: usize,
    pub len: usize,
    pub inode: u64,
    header: usize,
}

impl Backing {
    pub fn create(header: usize, len: usize) -> Outcome<(Self, File)> {
        require(len > 0, INVALID_VALUE)?;
        require(len < CAPACITY, OUT_OF_MEMORY)?;
        // SAFETY: the name is a C string.
        let descriptor = unsafe {
            libc::memfd_create(c"cuda-double".as_ptr(), libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING)
        };
        require(descriptor >= 0, OUT_OF_MEMORY)?;
        // SAFETY: the new descriptor has no other owner.
        let file = unsafe { File::from_raw_fd(descriptor) };
        file.set_len((header + len) as u64).map_err(|_| OUT_OF_MEMORY)?;
        // SAFETY: this command takes no pointer.
        require(unsafe { libc::fcntl(descriptor, libc::F_ADD_SEALS, SEALS) } == 0, OUT_OF_MEMORY)?;
        let backing = Self::open(header, &file)?;
        // New memory is not zero. Only the start is spoiled, to keep large allocations cheap.
        // SAFETY: the range is inside the mapping just made.
        unsafe { ptr::write_bytes(backing.start as *mut u8, 0xcd, len.min(1 << 20)) };
        Ok((backing, file))
    }

    /// Maps a file that `create` made, in this process or another.
    pub fn open(header: usize, file: &File) -> Outcome<Self> {
        // SAFETY: this command takes no pointer.
        let seals = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GET_SEALS) };
        require(seals >= 0 && seals & SEALS == SEALS, INVALID_VALUE)?;
        let metadata = file.metadata().map_err(|_| INVALID_VALUE)?;
        let len = (metadata.len() as usize).checked_sub(header).ok_or(INVALID_VALUE)?;
        let start =
            map(header + len, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, file.as_raw_fd())?
                + header;
        Ok(Self { start, len, inode: metadata.ino(), header })
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        // SAFETY: `self` owns the mapping, and queued work holds `self`.
        unsafe { libc::munmap((self.start - self.header) as _, self.header + self.len) };
    }
}

/// Opens the same memory again, so that its locks and its offset are not shared with `file`.
pub fn reopen(file: &File) -> Option<File> {
    File::options().read(true).write(true).open(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()
}
