//! A daemon of the test's own, serving a scratch directory as the folder `data`.

use std::{
    fs::{self, File},
    os::unix::net::UnixStream,
    path::PathBuf,
    process::{Child, Command, ExitStatus},
    thread,
};

use gpuferry_client::{Options, blocking::Client};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::{command, eventually, is_root, program, scratch};

pub struct Daemon {
    pub child: Child,
    pub socket: PathBuf,
    /// The folder, as this process reaches it.
    pub directory: PathBuf,
    /// Short, for the socket.
    run: TempDir,
    data: TempDir,
}

/// Runs a script, with `at` as its `$0`, in a new mount namespace, and then the arguments that follow.
/// Root needs no user namespace, which CUDA IPC cannot cross.
pub fn in_own_mounts(script: &str, at: &str) -> Command {
    let mut unshare = Command::new("unshare");
    unshare.arg(if is_root() { "-m" } else { "-Urm" });
    unshare.args(["sh", "-c", &format!(r#"{script} && exec "$@""#), at]);
    unshare
}

pub const RAMFS: &str = r#"mount -t ramfs none "$0""#;

pub fn can_mount() -> bool {
    in_own_mounts(RAMFS, "/tmp").arg("true").output().is_ok_and(|output| output.status.success())
}

impl Daemon {
    pub fn start() -> Self {
        Self::with(|_| {})
    }

    pub fn with(adjust: impl FnOnce(&mut Command)) -> Self {
        Self::on_mount(None, adjust)
    }

    /// With these settings besides its socket and folder.
    pub fn configured(toml: &str) -> Self {
        let config = tempfile::NamedTempFile::new().unwrap();
        fs::write(&config, toml).unwrap();
        Self::with(|serve| _ = serve.arg("--config").arg(config.path()))
    }

    /// `mount` is a script that mounts a filesystem over the folder, `$0`, for the daemon alone.
    pub fn on_mount(mount: Option<&str>, adjust: impl FnOnce(&mut Command)) -> Self {
        let (run, data) = (tempfile::tempdir_in("/tmp").unwrap(), scratch());
        let mut serve =
            mount.map_or_else(command, |mount| in_own_mounts(mount, data.path().to_str().unwrap()));
        serve.args(mount.map(|_| program()));
        Self::prepare(&mut serve, &run, &data);
        adjust(&mut serve);
        let child = serve.spawn().unwrap();
        let directory = match mount {
            Some(_) => format!("/proc/{}/root{}", child.id(), data.path().display()).into(),
            None => data.path().into(),
        };
        let mut daemon = Self { child, socket: run.path().join("s.sock"), directory, run, data };
        daemon.wait_until_listening();
        daemon
    }

    fn prepare(serve: &mut Command, run: &TempDir, data: &TempDir) {
        serve.args(["serve", "--socket"]).arg(run.path().join("s.sock"));
        serve.arg(format!("--folder=data={}", data.path().display()));
        serve.env("CUDA_DOUBLE_LOG", run.path().join("cuda")).env("STATE_DIRECTORY", run.path());
        serve.stderr(File::options().create(true).append(true).open(run.path().join("log")).unwrap());
    }

    fn wait_until_listening(&mut self) {
        eventually("the daemon listens", || {
            assert!(self.child.try_wait().unwrap().is_none(), "the daemon exited");
            UnixStream::connect(&self.socket).is_ok()
        });
    }

    /// Starts a plain daemon in place of one that has ended.
    pub fn restart(&mut self) {
        self.restart_with(|_| {});
    }

    pub fn restart_with(&mut self, adjust: impl FnOnce(&mut Command)) {
        self.child.wait().unwrap();
        self.replace(adjust).wait().unwrap();
    }

    /// Starts another daemon on the same socket, and returns the process of the last, which may not have exited.
    pub fn replace(&mut self, adjust: impl FnOnce(&mut Command)) -> Child {
        let mut serve = command();
        Self::prepare(&mut serve, &self.run, &self.data);
        adjust(&mut serve);
        let last = std::mem::replace(&mut self.child, serve.spawn().unwrap());
        self.wait_until_listening();
        last
    }

    pub fn options(&self) -> Options {
        let mut options = Options::at(&self.socket);
        options.strict = false;
        options
    }

    pub fn client(&self) -> Client {
        Client::connect_with(self.options()).unwrap()
    }

    /// A client that does not wait for a lost daemon.
    pub fn impatient_client(&self) -> Client {
        let mut options = self.options();
        options.reconnect = std::time::Duration::ZERO;
        Client::connect_with(options).unwrap()
    }

    /// A client command that uses this daemon, run in the folder.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = command();
        command.env("GPUFERRY_SOCKET", &self.socket).env("CUDA_DOUBLE_LOG", self.run.path().join("cuda"));
        command.current_dir(self.data.path()).args(arguments.split(' '));
        command
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    /// Makes a file, and returns the daemon's name for it.
    pub fn put(&self, name: &str, bytes: &[u8]) -> String {
        fs::write(self.path(name), bytes).unwrap();
        format!("data:{name}")
    }

    pub fn get(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.run.path().join("log")).unwrap()
    }

    /// What the double has seen of the daemon and its commands, as (process, event, GPU).
    pub fn cuda_events(&self) -> Vec<(u32, String, u32)> {
        let log = fs::read_to_string(self.run.path().join("cuda")).unwrap_or_default();
        let event = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
            [pid, event, gpu] => (pid.parse().unwrap(), event.into(), gpu.parse().unwrap()),
            _ => panic!("{line}"),
        };
        log.lines().map(event).collect()
    }

    /// How often the double has seen the daemon itself do something.
    pub fn cuda_count(&self, wanted: &str) -> usize {
        self.cuda_events().iter().filter(|(pid, event, _)| *pid == self.child.id() && event == wanted).count()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.child.wait().unwrap()
    }
}

impl Drop for Daemon {
    /// Every test also checks that its daemon lived, and stops cleanly.
    fn drop(&mut self) {
        let was_killed = |status: ExitStatus| {
            std::os::unix::process::ExitStatusExt::signal(&status) == Some(libc::SIGKILL)
        };
        let status = match self.child.try_wait().unwrap() {
            Some(status) => status,
            None => self.stop(if thread::panicking() { Signal::KILL } else { Signal::TERM }),
        };
        if thread::panicking() {
            eprintln!("the daemon's log:\n{}", self.log());
        } else {
            assert!(
                status.success() || was_killed(status),
                "the daemon ended with {status}:\n{}",
                self.log()
            );
        }
    }
}
