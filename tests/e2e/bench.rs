//! `bench`.

use std::{
    fs,
    os::unix::{fs::FileExt, process::ExitStatusExt},
    process::{Child, Command, Stdio},
};

use gpuferry_client::{Buffer, Device, Transfer};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::{daemon::Daemon, *};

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
    bench("1M --folder missing").fails(2, &["missing", "No such file"]);
    bench("4000T --folder .").fails(1, &["cannot allocate"]);
    let mut without_driver = bench("1M --folder . --gpu");
    if cuda::hide_driver(&mut without_driver) {
        without_driver.fails(1, &["no usable NVIDIA driver", "host memory"]);
    }
    bench("1X --folder_to_device_mapping nowhere:0 . --loops -1 --engine fast --queue_dept_h 4 --use_gds --bogus").fails(
        2,
        &["8 problems", "'1X'", "'nowhere'", "DIR:ID", "--loops '-1'", "aio_handle", "nearest is --queue_depth", "needs --gpu", "--bogus"],
    );
    bench("-1M . --folder . --read=true --loops")
        .fails(2, &["4 problems", "'-1M'", ". is not a known", "--read takes no", "--loops needs"]);
    bench("1M --folder .").succeeds();
}

#[test]
fn ds_io_command_lines_run_and_print_its_lines() {
    let daemon = Daemon::start();
    ["a", "b", "c:d"].iter().for_each(|name| fs::create_dir(daemon.path(name)).unwrap());
    let line = "bench --folder_to_device_mapping a:0 b:1 --folder-to-device-mapping ./c:d:2 --io_size 4M --read --handle \
        --block_size 256K --queue_depth 512 --single_submit --sequential_requests --io_parallel 2 --loops 2 --warmup_loops 3 \
        --include_warmup_time --different_file_each_iteration --validate --slow_bounce_buffer --torch_legacy_save \
        --use_accelerator_pin_memory --fast_io_size 1M --multi_process 8";
    let output = daemon.command(line).succeeds();
    let (text, notes) =
        (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap());
    let lines: Vec<Vec<_>> = text.lines().take(4).map(|line| line.split(' ').collect()).collect();
    for (pair, span) in lines.chunks(2).zip(["Task", "E2E"]) {
        let (seconds, speed) = (pair[0][4], pair[1][4]);
        assert_eq!(
            pair,
            [[span, "Read", "Latency", "=", seconds, "sec"], [span, "Read", "Speed", "=", speed, "GB/sec"]]
        );
        let mebibytes = seconds.parse::<f64>().unwrap() * speed.parse::<f64>().unwrap() * 1024.0;
        assert!((mebibytes - 3.0 * 5.0 * 4.0).abs() < 1e-6, "{text}");
    }
    assert_mentions(
        &text,
        &["Latency of 15 transfers", "p99", "CPU", "storage", "[2] ./c:d", "s.sock", "route host"],
    );
    for flag in [
        "slow_bounce_buffer",
        "torch_legacy_save",
        "use_accelerator_pin_memory",
        "fast_io_size",
        "multi_process",
    ] {
        assert_mentions(&notes, &[&format!("--{flag} has no effect")]);
    }
    assert_mentions(&notes, &["--queue_depth 512", "taken as 256"]);
    assert!(["a", "b", "c:d"].iter().all(|name| names_in(&daemon.path(name)).is_empty()));
}

#[test]
fn every_engine_and_pattern_moves_the_right_bytes() {
    let daemon = Daemon::start();
    let mut cases = vec![
        ("--multi_process 2", 2, 2),
        ("--mode sync", 1, 1),
        ("--mode atomic", 1, 1),
        ("--random --read", 1, 49),
        ("--read_percent 50 --random --mode sync --sequential_requests", 1, 49),
        ("--engine aio_basic", 1, 1),
        ("--engine aio_basic --read --different_file_each_iteration", 1, 1),
        ("--engine torch_fastio --fast_io_size 2M", 1, 4),
        ("--engine torch_io --mode sync", 1, 49),
        ("--engine buffered --read", 1, 49),
        ("--engine direct --read_percent 50 --io_parallel 3", 1, 49),
    ];
    if cuda::on_double() {
        cases.extend([
            ("--gpu --multi_process 2", 2, 2),
            ("--gpu --route gds --random", 1, 49),
            ("--gpu --engine direct --read", 1, 49),
        ]);
    }
    for (flags, processes, transfers) in cases {
        let result = daemon
            .command(&format!(
                "bench --folder . --io_size 3076K --block_size 64K --loops 2 --validate --json {flags}"
            ))
            .json();
        assert_eq!(
            (&result["bytes"], &result["transfers"]),
            (&(processes * 2 * 3076 * 1024).into(), &(2 * transfers).into()),
            "{flags}"
        );
        assert_eq!(result["mappings"].as_array().unwrap().len(), processes, "{flags}");
        assert_eq!(
            result["stage_seconds"]["sync"].as_f64() > Some(0.0),
            flags.contains("--mode") || flags.contains("fastio"),
            "{flags}"
        );
        assert!(names_in(&daemon.directory).is_empty(), "{flags}");
    }
}

/// A run that would go on for an hour, once its first file has its full size.
fn endless(daemon: &Daemon, flags: &str) -> Child {
    let mut bench = daemon.command(&format!("bench --folder . --io_size 4M --time_limit 3600 {flags}"));
    let child = bench.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let client = daemon.client();
    eventually("loops have run", || client.stats().unwrap().traffic.iter().any(|it| it.transfers > 8));
    child
}

#[test]
fn a_wrong_byte_fails_a_validated_run() {
    for flags in ["--validate --read", "--validate"] {
        let daemon = Daemon::start();
        let mut bench = endless(&daemon, flags);
        let file =
            fs::File::options().write(true).open(daemon.path(&names_in(&daemon.directory)[0])).unwrap();
        eventually("the run fails", || {
            file.write_all_at(b"spoiled!", 3_000_000).unwrap();
            bench.try_wait().unwrap().is_some()
        });
        let output = bench.wait_with_output().unwrap();
        assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0));
        assert_mentions(&String::from_utf8_lossy(&output.stderr), &["validation failed", "offset 30000"]);
    }
}

#[test]
fn files_are_gone_when_an_interrupted_run_ends() {
    for flags in ["--multi_process 2", "--mode atomic", "--engine aio_basic --different_file_each_iteration"]
    {
        let daemon = Daemon::start();
        let mut bench = endless(&daemon, flags);
        kill_process(Pid::from_child(&bench), Signal::INT).unwrap();
        assert_eq!(bench.wait().unwrap().signal(), Some(libc::SIGINT));
        assert_eq!(names_in(&daemon.directory), [""; 0], "{flags}");
    }
}

#[test]
fn a_process_that_dies_fails_the_run() {
    let daemon = Daemon::start();
    let bench = endless(&daemon, "--multi_process 3 --engine aio_basic --read");
    let processes =
        fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let is_worker = |pid: &i32| {
        fs::read_to_string(format!("/proc/{pid}/status"))
            .is_ok_and(|it| it.contains(&format!("PPid:\t{}\n", bench.id())))
    };
    let workers: Vec<i32> = processes.filter(is_worker).collect();
    assert_eq!(workers.len(), 3);
    kill_process(Pid::from_raw(workers[1]).unwrap(), Signal::KILL).unwrap();
    let output = bench.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_mentions(&String::from_utf8_lossy(&output.stderr), &["ended early", "SIGKILL"]);
    assert!(names_in(&daemon.directory).is_empty());
}

#[test]
fn it_warns_only_when_others_used_the_drive() {
    // Other tests use the disk, and nobody uses this mount.
    let (daemon, memory) = (Daemon::start(), tempfile::tempdir_in("/dev/shm").unwrap());
    let mut bench = daemon.command(
        "bench --io_size 4M --random --block_size 4K --queue_depth 1 --time_limit 0.3 --json --folder",
    );
    bench.arg(memory.path());
    assert_eq!(bench.json()["warnings"], serde_json::json!([]));

    let (client, buffer) = (daemon.client(), Buffer::new(Device::Host, 4 * MIB).unwrap());
    let mut child = bench.args(["--time_limit", "2"]).stdout(Stdio::piped()).spawn().unwrap();
    while child.try_wait().unwrap().is_none() {
        client.run(Transfer::write(memory.path().join("other")).segment(0, &buffer)).unwrap();
    }
    assert_mentions(
        &String::from_utf8_lossy(&child.wait_with_output().unwrap().stdout),
        &["other jobs moved"],
    );
}

#[test]
fn a_read_only_folder_is_measured_with_a_file_that_is_there() {
    let models = scratch();
    std::fs::create_dir(models.path().join("sub")).unwrap();
    std::fs::File::create(models.path().join("holes")).unwrap().set_len(1 << 30).unwrap();
    let (shard, bytes) = (models.path().join("sub/shard"), random(1, 6 * MIB + 5));
    std::fs::write(&shard, &bytes).and_then(|()| std::fs::write(models.path().join("small"), "{}")).unwrap();
    let daemon =
        Daemon::configured(&format!("[folders.models]\npath = {:?}\nread_only = true", models.path()));
    let modified = || shard.metadata().unwrap().modified().unwrap();
    let before = modified();
    for (flags, size) in [
        ("--io_size 4M", 4 * MIB),
        ("--io_size 1G --engine aio_basic --flush_page_cache", 6 * MIB),
        ("--io_size 4M --random --multi_process 2", 8 * MIB),
        ("--io_size 4M --engine buffered --different_file_each_iteration", 4 * MIB),
    ] {
        let output = daemon
            .command(&format!("bench --folder models: --read --validate --loops 1 --json {flags}"))
            .succeeds();
        assert_mentions(&String::from_utf8(output.stderr).unwrap(), &["its file sub/shard is read"]);
        assert_eq!(serde_json::from_slice::<serde_json::Value>(&output.stdout).unwrap()["bytes"], size);
    }
    daemon.command("bench --folder models: --io_size 4M").fails(1, &["read-only", "add --read"]);
    assert_eq!((names_in(models.path()).len(), modified()), (3, before));
    assert_same(&std::fs::read(&shard).unwrap(), &bytes);
    std::fs::remove_file(&shard).unwrap();
    let reserved = std::fs::File::create(models.path().join("reserved")).unwrap();
    rustix::fs::fallocate(reserved, rustix::fs::FallocateFlags::empty(), 0, 8 << 20).unwrap();
    daemon.command("bench --folder models: --io_size 4M --read").fails(1, &["has no file to read"]);
}
