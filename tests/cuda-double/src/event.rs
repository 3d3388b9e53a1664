//! Events.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::{
    Out, Outcome, capture,
    codes::{CAPTURED_EVENT, INVALID_HANDLE, INVALID_VALUE, NOT_READY, STREAM_CAPTURE_ISOLATION},
    context::{self, current},
    device::{self, initialised},
    export,
    log::log,
    require,
    stream::{self, Stream},
    timeline::{self, Action, Mark},
};

/// What an event stands for. One that was never recorded stands for no work.
#[derive(Clone)]
enum Recorded {
    Work(Vec<Mark>),
    /// A point in the capture with this id.
    Captured(usize),
}

/// Each event with its GPU.
static EVENTS: Mutex<BTreeMap<usize, (usize, Recorded)>> = Mutex::new(BTreeMap::new());

pub fn destroy_all(gpu: usize) {
    EVENTS.lock().retain(|_, (owner, _)| *owner != gpu);
}

fn record(event: usize, gpu: usize, recorded: Recorded) -> Outcome {
    EVENTS.lock().get_mut(&event).filter(|(owner, _)| *owner == gpu).ok_or(INVALID_HANDLE)?.1 = recorded;
    Ok(())
}

fn recorded(event: usize) -> Outcome<Recorded> {
    Ok(EVENTS.lock().get(&event).ok_or(INVALID_HANDLE)?.1.clone())
}

/// An event's work, for a call that makes the host ask about it.
fn work_for_host(event: usize) -> Outcome<Vec<Mark>> {
    match recorded(event)? {
        Recorded::Work(marks) => capture::unsafe_call().map(|()| marks),
        Recorded::Captured(id) => Err(capture::invalidate(id, CAPTURED_EVENT)),
    }
}

export! { current;
    fn cuEventCreate(event: Out<usize>, _flags: u32) {
        let (gpu, handle) = (current()?, stream::new_handle());
        EVENTS.lock().insert(handle, (gpu, Recorded::Work(Vec::new())));
        log("event-created", gpu);
        event.set(handle)
    }

    fn cuEventDestroy_v2(event: usize) {
        EVENTS.lock().remove(&event).map(drop).ok_or(INVALID_HANDLE)
    }

    fn cuEventRecord(event: usize, stream: usize) {
        let stream = Stream::get(stream)?;
        let work = || Recorded::Work(stream.end().into_iter().collect());
        record(event, stream.gpu, capture::of(stream)?.map_or_else(work, Recorded::Captured))
    }

    fn cuEventSynchronize(event: usize) {
        work_for_host(event).map(|marks| marks.iter().for_each(Mark::wait))
    }

    fn cuEventQuery(event: usize) {
        require(work_for_host(event)?.iter().all(Mark::is_reached), NOT_READY)
    }

    fn cuStreamWaitEvent(stream: usize, event: usize, flags: u32) {
        require(flags == 0, INVALID_VALUE)?;
        let stream = Stream::get(stream)?;
        match (recorded(event)?, capture::of(stream)?) {
            (Recorded::Work(marks), None) => stream.push(Action::After(marks)),
            (Recorded::Work(_), Some(id)) => return Err(capture::invalidate(id, STREAM_CAPTURE_ISOLATION)),
            (Recorded::Captured(id), Some(own)) if id == own => {}
            (Recorded::Captured(id), _) => return Err(capture::invalidate(id, CAPTURED_EVENT)),
        }
        Ok(())
    }
}

export! { initialised;
    fn cuCtxRecordEvent(context: usize, event: usize) {
        device::needs_version(12050)?;
        let gpu = if context == 0 { current()? } else { context::live(context)? };
        capture::forbid_on_gpu(gpu)?;
        record(event, gpu, Recorded::Work(timeline::ends_on(gpu)))
    }
}
