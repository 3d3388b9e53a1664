//! The result of a transfer, in the form that the caller gets.

use std::{
    ffi::{CStr, CString, c_char},
    time::{Duration, SystemTime},
};

use gpuferry_client::{self as client, Copier, Engine, Route};

use crate::arguments::Versioned;
use crate::error::Result;

#[repr(C)]
#[derive(Default)]
pub struct Completion {
    pub struct_size: usize,
    pub bytes: u64,
    pub bytes_bounced: u64,
    pub route: *const c_char,
    pub engine: *const c_char,
    pub copied_by: *const c_char,
    pub reason: *const c_char,
    pub start_unix_ns: u64,
    pub queued_ns: u64,
    pub storage_ns: u64,
    pub copy_ns: u64,
    pub sync_ns: u64,
    pub total_ns: u64,
    pub bytes_from_cache: u64,
    pub bytes_shared: u64,
}

// SAFETY: it holds only numbers and raw pointers, and a test finds any padding.
unsafe impl Versioned for Completion {
    const NAME: &str = "gpuferry_completion";
}

/// How a transfer ended. It owns the reason that its `Completion` points to.
pub struct Outcome {
    done: client::Completion,
    error: Option<client::Error>,
    /// Most transfers have no reason, and then need no allocation.
    reason: Option<CString>,
}

impl Outcome {
    pub fn new(result: client::Result<client::Completion>) -> Self {
        let (done, error) = match result {
            Ok(done) => (done, None),
            Err(error) => (error.completion().cloned().unwrap_or_default(), Some(error)),
        };
        let reason = Some(done.reason.as_str()).filter(|text| !text.is_empty());
        Self { reason: reason.and_then(|text| CString::new(text).ok()), done, error }
    }

    pub fn result(&self) -> Result<()> {
        self.error.clone().map_or(Ok(()), |error| Err(error.into()))
    }

    pub fn completion(&self) -> Completion {
        let (done, timing) = (&self.done, &self.done.timing);
        let [route, engine, copied_by] = names(done).map(CStr::as_ptr);
        let ns = |time: Duration| time.as_nanos() as u64;
        Completion {
            struct_size: size_of::<Completion>(),
            bytes: done.bytes,
            bytes_bounced: done.bytes_bounced,
            route,
            engine,
            copied_by,
            reason: self.reason.as_deref().unwrap_or(c"").as_ptr(),
            start_unix_ns: timing.start.duration_since(SystemTime::UNIX_EPOCH).map_or(0, ns),
            queued_ns: ns(timing.queued),
            storage_ns: ns(timing.storage),
            copy_ns: ns(timing.copy),
            sync_ns: ns(timing.sync),
            total_ns: ns(timing.total),
            bytes_from_cache: done.bytes_from_cache,
            bytes_shared: done.bytes_shared,
        }
    }
}

/// The names of the route, the engine and the copier.
fn names(done: &client::Completion) -> [&'static CStr; 3] {
    let route = match done.route {
        Route::Auto => c"",
        Route::Host => c"host",
        Route::Staged => c"staged",
        Route::Gds => c"gds",
    };
    let engine = match done.engine {
        Engine::Unspecified => c"",
        Engine::IoUring => c"io_uring",
        Engine::Threads => c"threads",
        Engine::Cufile => c"cufile",
    };
    let copier = match done.copied_by {
        None | Some(Copier::Auto) => c"",
        Some(Copier::Daemon) => c"daemon",
        Some(Copier::Client) => c"client",
    };
    [route, engine, copier]
}
