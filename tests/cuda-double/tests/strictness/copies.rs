//! What plain, 2D and batched copies accept, and where their bytes go.

use std::ptr::null_mut;

use cudarc::driver::sys::{CUmemorytype::*, CUresult::*, *};

use crate::{child::*, driver::*};

#[test]
fn unpinning_under_a_copy_is_fatal() {
    dies(libc::SIGABRT, "unregistered under a queued copy", || unsafe {
        let (device, stream, host) = (allocate(MIB), stream(), pinned(1));
        ok(cuMemcpyHtoDAsync_v2(device, host.cast(), MIB, stream));
        ok(cuMemHostUnregister(host.cast()));
        cuStreamSynchronize(stream);
    });
}

/// Copies two rows of three bytes. Each end is a memory type, an address and a pitch.
fn copy_rows(to: (CUmemorytype, u64, usize), from: (CUmemorytype, u64, usize)) -> CUresult {
    let copy = CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: from.0,
        srcHost: from.1 as _,
        srcDevice: from.1,
        srcArray: null_mut(),
        srcPitch: from.2,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: to.0,
        dstHost: to.1 as _,
        dstDevice: to.1,
        dstArray: null_mut(),
        dstPitch: to.2,
        WidthInBytes: 3,
        Height: 2,
    };
    unsafe { cuMemcpy2DAsync_v2(&copy, null_mut()) }
}

#[test]
fn a_copy_stays_inside_its_allocation_and_its_registration() {
    passes(&[], || unsafe {
        let (device, stream, host) = (allocate(MIB), stream(), pinned(1));
        ok(cuMemcpyHtoDAsync_v2(device, host.cast(), MIB, stream));
        assert_eq!(cuMemcpyHtoDAsync_v2(device + 1, host.cast(), MIB, stream), CUDA_ERROR_INVALID_VALUE);
        assert_eq!(cuMemcpyHtoDAsync_v2(device, host.add(1).cast(), MIB, stream), CUDA_ERROR_INVALID_VALUE);
    });
}

#[test]
fn a_2d_copy_moves_rows_and_leaves_the_gaps() {
    passes(&[], || {
        let (device, source, mut back) = (allocate(8), [1u8, 2, 3, 0, 4, 5, 6], [0u8; 6]);
        let on_device = (CU_MEMORYTYPE_DEVICE, device, 5);
        ok(copy_rows(on_device, (CU_MEMORYTYPE_HOST, source.as_ptr() as u64, 4)));
        assert_eq!(read(device, 8), [1, 2, 3, 0xcd, 0xcd, 4, 5, 6]);
        ok(copy_rows((CU_MEMORYTYPE_HOST, back.as_mut_ptr() as u64, 3), on_device));
        assert_eq!((back, logged("pageable-copy")), ([1, 2, 3, 4, 5, 6], 2));
    });
}

#[test]
fn a_2d_copy_refuses_two_allocations_a_short_pitch_and_the_wrong_type() {
    passes(&[], || {
        let [one, other] = [allocate(MIB), allocate(MIB)];
        let (low, distance) = (one.min(other), one.abs_diff(other) as usize);
        let from = (CU_MEMORYTYPE_HOST, pinned(1) as u64, 3);
        ok(copy_rows((CU_MEMORYTYPE_DEVICE, low, 3), from));
        for to in [
            (CU_MEMORYTYPE_DEVICE, low, distance),
            (CU_MEMORYTYPE_DEVICE, low, 2),
            (CU_MEMORYTYPE_HOST, low, 3),
        ] {
            assert_eq!(copy_rows(to, from), CUDA_ERROR_INVALID_VALUE);
        }
    });
}

#[test]
fn a_batch_infers_directions_and_keeps_no_order() {
    passes(&[], || unsafe {
        let (device, stream, [one, two, back]) = (allocate(MIB), stream(), [1, 2, 0].map(pinned));
        let pieces = [[device, one as u64, 2], [device + 1, two as u64, 2], [back as u64, device + 9, 1]];
        ok(batch(&pieces, IN_STREAM_ORDER, None, stream));
        assert_eq!(first_byte(device), 0xcd);
        ok(cuStreamSynchronize(stream));
        assert_eq!((read(device, 3), back.read(), logged("pageable-copy")), (vec![1, 1, 2], 0xcd, 0));
        ok(batch(&[[device, [7u8].as_ptr() as u64, 1]], IN_STREAM_ORDER, None, stream));
        assert_eq!(logged("pageable-copy"), 1);
    });
}

#[test]
fn a_batch_reads_its_source_when_the_access_order_says() {
    passes(&[], || unsafe {
        let (device, stream, host) = (allocate(MIB), stream(), pinned(1));
        ok(batch(&[[device, host as u64, 1]], DURING_THE_CALL, None, stream));
        ok(batch(&[[device + 1, host as u64, 1]], IN_STREAM_ORDER, Some(&mut 0), stream));
        host.write(2);
        ok(cuStreamSynchronize(stream));
        assert_eq!(read(device, 2), [1, 2]);
    });
}

#[test]
fn a_bad_batch_copies_nothing() {
    passes(&[], || unsafe {
        let (device, stream, host, mut failed) = (allocate(8), stream(), pinned(1) as u64, 0);
        let good = [device, host, 8];
        assert_eq!(batch(&[good], 0, None, stream), CUDA_ERROR_INVALID_VALUE, "no access order");
        assert_eq!(
            batch(&[good], IN_STREAM_ORDER, None, null_mut()),
            CUDA_ERROR_INVALID_VALUE,
            "legacy stream"
        );
        let result = batch(&[good, [device, host, 9]], IN_STREAM_ORDER, Some(&mut failed), stream);
        assert_eq!((result, failed), (CUDA_ERROR_INVALID_VALUE, 1));
        ok(cuCtxSynchronize());
        assert_eq!(first_byte(device), 0xcd);
    });
}
