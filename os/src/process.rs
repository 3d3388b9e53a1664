//! What the system says of another process, and of a user.

use std::{fs::File, io::Read, time::Duration};

use procfs_core::{FromRead, process::Stat};
use rustix::time::{ClockId, clock_gettime};

/// A longer command line is cut.
const MAX_COMMAND_BYTES: u64 = 512;

/// The time since the host booted, which is the clock of [`started_by`].
pub fn uptime() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

/// The latest [`uptime`] at which a process can have started. The kernel gives that time in whole clock ticks.
pub fn started_by(pid: u32) -> Option<Duration> {
    let ticks = Stat::from_file(format!("/proc/{pid}/stat")).ok()?.starttime + 1;
    Some(Duration::from_secs(ticks) / rustix::param::clock_ticks_per_second() as u32)
}

/// A process's arguments, joined by spaces. This reads the process's memory, and so can block for as long as
/// that process wants.
pub fn command_line(pid: u32) -> Option<String> {
    let mut bytes = Vec::new();
    File::open(format!("/proc/{pid}/cmdline")).ok()?.take(MAX_COMMAND_BYTES).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).trim_end_matches('\0').replace('\0', " "))
}

/// A user's name, or else the number. This can block on a directory server.
pub fn user_name(uid: u32) -> String {
    nix::unistd::User::from_uid(uid.into()).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name)
}

#[test]
fn a_child_has_started_after_its_parent_and_shows_its_arguments() {
    let before = uptime();
    let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
    let started = started_by(child.id()).unwrap();
    // The arguments appear a moment after the spawn has returned.
    while command_line(child.id()).unwrap() != "sleep 60" {
        assert!(uptime() < before + Duration::from_secs(30));
    }
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(before < started && started <= uptime() + Duration::from_millis(10));
    assert_eq!((user_name(0), user_name(4_000_000_001)), ("root".into(), "4000000001".into()));
}
