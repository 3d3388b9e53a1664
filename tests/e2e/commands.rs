//! `read`, `write`, `status` and `bench`.

use std::{
    fs::File,
    io::Read,
    process::{Command, Stdio},
};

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

#[test]
fn bench_starts_a_private_daemon_and_leaves_nothing() {
    require!(no_system_daemon(), "a daemon is running under /run/gpuferry");
    let directory = scratch();
    let bench = |flags: &str| {
        let mut bench = command();
        bench
            .args(["bench", "--folder", ".", "--io_size"])
            .args(flags.split(' '))
            .current_dir(&directory)
            .env("TMPDIR", directory.path());
        bench
    };
    let output = bench("16M --read").succeeds();
    assert_mentions(
        &String::from_utf8(output.stdout).unwrap(),
        &["Task Read Latency = ", "E2E Read Speed = ", " GB/sec"],
    );
    assert_eq!(String::from_utf8(output.stderr).unwrap().matches("private daemon").count(), 1);
    let result = bench("1000001 --block-size 64k --queue_depth 4 --loops 2 --json").json();
    assert_eq!(
        (&result["bytes"], &result["route"], &result["operation"]),
        (&2_000_002.into(), &"host".into(), &"write".into())
    );
    let number = |key: &str| result[key].as_f64().unwrap();
    assert!(
        (number("bytes_per_second") * number("e2e_seconds") - 2_000_002.0).abs() < 1.0
            && number("task_seconds") <= number("e2e_seconds")
    );
    bench("1M").env("GPUFERRY_STRICT", "1").fails(1, &["strict", "private daemon"]);
    assert!(names_in(directory.path()).is_empty());

    // The daemon holds the pipe too, so its end means that both processes are gone.
    let mut killed = bench("16M --loops 1000000").stderr(Stdio::piped()).spawn().unwrap();
    eventually("the file appears", || !names_in(directory.path()).is_empty());
    killed.kill().unwrap();
    killed.wait_with_output().unwrap();
    assert!(names_in(directory.path()).is_empty());
}

#[test]
fn bench_takes_the_gpu_routes() {
    require!(cuda::on_double(), cuda::NOT_DOUBLE);
    let daemon = Daemon::start();
    for (flags, route) in [("--gpu", "staged"), ("--gpu --use_gds --read", "gds")] {
        assert_eq!(
            daemon.command(&format!("bench --folder data: --io_size 8M --json {flags}")).json()["route"],
            route
        );
    }
    assert!(names_in(&daemon.directory).is_empty());
}

#[test]
fn bench_names_what_is_wrong() {
    let daemon = Daemon::start();
    let bench = |flags: &str| -> Command { daemon.command(&format!("bench --io_size {flags}")) };
    bench("1X --folder .").fails(2, &["expected a size"]);
    bench("1M --folder . --block_size 1000").fails(2, &["multiple of 4K"]);
    bench("1M --folder . --use_gds").fails(2, &["--gpu"]);
    bench("1M --folder missing").fails(1, &["missing", "No such file"]);
    bench("4000T --folder .").fails(1, &["cannot allocate"]);
    let mut without_driver = bench("1M --folder . --gpu");
    if cuda::hide_driver(&mut without_driver) {
        without_driver.fails(1, &["no usable NVIDIA driver", "host memory"]);
    }
    bench("1M --folder .").succeeds();
}
