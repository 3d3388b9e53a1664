//! `doctor`, and the manuals that the package ships.

use std::{env, process::Command};

use serde_json::Value;

use crate::support::{daemon::Daemon, *};

/// The report's lines as "level check message", having checked that each fault has a remedy.
fn findings(doctor: &mut Command, status: i32) -> String {
    let output = doctor.arg("--json").output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(status), "{report}");
    let line = |finding: &Value| {
        assert_eq!(finding["level"] == "ok", finding["remedy"] == "", "{finding}");
        ["level", "check", "message"].map(|key| finding[key].as_str().unwrap()).join(" ") + "\n"
    };
    report["findings"].as_array().unwrap().iter().map(line).collect()
}

fn has_double() -> bool {
    env::var("CUDA_DOUBLE_GPUS").is_ok_and(|it| it == "2")
}

#[test]
fn a_good_host_is_verified_on_every_route_and_nothing_is_left() {
    require!(has_double(), "it needs two doubled GPUs");
    let daemon = Daemon::start();
    let report = findings(&mut daemon.command("doctor --verify"), 0);
    for what in [
        "host memory",
        "GPU 0, the client's copy",
        "GPU 0, staged",
        "GPU 0, gds",
        "GPU 1, staged",
        "GPU 1, gds",
    ] {
        assert_mentions(&report, &[&format!("ok verify data: {what}: 72.00 MiB written, read and compared")]);
    }
    assert_mentions(
        &report,
        &["ok driver CUDA 13.0", "ok gds data: GPU 1", "ok O_DIRECT data:", "huge pages"],
    );
    assert!(names_in(&daemon.directory).is_empty());
}

#[test]
fn imitation_gds_and_a_failing_gpu_are_told_apart() {
    require!(has_double(), "it needs two doubled GPUs");
    for (setting, value, status, expected) in [
        ("CUDA_DOUBLE_GDS", "compat", 0, "warning gds data: GPU 0 is not real GDS"),
        ("CUDA_DOUBLE_GDS", "no-mount", 0, "mount has no GPUDirect Storage"),
        ("CUDA_DOUBLE_FAULTS", "cuFileRead:1:5030", 1, "failure verify data: GPU 0, gds"),
        ("CUDA_DOUBLE_IMPORTS", "none", 0, "warning import data: GPU 0: the staged route cannot run"),
        ("CUDA_DOUBLE_FABRIC_FILE", "/dev/null/never", 1, "failure fabric it waits"),
        ("GPUFERRY_CUFILE", "/dev/null/none", 0, "warning cufile the daemon finds no cuFile"),
        ("CUDA_VISIBLE_DEVICES", "1", 0, "does not see GPU 0"),
    ] {
        let daemon = Daemon::with(|serve| _ = serve.env(setting, value));
        let report = findings(&mut daemon.command("doctor"), status);
        assert!(report.contains(expected) && !report.contains("ok gds"), "{report}");
    }
}

#[test]
fn what_is_slow_unreachable_or_read_only_is_named() {
    let kept = scratch();
    std::fs::write(kept.path().join("f"), random(1, 5000)).unwrap();
    let daemon = Daemon::configured(&format!(
        "engine = 'threads'\n[folders.kept]\npath = {:?}\nread_only = true",
        kept.path()
    ));
    let report = findings(daemon.command("doctor --verify").env("CUDA_VISIBLE_DEVICES", ""), 0);
    assert_mentions(
        &report,
        &[
            "warning io_uring",
            "warning driver",
            "warning permissions kept: is tried only by reading",
            "4.88 KiB read and compared",
        ],
    );
    std::fs::remove_file(kept.path().join("f")).unwrap();
    assert_mentions(
        &findings(&mut daemon.command("doctor --verify kept:"), 1),
        &["failure verify no data was moved"],
    );
    let text = daemon.command("doctor").arg("no\x1b[2Jsuch").output().unwrap();
    assert_mentions(
        &String::from_utf8(text.stdout).unwrap(),
        &[r"FAIL  folder      no\u{1b}[2Jsuch", "remedy: "],
    );
    assert_mentions(&findings(command().args(["doctor", "--socket=@nobody"]), 1), &["failure daemon"]);

    require!(daemon::can_mount(), "it needs to mount a filesystem");
    let limited = format!("ulimit -l 64 && {}", daemon::RAMFS);
    let daemon = Daemon::on_mount(Some(&limited), |_| {});
    let report = findings(&mut daemon.command("doctor"), 0);
    assert_mentions(&report, &["warning O_DIRECT data:", "memlock"]);
}

#[test]
fn there_are_completions_and_man_pages() {
    let script = command().args(["completions", "bash"]).succeeds().stdout;
    assert_mentions(&String::from_utf8(script).unwrap(), &["--folder_to_device_mapping", "complete -F"]);
    let directory = scratch();
    command().arg("man-pages").arg(directory.path()).succeeds();
    assert_mentions(
        &names_in(directory.path()).join(" "),
        &["gpuferry.1", "gpuferry-doctor.1", "gpuferry-trace-merge.1"],
    );
}
