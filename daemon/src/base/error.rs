//! The daemon's errors.

use std::sync::OnceLock;

use tokio::sync::Notify;

/// The error after which CUDA cannot work again in this process.
pub static FATAL_GPU_ERROR: OnceLock<String> = OnceLock::new();
/// Notified when that error is set, so that the daemon stops.
pub static GPU_FAILED: Notify = Notify::const_new();

/// Every failure that a client sees has an errno and a message.
pub type Result<T, E = gpuferry_proto::Error> = std::result::Result<T, E>;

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
pub fn gpu_error(error: gpuferry_gpu::Error) -> gpuferry_proto::Error {
    let mut message = error.to_string();
    if error.is_sticky() {
        FATAL_GPU_ERROR.get_or_init(|| message.clone());
        GPU_FAILED.notify_one();
        message += "; CUDA is unusable until the daemon has restarted";
    }
    gpuferry_proto::Error::new(error.errno(), message)
}

pub fn invalid(message: impl Into<String>) -> gpuferry_proto::Error {
    gpuferry_proto::Error::new(libc::EINVAL, message)
}
