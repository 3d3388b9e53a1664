//! Finding a daemon.

use std::{
    env,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use gpuferry_os::{socket::RUN_DIRECTORY, text::printable};

use crate::{Error, Result, completion::fall_back, connection::Connection, private::PrivateDaemon};

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);

/// How to connect. The default follows the environment.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Options {
    /// The daemon's socket; by default `GPUFERRY_SOCKET`. With none, the client takes a daemon under
    /// `/run/gpuferry`, or else starts a private one.
    pub socket: Option<PathBuf>,
    /// Makes every fallback an error; by default, whether `GPUFERRY_STRICT` is on.
    pub strict: bool,
    /// The program, with its first arguments, that is `gpuferry` for a private daemon. If empty:
    /// `GPUFERRY_BIN`, else `gpuferry` beside this program, else on `PATH`.
    pub daemon_command: Vec<OsString>,
}

impl Default for Options {
    fn default() -> Self {
        let strict = env::var("GPUFERRY_STRICT").unwrap_or_default().to_ascii_lowercase();
        Self {
            socket: env::var_os("GPUFERRY_SOCKET").filter(|path| !path.is_empty()).map(PathBuf::from),
            strict: !matches!(strict.as_str(), "" | "0" | "false" | "no" | "off"),
            daemon_command: Vec::new(),
        }
    }
}

impl Options {
    /// The defaults, with this socket.
    pub fn at(socket: impl Into<PathBuf>) -> Self {
        Self { socket: Some(socket.into()), ..Self::default() }
    }
}

pub(crate) struct Found {
    pub connection: Arc<Connection>,
    pub socket: PathBuf,
    pub private: Option<PrivateDaemon>,
}

pub(crate) async fn find(options: Options) -> Result<Found> {
    if let Some(socket) = options.socket {
        let remedy = "start one there with `gpuferry serve`, or name another socket";
        return open(socket, None).await.map_err(|error| match error.errno() {
            libc::ENOENT | libc::ECONNREFUSED => Error::new(error.errno(), format!("{error}; {remedy}")),
            _ => error,
        });
    }
    let mut why = format!("no daemon is running under {RUN_DIRECTORY}");
    for socket in sockets_in(Path::new(RUN_DIRECTORY)) {
        match open(socket, None).await {
            Ok(found) => return Ok(found),
            Err(error) => why = error.to_string(),
        }
    }
    fall_back(options.strict, "private_daemon", &format!("using a private daemon, since {why}"))?;
    let private = PrivateDaemon::start(&options.daemon_command)?;
    open(private.socket.clone(), Some(private)).await
}

async fn open(socket: PathBuf, private: Option<PrivateDaemon>) -> Result<Found> {
    let late = |_| {
        Error::new(
            libc::ETIMEDOUT,
            format!(
                "the daemon at {} did not answer within {CONNECT_DEADLINE:?}; see its log",
                printable(&socket)
            ),
        )
    };
    let connection =
        tokio::time::timeout(CONNECT_DEADLINE, Connection::open(&socket)).await.map_err(late)??;
    Ok(Found { connection, socket, private })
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
