//! The gpuferry daemon. [`serve`] runs it; `docs/architecture.md` is the map.

mod buffers;
mod config;
mod drive;
mod engine;
mod events;
mod files;
mod folders;
mod gpus;
mod listen;
mod numa;
mod plan;
mod route;
mod scheduler;
mod server;
mod service;
mod session;
mod side;
mod transfer;
mod workers;

pub use config::{Config, EngineChoice, FolderConfig};
pub use server::{Launch, serve};

/// Every failure that a client sees has an errno and a message.
type Result<T, E = gpuferry_proto::Error> = std::result::Result<T, E>;

/// Why the daemon could not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The flags or the configuration file are wrong.
    #[error("{0}")]
    Config(String),
    /// The host refused something.
    #[error("{0}")]
    Host(String),
}

fn gpu_error(error: gpuferry_gpu::Error) -> gpuferry_proto::Error {
    gpuferry_proto::Error::new(error.errno(), error.to_string())
}

fn invalid(message: impl Into<String>) -> gpuferry_proto::Error {
    gpuferry_proto::Error::new(libc::EINVAL, message)
}
