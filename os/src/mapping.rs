//! Memory for I/O, on huge pages where the kernel allows.
//!
//! Huge pages matter: a drive takes a limited number of segments per request, so on 4 KiB pages the
//! kernel splits large I/O and throughput can halve.

use std::{
    ffi::c_void,
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr,
};

use rustix::{
    fs::{FallocateFlags, MemfdFlags, SealFlags},
    mm::{self, MapFlags, ProtFlags},
};

use crate::{pages::Pages, write_barrier};

/// The size of a transparent huge page where pages have 4 KiB. [`Pages::of_host`] has this kernel's sizes.
pub const HUGE_PAGE: usize = 2 << 20;

/// Added in Linux 6.1. The `libc` crate defines it only for glibc targets.
const MADV_COLLAPSE: i32 = 25;

/// Filling and emptying page tables hold the process's `mmap_lock`, for which any other thread waits that
/// starts a thread or grows the heap. So each call covers only this much: under 1 ms, even on small pages.
const POPULATE_STEP: usize = 2 << 20;
const UNMAP_STEP: usize = 32 << 20;
/// Each MADV_COLLAPSE call interrupts the other CPUs to drain their lists of new pages, whatever its length.
const HUGE_PAGES_PER_COLLAPSE: usize = 16;

/// From this size, finding out how much memory is left costs little beside allocating it.
const CHECKED_BYTES: usize = 32 << 20;

/// Who sees the writes to a mapped file.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Sharing {
    /// Every process that maps the file.
    Shared,
    /// Only this process.
    CopyOnWrite,
}

/// A readable and writable mapping that starts on a huge-page boundary if huge pages are in use, unmapped on drop.
#[derive(Debug)]
pub struct Mapping {
    address: usize,
    len: usize,
}

impl Mapping {
    /// Private zeroed memory with every page present.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        let mapping = Self::map(len, None)?;
        mapping.populate()?;
        Ok(mapping)
    }

    /// Maps the start of a memfd or other file whose pages exist, and fills this process's page tables.
    pub fn of(memfd: impl AsFd, len: usize) -> io::Result<Self> {
        let mapping = Self::map(len, Some(memfd.as_fd()))?;
        mapping.populate()?;
        Ok(mapping)
    }

    /// Zeroed memory to share: a memfd sealed at its size, with every page present and charged to
    /// this process. It is rounded to whole pages, and to whole huge pages if that wastes little.
    pub fn shareable(len: usize) -> io::Result<(OwnedFd, Self)> {
        // The kernel would accept any size, and then invoke the OOM killer while populating it.
        if len >= CHECKED_BYTES && len as u64 >= crate::memory::obtainable().min(isize::MAX as u64) {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
        }
        let len = Pages::of_host().round(len);
        let memfd = rustix::fs::memfd_create("gpuferry", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&memfd, len as u64)?;
        rustix::fs::fcntl_add_seals(&memfd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let mapping = Self::map(len, Some(memfd.as_fd()))?;
        mapping.collapse();
        mapping.populate()?;
        // An emulator such as QEMU reports success for advice that it ignores.
        if (rustix::fs::fstat(&memfd)?.st_blocks as usize) * 512 < len {
            rustix::fs::fallocate(&memfd, FallocateFlags::empty(), 0, len as u64)?;
        }
        Ok((memfd, mapping))
    }

    /// Maps part of a file from a page boundary. This process's writes stay its own.
    pub(crate) fn copy_on_write(file: impl AsFd, file_offset: u64, len: usize) -> io::Result<Self> {
        let (len, access) = (len.next_multiple_of(Pages::of_host().base), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks an unused range, which the result owns.
        let address =
            unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::PRIVATE, file, file_offset) }?;
        Ok(Self { address: address as usize, len })
    }

    /// Fills the page tables for reading, which is cheaper than taking the faults one by one. Linux before 5.14 refuses.
    pub(crate) fn populate_to_read(&self) {
        for start in (0..self.len).step_by(UNMAP_STEP) {
            let _ = self.advise(start, UNMAP_STEP.min(self.len - start), libc::MADV_POPULATE_READ);
        }
    }

    /// Replaces the pages with anonymous copies, while other threads may go on using them.
    ///
    /// # Safety
    /// Only one thread of the process calls this at a time.
    pub(crate) unsafe fn replace_with_copies(&self) -> io::Result<()> {
        let mut copies = Self::map(self.len, None)?;
        for start in (0..self.len).step_by(POPULATE_STEP) {
            let len = POPULATE_STEP.min(self.len - start);
            // Faulting the new pages in first keeps the writers' wait short.
            let _ = copies.advise(0, len, libc::MADV_POPULATE_WRITE);
            // SAFETY: both mappings own these ranges, and the move leaves the same bytes at the same address.
            unsafe {
                let (own, new) = (self.as_ptr().add(start), copies.as_ptr());
                write_barrier::while_held(own, len, || {
                    new.copy_from_nonoverlapping(own, len);
                    Ok(mm::mremap_fixed(new.cast(), len, len, mm::MremapFlags::MAYMOVE, own.cast())
                        .map(drop)?)
                })?;
            }
            (copies.address, copies.len) = (copies.address + len, copies.len - len);
        }
        Ok(())
    }

    /// Makes any later access to the memory a fault.
    pub(crate) fn forbid_access(&self) {
        // SAFETY: `self` owns the range, and hands out no reference to it.
        let _ = unsafe { mm::mprotect(self.as_ptr().cast(), self.len, mm::MprotectFlags::empty()) };
    }

    /// Replaces whole pages of the mapping, in one step, with pages of a file.
    ///
    /// # Safety
    /// Nothing may hold a reference to these bytes, unless the file has the same bytes.
    pub unsafe fn remap(
        &self,
        address: u64,
        len: usize,
        file: impl AsFd,
        file_offset: usize,
        sharing: Sharing,
    ) -> io::Result<()> {
        let fits = |offset: &usize| offset.checked_add(len).is_some_and(|end| end <= self.len);
        let offset = (address as usize).checked_sub(self.address).filter(fits);
        let offset = offset.ok_or(io::ErrorKind::InvalidInput)?;
        let flags = if sharing == Sharing::Shared { MapFlags::SHARED } else { MapFlags::PRIVATE };
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, flags | MapFlags::FIXED);
        // SAFETY: `self` owns the range, and the caller answers for references to it.
        unsafe { mm::mmap(address as *mut c_void, len, access, flags, file, file_offset as u64) }?;
        // With this advice, a read maps each of the file's huge pages whole.
        self.ask_for_huge_pages(offset, len);
        Ok(())
    }

    /// The first byte. Others may write the memory at any time, so no reference to it is handed out.
    pub fn as_ptr(&self) -> *mut u8 {
        self.address as *mut u8
    }

    /// The address of the first byte.
    pub fn address(&self) -> u64 {
        self.address as u64
    }

    /// The mapped size, which is a whole number of pages.
    pub fn size(&self) -> usize {
        self.len
    }

    fn map(len: usize, file: Option<BorrowedFd<'_>>) -> io::Result<Self> {
        let too_large = || io::Error::from_raw_os_error(libc::ENOMEM);
        let pages = Pages::of_host();
        let len = len.checked_next_multiple_of(pages.base).ok_or_else(too_large)?;
        let padded = len.checked_add(pages.alignment()).ok_or_else(too_large)?;
        // SAFETY: the kernel picks an unused range, which this function owns from here on.
        let reserved =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), padded, ProtFlags::empty(), MapFlags::PRIVATE) }?
                as usize;
        let mapping = Self { address: reserved.next_multiple_of(pages.alignment()), len };
        let end = mapping.address + len;
        drop(Self { address: reserved, len: mapping.address - reserved });
        drop(Self { address: end, len: reserved + padded - end });

        let (at, access) = (mapping.as_ptr().cast(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: this replaces only the range reserved above, which `mapping` owns and nothing uses yet.
        unsafe {
            match file {
                Some(file) => mm::mmap(at, len, access, MapFlags::SHARED | MapFlags::FIXED, file, 0),
                None => mm::mmap_anonymous(at, len, access, MapFlags::PRIVATE | MapFlags::FIXED),
            }
        }?;
        mapping.ask_for_huge_pages(0, len);
        Ok(mapping)
    }

    fn ask_for_huge_pages(&self, offset: usize, len: usize) {
        if Pages::of_host().huge.is_some() {
            // Without huge pages the memory is only slower.
            let _ = self.advise(offset, len, libc::MADV_HUGEPAGE);
        }
    }

    /// Puts a memfd's mapping on huge pages, as far as the kernel has any.
    fn collapse(&self) {
        let Some(huge) = Pages::of_host().huge else { return };
        let (end, step) = (self.len - self.len % huge, HUGE_PAGES_PER_COLLAPSE * huge);
        for start in (0..end).step_by(step) {
            let len = step.min(end - start);
            let pages = || (start..start + len).step_by(huge);
            // MADV_COLLAPSE works even with shmem_enabled=never, but needs one page present. Touching only one
            // avoids allocating hundreds more small pages just to copy them.
            pages().for_each(|page| self.touch(page));
            match self.advise(start, len, MADV_COLLAPSE) {
                Ok(()) => {}
                Err(error) if is_unsupported(&error) => return,
                // The call has stopped at the first huge page that it could not allocate.
                Err(_) => pages().for_each(|page| _ = self.advise(page, huge, MADV_COLLAPSE)),
            }
        }
    }

    fn populate(&self) -> io::Result<()> {
        let step = |start| self.advise(start, POPULATE_STEP.min(self.len - start), libc::MADV_POPULATE_WRITE);
        match (0..self.len).step_by(POPULATE_STEP).try_for_each(step) {
            // Kernels before 5.14 lack MADV_POPULATE_WRITE.
            Err(error) if is_unsupported(&error) => {
                (0..self.len).step_by(rustix::param::page_size()).for_each(|offset| self.touch(offset));
                Ok(())
            }
            result => result,
        }
    }

    fn touch(&self, offset: usize) {
        // SAFETY: callers stay inside the mapping, which `self` keeps alive; a read changes no content.
        unsafe { self.as_ptr().add(offset).read_volatile() };
    }

    fn advise(&self, offset: usize, len: usize, advice: i32) -> io::Result<()> {
        // SAFETY: the range is inside the mapping, and no advice used here changes its content.
        match unsafe { libc::madvise((self.address + offset) as *mut c_void, len, advice) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

fn is_unsupported(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EINVAL)
}

impl Drop for Mapping {
    fn drop(&mut self) {
        for start in (0..self.len).step_by(UNMAP_STEP) {
            // SAFETY: `self` owns the range, and whoever took a pointer into it kept `self` alive.
            let _ = unsafe { mm::munmap(self.as_ptr().add(start).cast(), UNMAP_STEP.min(self.len - start)) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shareable_memory_is_aligned_populated_and_sealed() {
        let unit = Pages::of_host().alignment();
        let (memfd, mapping) = Mapping::shareable(4 * unit - 5000).unwrap();
        assert_eq!((mapping.address % unit, mapping.size()), (0, 4 * unit));
        assert_eq!(rustix::fs::fstat(&memfd).unwrap().st_blocks as usize * 512, 4 * unit);
        assert!(rustix::fs::ftruncate(&memfd, 0).is_err());
    }

    #[test]
    fn a_range_outside_the_mapping_is_not_remapped() {
        let (memfd, mapping) = Mapping::shareable(HUGE_PAGE).unwrap();
        for len in [HUGE_PAGE, usize::MAX] {
            // SAFETY: nothing refers to the bytes.
            let result = unsafe { mapping.remap(mapping.address() + 4096, len, &memfd, 0, Sharing::Shared) };
            assert_eq!(result.unwrap_err().kind(), io::ErrorKind::InvalidInput);
        }
    }

    #[test]
    fn more_than_the_machine_has_is_refused() {
        for len in [1 << 50, usize::MAX] {
            assert_eq!(Mapping::shareable(len).unwrap_err().raw_os_error(), Some(libc::ENOMEM));
        }
    }
}
