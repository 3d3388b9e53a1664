//! The Rust client of the gpuferry daemon.
//!
//! ```no_run
//! use gpuferry_client::{Buffer, Device, Transfer, WriteMode, blocking::Client};
//!
//! # fn main() -> gpuferry_client::Result<()> {
//! let ferry = Client::connect()?;
//! let buffer = Buffer::new(Device::Gpu(0), 1 << 30)?;
//! let done = ferry.run(Transfer::read("nvme0:model/shard").segment(0, &buffer))?;
//! println!("{} bytes by {} in {:?}", done.bytes, done.route, done.timing.total);
//! ferry.run(Transfer::write("/scratch/copy").segment(0, &buffer).mode(WriteMode::Atomic))?;
//! # Ok(())
//! # }
//! ```
//!
//! [`Client`] is the same with `async` methods. Each client has a thread of its own for the
//! connection, so its futures work on any executor.
#![warn(missing_docs)]

// From top to bottom, the layers are: api, run, request, daemons, wire, model.
mod api;
mod daemons;
mod model;
mod request;
mod run;
mod wire;

pub use api::{Client, Control, Handle, Open, Pending, Watch, blocking};
pub use daemons::Options;
pub use gpuferry_gpu::Uuid;
pub use gpuferry_proto::{self as proto, Copier, Direction, Engine, Priority, Route, Sharing, WriteMode};
pub use model::{
    Buffer, Bytes, BytesMut, Completion, Device, Error, FileRef, Result, Slice, Timing, Transfer,
};
pub use request::Placement;
