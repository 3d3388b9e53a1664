//! The gpuferry daemon. [`serve`] runs it; `docs/architecture.md` is the map.

mod accept;
mod buffers;
mod config;
mod describe;
mod drive;
mod engine;
mod events;
mod files;
mod folders;
mod gds_trial;
mod gpus;
mod handoff;
mod identity;
mod limits;
mod listen;
mod metrics;
mod numa;
mod plan;
mod profiles;
mod reload;
mod route;
mod scheduler;
mod server;
mod service;
mod session;
mod side;
mod systemd;
mod tracker;
mod transfer;
mod workers;

pub use config::{Config, EngineChoice, FolderConfig, parse_gpu_context};
pub use gpuferry_proto::GpuContext;
pub use server::{Launch, check, serve};

/// Every failure that a client sees has an errno and a message.
type Result<T, E = gpuferry_proto::Error> = std::result::Result<T, E>;

/// Why the daemon could not start, or could not go on.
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

/// Every CUDA failure passes through here, so this is where one that cannot be recovered from is seen.
fn gpu_error(error: gpuferry_gpu::Error) -> gpuferry_proto::Error {
    let mut message = error.to_string();
    if error.is_sticky() {
        gpus::BROKEN.get_or_init(|| message.clone());
        gpus::HAS_BROKEN.notify_one();
        message += "; CUDA is unusable until the daemon has restarted";
    }
    gpuferry_proto::Error::new(error.errno(), message)
}

fn invalid(message: impl Into<String>) -> gpuferry_proto::Error {
    gpuferry_proto::Error::new(libc::EINVAL, message)
}
