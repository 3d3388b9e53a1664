//! Tries GPUDirect Storage on a filesystem before the `auto` route depends on it.
//!
//! cuFile can accept a file and then fail its I/O. So the first large transfer on a filesystem moves one
//! of its own pages by cuFile, and that page is compared with what an ordinary read finds.

use std::{
    fs,
    os::unix::fs::{FileExt, OpenOptionsExt},
    sync::Arc,
};

use gpuferry_gpu::{CopyKind, Pinned, Stream, cufile};
use gpuferry_os::mapping::Mapping;
use gpuferry_proto::{Error, Route};

use super::file::FileOnDrive;
use crate::base::{Result, gpu_error};
use crate::policy::{Extent, SLOT};
use crate::resource::{GdsUse, Gpu, OpenFile, OpenGpu};

/// Every page size and direct I/O alignment divides this.
const PAGE: u64 = 64 << 10;

/// Registers a file with cuFile. With a `trial`, the filesystem must also have passed a trial. This blocks.
pub fn register(
    asked: Route,
    gpu: &Gpu,
    FileOnDrive { file, drive }: &FileOnDrive,
    write: bool,
    trial: Option<&[Extent]>,
) -> Result<Arc<cufile::File>> {
    let cufile = gpu.cufile()?;
    let used = GdsUse { gpu: gpu.context.gpu().uuid(), filesystem: file.state.filesystem, write };
    let verdict = gpu.gds.of_use(used);
    // Only cuFile's own errors, which are EIO, count against the filesystem. A user's full quota does not.
    let failed = |error: &Error| {
        if error.errno == libc::EIO {
            gpu.gds.record(used, Err(error.clone()));
        }
    };
    if let (Some(Err(error)), Route::Auto) = (&verdict, asked) {
        return Err(error.clone());
    }
    if file.alignment.is_none() {
        return Err(Error::new(libc::EOPNOTSUPP, "it needs a filesystem with O_DIRECT"));
    }
    // Once a filesystem has a verdict, one file's failure to register does not change it.
    let registered = file.cufile(&cufile);
    if let (Err(error), None) = (&registered, &verdict) {
        failed(error);
    }
    let registered = registered?;
    if let (None, Some(extents)) = (verdict, trial) {
        let result = run(gpu, file, &registered, extents, write).map_err(|error| {
            tracing::warn!(drive = %drive.name, "GPUDirect Storage has failed its trial: {error}; run `gpuferry doctor`");
            Error::new(error.errno, format!("it failed a trial on this filesystem: {error}"))
        });
        if result.inspect_err(failed)? {
            gpu.gds.record(used, Ok(()));
        }
    }
    Ok(registered)
}

/// A whole page of the transfer. It is never the last of its extent, since a write must not give the
/// file its full length before everything else has succeeded.
fn page_of(extents: &[Extent]) -> Option<Extent> {
    extents.iter().find_map(|extent| {
        let head = extent.file.next_multiple_of(PAGE) - extent.file;
        let page = Extent { file: extent.file + head, address: extent.address + head, len: PAGE, ..*extent };
        (head + PAGE < extent.len).then_some(page)
    })
}

/// Runs the trial. Returns false if there was no whole page to try, in the transfer or in the file. The
/// caller keeps the extents' memory imported. This blocks.
fn run(
    gpu: &OpenGpu,
    file: &OpenFile,
    registered: &cufile::File,
    extents: &[Extent],
    write: bool,
) -> Result<bool> {
    let Some(page) = page_of(extents) else { return Ok(false) };
    let arena = cufile::Arena::new(&gpu.cufile()?, SLOT as usize).map_err(gpu_error)?;
    let stream = Stream::new(&gpu.context).map_err(gpu_error)?;
    let copy = |kind, to, from| {
        // SAFETY: the source and the destination outlive `synchronize`, which runs even if queueing fails.
        let queued = unsafe { stream.copy(kind, [(to, from, PAGE)]) };
        queued.and(stream.synchronize()).map_err(gpu_error)
    };
    let host =
        Mapping::anonymous(2 * PAGE as usize).map_err(|error| Error::os("cannot allocate a page", error))?;
    // SAFETY: `_pinned` is dropped after the copy has finished and before `host` is unmapped.
    // A failure to pin is ignored, because the copy also works on pageable memory.
    let _pinned = unsafe { Pinned::new(&gpu.context, host.as_ptr(), host.size()) };

    if write {
        copy(CopyKind::DeviceToDevice, arena.address(), page.address)?;
    }
    let call = if write { cufile::File::write } else { cufile::File::read };
    let as_caller = file.caller.assume()?;
    let moved = call(registered, &arena, arena.address(), PAGE, page.file).map_err(gpu_error)? as usize;
    // The transfer's own descriptor may be open only for writing.
    let path = format!("/proc/self/fd/{}", file.descriptor(true));
    let reader = fs::File::options().read(true).custom_flags(libc::O_DIRECT).open(path);
    drop(as_caller);
    let Some(reader) = reader.ok().filter(|_| moved > 0) else { return Ok(moved > 0) };
    copy(CopyKind::DeviceToHost, host.address(), arena.address())?;

    // SAFETY: this function owns the mapping, and its copy has ended.
    let bytes = unsafe { std::slice::from_raw_parts_mut(host.as_ptr(), 2 * PAGE as usize) };
    let (on_gpu, in_file) = bytes.split_at_mut(PAGE as usize);
    let _as_caller = file.caller.assume()?;
    let count = reader
        .read_at(in_file, page.file)
        .map_err(|error| Error::os(format!("cannot read {}", file.label), error))?;
    if count < moved || on_gpu[..moved] != in_file[..moved] {
        let message = "a page that cuFile moved differs from the file's; see gdscheck -p";
        return Err(Error::new(libc::EIO, message));
    }
    Ok(true)
}

#[test]
fn the_page_is_aligned_and_never_ends_an_extent() {
    let extent = |file, len| Extent { file, address: 1000, len, buffer: 0 };
    assert_eq!(page_of(&[extent(0, PAGE), extent(PAGE + 1, 2 * PAGE - 1)]), None);
    let page = page_of(&[extent(0, 100), extent(PAGE - 10, PAGE + 11)]).unwrap();
    assert_eq!((page.file, page.address, page.len), (PAGE, 1010, PAGE));
}
