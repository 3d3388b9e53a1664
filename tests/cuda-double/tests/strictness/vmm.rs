//! Virtual memory: chunks, their mappings, and sharing them by descriptor.

use std::{
    env,
    fs::{self, File},
    mem,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
};

use cudarc::driver::sys::{CUpointer_attribute::*, CUresult::*, *};

use crate::{child::*, driver::*};

const CHUNK: usize = 2 * MIB;
const DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// Pinned memory on GPU 0. These are plain words because the bindings have no fabric handle type.
fn properties(handle_types: u64) -> [u64; 4] {
    [1 | handle_types << 32, 1, 0, 0]
}

fn create(handle_types: u64) -> u64 {
    enter();
    let mut handle = 0;
    ok(unsafe { cuMemCreate(&mut handle, CHUNK, properties(handle_types).as_ptr().cast(), 0) });
    handle
}

fn reserve(chunks: usize) -> u64 {
    let mut address = 0;
    ok(unsafe { cuMemAddressReserve(&mut address, chunks * CHUNK, 0, 0, 0) });
    address
}

fn grant(address: u64, size: usize, flags: u32) -> CUresult {
    unsafe { cuMemSetAccess(address, size, [1, 0, flags].as_ptr().cast(), 1) }
}

fn map(address: u64, handle: u64) -> u64 {
    ok(unsafe { cuMemMap(address, CHUNK, 0, handle, 0) });
    ok(grant(address, CHUNK, 3));
    address
}

fn export(handle: u64) -> Result<OwnedFd, CUresult> {
    let mut descriptor = -1;
    match unsafe { cuMemExportToShareableHandle((&raw mut descriptor).cast(), handle, DESCRIPTOR, 0) } {
        CUDA_SUCCESS => Ok(unsafe { OwnedFd::from_raw_fd(descriptor) }),
        code => Err(code),
    }
}

fn import(descriptor: i32) -> Result<u64, CUresult> {
    let mut handle = 0;
    match unsafe { cuMemImportFromShareableHandle(&mut handle, descriptor as usize as _, DESCRIPTOR) } {
        CUDA_SUCCESS => Ok(handle),
        code => Err(code),
    }
}

#[test]
fn only_whole_chunks_are_created_mapped_and_unmapped() {
    passes(&[], || unsafe {
        let (handle, address, mut granularity, mut large) = (create(0), reserve(2), 0, 0);
        let properties = properties(0);
        let minimum = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        ok(cuMemGetAllocationGranularity(&mut granularity, properties.as_ptr().cast(), minimum));
        assert_eq!(granularity, CHUNK);
        assert_eq!(cuMemCreate(&mut 0, MIB, properties.as_ptr().cast(), 0), CUDA_ERROR_INVALID_VALUE);
        ok(cuMemCreate(&mut large, 2 * CHUNK, properties.as_ptr().cast(), 0));
        assert_eq!(cuMemMap(address, CHUNK, 0, large, 0), CUDA_ERROR_NOT_SUPPORTED);
        assert_eq!(
            cuMemMap(address + CHUNK as u64, 2 * CHUNK, 0, large, 0),
            CUDA_ERROR_INVALID_VALUE,
            "past the end"
        );
        ok(cuMemMap(address, 2 * CHUNK, 0, large, 0));
        assert_eq!(cuMemMap(address + CHUNK as u64, CHUNK, 0, handle, 0), CUDA_ERROR_INVALID_VALUE, "taken");
        assert_eq!(
            [cuMemUnmap(address, CHUNK), cuMemAddressFree(address, 2 * CHUNK)],
            [CUDA_ERROR_INVALID_VALUE; 2]
        );
        ok(cuMemUnmap(address, 2 * CHUNK));
        ok(cuMemAddressFree(address, 2 * CHUNK));
    });
}

#[test]
fn copies_need_access_and_may_span_adjacent_chunks() {
    passes(&[], || unsafe {
        let (first, address) = (create(0), reserve(3));
        let (second, mut range) = (map(address, first) + CHUNK as u64, (0, 0));
        ok(cuMemMap(second, CHUNK, 0, create(0), 0));
        assert_eq!(write(second - 1, &[1, 2]), CUDA_ERROR_INVALID_VALUE, "no access");
        ok(grant(second, CHUNK, 1));
        assert_eq!((first_byte(second), write(second, &[1])), (0xcd, CUDA_ERROR_INVALID_VALUE));
        ok(grant(address, 2 * CHUNK, 3));
        ok(write(second - 1, &[1, 2]));
        assert_eq!((first_byte(second), read(second - 1, 2)), (2, vec![1, 2]));
        assert_eq!(write(second + CHUNK as u64 - 1, &[1, 2]), CUDA_ERROR_INVALID_VALUE, "not mapped");
        ok(cuMemGetAddressRange_v2(&mut range.0, &mut range.1, second + 1));
        assert_eq!(range, (second, CHUNK));
    });
}

#[test]
fn attributes_describe_the_reservation_and_the_buffer_id_may_survive_a_remap() {
    for (setting, survives) in [("reservation", true), ("chunk", false)] {
        passes(&[("VMM_BUFFER_ID", setting)], || unsafe {
            let (handle, base) = (create(1), reserve(4));
            let address = map(base + CHUNK as u64, handle);
            let wanted = [
                CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                CU_POINTER_ATTRIBUTE_RANGE_SIZE,
                CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES,
                CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
            ];
            assert_eq!(wanted.map(|it| attribute(address, it)), [base, 4 * CHUNK as u64, 1, 0]);
            assert_eq!(cuIpcGetMemHandle(&mut mem::zeroed(), address), CUDA_ERROR_INVALID_VALUE);
            let id = buffer_id(address);
            ok(cuMemUnmap(address, CHUNK));
            assert_eq!(buffer_id(map(address, create(1))) == id, survives);
        });
    }
}

#[test]
fn handles_are_counted_and_their_values_are_reused() {
    passes(&[], || unsafe {
        let (handle, mut retained) = (create(0), 0);
        let address = map(reserve(1), handle);
        ok(cuMemRetainAllocationHandle(&mut retained, (address + 7) as _));
        assert_eq!(retained, handle);
        assert_eq!(
            [(); 3].map(|()| cuMemRelease(handle)),
            [CUDA_SUCCESS, CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE]
        );
        ok(write(address, &[1]));
        assert_ne!(create(0), handle, "it is still mapped");
        ok(cuMemUnmap(address, CHUNK));
        assert_eq!(create(0), handle);
    });
}

#[test]
fn a_descriptor_must_be_requested_at_creation() {
    passes(&[], || {
        for (handle_types, exportable) in [(0, false), (1, true), (8, false)] {
            let (handle, mut found) = (create(handle_types), [u64::MAX; 4]);
            assert_eq!(export(handle).is_ok(), exportable);
            ok(unsafe { cuMemGetAllocationPropertiesFromHandle(found.as_mut_ptr().cast(), handle) });
            assert_eq!(found, properties(handle_types));
        }
    });
}

#[test]
fn other_descriptors_are_refused() {
    passes(&[], || {
        let copy = File::options().read(true).write(true).create_new(true).open("copy").unwrap();
        let exported = export(create(1)).unwrap();
        fs::copy(format!("/proc/self/fd/{}", exported.as_raw_fd()), "copy").unwrap();
        let (pipe, _writer) = std::io::pipe().unwrap();
        for descriptor in [copy.as_raw_fd(), pipe.as_raw_fd(), 999, -1] {
            assert_eq!(import(descriptor), Err(CUDA_ERROR_INVALID_VALUE));
        }
    });
}

#[test]
fn an_import_outlives_the_exporters_chunk_and_holds_no_descriptor() {
    passes(&[("IMPORTS", "no-legacy")], || unsafe {
        let descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
        let (before, handle) = (descriptors(), create(1));
        let address = map(reserve(1), handle);
        let imported = map(reserve(1), import(export(handle).unwrap().as_raw_fd()).unwrap());
        ok(write(address, &[4]));
        ok(cuMemUnmap(address, CHUNK));
        ok(cuMemRelease(handle));
        assert_eq!((first_byte(imported), descriptors(), logged("chunk-unmapped")), (4, before, 0));
        ok(cuMemUnmap(imported, CHUNK));
        assert_eq!(["chunk-imported", "chunk-unmapped"].map(logged), [1, 1]);
    });
}

#[test]
fn another_user_imports_by_descriptor() {
    if can_change_user() {
        passes(&[], || {
            if env::var("ROLE").unwrap() == "importer" {
                enter();
                become_user(61002);
                return ok(write(map(reserve(1), import(0).unwrap()), &[9]));
            }
            let handle = create(1);
            assert_passed(&this_test("importer").stdin(export(handle).unwrap()).output().unwrap());
            assert_eq!(first_byte(map(reserve(1), handle)), 9);
        });
    }
}

#[test]
fn descriptor_imports_can_be_refused() {
    passes(&[("IMPORTS", "none")], || {
        assert_eq!(import(export(create(1)).unwrap().as_raw_fd()), Err(CUDA_ERROR_NOT_PERMITTED));
        assert_eq!(["import-refused", "chunk-imported"].map(logged), [1, 0]);
    });
}

#[test]
fn unmapping_under_a_copy_is_fatal() {
    dies(libc::SIGABRT, "unmapped under a queued copy", || unsafe {
        let (handle, stream) = (create(0), stream());
        let address = map(reserve(1), handle);
        ok(cuMemcpyHtoDAsync_v2(address, pinned(1).cast(), MIB, stream));
        ok(cuMemUnmap(address, CHUNK));
        cuStreamSynchronize(stream);
    });
}
