//! The package under systemd. The tests run in the order of their names, and each builds on the last.

use std::{fs, os::unix::fs::MetadataExt, thread, time::Duration};

use gpuferry_client::{Buffer, Device, Options, Transfer, blocking::Client};
use serde_json::{Value, json};

use crate::{CONFIG, as_user, assert_mentions, eventually, sh, try_sh};

const DROP_IN: &str = "/run/systemd/system/gpuferry@.service.d";

fn pid(node: u32) -> String {
    sh(&format!("systemctl show -P MainPID gpuferry@{node}"))
}

fn last_json(output: &str) -> Value {
    serde_json::from_str(output.lines().last().unwrap()).unwrap()
}

/// The bytes that each daemon moves meanwhile.
fn moved_by(work: impl FnOnce()) -> [u64; 2] {
    let count = |node| {
        let client = Client::connect_with(Options::at(format!("/run/gpuferry/node{node}.sock"))).unwrap();
        client.stats().unwrap().traffic.iter().map(|it| it.bytes).sum::<u64>()
    };
    let before = [0, 1].map(count);
    work();
    [0, 1].map(|node| count(node) - before[node])
}

/// Restarts the daemons with these lines in their unit.
fn override_unit(lines: &str) {
    fs::create_dir_all(DROP_IN).unwrap();
    fs::write(format!("{DROP_IN}/test.conf"), format!("[Service]\n{lines}\n")).unwrap();
    sh("systemctl daemon-reload; systemctl restart gpuferry");
}

/// Two doubled GPUs, each at the address of its node's drive.
fn doubled_gpus(libraries: &str) -> String {
    let address =
        |node| sh(&format!("cat $(dirname $(grep -l ^nvme{node} /sys/class/nvme/*/serial))/address"));
    format!("LD_LIBRARY_PATH={libraries} CUDA_DOUBLE_GPUS=2 CUDA_DOUBLE_PCI={},{}", address(0), address(1))
}

#[test]
fn a_the_package_installs_and_a_daemon_comes_up_on_each_node_with_cpus() {
    sh("dpkg -i /opt/first.deb");
    assert_eq!(
        sh("systemctl is-active gpuferry@0 gpuferry@1; systemctl is-enabled gpuferry"),
        "active\nactive\nenabled"
    );
    assert_eq!(
        sh("cd /run/gpuferry; echo *.sock; cat /sys/devices/system/node/online"),
        "node0.sock node1.sock\n0-2"
    );
    assert_mentions(&sh("man gpuferry-serve"), &["--numa-node"]);
    assert_mentions(&sh("cat /usr/share/bash-completion/completions/gpuferry"), &["doctor"]);
    println!("{}", sh("uname -r; systemctl --version | head -1"));
}

#[test]
fn b_the_units_are_clean_and_hardened() {
    assert_eq!(sh("systemd-analyze verify gpuferry{,-huge-pages,@0}.service gpuferry@0.socket"), "");
    println!("{}", sh("systemd-analyze security --threshold=32 gpuferry@0.service").lines().last().unwrap());
    let status = fs::read_to_string(format!("/proc/{}/status", pid(0))).unwrap();
    assert_mentions(&status, &["CapPrm:\t00000000000000c0", "Seccomp:\t2", "NoNewPrivs:\t1"]);
    assert!(!status.contains("Uid:\t0\t"));
}

#[test]
fn c_a_reload_brings_folders_to_a_running_client_and_a_bad_one_changes_nothing() {
    let (client, pids) = (Client::connect().unwrap(), [0, 1].map(pid));
    sh(&format!(
        r#"for n in 0 1; do printf '[folders.nvme%s]\npath = "/mnt/nvme%s"\n' $n $n; done >>{CONFIG}
        systemctl reload gpuferry"#
    ));
    eventually("the client knows the folders", || client.write_from("nvme1:hello", 0, b"hello").is_ok());

    sh(&format!("cp {CONFIG} /run/good; echo 'pth = 1' >>{CONFIG}"));
    assert!(!try_sh("systemctl reload gpuferry").0);
    sh(&format!("cp /run/good {CONFIG}"));
    eventually("the reason is logged", || {
        sh("journalctl -u gpuferry").contains("nearest known key is `path`")
    });
    client.write_from("nvme0:hello", 0, b"hello").unwrap();
    assert_eq!([0, 1].map(pid), pids);
    assert_mentions(&sh("journalctl -u gpuferry@0 -p 6..6 -o cat"), &["\nreloaded"]);
}

#[test]
fn d_host_transfers_go_to_the_drives_daemon_whose_threads_and_pools_are_on_its_node() {
    let (client, buffer) = (Client::connect().unwrap(), Buffer::new(Device::Host, 4 << 20).unwrap());
    for node in [0, 1] {
        let (file, pid) = (format!("/mnt/nvme{node}/placed"), pid(node as u32));
        let mut maps = String::new();
        let moved = moved_by(|| {
            // Misaligned, so that it goes through the pool.
            let done = client.run(Transfer::write(&file).segment(0, buffer.slice(1, 2 << 20))).unwrap();
            maps = fs::read_to_string(format!("/proc/{pid}/numa_maps")).unwrap();
            assert_eq!((done.engine.name(), done.bytes_bounced), ("io_uring", 2 << 20));
        });
        assert_eq!((moved[node], moved[1 - node]), (2 << 20, 0));

        let cpus = sh(&format!("grep -h Cpus_allowed_list /proc/{pid}/task/*/status | sort -u"));
        assert_eq!(cpus, format!("Cpus_allowed_list:\t{node}"));
        assert!(maps.lines().all(|line| line.contains(&format!(" bind:{node}"))), "{maps}");
        let pages =
            |line: &str| line.split_once(&format!(" N{node}="))?.1.split(' ').next()?.parse::<u32>().ok();
        let pool = |line: &&str| !line.contains(" file=") && pages(line) >= Some(512);
        let pools = Vec::from_iter(maps.lines().filter(pool));
        assert!(!pools.is_empty() && pools.iter().all(|line| line.matches(" N").count() == 1), "{maps}");
    }
}

#[test]
fn e_a_user_owns_their_copy_and_is_kept_from_anothers_file() {
    sh("cd /mnt/nvme1; chmod 1777 . ../nvme0; head -c 3000001 /dev/urandom >public; echo secret >private
        chown bob: private; chmod 600 private");
    sh(&as_user("alice", "GPUFERRY_STRICT=1 gpuferry cp --verify nvme1:public /mnt/nvme0/copy"));
    sh("cmp /mnt/nvme1/public /mnt/nvme0/copy");
    let copy = fs::metadata("/mnt/nvme0/copy").unwrap();
    assert_eq!((copy.uid(), copy.gid()), (1001, 1001));
    for file in ["nvme1:private", "/mnt/nvme1/private"] {
        let (succeeded, output) = try_sh(&as_user("alice", &format!("gpuferry read {file}")));
        assert!(!succeeded && output.contains("Permission denied"), "{output}");
    }
    assert_eq!(sh(&as_user("bob", "gpuferry read nvme1:private")), "secret");
    assert_eq!(sh("gpuferry read /mnt/nvme1/private"), "secret");

    let temporaries = || sh("find /mnt/nvme0 -name '.gpuferry-*' -user bob");
    sh(&format!("(sleep 60 | {}) &>/dev/null &", as_user("bob", "gpuferry write nvme0:unfinished")));
    eventually("bob is writing", || !temporaries().is_empty());
    sh("systemctl kill -s KILL gpuferry@0.service");
    eventually("the next daemon sweeps it", || temporaries().is_empty());
}

#[test]
fn f_a_running_client_outlives_a_kill_a_restart_and_an_upgrade() {
    let mut options = Options::default();
    // Emulation is slow.
    options.reconnect = Duration::from_secs(120);
    let (client, buffer) =
        (Client::connect_with(options).unwrap(), Buffer::new(Device::Host, 1 << 20).unwrap());
    for action in [
        "",
        "systemctl kill -s KILL 'gpuferry@*.service'",
        "systemctl restart gpuferry",
        "dpkg -i /opt/second.deb",
    ] {
        let before = [0, 1].map(pid);
        sh(action);
        for node in [0, 1] {
            let (path, bytes) = (
                format!("/mnt/nvme{node}/outlives"),
                Vec::from_iter((0..1 << 20).map(|_| rand::random::<u8>())),
            );
            buffer.copy_from(0, &bytes).unwrap();
            let done = client.run(Transfer::write(&path).segment(0, &buffer)).unwrap();
            assert!(fs::read(path).unwrap() == bytes && done.fallbacks.is_empty(), "{action}: {done:?}");
            assert_eq!(pid(node) == before[node as usize], action.is_empty(), "{action}");
        }
    }
    assert_mentions(&sh(&format!("dpkg -s gpuferry; cat {CONFIG}")), &["-2\n", "folders.nvme1"]);
}

#[test]
fn g_a_socket_starts_its_daemon_and_without_one_the_other_serves() {
    let client = Client::connect().unwrap();
    let write = || client.run(Transfer::write("nvme1:empty")).unwrap();
    sh("systemctl stop gpuferry@1.service");
    assert_eq!((write().reason.as_str(), sh("systemctl is-active gpuferry@1").as_str()), ("", "active"));
    sh("systemctl stop gpuferry@1.socket");
    assert_mentions(&write().reason, &["node0.sock and not the nearest", "node1.sock"]);
    assert_mentions(&sh("gpuferry doctor"), &["no daemon answers on node 1"]);
    sh("systemctl restart gpuferry");
    eventually("it goes back", || write().reason.is_empty());
}

#[test]
fn h_a_mapping_over_an_array_is_on_both_nodes_and_does_not_trip_the_watchdog_when_stuck() {
    sh("mdadm --create /dev/md0 --level 0 --raid-devices 2 /dev/disk/by-id/nvme-*_spare{0,1}
        echo '0 400000 linear /dev/md0 0' | dmsetup create stack
        mkfs.ext4 -q /dev/mapper/stack; mkdir /mnt/stack; mount /dev/mapper/stack /mnt/stack");
    override_unit("WatchdogSec=8");
    let locality = |folder| {
        last_json(&sh(&format!("gpuferry bench --folder {folder} --io_size 1M --loops 1 --json")))["mappings"]
            [0]["locality"]
            .take()
    };
    assert_eq!(locality("/mnt/stack")["drive_nodes"], json!([0, 1]));
    assert_eq!((&locality("nvme1:")["daemon_node"], &locality("nvme1:")["local"]), (&json!(1), &json!(true)));

    let (client, buffer) = (Client::connect().unwrap(), Buffer::new(Device::Host, 32 << 20).unwrap());
    let file = client.open(gpuferry_client::Open::write("/mnt/stack/f", Default::default())).unwrap();
    client.run(Transfer::write(&file).segment(0, &buffer)).unwrap();
    let pids = [0, 1].map(pid);
    sh("dmsetup suspend --nolockfs stack");
    let stuck = client.submit(Transfer::read(&file).segment(0, &buffer));
    thread::sleep(Duration::from_secs(20));
    client.write_from("nvme0:hello", 0, b"hello").unwrap();
    assert!(!stuck.is_done() && [0, 1].map(pid) == pids);
    sh("dmsetup resume stack");
    stuck.wait().unwrap();
    client.close(file).unwrap();

    sh(&format!("kill -STOP {}", pids[1]));
    eventually("systemd replaces it", || !["0", &pids[1]].contains(&&*pid(1)));
    assert_mentions(&sh("journalctl -u gpuferry@1"), &["Watchdog timeout"]);
    override_unit("");
    sh("umount /mnt/stack; dmsetup remove stack; mdadm --stop /dev/md0");
}

/// The double's IPC works only within one user.
#[test]
fn i_gpu_transfers_go_to_the_gpus_daemon() {
    let gpus = doubled_gpus("/opt/double");
    override_unit(&format!("Environment={gpus}"));
    let run = |command: &str| sh(&as_user("gpuferry", &format!("{gpus} gpuferry {command}")));
    for (gpu, route) in [(0, "staged"), (1, "gds")] {
        let moved = moved_by(|| {
            let done =
                last_json(&run(&format!("cp nvme1:public nvme0:gpu --device {gpu} --route {route} --json")));
            assert_eq!(done["route"], route);
        });
        assert_eq!((moved[gpu], moved[1 - gpu]), (2 * 3_000_001, 0));
        sh("cmp /mnt/nvme1/public /mnt/nvme0/gpu; rm /mnt/nvme0/gpu");
    }
    let bench =
        run("bench --gpu --folder_to_device_mapping /mnt/nvme0:0 /mnt/nvme0:1 --io_size 1M --loops 1");
    assert_mentions(
        &bench,
        &["local (nodes: drive 0, GPU 0, daemon 0)", "REMOTE (nodes: drive 0, GPU 1, daemon 1)"],
    );
    let report = run("doctor --verify");
    println!("{report}");
    assert_mentions(
        &report,
        &["nvme1: is on node 1, with GPU 1", "nvme0: GPU 1, gds: 72", "warnings: 0, failures: 0"],
    );
}

#[test]
fn j_nvidias_cufile_in_compatibility_mode_is_not_taken_for_gds() {
    let alone = sh("LD_LIBRARY_PATH=/opt/nvidia gpuferry doctor /mnt/nvme0 --json 2>/dev/null");
    assert_eq!(serde_json::from_str::<Value>(&alone).expect(&alone)["failures"], 0);
    assert_mentions(&alone, &["cuFile 1.20 is not real GDS here", "compatibility mode"]);

    let gpus = doubled_gpus("/opt/nvidia:/opt/double");
    override_unit(&format!("Environment={gpus}"));
    let report = sh(&as_user("gpuferry", &format!("{gpus} gpuferry doctor /mnt/nvme0")));
    println!("{report}");
    assert_mentions(
        &report,
        &[
            "cuFile 1.20 is installed",
            "/mnt/nvme0 GPU 0 is not real GDS",
            "only compatibility mode is possible",
        ],
    );
    override_unit("");
}

#[test]
fn k_purging_leaves_nothing_running_and_the_containers_command_serves_instead() {
    sh(&format!("cp {CONFIG} /run/good; dpkg --purge gpuferry"));
    assert_eq!(
        sh(
            "ls /run/gpuferry; cat /proc/[0-9]*/comm 2>/dev/null | grep -x gpuferry || true; ls -d /{etc,var/lib}/gpuferry 2>/dev/null || true"
        ),
        ""
    );

    sh("dpkg -x /opt/second.deb /tmp/image; cp -r /tmp/image/usr/lib/gpuferry /usr/lib
        export PATH=/tmp/image/usr/bin:$PATH
        setpriv --bounding-set -all,+setuid,+setgid,+sys_nice,+ipc_lock /opt/serve-all --config /run/good 2>/dev/null &
        until [[ -S /run/gpuferry/node0.sock && -S /run/gpuferry/node1.sock ]]; do kill -0 $!; sleep 0.2; done
        gpuferry status --inflight
        setpriv --reuid alice --regid alice --clear-groups gpuferry cp nvme1:public nvme0:again
        kill $!; wait $!; [[ ! -S /run/gpuferry/node1.sock ]]; rm -r /run/gpuferry");

    sh(&format!("dpkg -i /opt/second.deb; cp /run/good {CONFIG}; systemctl is-active gpuferry@0 gpuferry@1"));
}
