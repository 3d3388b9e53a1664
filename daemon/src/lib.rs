//! The gpuferry daemon. [`serve`] runs it; `docs/architecture.md` is the map.
//!
//! The modules are layers. From top to bottom they are `server`, `session`, `dispatch`, `drive`, `transfer`,
//! `engine`, `resource`, `policy` and `base`, and each imports only those below it.

mod base;
mod dispatch;
mod drive;
mod engine;
mod policy;
mod resource;
mod server;
mod session;
mod transfer;

pub use base::{Config, EngineChoice, FolderConfig, StartError, parse_gpu_context};
pub use gpuferry_proto::GpuContext;
pub use server::{Launch, check, serve};
