//! The values that the other layers share. Nothing here talks to a daemon or looks up a file.

mod buffer;
mod completion;
mod error;
mod fallback;
mod file;
mod gpu_queue;
mod lease;
mod status;
mod transfer;

pub use buffer::*;
pub use completion::*;
pub use error::*;
pub(crate) use fallback::{fall_back, log_fallback};
pub use file::*;
pub(crate) use gpu_queue::GpuQueue;
pub(crate) use lease::{Lease, Release, Resource};
pub(crate) use status::{Status, cancellable};
pub use transfer::*;
