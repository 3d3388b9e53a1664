//! How long calls and copies take, and how they are counted.
//!
//! Upper bounds on time are loose enough for a busy machine, and still exclude the wrong model.

use std::{
    fs,
    time::{Duration, Instant},
};

use cudarc::driver::sys::*;

use crate::{child::*, driver::*};

const SLOW_COPIES: &[(&str, &str)] = &[("COPY_US", "400000")];
const ONE_MIB: Duration = Duration::from_millis(400);

fn timed(work: impl FnOnce()) -> Duration {
    let started = Instant::now();
    work();
    started.elapsed()
}

#[test]
fn streams_share_one_engine_for_each_direction() {
    passes(SLOW_COPIES, || unsafe {
        let (device, host) = (allocate(MIB), pinned(1));
        let taken = timed(|| {
            for _ in 0..4 {
                ok(cuMemcpyHtoDAsync_v2(device, host.cast(), MIB / 4, stream()));
                ok(cuMemcpyDtoHAsync_v2(host.cast(), device, MIB / 4, stream()));
            }
            ok(cuCtxSynchronize());
        });
        assert!((ONE_MIB..2 * ONE_MIB).contains(&taken), "{taken:?}");
    });
}

#[test]
fn a_waiting_stream_leaves_the_engine_free() {
    passes(SLOW_COPIES, || unsafe {
        let (device, host, [held, filling, waiting, free]) =
            (allocate(MIB), pinned(1), [(); 4].map(|()| stream()));
        let _hold = Hold::new(held);
        ok(cuMemsetD8Async(device, 0, MIB, filling));
        ok(cuStreamWaitEvent(waiting, recorded_on(filling), 0));
        for stream in [held, waiting] {
            ok(cuMemcpyHtoDAsync_v2(device, host.cast(), MIB, stream));
        }
        let taken = timed(|| {
            ok(cuMemcpyHtoDAsync_v2(device, host.cast(), 1, free));
            ok(cuStreamSynchronize(free));
        });
        assert!(taken < ONE_MIB * 3 / 4, "{taken:?}");
    });
}

#[test]
fn small_pieces_cost_their_bytes_and_waits_do_not_add_up() {
    passes(SLOW_COPIES, || unsafe {
        let (device, host, stream) = (allocate(MIB), pinned(1), stream());
        let pieces: Vec<_> = (0..8192).map(|index| [device + index * 64, host as u64, 64]).collect();
        let taken = timed(|| {
            ok(batch(&pieces, IN_STREAM_ORDER, None, stream));
            pieces.iter().for_each(|piece| ok(cuMemcpyHtoDAsync_v2(piece[0], host.cast(), 64, stream)));
            ok(cuStreamSynchronize(stream));
        });
        assert!((ONE_MIB..2 * ONE_MIB).contains(&taken), "{taken:?}");
    });
}

#[test]
fn calls_contexts_and_registrations_take_time() {
    passes(&[("CALL_US", "1000"), ("CONTEXT_US", "400000"), ("PIN_US", "50000")], || {
        assert!(timed(enter) >= Duration::from_millis(400));
        assert!(timed(enter) < Duration::from_millis(400), "an existing context is only retained");
        assert!(timed(|| (0..20).for_each(|_| _ = context())) >= Duration::from_millis(20));
        assert!(timed(|| _ = pinned(0)) >= Duration::from_millis(50));
    });
}

#[test]
fn every_call_and_every_costly_object_is_logged() {
    passes(&[("CALL_LOG", "calls")], || {
        enter();
        let _ = (stream(), event(), pinned(0));
        ok(unsafe { cuCtxSynchronize() });
        let calls = "cuInit cuDevicePrimaryCtxRetain cuCtxSetCurrent cuStreamCreate cuEventCreate \
                     cuMemHostRegister_v2 cuCtxSynchronize";
        let expected: Vec<_> =
            calls.split(' ').map(|name| format!("{} {name}\n", std::process::id())).collect();
        assert_eq!(fs::read_to_string("calls").unwrap(), expected.concat());
        let events =
            ["context-created", "stream-created", "event-created", "host-registered", "device-synchronized"];
        assert_eq!(events.map(logged), [1; 5]);
    });
}
