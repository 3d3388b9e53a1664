//! The private daemon: the same program, run as this process's child with its rights.

use std::{
    env,
    ffi::OsString,
    fs,
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use gpuferry_os::{
    socket::{abstract_name, address, kernel_identifies_peers, side_path},
    text::printable,
};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use crate::model::{Error, Result, error};

/// How long the client waits for a private daemon to exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct PrivateDaemon {
    pub socket: PathBuf,
    process: Mutex<Option<Process>>,
}

impl PrivateDaemon {
    /// Picks an abstract socket, so that even a killed daemon leaves no file. Anyone can connect to one, so
    /// if the kernel cannot identify peers, this picks a file that only this user may open.
    pub fn new() -> Self {
        let name = format!("gpuferry-{:032x}", rand::random::<u128>());
        let is_usable = |path: &PathBuf| path.is_absolute() && address(&side_path(path)).is_ok();
        let socket = match kernel_identifies_peers() {
            Ok(true) => format!("@{name}").into(),
            _ => Some(env::temp_dir().join(&name)).filter(is_usable).unwrap_or(Path::new("/tmp").join(name)),
        };
        Self { socket, process: None.into() }
    }

    /// Starts a process in place of any earlier one, and waits until it listens.
    pub async fn start(&self, command: &[OsString]) -> Result<()> {
        self.stop().await;
        let (command, socket) = (command.to_vec(), self.socket.clone());
        *self.process.lock() = Some(spawn_blocking(move || Process::start(&command, socket)).await??);
        Ok(())
    }

    /// Waits on a pool thread, since the client's thread must keep serving the socket meanwhile.
    pub async fn stop(&self) {
        let process = self.process.lock().take();
        let _ = spawn_blocking(move || drop(process)).await;
    }
}

/// The daemon exits when its standard input closes: when this is dropped, or when its parent dies.
struct Process {
    /// `None` only while this is dropped.
    child: Option<Child>,
    socket: PathBuf,
}

impl Process {
    fn start(command: &[OsString], socket: PathBuf) -> Result<Self> {
        let (program, arguments) = command
            .split_first()
            .map_or_else(|| (find_program(), command), |(first, rest)| (first.into(), rest));

        let mut child = Command::new(&program)
            .args(arguments)
            .args(["serve", "--private", "--socket"])
            .arg(&socket)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            // Its own process group shields it from Ctrl-C, which the parent may handle and survive.
            .process_group(0)
            .spawn()
            .map_err(|error| {
                let (program, remedy) =
                    (printable(&program), "put gpuferry on PATH or name it in GPUFERRY_BIN");
                Error::os(format!("cannot start {program} as a private daemon ({remedy})"), error)
            })?;
        child.stdin.iter().for_each(gpuferry_os::fork::keep_from_children);
        let stdout = child.stdout.take();
        let daemon = Self { child: Some(child), socket };
        let ready = stdout.and_then(|stdout| BufReader::new(stdout).lines().next()?.ok());
        ready.ok_or_else(|| {
            error!(ECHILD, "the private daemon did not start; its message is on standard error")
        })?;
        Ok(daemon)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let Some(mut child) = self.child.take() else { return };
        // A forked child may hold the pipe open too, so a byte also signals the stop.
        if let Some(mut pipe) = child.stdin.take() {
            let _ = std::io::Write::write_all(&mut pipe, b"\n");
        }
        // A stuck mount can keep even a killed daemon from exiting, so a thread is left behind to reap it.
        let (report, exited) = mpsc::channel();
        let _ = thread::Builder::new().name("gpuferry-reap".into()).spawn(move || report.send(child.wait()));
        let has_cleaned_up = matches!(exited.recv_timeout(EXIT_TIMEOUT), Ok(Ok(status)) if status.success());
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
