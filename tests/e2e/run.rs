//! `gpuferry run` as the parent of a job. The Python tests cover what it changes in the job.

use std::{
    io::{BufRead, BufReader},
    os::unix::process::ExitStatusExt,
    process::{Child, ChildStdout, Command, Stdio},
};

use crate::support::*;

const MODES: [&[&str]; 2] = [&[], &["--report"]];

fn shell(flags: &[&str], script: &str) -> Command {
    let mut job = command();
    job.arg("run").args(flags).args(["--", "sh", "-c", script]);
    job
}

/// Starts a script, and waits for its first line.
fn start(flags: &[&str], script: &str) -> (Child, std::io::Lines<BufReader<ChildStdout>>) {
    let mut job = shell(flags, script).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(job.stdout.take().unwrap()).lines();
    assert_eq!(lines.next().unwrap().unwrap(), "ready");
    (job, lines)
}

fn send(job: &Child, signal: i32) {
    // SAFETY: the child has not been reaped, so the id is still its own.
    assert_eq!(unsafe { libc::kill(job.id().cast_signed(), signal) }, 0);
}

#[test]
fn the_job_gets_the_switch_and_its_own_arguments() {
    let folder = scratch();
    let script = r#"echo "$GPUFERRY $GPUFERRY_SOCKET $0 $*""#;
    let mut job = command();
    job.current_dir(folder.path()).args(["run", "--socket", "s", "sh", "-c", script]);
    let output = job.args(["--report", "--socket", "--", "--help"]).succeeds();
    let socket = folder.path().canonicalize().unwrap().join("s");
    let expected = format!("1 {} --report --socket -- --help\n", socket.display());
    assert_eq!((String::from_utf8(output.stdout).unwrap(), output.stderr.len()), (expected, 0));
}

#[test]
fn the_exit_status_is_the_jobs_or_a_shells() {
    for flags in MODES {
        assert_eq!(shell(flags, "exit 0").output().unwrap().status.code(), Some(0));
        assert_eq!(shell(flags, "exit 37").output().unwrap().status.code(), Some(37));
        for signal in [libc::SIGTERM, libc::SIGKILL, libc::SIGPIPE] {
            let status = shell(flags, &format!("kill -{signal} $$")).output().unwrap().status;
            assert_eq!(status.signal(), Some(signal));
        }
        command().arg("run").args(flags).arg("no\nsuch").fails(127, &[r"no\nsuch", "PATH"]);
        command().arg("run").args(flags).arg("/dev/null").fails(126, &["name an executable"]);
        command().arg("run").args(flags).fails(2, &["COMMAND"]);
    }
}

#[test]
fn signals_reach_the_job_and_it_decides_what_they_mean() {
    let traps = "for name in HUP USR1 USR2; do trap \"echo $name\" $name; done; trap 'exit 9' TERM";
    for flags in MODES {
        let (mut job, mut lines) =
            start(flags, &format!("{traps}; echo ready; while :; do sleep 0.01; done"));
        for (signal, name) in [(libc::SIGUSR1, "USR1"), (libc::SIGUSR2, "USR2"), (libc::SIGHUP, "HUP")] {
            send(&job, signal);
            assert_eq!(lines.next().unwrap().unwrap(), name);
        }
        send(&job, libc::SIGTERM);
        assert_eq!((job.wait().unwrap().code(), lines.count()), (Some(9), 0));

        // The pipe closes only when the job itself has died.
        let (mut job, lines) = start(flags, "echo ready; exec sleep 1000");
        send(&job, libc::SIGKILL);
        assert_eq!((job.wait().unwrap().signal(), lines.count()), (Some(libc::SIGKILL), 0));
    }
}

#[test]
fn a_report_says_when_the_job_lacks_the_package_and_leaves_no_file() {
    let folder = scratch();
    shell(&["--report"], "exit 3").env("TMPDIR", folder.path()).fails(3, &["install it with pip"]);
    assert_eq!(names_in(folder.path()), Vec::<String>::new());
}
