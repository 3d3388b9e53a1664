//! `tune`, and the profiles that it saves.

use std::{fs, process::Command};

use gpuferry_client::{Buffer, Device, Route, Transfer};
use rustix::process::Signal;
use serde_json::json;

use crate::support::{
    daemon::{Daemon, can_mount},
    *,
};

fn tune(daemon: &Daemon, sweep: &str, flags: &str) -> Command {
    let config = daemon.socket.with_file_name("sweep.json");
    fs::write(&config, sweep).unwrap();
    let mut tune = daemon.command(&format!("tune --nvme_dir data: --io_size 2M {flags}"));
    tune.arg("--sweep_config").arg(config).arg("--log_dir").arg(daemon.socket.with_file_name("logs"));
    tune
}

#[test]
fn a_sweep_picks_the_fast_setting_and_writes_ds_nvme_tunes_logs() {
    let daemon = Daemon::start();
    // 512 I/Os one after the other, against two.
    let sweep =
        r#"{"block_size": ["4K", "1m"], "queue_depth": 1, "overlap_events": [false], "io-parallel": [1]}"#;
    let text = String::from_utf8(tune(&daemon, sweep, "--verbose").succeeds().stdout).unwrap();
    assert_mentions(
        &text,
        &["Running DeepNVMe performance tuning on ['data:']", "\nBest performance (GB/sec): read = "],
    );
    let block: serde_json::Value = serde_json::from_str(&text[text.find('{').unwrap()..]).unwrap();
    let aio = json!({"single_submit": false, "overlap_events": false, "intra_op_parallelism": 1, "queue_depth": 1, "block_size": MIB});
    assert_eq!(block, json!({"aio": aio}));

    let logs = daemon.socket.with_file_name("logs");
    for side in ["read", "write"] {
        let names = ["1M", "4K"].map(|size| format!("{side}_block_sequential_ftd1_d1_bs{size}_p1.txt"));
        assert_eq!(names_in(&logs.join(format!("_aio_bench_{side}_logs"))), names);
    }
    assert_eq!(daemon.command("tune --json --from_logs").arg(logs).json()["aio"], aio);
    assert!(names_in(&daemon.directory).is_empty());
}

#[test]
fn one_direction_can_be_left_out_and_other_flags_can_be_swept() {
    for (flag, kept, left_out) in [("--no_write", "read", "write"), ("--no-read", "write", "read")] {
        let daemon = Daemon::start();
        let result = tune(&daemon, r#"{"io_size": ["64K", "1M"]}"#, &format!("{flag} --json")).json();
        assert_eq!(result["best"][format!("{kept}_bytes_per_second")]["samples"], 16);
        assert!(result["best"][format!("{left_out}_bytes_per_second")].is_null());
        let logs = daemon.socket.with_file_name("logs");
        assert_eq!(names_in(&logs), [format!("_aio_bench_{kept}_logs")]);
        assert_eq!(
            daemon.command("tune --json --from_logs").arg(logs).json()["ranking"].as_array().unwrap().len(),
            2
        );
    }
}

#[test]
fn every_mistake_in_a_sweep_is_named_at_once() {
    let daemon = Daemon::start();
    let sweep = r#"{"blok_size": ["1M"], "queue_depth": [8, "deep"], "single_submit": ["maybe"], "io_parallel": [], "read": [true], "queue-depth": [1]}"#;
    let parts = [
        "nearest known key is 'block_size'",
        "'deep'",
        "true or false",
        "empty",
        "use --no_write",
        "given twice",
        "--loops '0'",
    ];
    tune(&daemon, sweep, "--loops 0").fails(2, &parts);
    tune(&daemon, "{\n\"block_size\": [1M]}", "--json").fails(2, &["sweep.json", "line 2"]);
    daemon.command("tune --no_read --no_write").fails(2, &["--nvme_dir is required", "nothing to measure"]);
}

#[test]
fn a_read_only_folder_and_a_full_one_fail_and_leave_nothing() {
    require!(can_mount(), "it needs to mount a filesystem");
    for (options, cause) in [("ro", "Read-only file system"), ("size=1m", "No space left")] {
        let daemon = Daemon::on_mount(Some(&format!(r#"mount -t tmpfs -o {options} none "$0""#)), |_| {});
        tune(&daemon, "{}", "--json --apply").fails(1, &[cause, "data:"]);
        assert!(names_in(&daemon.directory).is_empty());
        assert!(["logs", "profiles"].iter().all(|name| !daemon.socket.with_file_name(name).exists()));
    }
}

#[test]
fn logs_are_ranked_by_their_sum_and_the_unreadable_are_named() {
    let (daemon, logs) = (Daemon::start(), scratch());
    let put = |side: &str, name: &str, text: &[u8]| {
        let folder = logs.path().join(format!("_aio_bench_{side}_logs"));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(format!("{side}_{name}.txt")), text).unwrap();
    };
    let utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    put("read", "block_overlap_ftd1_d8_bs1M_p1", b"Task Read Speed = 99 GB/sec\nE2E Read Speed = 5 GB/sec\n");
    put("write", "block_overlap_ftd1_d8_bs1M_p1", b"E2E Write Speed = 1 GB/sec\n");
    put(
        "read",
        "single_overlap_ftd1_d1_bs128K_p2",
        &utf16("\u{feff}args = Namespace(queue_depth=32, a=1)\r\nE2E Read Speed = 4.0 GB/sec\r\n"),
    );
    put(
        "write",
        "single_overlap_ftd1_d1_bs128K_p2",
        b"args = Namespace(queue_depth=32, a=1)\nE2E Write Speed = 3e0 GB/sec",
    );
    put("read", "block_overlap_ftd1_d64_bs1M_p1", b"E2E Read Speed = 50 GB/sec\n");
    put("write", "block_overlap_ftd1_d64_bs1M_p1", b"E2E Write Speed = 2,5 GB/sec\n");
    put("read", "block_overlap_ftd1_d128_bs1M_p1", b"Traceback (most recent call last):\n");
    put("read", "notes\x1b[2J", b"");

    let output = daemon.command("tune --from_logs").arg(logs.path()).succeeds();
    let parts = [
        "read =  4.00, write =  3.00",
        "\"queue_depth\": 32",
        "\"single_submit\": true",
        "\"block_size\": 131072",
    ];
    assert_mentions(&String::from_utf8(output.stdout).unwrap(), &parts);
    let parts = [
        "d64_bs1M_p1.txt: line 1",
        "d128_bs1M_p1.txt: it has no",
        r"notes\u{1b}[2J",
        "--queue_depth 64 --io_parallel 1 is not ranked",
    ];
    assert_mentions(&String::from_utf8(output.stderr).unwrap(), &parts);
    assert_eq!(
        daemon.command("tune --no_write --json --from_logs").arg(logs.path()).json()["aio"]["queue_depth"],
        64
    );
    daemon.command("tune --from_logs .").fails(1, &["no usable log"]);
}

#[test]
fn an_applied_profile_is_used_at_once_and_after_a_restart() {
    let mut daemon = Daemon::start();
    let client = daemon.client();
    let result =
        tune(&daemon, r#"{"block_size": ["4K"], "queue_depth": [1]}"#, "--no_write --apply --json").json();
    assert_mentions(
        &fs::read_to_string(result["applied"][0]["path"].as_str().unwrap()).unwrap(),
        &["version = 1", "[host]"],
    );

    let (file, buffer) = (daemon.put("f", &random(1, MIB)), Buffer::new(Device::Host, MIB).unwrap());
    let reads_of_one_transfer = |client: &gpuferry_client::blocking::Client, transfer: Transfer| {
        let calls = || client.stats().unwrap().drives[0].chunks;
        let before = calls();
        client.run(transfer).unwrap();
        calls() - before
    };
    let read = || Transfer::read(&file).segment(0, &buffer);
    assert_eq!(reads_of_one_transfer(&client, read()), 256);
    assert_eq!(reads_of_one_transfer(&client, read().block_size(256 << 10)), 4);

    daemon.stop(Signal::TERM);
    daemon.restart();
    assert_eq!(reads_of_one_transfer(&client, read()), 256);
    let status = String::from_utf8(daemon.command("status").succeeds().stdout).unwrap();
    assert_mentions(&status, &["profile", "host memory: --block_size 4K --queue_depth 1"]);
    let mut private = command();
    private.args(["status", "--json"]).env("STATE_DIRECTORY", daemon.socket.parent().unwrap());
    assert!(!no_system_daemon() || private.json()["profiles"][0]["settings"]["block_size"] == 4096);
    tune(&daemon, r#"{"engine": ["direct"]}"#, "--apply").fails(2, &["leave out --apply"]);
    fs::remove_file(result["applied"][0]["path"].as_str().unwrap()).unwrap();
    assert_eq!(daemon.command("status --json").json()["profiles"], json!([]));
    assert_eq!(reads_of_one_transfer(&client, read()), 1);
}

#[test]
fn with_a_gpu_the_routes_are_compared_and_auto_follows() {
    require!(cuda::on_double(), cuda::NOT_DOUBLE);
    let daemon = Daemon::with(|serve| _ = serve.env("CUDA_DOUBLE_CUFILE_US", "100000"));
    let (client, buffer) = (daemon.client(), Buffer::new(Device::Gpu(0), 2 * MIB).unwrap());
    let read = Transfer::read(daemon.put("f", &random(1, 2 * MIB)))
        .segment(0, &buffer)
        .copy(gpuferry_client::Copier::Daemon);
    assert_eq!(client.run(read.clone()).unwrap().route, Route::Gds);
    let result = tune(&daemon, "{}", "--gpu --no_write --apply --json").json();
    assert_eq!((&result["aio"]["use_gds"], result["routes"].as_object().unwrap().len()), (&false.into(), 2));
    let done = client.run(read.clone()).unwrap();
    assert!(done.route == Route::Staged && done.reason.contains("profile"), "{done:?}");
    assert_eq!(client.run(read.route(Route::Gds)).unwrap().route, Route::Gds);

    let daemon = Daemon::with(|serve| _ = serve.env("CUDA_DOUBLE_GDS", "compat"));
    let result = tune(&daemon, "{}", "--gpu --no_write --json").json();
    assert_mentions(&result["warnings"].to_string(), &["not compared"]);
    tune(&daemon, "{}", "--gpu --gds --json").fails(1, &["gds route cannot"]);
}
