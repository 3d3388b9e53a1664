//! Starting, stopping and losing the daemon.

use std::{fs, process::Command, thread, time::Duration};

use gpuferry_client::{Buffer, Device, Engine, Transfer};
use rustix::process::Signal;

use crate::support::{
    daemon::Daemon,
    rig::{Memory, Rig},
    seccomp::deny,
    *,
};

#[test]
fn where_io_uring_is_blocked_threads_run_and_say_so() {
    let block = |command: &mut Command| deny(command, libc::SYS_io_uring_setup, libc::EPERM);
    let (daemon, bytes) = (Daemon::with(block), random(1, 3 * MIB));
    daemon.put("a", &bytes);
    let done = daemon.command("cp a b --json").json();
    assert_eq!(done["engine"], "threads");
    assert_same(&daemon.get("b"), &bytes);
    for text in [done["reason"].as_str().unwrap(), &daemon.log()] {
        assert_mentions(text, &["threads engine", "io_uring is not available", "not permitted"]);
    }
    let mut insisting = command();
    block(insisting.args(["serve", "--socket=@unused", "--engine=io_uring"]));
    insisting.fails(1, &["io_uring is not available", "--engine threads"]);
}

#[test]
fn a_live_socket_is_refused_and_a_stale_one_replaced() {
    let mut daemon = Daemon::start();
    daemon.command("serve").fails(1, &["already running"]);
    daemon.command("status").succeeds();
    daemon.stop(Signal::KILL);
    daemon.command("status").fails(1, &["no daemon answers", "gpuferry serve"]);
    assert!(daemon.socket.exists());
    daemon.restart();
    daemon.command("status").succeeds();

    daemon.put("precious", b"data");
    daemon.command("serve --socket precious").fails(1, &["not a socket"]);
    assert_eq!(daemon.get("precious"), b"data");
}

#[test]
fn sigterm_finishes_what_is_in_flight_and_removes_the_sockets() {
    let mut daemon = Daemon::start();
    let (client, _idle, buffer) =
        (daemon.impatient_client(), daemon.client(), Buffer::new(Device::Host, MIB).unwrap());
    let rounds = std::iter::repeat_n((0, (&buffer).into()), 40);
    let pending = client.submit(
        Transfer::read(daemon.put("f", &random(1, MIB))).segments(rounds).block_size(4096).queue_depth(1),
    );
    eventually("the read makes progress", || pending.progress() > 0);
    assert!(daemon.stop(Signal::TERM).success());
    assert_eq!(pending.wait().unwrap().bytes, 40 << 20);
    assert!(!names_in(daemon.socket.parent().unwrap()).iter().any(|name| name.contains("sock")));
    assert_fails(client.run(Transfer::read("data:f")), libc::ECONNRESET, &["stopping"]);
}

#[test]
fn nothing_lands_after_a_killed_daemons_transfer_has_failed() {
    for (round, engine) in
        [Engine::IoUring, Engine::IoUring, Engine::IoUring, Engine::Threads].repeat(3).into_iter().enumerate()
    {
        let Some(rig) = Rig::new(Memory::Shared, engine, |_| {}) else { return };
        let (file, buffer) = (rig.daemon.put("f", &vec![1; 64 * MIB]), rig.buffer(&vec![0; 64 * MIB]));
        let pending = rig.daemon.impatient_client().submit(
            rig.read(file).segments(std::iter::repeat_n((0, (&buffer).into()), 1000)).queue_depth(64),
        );
        eventually("the read makes progress", || pending.progress() > 0);
        thread::sleep(Duration::from_millis(round as u64));
        rig.daemon.signal(Signal::KILL);
        assert_fails(pending.wait(), libc::ECONNRESET, &["daemon"]);
        let mut bytes = buffer.bytes_mut().unwrap();
        bytes.iter_mut().step_by(64 << 10).for_each(|byte| *byte = 0xee);
        thread::sleep(Duration::from_millis(100));
        assert!(bytes.iter().step_by(64 << 10).all(|&byte| byte == 0xee), "a read landed after its failure");
    }
}

#[test]
fn a_numa_node_binds_every_thread_and_the_pools() {
    let Ok(cpus) = fs::read_to_string("/sys/devices/system/node/node0/cpulist") else {
        return skip("the kernel has no NUMA");
    };
    let daemon = Daemon::with(|serve| _ = serve.arg("--numa-node=0"));
    daemon.client().read_into(daemon.put("f", b"abc"), 1, &mut [0; 1]).unwrap();
    assert_eq!(daemon.command("status --json").json()["numa_node"], 0);
    let last_cpu = |list: &str| list.trim().rsplit([',', '-']).next().unwrap().parse::<u32>().unwrap();
    for thread in names_in(format!("/proc/{}/task", daemon.child.id()).as_ref()) {
        let Ok(maps) = fs::read_to_string(format!("/proc/{thread}/numa_maps")) else { continue };
        assert!(maps.lines().all(|line| line.contains(" bind:0")), "{maps}");
        assert!(last_cpu(&process_status(thread.parse().unwrap(), "Cpus_allowed_list")) <= last_cpu(&cpus));
    }
    command()
        .args(["serve", "--socket=@unused", "--numa-node=999"])
        .fails(1, &["NUMA node 999", "no such node"]);
}

#[test]
fn a_configuration_file_serves_folders_and_flags_override_it() {
    let directory = scratch();
    fs::create_dir(directory.path().join("models")).unwrap();
    let config = directory.path().join("c.toml");
    let text = "engine = 'threads'\nsocket = 'unused'\n[folders.models]\npath = 'models'\ndevice = 'host'\n[folders.data]\npath = '/missing'";
    fs::write(&config, text).unwrap();
    let daemon = Daemon::with(|serve| _ = serve.arg("--config").arg(&config));
    let status = daemon.command("status --json").json();
    assert_eq!(status["engine"], "threads");
    assert_eq!(status["folders"][0]["path"], daemon.directory.to_str().unwrap());
    assert_eq!(
        (&status["folders"][1]["name"], &status["folders"][1]["device"]),
        (&"models".into(), &"host".into())
    );

    let serve = |flags: &[&str]| {
        let mut serve = command();
        serve.args(["serve", "--socket=@unused"]).args(flags);
        serve
    };
    serve(&["--config", config.to_str().unwrap()]).fails(1, &["folder data", "/missing"]);
    serve(&["--config=/missing.toml"]).fails(2, &["/missing.toml"]);
    serve(&["--folder=a=/", "--folder=a=/tmp"]).fails(2, &["two folders are named a"]);
    serve(&["--folder=/tmp"]).fails(2, &["NAME=DIR"]);
}

#[test]
fn a_client_outside_the_daemons_pid_namespace_is_served() {
    require!(is_root(), "it needs to mount a /proc");
    let daemon = Daemon::start();
    let socket = daemon.socket.with_file_name("inner.sock");
    let mut inner = Command::new("unshare");
    inner
        .args(["--pid", "--mount-proc", "--kill-child"])
        .arg(program())
        .arg("serve")
        .arg("--socket")
        .arg(&socket);
    let mut inner = inner.stderr(std::process::Stdio::null()).spawn().unwrap();
    eventually("it listens", || std::os::unix::net::UnixStream::connect(&socket).is_ok());
    daemon.put("f", b"abc");
    let read = daemon.command("read f").env("GPUFERRY_SOCKET", &socket).output().unwrap();
    inner.kill().unwrap();
    inner.wait().unwrap();
    assert_eq!(read.stdout, b"abc", "{read:?}");
}
