//! What transfers use and hold: files, folders, buffers, GPUs, the caller's identity and job, limits, the cache's files,
//! and the memory of shared reads.

mod buffers;
pub mod cache;
mod exchange;
pub mod files;
pub mod filesystems;
mod folders;
pub mod gpus;
pub mod identity;
pub mod jobs;
mod limits;
mod release;
mod shared_memory;

pub use buffers::{Buffer, parse_uuid};
pub use exchange::{Exchange, Offer};
pub use files::{File, Label, OpenFile, Purpose, Source};
pub use folders::Folder;
pub use gpus::{GdsUse, Gpu, Gpus, OpenGpu};
pub use identity::{Caller, peer_of};
pub use jobs::{Account, Jobs};
pub use limits::{Charge, Ledger, Resource};
pub use shared_memory::SharedMemory;
