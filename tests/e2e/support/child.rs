//! Client processes to kill, or to run as other users. Each is this test program again, running the
//! same test, which first asks whether it is a child.

use std::{
    env,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use gpuferry_client::{Options, blocking::Client};

use super::daemon::Daemon;

/// In a child: the daemon's client, and what it was told.
pub fn as_child() -> Option<(Client, String)> {
    let task = env::var("CHILD_TASK").ok()?;
    Some((Client::connect_with(Options::default()).unwrap(), task))
}

/// Runs a test's body in a process of its own, with these variables. That gives it its own CUDA state.
pub fn alone(variables: &[(&str, &str)], body: impl FnOnce()) {
    if env::var_os("CHILD_IS_ALONE").is_some() {
        return body();
    }
    let mut command = Command::new(this_program());
    command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture", "--test-threads=2"]);
    Helper::of(command.env("CHILD_IS_ALONE", "1").envs(variables.iter().copied())).finish();
}

/// Tells the parent that the child has got this far.
pub fn say_ready() {
    println!("\nREADY");
}

/// Killed on drop.
pub struct Helper(pub Child, BufReader<std::process::ChildStdout>);

pub fn child_command(daemon: &Daemon, program: &Path, task: &str) -> Command {
    let mut command = Command::new(program);
    command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
    command.env("CHILD_TASK", task).env("GPUFERRY_SOCKET", &daemon.socket).env_remove("GPUFERRY_STRICT");
    command
}

pub fn this_program() -> PathBuf {
    env::current_exe().unwrap()
}

impl Helper {
    pub fn start(daemon: &Daemon, task: &str) -> Self {
        Self::of(&mut child_command(daemon, &this_program(), task))
    }

    pub fn of(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        Self(child, output)
    }

    pub fn wait_until_ready(&mut self) {
        assert!((&mut self.1).lines().any(|line| line.unwrap() == "READY"), "the child ended early");
    }

    /// Closes its input, and checks that it ends well.
    pub fn finish(mut self) {
        drop(self.0.stdin.take());
        let output = std::io::read_to_string(&mut self.1).unwrap();
        assert!(self.0.wait().unwrap().success() && output.contains("1 passed"), "{output}");
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
