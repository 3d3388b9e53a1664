//! A queue from the client's threads to Python, of calls to make, objects to release and lines to log. It is
//! drained whenever a wait ends, and otherwise by a pending call on the interpreter's main thread.

use std::{
    ffi::{c_int, c_void},
    io, ptr,
    sync::{
        Once,
        atomic::{AtomicPtr, Ordering},
    },
};

use gpuferry_os::fork::Generation;
use parking_lot::Mutex;
use pyo3::prelude::*;

type Call = Box<dyn FnOnce(Python<'_>) + Send + Sync>;

#[derive(Default)]
struct Contents {
    calls: Vec<Call>,
    objects: Vec<Py<PyAny>>,
    lines: Vec<String>,
    /// Whether a pending call to drain the inbox is scheduled.
    is_scheduled: bool,
    /// Whether the interpreter is shutting down, after which no call may be scheduled.
    is_shut: bool,
}

/// This process's inbox. A forked child creates its own, since a parent's thread may have held the lock.
fn inbox() -> &'static Mutex<Contents> {
    static CURRENT: AtomicPtr<(Generation, Mutex<Contents>)> = AtomicPtr::new(ptr::null_mut());
    loop {
        let seen = CURRENT.load(Ordering::Acquire);
        // SAFETY: it is null or from a box that is never freed.
        match unsafe { seen.as_ref() } {
            Some((generation, contents)) if !generation.is_inherited() => return contents,
            _ => {
                let new = Box::into_raw(Box::new((Generation::current(), Mutex::default())));
                let _ = CURRENT.compare_exchange(seen, new, Ordering::AcqRel, Ordering::Acquire);
            }
        }
    }
}

fn post(add: impl FnOnce(&mut Contents)) {
    extern "C" fn drain_now(_: *mut c_void) -> c_int {
        Python::try_attach(drain);
        0
    }
    let mut contents = inbox().lock();
    add(&mut contents);
    if !contents.is_scheduled && !contents.is_shut {
        // SAFETY: any thread may call this while the interpreter lives, which the lock ensures.
        contents.is_scheduled =
            unsafe { pyo3::ffi::Py_AddPendingCall(Some(drain_now), ptr::null_mut()) } == 0;
    }
}

pub fn drain(py: Python<'_>) {
    let (objects, lines) = loop {
        let mut contents = inbox().lock();
        // Calls are taken one at a time. If one releases the GIL, another thread's wait must find the rest.
        let Some(call) = contents.calls.pop() else {
            contents.is_scheduled = false;
            break (std::mem::take(&mut contents.objects), std::mem::take(&mut contents.lines));
        };
        drop(contents);
        call(py);
    };
    objects.into_iter().for_each(|object| object.drop_ref(py));
    for line in lines {
        let log = || {
            py.import("logging")?
                .call_method1("getLogger", ("gpuferry",))?
                .call_method1("warning", ("gpuferry: %s", line.trim()))
        };
        if let Err(error) = log() {
            error.write_unraisable(py, None);
        }
    }
}

/// Drains the inbox for the last time, as the interpreter shuts down.
#[pyfunction]
pub fn shut_inbox(py: Python<'_>) {
    inbox().lock().is_shut = true;
    drain(py);
}

/// Keeps Python objects, and so their memory, alive. Any thread may drop it, without the GIL.
pub struct Owners(pub Vec<Py<PyAny>>);

impl Drop for Owners {
    fn drop(&mut self) {
        if !self.0.is_empty() {
            post(|contents| contents.objects.append(&mut self.0));
        }
    }
}

/// Queues a call that needs the GIL, when any thread drops this.
pub struct CallOnDrop(Option<Call>);

impl CallOnDrop {
    pub fn new(call: impl FnOnce(Python<'_>) + Send + Sync + 'static) -> Self {
        Self(Some(Box::new(call)))
    }
}

impl Drop for CallOnDrop {
    fn drop(&mut self) {
        post(|contents| contents.calls.extend(self.0.take()));
    }
}

struct Logger;

impl io::Write for Logger {
    /// The formatter writes each event in one call.
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        post(|contents| contents.lines.push(String::from_utf8_lossy(line).into()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Sends the client's warnings to the logger named `gpuferry`.
pub fn start_logging() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let plain =
            tracing_subscriber::fmt().with_ansi(false).with_level(false).with_target(false).without_time();
        let _ = plain.with_max_level(tracing::Level::WARN).with_writer(|| Logger).try_init();
    });
}
