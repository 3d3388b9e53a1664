//! What transfers use and hold: files, folders, buffers, GPUs, the caller's identity, and limits.

mod buffers;
pub mod files;
pub mod filesystems;
mod folders;
pub mod gpus;
pub mod identity;
mod limits;
mod release;

pub use buffers::{Buffer, parse_uuid};
pub use files::{File, Label, OpenFile, Purpose, Source};
pub use folders::Folder;
pub use gpus::{GdsUse, Gpu, Gpus, OpenGpu};
pub use identity::{Caller, peer_of};
pub use limits::{Charge, Ledger, Resource};
