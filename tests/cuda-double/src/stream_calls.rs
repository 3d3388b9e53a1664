//! The calls that create, destroy, hold and wait for streams.

use std::sync::atomic::{AtomicU32, Ordering};

use crate::{
    Out, Outcome, capture,
    codes::{INVALID_VALUE, NOT_READY},
    context::{self, current},
    device::initialised,
    export,
    log::log,
    pin, require,
    stream::{Kind, Stream},
    timeline::{self, Action, Mark},
};

/// The end of a stream's work, for a call that makes the host ask about it.
fn end_for_host(handle: usize) -> Outcome<Option<Mark>> {
    let stream = Stream::get(handle)?;
    capture::forbid_on(stream)?;
    capture::unsafe_call()?;
    Ok(stream.end())
}

fn hold(stream: Stream, address: usize, value: u32, comparison: u32) -> Outcome {
    let is_met: fn(u32, u32) -> bool = match comparison {
        0 => |word, value| word.wrapping_sub(value) as i32 >= 0,
        1 => |word, value| word == value,
        2 => |word, value| word & value != 0,
        3 => |word, value| !(word | value) != 0,
        _ => return Err(INVALID_VALUE),
    };
    let pin = pin::find(address, 4).filter(|_| address.is_multiple_of(4)).ok_or(INVALID_VALUE)?;
    if capture::of(stream)?.is_none() {
        stream.push(Action::Hold(Box::new(move || {
            pin.check_still_registered("wait");
            // SAFETY: the word is aligned, and the caller keeps memory valid while it is registered.
            is_met(unsafe { AtomicU32::from_ptr(address as _) }.load(Ordering::SeqCst), value)
        })));
    }
    Ok(())
}

export! { current;
    fn cuStreamCreate(stream: Out<usize>, flags: u32) {
        let kind = *[Kind::Blocking, Kind::NonBlocking].get(flags as usize).ok_or(INVALID_VALUE)?;
        let Stream { id, gpu, .. } = Stream::create(current()?, kind);
        log("stream-created", gpu);
        stream.set(id)
    }

    fn cuStreamDestroy_v2(handle: usize) {
        let stream = Stream::remove(handle)?;
        // The legacy stream still waits for the work that a blocking stream leaves.
        if let Some(end) = timeline::end_of(stream.id).filter(|_| stream.kind == Kind::Blocking) {
            Stream::get(0)?.push(Action::After(vec![end]));
        }
        capture::forget(|capturing| capturing.id == stream.id);
        timeline::close(stream.id);
        Ok(())
    }

    fn cuStreamSynchronize(stream: usize) {
        end_for_host(stream).map(|end| end.iter().for_each(Mark::wait))
    }

    fn cuStreamQuery(stream: usize) {
        require(end_for_host(stream)?.iter().all(Mark::is_reached), NOT_READY)
    }

    fn cuStreamWaitValue32_v2(stream: usize, address: usize, value: u32, comparison: u32) {
        hold(Stream::get(stream)?, address, value, comparison)
    }
}

export! { initialised;
    fn cuStreamGetCtx(stream: usize, context: Out<usize>) {
        context.set(context::handle(Stream::anywhere(stream)?.gpu))
    }
}
