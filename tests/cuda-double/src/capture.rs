//! Graph capture, and the calls that invalidate it. Captured work is dropped, and no graph can be launched.

use std::{
    cell::Cell,
    collections::BTreeSet,
    thread::{self, ThreadId},
};

use parking_lot::Mutex;

use crate::{
    Code, Out, Outcome,
    codes::{
        ILLEGAL_STATE, INVALID_VALUE, STREAM_CAPTURE_IMPLICIT, STREAM_CAPTURE_INVALIDATED,
        STREAM_CAPTURE_UNSUPPORTED, STREAM_CAPTURE_WRONG_THREAD,
    },
    context::current,
    device::initialised,
    export,
    log::log,
    require,
    stream::{self, Kind, Stream},
};

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

struct Capture {
    /// Also the handle of its graph.
    id: usize,
    stream: Stream,
    mode: u32,
    thread: ThreadId,
    broken: bool,
}

impl Capture {
    /// Whether work on `stream` would have to wait for the capturing stream.
    fn is_implied_by(&self, stream: Stream) -> bool {
        stream.kind == Kind::Legacy && self.stream.kind == Kind::Blocking && self.stream.gpu == stream.gpu
    }
}

static CAPTURES: Mutex<Vec<Capture>> = Mutex::new(Vec::new());
static GRAPHS: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

thread_local! {
    static MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

/// Invalidates the captures that conflict with a call, and fails with `code` if there are any.
fn forbid(code: Code, conflicts: impl Fn(&Capture) -> bool) -> Outcome {
    let mut outcome = Ok(());
    for capture in CAPTURES.lock().iter_mut().filter(|capture| conflicts(capture)) {
        if !capture.broken {
            log("capture-broken", capture.stream.gpu);
        }
        (capture.broken, outcome) = (true, Err(code));
    }
    outcome
}

/// Guards a call that only a thread in relaxed mode may make during a capture.
pub fn unsafe_call() -> Outcome {
    forbid(STREAM_CAPTURE_UNSUPPORTED, |capture| {
        let own = capture.mode != RELAXED && capture.thread == thread::current().id();
        MODE.get() != RELAXED && (capture.mode == GLOBAL || own)
    })
}

/// Guards a call that covers all the work of a GPU, which no mode allows during a capture.
pub fn forbid_on_gpu(gpu: usize) -> Outcome {
    forbid(STREAM_CAPTURE_UNSUPPORTED, |capture| capture.stream.gpu == gpu)
}

/// Guards a call that no mode allows on a capturing stream.
pub fn forbid_on(stream: Stream) -> Outcome {
    of(stream)?.map_or(Ok(()), |id| Err(invalidate(id, STREAM_CAPTURE_UNSUPPORTED)))
}

/// Invalidates a capture, if it has not ended, and returns `code`.
pub fn invalidate(id: usize, code: Code) -> Code {
    let _ = forbid(code, |capture| capture.id == id);
    code
}

/// The id of the capture that takes the work given to a stream.
pub fn of(stream: Stream) -> Outcome<Option<usize>> {
    forbid(STREAM_CAPTURE_IMPLICIT, |capture| capture.is_implied_by(stream))?;
    match CAPTURES.lock().iter().find(|capture| capture.stream.id == stream.id) {
        Some(capture) if capture.broken => Err(STREAM_CAPTURE_INVALIDATED),
        found => Ok(found.map(|capture| capture.id)),
    }
}

/// Drops the captures of streams that are being destroyed.
pub fn forget(is_destroyed: impl Fn(Stream) -> bool) {
    CAPTURES.lock().retain(|capture| !is_destroyed(capture.stream));
}

/// A stream's status (0 not capturing, 1 capturing, 2 invalidated) and the id of its capture.
fn status_of(handle: usize) -> Outcome<(u32, usize)> {
    let (stream, captures) = (Stream::anywhere(handle)?, CAPTURES.lock());
    require(!captures.iter().any(|capture| capture.is_implied_by(stream)), STREAM_CAPTURE_IMPLICIT)?;
    let found = captures.iter().find(|capture| capture.stream.id == stream.id);
    Ok(found.map_or((0, 0), |capture| (1 + u32::from(capture.broken), capture.id)))
}

export! { current;
    fn cuStreamBeginCapture_v2(stream: usize, mode: u32) {
        let (stream, mut captures) = (Stream::get(stream)?, CAPTURES.lock());
        require(mode <= RELAXED, INVALID_VALUE)?;
        require(stream.kind != Kind::Legacy, STREAM_CAPTURE_UNSUPPORTED)?;
        require(captures.iter().all(|capture| capture.stream.id != stream.id), ILLEGAL_STATE)?;
        let (id, thread) = (stream::new_handle(), thread::current().id());
        captures.push(Capture { id, stream, mode, thread, broken: false });
        Ok(())
    }

    fn cuStreamEndCapture(stream: usize, graph: Out<usize>) {
        let (stream, mut captures) = (Stream::get(stream)?, CAPTURES.lock());
        let index = captures.iter().position(|capture| capture.stream.id == stream.id).ok_or(ILLEGAL_STATE)?;
        let capture = captures.remove(index);
        let _ = graph.set(0);
        require(capture.mode == RELAXED || capture.thread == thread::current().id(), STREAM_CAPTURE_WRONG_THREAD)?;
        require(!capture.broken, STREAM_CAPTURE_INVALIDATED)?;
        GRAPHS.lock().insert(capture.id);
        graph.set(capture.id)
    }
}

export! { initialised;
    fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) {
        let mode = mode.filter(|mode| **mode <= RELAXED).ok_or(INVALID_VALUE)?;
        *mode = MODE.replace(*mode);
        Ok(())
    }

    fn cuStreamIsCapturing(stream: usize, status: Out<u32>) {
        status.set(status_of(stream)?.0)
    }

    fn cuStreamGetCaptureInfo(stream: usize, status: Out<u32>, id: Out<u64>) {
        let found = status_of(stream)?;
        // The id is optional.
        let _ = id.set(found.1 as u64);
        status.set(found.0)
    }

    fn cuGraphDestroy(graph: usize) {
        require(GRAPHS.lock().remove(&graph), INVALID_VALUE)
    }
}
