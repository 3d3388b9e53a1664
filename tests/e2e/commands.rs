//! `read`, `write` and `status`.

use std::{fs::File, io::Read, process::Stdio};

use crate::support::{daemon::Daemon, *};

#[test]
fn write_and_read_round_trip_through_each_device() {
    let daemon = Daemon::start();
    let bytes = random(1, 41 * MIB + 7);
    daemon.put("input", &bytes);
    daemon.put("patch", &bytes[..9 * MIB]);
    let input = |name| File::open(daemon.path(name)).unwrap();
    let devices = if cuda::gpus().is_empty() { &["host"][..] } else { &["host", "0"] };
    for device in devices {
        let run = |arguments: &str| daemon.command(&format!("{arguments} --device {device}"));
        daemon.put("f", &vec![9; 50 * MIB]);
        run("write data:f").stdin(input("input")).succeeds();
        assert_same(&daemon.get("f"), &bytes);
        run("write f --offset 1001").stdin(input("patch")).succeeds();
        let patched = [&bytes[..1001], &bytes[..9 * MIB], &bytes[9 * MIB + 1001..]].concat();
        assert_same(&run("read f").succeeds().stdout, &patched);
        assert_same(
            &run("read f --offset 8388607 --length 9M").succeeds().stdout,
            &patched[8388607..][..9 * MIB],
        );
        run("read f --offset 41M --length 8").fails(1, &["needs 42991624 bytes", "has 42991623"]);
        run("write f").succeeds();
        assert_eq!(run("read f").succeeds().stdout, b"");
    }
}

#[test]
fn a_closed_pipe_ends_a_read_quietly_and_a_full_one_does_not() {
    let daemon = Daemon::start();
    daemon.put("f", &random(1, 20 * MIB));
    let mut read = daemon.command("read f").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    read.stdout.take().unwrap().read_exact(&mut [0; 10]).unwrap();
    let output = read.wait_with_output().unwrap();
    assert!(
        output.status.success() && !String::from_utf8_lossy(&output.stderr).contains("pipe"),
        "{output:?}"
    );
    daemon
        .command("read f")
        .stdout(File::options().write(true).open("/dev/full").unwrap())
        .fails(1, &["standard output"]);
}

#[test]
fn status_shows_folders_routes_and_traffic() {
    let daemon = Daemon::with(|serve| _ = cuda::hide_driver(serve));
    daemon.put("f", b"abc");
    daemon.command("read f").succeeds();
    let status = daemon.command("status --json").json();
    assert_eq!((&status["pid"], &status["private"]), (&daemon.child.id().into(), &false.into()));
    assert_eq!((&status["folders"][0]["name"], &status["traffic"][0]["bytes"]), (&"data".into(), &3.into()));
    let text = String::from_utf8(daemon.command("status").succeeds().stdout).unwrap();
    assert_mentions(&text, &["data = ", "host    usable", "3 B"]);
    if cuda::hide_driver(&mut command()) {
        assert_mentions(&text, &["staged  unusable  no usable NVIDIA driver"]);
    }
}
