//! What runs as root inside the machine that `tests/vm/run` boots.

mod cache;
mod hosts;
mod installed;
mod power;

use std::{
    fs,
    process::Command,
    thread,
    time::{Duration, Instant},
};

const CONFIG: &str = "/etc/gpuferry/gpuferry.toml";

/// Runs a script, and returns whether it succeeded and all that it printed.
fn try_sh(script: &str) -> (bool, String) {
    let is_guest = fs::read_to_string("/proc/cmdline").unwrap().contains("systemd.unit=tests.service");
    assert!(is_guest, "these tests change the whole system; run them with tests/vm/run");
    let output = Command::new("bash").args(["-ec", &format!("exec 2>&1\n{script}")]).output().unwrap();
    (output.status.success(), String::from_utf8_lossy(&output.stdout).trim().into())
}

#[track_caller]
fn sh(script: &str) -> String {
    let (succeeded, output) = try_sh(script);
    assert!(succeeded, "{script}\n{output}\n{}", try_sh("journalctl -n 40 -u 'gpuferry*'").1);
    output
}

#[track_caller]
fn assert_mentions(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is missing from: {text}"));
}

#[track_caller]
fn eventually(what: &str, mut has_happened: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !has_happened() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        thread::sleep(Duration::from_millis(200));
    }
}

fn as_user(user: &str, command: &str) -> String {
    format!("setpriv --reuid {user} --regid {user} --clear-groups env {command}")
}
