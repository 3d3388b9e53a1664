//! The private daemon: the same program, run as this process's child with its rights.

use std::{
    env,
    ffi::OsString,
    fs,
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::Arc,
};

use futures::future::BoxFuture;
use gpuferry_os::{
    socket::{abstract_name, address, kernel_identifies_peers, side_path},
    text::printable,
};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use super::link::Connector;
use crate::{
    model::{Error, Result},
    wire::{self, Connection},
};

pub(crate) struct PrivateDaemon {
    /// The program and its first arguments.
    command: Vec<OsString>,
    process: Mutex<Option<Process>>,
}

impl PrivateDaemon {
    pub fn new(command: &[OsString]) -> Self {
        Self { command: command.into(), process: None.into() }
    }

    /// Picks an abstract socket, so that even a killed daemon leaves no file. Anyone can connect to one, so
    /// if the kernel cannot identify peers, this picks a file that only this user may open.
    pub fn new_socket() -> PathBuf {
        let name = format!("gpuferry-{:032x}", rand::random::<u128>());
        if kernel_identifies_peers().unwrap_or(false) {
            return format!("@{name}").into();
        }
        let is_usable = |path: &PathBuf| path.is_absolute() && address(&side_path(path)).is_ok();
        Some(env::temp_dir().join(&name)).filter(is_usable).unwrap_or_else(|| Path::new("/tmp").join(name))
    }

    /// Waits on a pool thread, since the client's thread must keep serving the socket meanwhile.
    pub async fn stop(&self) {
        let process = self.process.lock().take();
        let _ = spawn_blocking(move || drop(process)).await;
    }
}

impl Connector for PrivateDaemon {
    /// Starts a new process, in place of any earlier one, and connects to it.
    fn connect<'a>(&'a self, socket: &'a Path) -> BoxFuture<'a, Result<Arc<Connection>>> {
        let (old, command, path) = (self.process.lock().take(), self.command.clone(), socket.into());
        let restart = move || {
            drop(old);
            Process::start(&command, path)
        };
        Box::pin(async move {
            *self.process.lock() = Some(spawn_blocking(restart).await??);
            wire::connect(socket).await
        })
    }
}

/// The daemon exits when its standard input closes: when this is dropped, or when its parent dies.
struct Process {
    child: Child,
    socket: PathBuf,
}

impl Process {
    /// Starts the daemon and waits until it listens.
    fn start(command: &[OsString], socket: PathBuf) -> Result<Self> {
        let (program, arguments) = command
            .split_first()
            .map_or_else(|| (find_program(), command), |(first, rest)| (first.into(), rest));

        let child = Command::new(&program)
            .args(arguments)
            .args(["serve", "--private", "--socket"])
            .arg(&socket)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            // Its own process group shields it from Ctrl-C, which the parent may handle and survive.
            .process_group(0)
            .spawn()
            .map_err(|error| {
                let remedy = "put gpuferry on PATH or name it in GPUFERRY_BIN";
                Error::os(
                    format!("cannot start {} as a private daemon ({remedy})", printable(&program)),
                    error,
                )
            })?;
        child.stdin.iter().for_each(gpuferry_os::fork::keep_from_children);
        let mut daemon = Self { child, socket };
        let ready = daemon.child.stdout.take().and_then(|stdout| BufReader::new(stdout).lines().next()?.ok());
        match ready {
            Some(_) => Ok(daemon),
            None => Err(Error::new(
                libc::ECHILD,
                "the private daemon did not start; its message is on standard error",
            )),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // `wait` closes the pipe, but a forked child may hold it open too, so a byte also signals the stop.
        if let Some(pipe) = &mut self.child.stdin {
            let _ = std::io::Write::write_all(pipe, b"\n");
        }
        let has_cleaned_up = self.child.wait().is_ok_and(|status| status.success());
        if !has_cleaned_up && abstract_name(&self.socket).is_none() {
            let _ = (fs::remove_file(&self.socket), fs::remove_file(side_path(&self.socket)));
        }
    }
}

/// `GPUFERRY_BIN`, else `gpuferry` beside this program or one directory up (as for cargo's examples),
/// else whichever is on `PATH`.
fn find_program() -> PathBuf {
    let nearby = || {
        let program = env::current_exe().ok()?;
        let is_cargos =
            program.parent().is_some_and(|parent| parent.ends_with("examples") || parent.ends_with("deps"));
        Some(program.ancestors().nth(if is_cargos { 2 } else { 1 })?.join("gpuferry"))
            .filter(|path| path.is_file())
    };
    env::var_os("GPUFERRY_BIN")
        .filter(|path| !path.is_empty())
        .map(PathBuf::from)
        .or_else(nearby)
        .unwrap_or("gpuferry".into())
}
