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

use crate::{Error, Result};

/// Stops when its standard input closes: on drop, or when this process dies in any way.
pub(crate) struct PrivateDaemon {
    child: Child,
    socket: PathBuf,
}

impl PrivateDaemon {
    /// An abstract socket, so that not even a killed daemon leaves a file. Anyone can connect to one, so
    /// where the daemon could not tell who did, it is a file that only this user may open.
    pub fn new_socket() -> PathBuf {
        let name = format!("gpuferry-{:032x}", rand::random::<u128>());
        if kernel_identifies_peers().unwrap_or(false) {
            return format!("@{name}").into();
        }
        let is_usable = |path: &PathBuf| path.is_absolute() && address(&side_path(path)).is_ok();
        Some(env::temp_dir().join(&name)).filter(is_usable).unwrap_or_else(|| Path::new("/tmp").join(name))
    }

    /// Starts it and waits until it listens. `command` is the program and its first arguments.
    pub fn start(command: &[OsString], socket: PathBuf) -> Result<Self> {
        let (program, arguments) = command
            .split_first()
            .map_or_else(|| (find_program(), command), |(first, rest)| (first.into(), rest));

        let child = Command::new(&program)
            .args(arguments)
            .args(["serve", "--private", "--socket"])
            .arg(&socket)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            // Out of Ctrl-C's reach, so that a parent that handles it can go on.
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

impl Drop for PrivateDaemon {
    fn drop(&mut self) {
        // A byte as well as the close that `wait` does, since a child forked meanwhile may hold the pipe too.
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
