//! The only code that knows CUDA, cuFile and NVML. Each library is loaded on first use, so a program
//! built on this crate starts on a machine that has none of them.

mod context;
pub mod cufile;
mod device;
mod driver;
mod error;
mod ipc;
mod memory;
pub mod nvml;
mod stream;

pub use context::Context;
pub use device::{Gpu, Uuid, driver_version};
pub use error::{Error, Result};
pub use ipc::{Export, Import, IpcHandle};
pub use memory::{DeviceMemory, DeviceRange, Pinned};
pub use stream::{CopyKind, Event, Stream};
