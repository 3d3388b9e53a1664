//! The client's one error type.

use std::{fmt, io};

use super::Completion;
use crate::proto;

/// A result with the client's error.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, with a Linux error number and a message that gives the cause and the remedy.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    errno: i32,
    message: String,
    file_size: Option<u64>,
    /// The daemon has gone or is stopping. The work itself is not at fault, and may be retried.
    pub(crate) is_daemon_lost: bool,
    /// The daemon refused the work for having too many files open.
    pub(crate) needs_fewer_handles: bool,
    completion: Option<Box<Completion>>,
}

/// An [`Error`] from the name of an errno and a format string.
macro_rules! error {
    ($errno:ident, $($message:tt)*) => {
        $crate::model::Error::new(libc::$errno, format!($($message)*))
    };
}
pub(crate) use error;

impl Error {
    pub(crate) fn new(errno: i32, message: impl Into<String>) -> Self {
        Self {
            errno,
            message: message.into(),
            file_size: None,
            is_daemon_lost: false,
            needs_fewer_handles: false,
            completion: None,
        }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(libc::EINVAL, message)
    }

    pub(crate) fn os(doing: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        proto::Error::os(doing, cause).into()
    }

    pub(crate) fn cancelled() -> Self {
        Self::new(libc::ECANCELED, "the transfer was cancelled")
    }

    pub(crate) fn no_path() -> Self {
        Self::invalid("an open file has no path; give a path instead of a handle or a descriptor")
    }

    pub(crate) fn route_cannot_run(route: proto::Route, why: &str) -> Self {
        Self::new(libc::EOPNOTSUPP, format!("the {route} route cannot run, since {why}; the auto route can"))
    }

    pub(crate) fn closed() -> Self {
        Self::new(libc::ENOTCONN, "the client is closed, or belongs to the parent process; connect again")
    }

    pub(crate) fn lost(how: &str) -> Self {
        Self { is_daemon_lost: true, ..Self::new(libc::ECONNRESET, format!("lost the daemon: {how}")) }
    }

    pub(crate) fn broken_stream(status: &tonic::Status) -> Self {
        // The transport reports a closed socket with any of these codes.
        let has_closed =
            matches!(status.code(), tonic::Code::Unknown | tonic::Code::Internal | tonic::Code::Cancelled);
        Self::lost(if has_closed { "its socket closed" } else { status.message() })
    }

    pub(crate) fn with_completion(self, completion: Completion) -> Self {
        Self { completion: Some(Box::new(completion)), ..self }
    }

    /// The error number. A read past the end of a file is `ENODATA`, a cancel `ECANCELED`, and a lost
    /// daemon `ECONNRESET`.
    pub fn errno(&self) -> i32 {
        self.errno
    }

    /// For a read past the end of a file: its length.
    pub fn file_size(&self) -> Option<u64> {
        self.file_size
    }

    /// How a failed transfer ran, if it reached the daemon.
    pub fn completion(&self) -> Option<&Completion> {
        self.completion.as_deref()
    }

    /// How many bytes of a failed transfer are known to be done, counted from its first segment with no gap.
    pub fn bytes_done(&self) -> u64 {
        self.completion().map_or(0, |completion| completion.bytes)
    }
}

impl From<proto::Error> for Error {
    fn from(error: proto::Error) -> Self {
        Self {
            file_size: error.file_size,
            is_daemon_lost: error.daemon_stopping,
            needs_fewer_handles: error.needs_fewer_handles,
            ..Self::new(error.errno, error.message)
        }
    }
}

impl From<gpuferry_gpu::Error> for Error {
    fn from(error: gpuferry_gpu::Error) -> Self {
        Self::new(error.errno(), error.to_string())
    }
}

impl From<tonic::Status> for Error {
    fn from(status: tonic::Status) -> Self {
        match status.code() {
            tonic::Code::PermissionDenied => Self::new(libc::EACCES, status.message()),
            tonic::Code::Unimplemented => {
                Self::new(libc::ENOSYS, "the daemon is too old for this call; upgrade it")
            }
            tonic::Code::FailedPrecondition => Self::new(libc::EIO, status.message()),
            tonic::Code::ResourceExhausted => Self::new(libc::EUSERS, status.message()),
            // A failed call does not prove that the Attach stream has ended, so it is not retried.
            _ => Self { is_daemon_lost: false, ..Self::broken_stream(&status) },
        }
    }
}

impl From<tokio::task::JoinError> for Error {
    fn from(error: tokio::task::JoinError) -> Self {
        if error.is_cancelled() {
            return Self::closed();
        }
        Self::new(libc::EIO, format!("the client's thread failed: {error}"))
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = if error.errno == libc::ENODATA {
            io::ErrorKind::UnexpectedEof
        } else {
            Self::from_raw_os_error(error.errno).kind()
        };
        Self::new(kind, error)
    }
}
