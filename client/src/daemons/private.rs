//! The private daemon: the same program, run as this process's child with its rights.

use std::{
    env,
    ffi::OsString,
    fs,
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use gpuferry_os::{
    socket::{abstract_name, address, kernel_identifies_peers, side_path},
    text::printable,
};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use crate::model::{Error, Result, error};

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
    child: Child,
    socket: PathBuf,
}

impl Process {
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
                let (program, remedy) =
                    (printable(&program), "put gpuferry on PATH or name it in GPUFERRY_BIN");
                Error::os(format!("cannot start {program} as a private daemon ({remedy})"), error)
            })?;
        child.stdin.iter().for_each(gpuferry_os::fork::keep_from_children);
        let mut daemon = Self { child, socket };
        let ready = daemon.child.stdout.take().and_then(|stdout| BufReader::new(stdout).lines().next()?.ok());
        ready.ok_or_else(|| {
            error!(ECHILD, "the private daemon did not start; its message is on standard error")
        })?;
        Ok(daemon)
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
