//! The two listening sockets.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::{
        fd::OwnedFd,
        unix::{
            fs::{DirBuilderExt, FileTypeExt, MetadataExt},
            net::UnixListener,
        },
    },
    path::{Path, PathBuf},
};

use gpuferry_os::{
    socket::{self, SocketType},
    text::printable,
};
use rustix::fs::Mode;

use crate::base::{Config, StartError};
use crate::resource::identity;

const CANNOT_IDENTIFY: &str =
    "this kernel cannot say who is calling (it has no SO_PEERGROUPS, as under gVisor)";

/// Refuses a way of listening that would let in users whom the daemon could not tell apart.
fn require_identified_callers(what: &str, remedy: &str) -> Result<(), StartError> {
    if identity::identifies_callers() {
        return Ok(());
    }
    Err(StartError::Host(format!(
        "{CANNOT_IDENTIFY}, so the daemon may serve only its own user, and {what} could let others in; {remedy}"
    )))
}

/// Who may connect.
#[derive(Clone, Copy)]
pub struct Access {
    mode: u32,
    group: Option<u32>,
}

impl Access {
    /// By default: the configured group, else everyone if the daemon can act as them, else its own user.
    pub fn of(config: &Config) -> Result<Self, StartError> {
        let group = config.socket_group.map(|group| group.0);
        let default = group.map_or(if identity::can_switch() { 0o666 } else { 0o600 }, |_| 0o660);
        let mode = config.socket_mode.map_or(default, |mode| mode.0);
        let remedy = "remove that setting, and start a daemon for each user";
        if group.is_some() {
            require_identified_callers("socket_group", remedy)?;
        } else if mode & 0o077 != 0 {
            require_identified_callers("socket_mode", remedy)?;
        } else if socket::abstract_name(&config.socket_path()).is_some() {
            require_identified_callers("an abstract socket", "give --socket the path of a file")?;
        }
        Ok(Self { mode, group })
    }
}

/// The listeners, and their files.
pub struct Sockets {
    pub grpc: OwnedFd,
    pub side: OwnedFd,
    /// Empty if systemd made the sockets, since it keeps their files for the next daemon.
    pub files: Vec<SocketFile>,
}

/// Removes a socket's file on drop, unless another daemon has put its own there.
pub struct SocketFile(PathBuf, Option<u64>);

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.1.is_some() && inode(&self.0) == self.1 {
            let _ = fs::remove_file(&self.0);
        }
    }
}

fn inode(path: &Path) -> Option<u64> {
    fs::symlink_metadata(path).ok().map(|metadata| metadata.ino())
}

/// Adopts the sockets that systemd has `passed`, or else creates them. Also returns the gRPC socket's path.
pub fn open(config: &Config, mut passed: Vec<OwnedFd>) -> Result<(Sockets, PathBuf), StartError> {
    if passed.is_empty() {
        return Ok((listen(&config.socket_path(), Access::of(config)?)?, config.socket_path()));
    }
    if config.socket_group.is_some() || config.socket_mode.is_some() {
        return Err(StartError::Config(
            "systemd makes the sockets, so socket_group and socket_mode would do nothing; set SocketGroup and SocketMode with `systemctl edit gpuferry@.socket` instead".into(),
        ));
    }
    require_identified_callers("systemd's sockets", "start `gpuferry serve` without a socket unit")?;
    let mut take = |kind| {
        let index = passed.iter().position(|it| rustix::net::sockopt::socket_type(it) == Ok(kind))?;
        let listener = UnixListener::from(passed.swap_remove(index));
        listener.set_nonblocking(true).ok()?;
        Some((listener.local_addr().ok()?.as_pathname()?.to_owned(), listener.into()))
    };
    match (take(SocketType::STREAM), take(SocketType::SEQPACKET), passed.is_empty()) {
        (Some((path, grpc)), Some((side_path, side)), true) if side_path == socket::side_path(&path) => {
            Ok((Sockets { grpc, side, files: Vec::new() }, path))
        }
        _ => Err(StartError::Config(
            "the socket unit must have one ListenStream=PATH and one ListenSequentialPacket=PATH.fd".into(),
        )),
    }
}

fn listen(path: &Path, access: Access) -> Result<Sockets, StartError> {
    let failed = |error: io::Error| {
        let remedy = if error.raw_os_error().is_some() { "; choose another path with --socket" } else { "" };
        StartError::Host(format!("cannot listen on {}: {error}{remedy}", printable(path)))
    };
    let _lock = lock_directory(path).map_err(failed)?;
    // The side socket comes first, so that a client that finds the gRPC socket finds both.
    let side_path = socket::side_path(path);
    remove_if_stale(path, SocketType::STREAM)
        .and_then(|()| remove_if_stale(&side_path, SocketType::SEQPACKET))
        .map_err(failed)?;
    let (side, side_file) = bind(&side_path, SocketType::SEQPACKET, access).map_err(failed)?;
    let (grpc, grpc_file) = bind(path, SocketType::STREAM, access).map_err(failed)?;
    if !identity::identifies_callers() {
        tracing::warn!(
            "{CANNOT_IDENTIFY}, so the daemon serves only its own user, through sockets of mode 0600; start a daemon for each other user"
        );
    }
    Ok(Sockets { grpc, side, files: vec![grpc_file, side_file] })
}

/// Locks the socket's directory, so that two daemons starting together cannot both replace a stale socket.
/// If the lock cannot be taken within a second, the daemon starts without it.
fn lock_directory(socket: &Path) -> io::Result<Option<File>> {
    if socket::abstract_name(socket).is_some() {
        return Ok(None);
    }
    let directory = socket.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    DirBuilder::new().recursive(true).mode(0o755).create(directory)?;
    let pause = |_: &_| std::thread::sleep(std::time::Duration::from_millis(10));
    let locked = |directory: &File| (0..100).any(|_| directory.try_lock().inspect_err(pause).is_ok());
    Ok(File::open(directory).ok().filter(locked))
}

/// Removes a stale socket, and refuses a live one or anything else.
fn remove_if_stale(path: &Path, kind: SocketType) -> io::Result<()> {
    let metadata = fs::symlink_metadata(path).ok().filter(|_| socket::abstract_name(path).is_none());
    let Some(metadata) = metadata else { return Ok(()) };
    if !metadata.file_type().is_socket() {
        let message =
            format!("{} exists and is not a socket; move it or choose another path", printable(path));
        return Err(io::Error::other(message));
    }
    match socket::connect(path, kind) {
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
            tracing::info!(socket = %printable(path), "replacing a stale socket");
            fs::remove_file(path)
        }
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Err(error),
        _ => Err(io::Error::other("a daemon is already running there; stop it or choose another path")),
    }
}

fn bind(path: &Path, kind: SocketType, access: Access) -> io::Result<(OwnedFd, SocketFile)> {
    let listener = socket::new(kind)?;
    // `bind` creates the file with this mode. Nobody can connect until `listen`, after the group is set.
    rustix::fs::fchmod(&listener, Mode::from_raw_mode(access.mode))?;
    rustix::net::bind(&listener, &socket::address(path)?)?;
    let file = SocketFile(path.into(), inode(path).filter(|_| socket::abstract_name(path).is_none()));
    if file.1.is_some() && access.group.is_some() {
        let advice = "add the daemon's user to that group";
        let remedy = |error| io::Error::other(format!("cannot give it socket_group: {error}; {advice}"));
        std::os::unix::fs::lchown(path, None, access.group).map_err(remedy)?;
    }
    if !identity::identifies_callers() && !is_private(&fs::symlink_metadata(path)?) {
        return Err(io::Error::other(format!(
            "{CANNOT_IDENTIFY}, and this filesystem does not keep a socket private to its user; choose a path on another"
        )));
    }
    rustix::net::listen(&listener, 4096)?;
    Ok((listener, file))
}

fn is_private(file: &fs::Metadata) -> bool {
    file.uid() == rustix::process::geteuid().as_raw() && file.mode() & 0o077 == 0
}
