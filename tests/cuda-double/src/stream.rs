//! Streams, and how the legacy default stream is ordered with the blocking ones.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicUsize, Ordering},
};

use parking_lot::Mutex;

use crate::{
    Outcome,
    codes::INVALID_HANDLE,
    context::current,
    require,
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
    pub fn create(gpu: usize, kind: Kind) -> Self {
        let stream = Self { id: new_handle(), gpu, kind };
        STREAMS.lock().created.insert(stream.id, stream);
        stream
    }

    pub fn remove(handle: usize) -> Outcome<Self> {
        STREAMS.lock().created.remove(&handle).ok_or(INVALID_HANDLE)
    }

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
