pub mod child;
pub mod cuda;
pub mod daemon;
pub mod fuse;
pub mod raw;
#[macro_use]
pub mod rig;
pub mod seccomp;
mod skip;
pub mod terminal;

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
    thread,
    time::{Duration, Instant},
};

use gpuferry_client::{Buffer, Error};
use rand::{RngCore, SeedableRng, rngs::SmallRng};
pub use skip::skip;
use tempfile::TempDir;

pub const MIB: usize = 1 << 20;

/// Longer than the double lets a forgotten copy wait.
pub const STRAGGLER_TIME: Duration = Duration::from_millis(400);

/// Ends the test, saying why, unless the condition holds.
macro_rules! require {
    ($condition:expr, $why:expr) => {
        if !$condition {
            return $crate::support::skip($why);
        }
    };
}

pub fn program() -> PathBuf {
    env::var_os("GPUFERRY_BIN").unwrap_or(env!("CARGO_BIN_EXE_gpuferry").into()).into()
}

/// The program, with nothing in its environment that would point it at somebody's daemon or profiles.
pub fn command() -> Command {
    let mut command = Command::new(program());
    command.env_remove("GPUFERRY_SOCKET").env_remove("GPUFERRY_STRICT").stdin(Stdio::null());
    command.env("STATE_DIRECTORY", "/dev/null/no-profiles");
    command
}

/// Whether a client with no socket would start a private daemon.
pub fn no_system_daemon() -> bool {
    fs::read_dir("/run/gpuferry").map_or(true, |mut entries| entries.next().is_none())
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// A directory on a real drive: under `GPUFERRY_TEST_DIR`, or cargo's.
pub fn scratch() -> TempDir {
    tempfile::tempdir_in(env::var_os("GPUFERRY_TEST_DIR").unwrap_or(env!("CARGO_TARGET_TMPDIR").into()))
        .unwrap()
}

pub fn random(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    SmallRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}

pub fn contents(buffer: &Buffer) -> Vec<u8> {
    let mut bytes = vec![0; buffer.len()];
    buffer.copy_to(0, &mut bytes).unwrap();
    bytes
}

pub fn names_in(directory: &Path) -> Vec<String> {
    let mut names: Vec<_> = fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().to_string_lossy().into_owned())
        .collect();
    names.sort();
    names
}

#[track_caller]
pub fn assert_same(actual: &[u8], expected: &[u8]) {
    if actual != expected {
        let at = actual.iter().zip(expected).position(|(a, b)| a != b);
        panic!(
            "wrong bytes: {} where {} were expected, first difference at {at:?}",
            actual.len(),
            expected.len()
        );
    }
}

#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from: {text}");
    }
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T, Error>, errno: i32, parts: &[&str]) -> Error {
    let Err(error) = result else { panic!("it succeeded") };
    assert_eq!(error.errno(), errno, "{error}");
    assert_mentions(&error.to_string(), parts);
    error
}

/// Waits for something that must happen, however slow the machine.
#[track_caller]
pub fn eventually(what: &str, mut has_happened: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !has_happened() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

/// A field of `/proc/PID/status`.
pub fn process_status(pid: u32, field: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap().trim().into()
}

/// Keeps the soak, which takes every core, apart from tests that compare two clients' progress.
pub fn take_the_machine() -> std::sync::MutexGuard<'static, ()> {
    static MACHINE: std::sync::Mutex<()> = std::sync::Mutex::new(());
    MACHINE.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

/// A number from the environment, for tests whose length or seed can be chosen.
pub fn setting(name: &str, default: u64) -> u64 {
    env::var(format!("GPUFERRY_TEST_{name}")).map_or(default, |value| value.parse().unwrap())
}

pub fn resident_kib(pid: u32, field: &str) -> u64 {
    process_status(pid, field).trim_end_matches(" kB").parse().unwrap()
}

pub trait Run {
    #[track_caller]
    fn succeeds(&mut self) -> Output;
    #[track_caller]
    fn json(&mut self) -> serde_json::Value {
        serde_json::from_slice(&self.succeeds().stdout).unwrap()
    }
    #[track_caller]
    fn fails(&mut self, status: i32, parts: &[&str]);
}

impl Run for Command {
    fn succeeds(&mut self) -> Output {
        let output = self.output().unwrap();
        assert!(
            output.status.success(),
            "{self:?}: {}: {}",
            output.status,
            String::from_utf8_lossy(&output.stderr)
        );
        output
    }

    fn fails(&mut self, status: i32, parts: &[&str]) {
        let output = self.output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(status), "{self:?}: {errors}");
        assert!(output.stdout.is_empty());
        assert_mentions(&errors, parts);
    }
}
