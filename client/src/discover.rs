//! Finding a daemon.

use std::{
    env,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use gpuferry_os::{
    socket::{RUN_DIRECTORY, abstract_name, address, node_of, side_path},
    text::printable,
    topology::Topology,
};

use crate::{Copier, Error, Result, completion::fall_back, connection::Connection, private::PrivateDaemon};

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);

/// How to connect. The default follows the environment.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Options {
    /// The daemon's socket; by default `GPUFERRY_SOCKET`. With none, the client takes the nearest daemon
    /// under `/run/gpuferry` for each transfer, or else starts a private one.
    pub socket: Option<PathBuf>,
    /// Makes every fallback an error; by default, whether `GPUFERRY_STRICT` is on.
    pub strict: bool,
    /// The program, with its first arguments, that is `gpuferry` for a private daemon. If empty:
    /// `GPUFERRY_BIN`, else `gpuferry` beside this program, else on `PATH`.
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

    /// The socket that these name, or else those of all the host's daemons.
    pub fn sockets(&self) -> Vec<PathBuf> {
        self.socket.clone().map_or_else(|| sockets_in(Path::new(RUN_DIRECTORY)), |socket| vec![socket])
    }
}

pub(crate) struct Found {
    pub connection: Arc<Connection>,
    pub socket: PathBuf,
    pub private: Option<PrivateDaemon>,
}

pub(crate) async fn find(options: &Options) -> Result<Found> {
    if let Some(socket) = options.socket.clone() {
        // It must mean the same after a change of directory, for reconnecting.
        let socket = if abstract_name(&socket).is_some() { socket } else { pinned(socket) };
        return Ok(Found { connection: connect(&socket).await?, socket, private: None });
    }
    let mut why = format!("no daemon is running under {RUN_DIRECTORY}");
    let mut sockets = sockets_in(Path::new(RUN_DIRECTORY));
    if let Some(own) = (sockets.len() > 1).then(|| Topology::of_host().own_node()).flatten() {
        sockets.sort_by_key(|socket| node_of(socket) != Some(own));
    }
    for socket in sockets {
        match connect(&socket).await {
            Ok(connection) => return Ok(Found { connection, socket, private: None }),
            Err(error) => why = error.to_string(),
        }
    }
    fall_back(options.strict, "private_daemon", &format!("using a private daemon, since {why}"))?;
    let socket = PrivateDaemon::new_socket();
    let private = PrivateDaemon::start(&options.daemon_command, socket.clone())?;
    Ok(Found { connection: connect(&socket).await?, socket, private: Some(private) })
}

pub(crate) async fn connect(socket: &Path) -> Result<Arc<Connection>> {
    match tokio::time::timeout(CONNECT_DEADLINE, Connection::open(socket)).await {
        Ok(Err(error)) if matches!(error.errno(), libc::ENOENT | libc::ECONNREFUSED) => Err(Error::new(
            error.errno(),
            format!("{error}; start one there with `gpuferry serve`, or name another socket"),
        )),
        Ok(result) => result,
        Err(_) => Err(Error::new(
            libc::ETIMEDOUT,
            format!(
                "the daemon at {} did not answer within {CONNECT_DEADLINE:?}; see its log",
                printable(socket)
            ),
        )),
    }
}

/// The absolute path, unless that is too long for a socket.
fn pinned(socket: PathBuf) -> PathBuf {
    std::path::absolute(&socket).ok().filter(|path| address(&side_path(path)).is_ok()).unwrap_or(socket)
}

fn reconnect_from_environment() -> Duration {
    const DEFAULT: Duration = Duration::from_secs(30);
    let Ok(text) = env::var("GPUFERRY_RECONNECT_SECONDS") else { return DEFAULT };
    text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).unwrap_or_else(
        || {
            tracing::warn!("GPUFERRY_RECONNECT_SECONDS is not a number of seconds; using {DEFAULT:?}");
            DEFAULT
        },
    )
}

fn copier_from_environment() -> Copier {
    let text = env::var("GPUFERRY_COPY").unwrap_or_default().trim().to_ascii_lowercase();
    let unknown = |why| {
        tracing::warn!("GPUFERRY_COPY is not understood ({why}); using auto");
        Copier::Auto
    };
    if text.is_empty() { Copier::Auto } else { text.parse().unwrap_or_else(unknown) }
}

fn sockets_in(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut sockets: Vec<_> = entries
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|it| it == "sock"))
        .collect();
    sockets.sort();
    sockets
}
