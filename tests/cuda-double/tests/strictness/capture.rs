//! Which calls invalidate a graph capture.

use std::{mem, ptr::null_mut, thread};

use cudarc::driver::sys::{CUresult::*, CUstreamCaptureMode::*, CUstreamCaptureStatus::*, *};

use crate::{child::*, driver::*};

const GLOBAL: CUstreamCaptureMode = CU_STREAM_CAPTURE_MODE_GLOBAL;
const LOCAL: CUstreamCaptureMode = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
const RELAXED: CUstreamCaptureMode = CU_STREAM_CAPTURE_MODE_RELAXED;

const HARMLESS: [CUresult; 2] = [CUDA_SUCCESS; 2];
const BREAKS: [CUresult; 2] = [CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED];

/// What the calls under test work on, all made before the capture.
struct Objects {
    capturing: CUstream,
    other: CUstream,
    event: CUevent,
    device: u64,
    host: *mut u8,
}

// The handles are the double's, and work on any thread.
unsafe impl Sync for Objects {}

type Call = fn(&Objects) -> CUresult;

fn begin(mode: CUstreamCaptureMode) -> Objects {
    let device = allocate(MIB);
    let objects = Objects { capturing: stream(), other: stream(), event: event(), device, host: pinned(1) };
    ok(unsafe { cuStreamBeginCapture_v2(objects.capturing, mode) });
    objects
}

fn end(objects: &Objects) -> CUresult {
    let mut graph = null_mut();
    let result = unsafe { cuStreamEndCapture(objects.capturing, &mut graph) };
    assert_eq!(unsafe { cuGraphDestroy(graph) } == CUDA_SUCCESS, result == CUDA_SUCCESS);
    result
}

/// Makes a call on another thread during a capture. Returns its result, and that of ending the capture.
fn during(
    capture_mode: CUstreamCaptureMode,
    mut thread_mode: CUstreamCaptureMode,
    call: Call,
) -> [CUresult; 2] {
    let objects = begin(capture_mode);
    let on_other_thread = || {
        ok(unsafe { cuThreadExchangeStreamCaptureMode(&mut thread_mode) });
        assert_eq!(thread_mode, GLOBAL, "a thread starts in global mode");
        enter();
        call(&objects)
    };
    [thread::scope(|scope| scope.spawn(on_other_thread).join().unwrap()), end(&objects)]
}

#[test]
fn unsafe_calls_break_a_global_capture_unless_their_thread_is_relaxed() {
    passes(&[], || unsafe {
        let calls: [Call; 11] = [
            |_| cuMemAlloc_v2(&mut 0, MIB),
            |it| cuMemFree_v2(it.device),
            |_| cuMemHostRegister_v2(vec![0u8; 8].leak().as_mut_ptr().cast(), 8, 0),
            |it| cuMemHostUnregister(it.host.cast()),
            |_| cuMemAddressReserve(&mut 0, 2 * MIB, 0, 0, 0),
            |it| cuIpcGetMemHandle(&mut mem::zeroed(), it.device),
            |it| cuEventQuery(it.event),
            |it| cuEventSynchronize(it.event),
            |it| cuStreamQuery(it.other),
            |it| cuStreamSynchronize(it.other),
            |it| cuMemcpyHtoDAsync_v2(it.device, it.host.cast(), 1, it.other),
        ];
        for (index, call) in calls.into_iter().enumerate() {
            let modes =
                [(GLOBAL, GLOBAL), (GLOBAL, LOCAL), (GLOBAL, RELAXED), (LOCAL, GLOBAL), (RELAXED, GLOBAL)];
            let results = modes.map(|(capture, thread)| during(capture, thread, call));
            assert_eq!(results, [BREAKS, BREAKS, HARMLESS, HARMLESS, HARMLESS], "call {index}");
        }
        assert_eq!(logged("capture-broken"), 2 * calls.len());
    });
}

#[test]
fn a_thread_local_capture_binds_its_own_thread() {
    passes(&[], || {
        for (mode, expected) in [(LOCAL, BREAKS), (RELAXED, HARMLESS)] {
            let objects = begin(mode);
            assert_eq!([unsafe { cuMemAlloc_v2(&mut 0, MIB) }, end(&objects)], expected);
        }
    });
}

#[test]
fn waiting_for_the_device_or_the_capturing_stream_breaks_any_capture() {
    passes(&[], || unsafe {
        let calls: [Call; 4] = [
            |_| cuCtxSynchronize(),
            |it| record_context(it.event),
            |it| cuStreamSynchronize(it.capturing),
            |it| cuStreamQuery(it.capturing),
        ];
        assert_eq!(calls.map(|call| during(RELAXED, RELAXED, call)), [BREAKS; 4]);
    });
}

#[test]
fn using_a_captured_event_breaks_the_capture() {
    passes(&[], || unsafe {
        let calls: [Call; 3] = [
            |it| cuEventQuery(recorded_on(it.capturing)),
            |it| cuEventSynchronize(recorded_on(it.capturing)),
            |it| cuStreamWaitEvent(it.other, recorded_on(it.capturing), 0),
        ];
        let broken = [CUDA_ERROR_CAPTURED_EVENT, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED];
        assert_eq!(calls.map(|call| during(RELAXED, RELAXED, call)), [broken; 3]);
        let [waited, ended] =
            during(RELAXED, RELAXED, |it| cuStreamWaitEvent(it.capturing, recorded_on(it.other), 0));
        assert_eq!([waited, ended], [CUDA_ERROR_STREAM_CAPTURE_ISOLATION, broken[1]]);
    });
}

#[test]
fn queries_and_context_changes_are_safe() {
    passes(&[], || unsafe {
        let results = during(GLOBAL, GLOBAL, |it| {
            assert_ne!(buffer_id(it.device), 0);
            ok(cuCtxPushCurrent_v2(context()));
            ok(cuCtxPopCurrent_v2(&mut null_mut()));
            let mut statuses = [CU_STREAM_CAPTURE_STATUS_INVALIDATED; 2];
            ok(cuStreamIsCapturing(it.capturing, &mut statuses[0]));
            let result = cuStreamIsCapturing(it.other, &mut statuses[1]);
            assert_eq!(statuses, [CU_STREAM_CAPTURE_STATUS_ACTIVE, CU_STREAM_CAPTURE_STATUS_NONE]);
            result
        });
        assert_eq!((results, logged("capture-broken")), (HARMLESS, 0));
    });
}

#[test]
fn a_relaxed_free_waits_for_other_work_and_captured_work_never_runs() {
    passes(&[], || unsafe {
        let results = during(GLOBAL, RELAXED, |it| {
            ok(cuMemcpyDtoHAsync_v2(it.host.cast(), it.device, 1, it.other));
            ok(cuMemcpyDtoHAsync_v2(it.host.add(1).cast(), it.device, 1, it.capturing));
            let result = cuMemFree_v2(it.device);
            assert_eq!(it.host.cast::<[u8; 2]>().read(), [0xcd, 1]);
            result
        });
        assert_eq!(results, HARMLESS);
    });
}

#[test]
fn the_legacy_stream_breaks_the_capture_of_a_blocking_stream() {
    passes(&[], || unsafe {
        let (device, mut blocking) = (allocate(MIB), null_mut());
        ok(cuStreamCreate(&mut blocking, 0));
        ok(cuStreamBeginCapture_v2(blocking, RELAXED));
        assert_eq!(write(device, &[1]), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
        assert_eq!(cuStreamEndCapture(blocking, &mut null_mut()), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    });
}
