//! When queued work runs, and what waits for it.

use std::{ptr::null_mut, thread, time::Duration};

use cudarc::driver::sys::{CUresult::*, *};

use crate::{child::*, driver::*};

/// Long enough for work that nothing holds to be due.
const AMPLE: Duration = Duration::from_millis(50);

#[test]
fn copies_read_and_land_late() {
    passes(&[], || unsafe {
        let (device, stream, host) = (allocate(MIB), stream(), pinned(1));
        ok(cuMemcpyHtoDAsync_v2(device, host.cast(), MIB, stream));
        thread::sleep(AMPLE);
        ok(cuEventSynchronize(event()));
        assert_eq!(first_byte(device), 0xcd, "an event that was never recorded waits for nothing");
        host.write(2);
        let copied = recorded_on(stream);
        ok(cuMemsetD8Async(device, 3, MIB, stream));
        ok(cuEventSynchronize(copied));
        assert_eq!(first_byte(device), 2, "the source is read late, and later work is still to come");
        ok(cuStreamSynchronize(stream));
        assert_eq!(first_byte(device), 3);
    });
}

#[test]
fn work_waits_behind_a_hold_and_a_successful_query_lands_it() {
    passes(&[], || unsafe {
        let (device, stream) = (allocate(MIB), stream());
        let hold = Hold::new(stream);
        ok(cuMemsetD8Async(device, 1, MIB, stream));
        let filled = recorded_on(stream);
        thread::sleep(AMPLE);
        assert_eq!([cuEventQuery(filled), cuStreamQuery(stream)], [CUDA_ERROR_NOT_READY; 2]);
        assert_eq!(first_byte(device), 0xcd);
        hold.release();
        while cuEventQuery(filled) == CUDA_ERROR_NOT_READY {
            thread::yield_now();
        }
        assert_eq!(first_byte(device), 1);
    });
}

#[test]
fn work_that_nobody_waits_for_lands_in_the_end_unless_it_is_held() {
    passes(&[("LANDING_US", "1000")], || unsafe {
        let (device, stream) = (allocate(MIB), stream());
        let hold = Hold::new(stream);
        ok(cuMemsetD8Async(device, 1, MIB, stream));
        thread::sleep(AMPLE);
        assert_eq!(first_byte(device), 0xcd);
        hold.release();
        assert!((0..200).any(|_| {
            thread::sleep(AMPLE);
            first_byte(device) == 1
        }));
    });
}

#[test]
fn a_stream_waits_for_an_event_without_blocking_the_host() {
    passes(&[], || unsafe {
        let (device, first, second, host) = (allocate(MIB), stream(), stream(), pinned(0));
        let hold = Hold::new(first);
        ok(cuMemsetD8Async(device, 1, MIB, first));
        let filled = recorded_on(first);
        ok(cuStreamWaitEvent(second, filled, 0));
        // The wait is for the record before it, whatever then happens to the event.
        ok(cuEventRecord(filled, stream()));
        ok(cuMemcpyDtoHAsync_v2(host.cast(), device, MIB, second));
        thread::sleep(AMPLE);
        assert_eq!((cuStreamQuery(second), host.read()), (CUDA_ERROR_NOT_READY, 0));
        hold.release();
        ok(cuStreamSynchronize(second));
        assert_eq!(host.read(), 1);
    });
}

#[test]
fn a_context_event_covers_every_stream() {
    passes(&[], || unsafe {
        let (device, streams, everything) = (allocate(MIB), [stream(), stream()], event());
        let hold = Hold::new(streams[1]);
        ok(cuMemsetD8Async(device, 1, 1, streams[0]));
        ok(cuMemsetD8Async(device + 1, 2, 1, streams[1]));
        ok(record_context(everything));
        thread::sleep(AMPLE);
        assert_eq!(cuEventQuery(everything), CUDA_ERROR_NOT_READY);
        hold.release();
        ok(cuEventSynchronize(everything));
        assert_eq!(read(device, 2), [1, 2]);
    });
}

#[test]
fn the_legacy_stream_is_ordered_with_blocking_streams_only() {
    passes(&[], || unsafe {
        let (device, non_blocking, mut blocking) = (allocate(MIB), stream(), [null_mut(); 2]);
        blocking.iter_mut().for_each(|stream| ok(cuStreamCreate(stream, 0)));
        let hold = Hold::new(blocking[0]);
        ok(cuStreamQuery(blocking[1]));
        ok(cuMemsetD8Async(device, 1, 1, null_mut()));
        thread::sleep(AMPLE);
        assert_eq!([null_mut(), blocking[1]].map(|it| cuStreamQuery(it)), [CUDA_ERROR_NOT_READY; 2]);
        ok(cuStreamQuery(non_blocking));
        hold.release();
        assert_eq!(first_byte(device), 1);
    });
}

#[test]
fn a_stream_knows_its_context() {
    passes(&[], || unsafe {
        enter();
        let (stream, own, mut found) = (stream(), context(), null_mut());
        ok(cuCtxSetCurrent(null_mut()));
        ok(cuStreamGetCtx(stream, &mut found));
        assert_eq!(found, own);
        assert_eq!(cuStreamGetCtx(null_mut(), &mut found), CUDA_ERROR_INVALID_CONTEXT);
    });
}

#[test]
fn a_hold_needs_registered_memory() {
    passes(&[], || unsafe {
        enter();
        let word = 0u32;
        assert_eq!(cuStreamWaitValue32_v2(stream(), &raw const word as u64, 1, 0), CUDA_ERROR_INVALID_VALUE);
    });
}
