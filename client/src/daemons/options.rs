//! The options for connecting, and their defaults from the environment.

use std::{env, ffi::OsString, fs, path::PathBuf, time::Duration};

use gpuferry_os::socket::RUN_DIRECTORY;

use crate::proto::Copier;

/// How to connect. The default follows the environment.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Options {
    /// The daemon's socket; by default `GPUFERRY_SOCKET`. With none, the client takes the nearest daemon
    /// under `/run/gpuferry` for each transfer, or else starts a private one.
    pub socket: Option<PathBuf>,
    /// Makes every fallback an error; by default, whether `GPUFERRY_STRICT` is on.
    pub strict: bool,
    /// The command that runs `gpuferry` for a private daemon: the program and its first arguments. If it is
    /// empty, the program is `GPUFERRY_BIN`, else `gpuferry` beside this program, else the one on `PATH`.
    pub daemon_command: Vec<OsString>,
    /// How long transfers wait for a lost daemon to come back; zero fails them at once. By default
    /// `GPUFERRY_RECONNECT_SECONDS`, else 30 seconds.
    pub reconnect: Duration,
    /// Who copies GPU memory where a transfer names neither a copier nor a route; by default `GPUFERRY_COPY`.
    pub copy: Copier,
}

impl Default for Options {
    fn default() -> Self {
        let strict = env::var("GPUFERRY_STRICT").unwrap_or_default().to_ascii_lowercase();
        Self {
            socket: env::var_os("GPUFERRY_SOCKET").filter(|path| !path.is_empty()).map(PathBuf::from),
            strict: !matches!(strict.as_str(), "" | "0" | "false" | "no" | "off"),
            daemon_command: Vec::new(),
            reconnect: reconnect_from_environment(),
            copy: copier_from_environment(),
        }
    }
}

impl Options {
    /// The defaults, with this socket.
    pub fn at(socket: impl Into<PathBuf>) -> Self {
        Self { socket: Some(socket.into()), ..Self::default() }
    }

    /// The socket that these options name, or else the sockets of all the host's daemons.
    pub fn sockets(&self) -> Vec<PathBuf> {
        if let Some(socket) = &self.socket {
            return vec![socket.clone()];
        }
        let paths = fs::read_dir(RUN_DIRECTORY).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut sockets =
            Vec::from_iter(paths.filter(|path| path.extension().is_some_and(|it| it == "sock")));
        sockets.sort();
        sockets
    }
}

fn reconnect_from_environment() -> Duration {
    const DEFAULT: Duration = Duration::from_secs(30);
    let Ok(text) = env::var("GPUFERRY_RECONNECT_SECONDS") else { return DEFAULT };
    let time = text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.unwrap_or_else(|| {
        tracing::warn!("GPUFERRY_RECONNECT_SECONDS is not a number of seconds; using {DEFAULT:?}. Set it to a number, such as 60, or unset it");
        DEFAULT
    })
}

fn copier_from_environment() -> Copier {
    let text = env::var("GPUFERRY_COPY").unwrap_or_default().trim().to_ascii_lowercase();
    let unknown = |why| {
        tracing::warn!("GPUFERRY_COPY is not understood ({why}); using auto. Correct it, or unset it");
        Copier::Auto
    };
    if text.is_empty() { Copier::Auto } else { text.parse().unwrap_or_else(unknown) }
}
