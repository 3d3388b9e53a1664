//! The only code that knows CUDA, cuFile and NVML. Each library is loaded on first use, so a program
//! built on this crate starts on a machine that has none of them.

mod allocation;
mod chunks;
mod context;
mod copies;
pub mod cufile;
mod device;
mod driver;
mod error;
mod ipc;
mod libraries;
mod memory;
pub mod nvml;
mod readiness;
mod stream;
mod uuid;

pub use allocation::{Allocation, Sharing};
pub use chunks::{Chunk, ImportedChunks};
pub use context::{Context, Entered};
pub use copies::CopyKind;
pub use device::{Gpu, driver_version, passed_over_stub};
pub use error::{Error, Result};
pub use ipc::{Export, Import, IpcHandle};
pub use libraries::CUFILE_VARIABLE;
pub use memory::{DeviceMemory, DeviceRange, Pinned};
pub use readiness::{NOT_READY_STATUS, probe_readiness_with};
pub use stream::{Event, ForeignStream, Stream};
pub use uuid::Uuid;
