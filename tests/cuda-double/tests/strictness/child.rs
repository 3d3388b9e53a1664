//! Runs a test in a process of its own, and reads what the double logged there.

use std::{
    env, fs,
    os::unix::{fs::PermissionsExt, process::ExitStatusExt},
    process::{Command, Output},
};

use crate::skip::skip;

pub fn this_test(role: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command
        .args(["--exact", std::thread::current().name().unwrap(), "--nocapture", "--test-threads=2"])
        .env("ROLE", role);
    command
}

/// Runs `body` in a child with these settings, each named without `CUDA_DOUBLE_`. In the parent, returns
/// how that ended. A test may call this several times, with different settings.
pub fn in_child(settings: &[(&str, &str)], body: impl FnOnce()) -> Option<Output> {
    if env::var_os("CUDA_DOUBLE_GPUS").is_none() {
        skip("it tests the double; run under tests/cuda-double/with-gpus");
    } else if env::var_os("ROLE").is_none() {
        let (folder, mut child) = (tempfile::tempdir().unwrap(), this_test("child"));
        let defaults = [("LANDING_US", "60000000"), ("LOG", "log")];
        for (name, value) in defaults.iter().chain(settings) {
            child.env(format!("CUDA_DOUBLE_{name}"), value);
        }
        // The child works in a folder of its own, in which other users may write, as in /tmp.
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o1777)).unwrap();
        return Some(child.current_dir(&folder).env("SETTINGS", format!("{settings:?}")).output().unwrap());
    } else if env::var("SETTINGS").unwrap() == format!("{settings:?}") {
        body();
    }
    None
}

#[track_caller]
pub fn assert_passed(output: &Output) {
    let passed = String::from_utf8_lossy(&output.stdout).contains("1 passed");
    assert!(passed, "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
}

#[track_caller]
pub fn passes(settings: &[(&str, &str)], body: impl FnOnce()) {
    if let Some(output) = in_child(settings, body) {
        assert_passed(&output);
    }
}

pub fn dies(signal: i32, words: &str, body: impl FnOnce()) {
    if let Some(output) = in_child(&[], body) {
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.signal() == Some(signal) && errors.contains(words),
            "{}: {errors}",
            output.status
        );
    }
}

/// How many times any process of this test has logged an event.
pub fn logged(event: &str) -> usize {
    let log = fs::read_to_string("log").unwrap_or_default();
    log.lines().filter(|line| line.split(' ').nth(1) == Some(event)).count()
}

/// Whether this test can act as other users. If not, it is skipped.
pub fn can_change_user() -> bool {
    let is_root = unsafe { libc::geteuid() } == 0;
    if !is_root {
        skip("it needs a second user");
    }
    is_root
}

pub fn become_user(user: u32) {
    assert_eq!(unsafe { libc::setuid(user) }, 0);
}
