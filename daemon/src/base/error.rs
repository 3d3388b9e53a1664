//! The daemon's errors.

use tokio::sync::SetOnce;

/// The error after which CUDA cannot work again in this process. The daemon stops when it is set.
pub static FATAL_GPU_ERROR: SetOnce<String> = SetOnce::const_new();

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

/// Converts a CUDA error. Every one passes through here, so this also stops the daemon after a fatal one.
pub fn gpu_error(error: gpuferry_gpu::Error) -> gpuferry_proto::Error {
    let mut message = error.to_string();
    if error.is_sticky() {
        let _ = FATAL_GPU_ERROR.set(message.clone());
        message += "; CUDA is unusable until the daemon has restarted";
    }
    gpuferry_proto::Error::new(error.errno(), message)
}

pub fn invalid(message: impl Into<String>) -> gpuferry_proto::Error {
    gpuferry_proto::Error::new(libc::EINVAL, message)
}
