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

pub mod blocking;
mod buffer;
mod client;
mod completion;
mod connection;
mod discover;
mod error;
mod file;
mod gpu;
mod handle;
mod lanes;
mod link;
mod pending;
mod placement;
mod private;
mod registration;
mod ring;
mod staging;
mod submit;
mod transfer;

pub use buffer::{Buffer, Bytes, BytesMut, Device, Slice};
pub use client::{Client, Watch};
pub use completion::{Completion, Timing};
pub use discover::Options;
pub use error::{Error, Result};
pub use file::FileRef;
pub use gpuferry_gpu::Uuid;
pub use gpuferry_proto::{self as proto, Copier, Direction, Engine, Priority, Route, WriteMode};
pub use handle::{Handle, Open};
pub use pending::{Control, Pending};
pub use placement::Placement;
pub use transfer::Transfer;
