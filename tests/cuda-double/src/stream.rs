//! Streams, and how the legacy default stream is ordered with the blocking ones.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU32, AtomicUsize, Ordering},
};

use parking_lot::Mutex;

use crate::{
    Out, Outcome, capture,
    codes::{INVALID_HANDLE, INVALID_VALUE, NOT_READY},
    context::{self, current},
    device::initialised,
    export,
    log::log,
    pin, require,
    timeline::{self, Action, Mark},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Legacy,
    Blocking,
    NonBlocking,
}

#[derive(Clone, Copy)]
pub struct Stream {
    /// Its handle, which also names its queue. A default stream has one that no caller sees.
    pub id: usize,
    pub gpu: usize,
    pub kind: Kind,
}

struct Streams {
    created: BTreeMap<usize, Stream>,
    /// By GPU and by whether it is the per-thread one, of which all threads share one.
    default: BTreeMap<(usize, bool), Stream>,
}

static STREAMS: Mutex<Streams> = Mutex::new(Streams { created: BTreeMap::new(), default: BTreeMap::new() });

/// A handle for a stream, an event or a graph.
pub fn new_handle() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Stream {
    /// A stream of any context. 0 and 1 are the current context's legacy stream, and 2 its per-thread one.
    pub fn anywhere(handle: usize) -> Outcome<Self> {
        if handle > 2 {
            return STREAMS.lock().created.get(&handle).copied().ok_or(INVALID_HANDLE);
        }
        let (gpu, per_thread) = (current()?, handle == 2);
        let kind = if per_thread { Kind::Blocking } else { Kind::Legacy };
        Ok(*STREAMS.lock().default.entry((gpu, per_thread)).or_insert_with(|| Self {
            id: new_handle(),
            gpu,
            kind,
        }))
    }

    /// A stream of the current context.
    pub fn get(handle: usize) -> Outcome<Self> {
        let stream = Self::anywhere(handle)?;
        require(stream.gpu == current()?, INVALID_HANDLE).map(|()| stream)
    }

    /// The legacy stream waits for the blocking streams, and they wait for it.
    fn wait_for_implied_work(self) {
        let others = match self.kind {
            Kind::Legacy => Kind::Blocking,
            Kind::Blocking => Kind::Legacy,
            Kind::NonBlocking => return,
        };
        let streams = STREAMS.lock();
        let all = streams.created.values().chain(streams.default.values());
        let implied = all.filter(|other| other.gpu == self.gpu && other.kind == others);
        let ends: Vec<_> = implied.filter_map(|other| timeline::end_of(other.id)).collect();
        if !ends.is_empty() {
            timeline::push(self.id, self.gpu, Action::After(ends));
        }
    }

    pub fn push(self, action: Action) {
        self.wait_for_implied_work();
        timeline::push(self.id, self.gpu, action);
    }

    /// The end of its work so far, unless all of it is over.
    pub fn end(self) -> Option<Mark> {
        self.wait_for_implied_work();
        timeline::end_of(self.id)
    }
}

pub fn destroy_all(gpu: usize) {
    let mut streams = STREAMS.lock();
    streams.created.retain(|_, stream| stream.gpu != gpu);
    streams.default.retain(|_, stream| stream.gpu != gpu);
}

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
        let (id, gpu) = (new_handle(), current()?);
        STREAMS.lock().created.insert(id, Stream { id, gpu, kind });
        log("stream-created", gpu);
        stream.set(id)
    }

    fn cuStreamDestroy_v2(handle: usize) {
        let stream = STREAMS.lock().created.remove(&handle).ok_or(INVALID_HANDLE)?;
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
