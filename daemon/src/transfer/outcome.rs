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
    /// How many bytes were moved, counted from the start of the extents up to the first gap.
    pub bytes: u64,
    pub bounced: u64,
    /// Bytes that went through the page cache.
    pub cached: u64,
    pub failure: Option<Failure>,
    pub first_issued: Option<Instant>,
    pub storage: Duration,
    pub copy: Duration,
    /// The time that the sync or commit took. `dispatch` sets it after the drive is done.
    pub sync: Duration,
}

pub fn cancelled() -> Error {
    Error::new(libc::ECANCELED, "the transfer was cancelled")
}
