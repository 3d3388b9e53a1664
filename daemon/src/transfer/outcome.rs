//! How a transfer ended.

use std::time::{Duration, Instant};

use gpuferry_proto::Error;

pub enum Failure {
    /// File I/O failed at this offset.
    Storage(u64, Error),
    EndOfFile,
    Error(Error),
}

/// What a drive did for a transfer.
#[derive(Default)]
pub struct Outcome {
    /// The prefix done.
    pub bytes: u64,
    pub bounced: u64,
    /// Bytes that went through the page cache.
    pub cached: u64,
    pub failure: Option<Failure>,
    pub first_issued: Option<Instant>,
    pub storage: Duration,
    pub copy: Duration,
    /// Set after the drive is done, by whoever finishes the write mode.
    pub sync: Duration,
}

pub fn cancelled() -> Error {
    Error::new(libc::ECANCELED, "the transfer was cancelled")
}
