//! Daemons that start, reload, stop and die while a mount is stuck.

use std::{
    fs, io::ErrorKind, net::TcpListener, os::unix::net::UnixDatagram, process::Command, thread,
    time::Duration,
};

use gpuferry_client::{
    Buffer, Device, Engine, Open, Options, Pending, Transfer, WriteMode, blocking::Client,
};
use gpuferry_os::socket::{self, SocketType};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::{daemon::Daemon, fuse::Fuse, *};

/// Fails the test instead of hanging it, so that the mount is thawed.
#[track_caller]
fn finish(pending: Pending) {
    eventually("the transfer ends", || pending.is_done());
    pending.wait().unwrap();
}

#[track_caller]
fn reads(client: &Client, file: &str, expected: &[u8]) {
    let buffer = Buffer::new(Device::Host, expected.len()).unwrap();
    finish(client.submit(Transfer::read(file).segment(0, &buffer)));
    assert_same(&contents(&buffer), expected);
}

fn wait_for_storage(daemon: &Daemon) {
    let listed = || daemon.command("status --inflight --json").json().to_string();
    eventually("the read is in the mount", || listed().contains("storage"));
    thread::sleep(STRAGGLER_TIME);
}

/// A daemon gets `signal` with a read stuck in a mount, and another takes its place.
fn replace_a_daemon(engine: Engine, signal: Signal) {
    let Some(fuse) = Fuse::mount() else { return };
    let (bytes, config) = (random(1, 4 * MIB), tempfile::NamedTempFile::new().unwrap());
    fs::write(fuse.backing.path().join("f"), &bytes).unwrap();
    fs::write(&config, "drain_seconds = 0").unwrap();
    let metrics = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let settings = |serve: &mut Command| {
        fuse.add_to(serve.arg("--config").arg(config.path()), engine);
        // A daemon that is draining still serves its metrics.
        serve.args((signal == Signal::KILL).then(|| format!("--metrics={metrics}")));
    };
    let mut daemon = Daemon::with(settings);
    let (client, bystander, near) = (daemon.client(), daemon.client(), daemon.put("f", &bytes));
    let (far, buffer) =
        (client.open(Open::read("far:f")).unwrap(), Buffer::new(Device::Host, 4 * MIB).unwrap());
    reads(&bystander, &near, &bytes);

    let stall = fuse.freeze();
    let stuck = client.submit(Transfer::read(&far).segment(0, &buffer));
    wait_for_storage(&daemon);
    // These reads open a ring, which is still open when the daemon gets the signal.
    let (small, page) =
        (bystander.open(Open::read(&near)).unwrap(), Buffer::new(Device::Host, 4096).unwrap());
    (0..50).for_each(|_| drop(bystander.run(Transfer::read(&small).segment(0, &page)).unwrap()));
    daemon.signal(signal);
    let connect = || socket::connect(&daemon.socket, SocketType::STREAM);
    eventually("the socket is free", || connect().is_err_and(|error| error.kind() != ErrorKind::WouldBlock));
    let mut old = daemon.replace(settings);
    for client in [&daemon.client(), &client] {
        reads(client, &near, &bytes);
    }
    let closing = thread::spawn(move || bystander.close(small).unwrap());
    eventually("a client with nothing stuck can close", || closing.is_finished());
    assert!(!stuck.is_done(), "a read ended while the kernel could still write its memory");
    assert!(old.try_wait().unwrap().is_none(), "the old daemon did not linger, so this proves nothing");
    daemon.command("serve").fails(1, &["already running"]);

    let status = daemon.command("status --json").json().to_string();
    assert_mentions(&status, &["folder far is unavailable", "check its mount"]);
    let doctor = daemon.command("doctor").output().unwrap();
    assert_mentions(
        &String::from_utf8_lossy(&doctor.stdout),
        &["far is unavailable", "data: can be written"],
    );
    let waiting = client.submit(Transfer::read("far:f").segment(0, &buffer));
    let cancelled = client.submit(Transfer::read("far:f").segment(0, &Buffer::from(vec![0; 16 * MIB])));
    thread::sleep(STRAGGLER_TIME);
    cancelled.cancel();
    assert_fails(cancelled.wait(), libc::ECANCELED, &[]);
    assert!(!waiting.is_done());

    drop(stall);
    finish(stuck);
    finish(waiting);
    assert_same(&contents(&buffer), &bytes);
    old.wait().unwrap();
    reads(&daemon.client(), "far:f", &bytes);
}

#[test]
fn a_killed_daemon_with_io_uring_stuck_is_replaced() {
    replace_a_daemon(Engine::IoUring, Signal::KILL);
}

#[test]
fn a_killed_daemon_with_a_thread_stuck_is_replaced() {
    replace_a_daemon(Engine::Threads, Signal::KILL);
}

#[test]
fn a_stopped_daemon_that_cannot_exit_is_replaced() {
    replace_a_daemon(Engine::Threads, Signal::TERM);
}

#[test]
fn an_atomic_handle_waits_for_its_folder_to_answer_the_next_daemon() {
    let Some(fuse) = Fuse::mount() else { return };
    let mut daemon = fuse.serve(Engine::Threads);
    let client = daemon.client();
    let atomic = client.open(Open::write("far:new", WriteMode::Atomic)).unwrap();
    client.run(Transfer::write(&atomic).segment(0, &Buffer::from(b"new".to_vec()))).unwrap();
    daemon.stop(Signal::KILL);
    let stall = fuse.freeze();
    daemon.restart_with(|serve| fuse.add_to(serve, Engine::Threads));
    assert!(daemon.client().as_async().daemon().folders.iter().any(|it| it.unavailable.is_some()));
    let committing = thread::spawn(move || client.commit(atomic));
    thread::sleep(STRAGGLER_TIME);
    drop(stall);
    committing.join().unwrap().unwrap();
    assert_eq!(fs::read(fuse.backing.path().join("new")).unwrap(), b"new");
}

#[test]
fn a_daemon_that_is_only_suspended_keeps_its_socket() {
    let daemon = Daemon::start();
    daemon.signal(Signal::STOP);
    let second = daemon.command("serve").output().unwrap();
    daemon.signal(Signal::CONT);
    assert_mentions(&String::from_utf8_lossy(&second.stderr), &["already running"]);
}

#[test]
fn a_killed_private_daemon_that_cannot_exit_is_replaced() {
    require!(no_system_daemon(), "a daemon is running under /run/gpuferry");
    let Some(fuse) = Fuse::mount() else { return };
    let (near, bytes, mut options) = (scratch(), random(1, MIB), Options::default());
    [&near, &fuse.backing].iter().for_each(|it| fs::write(it.path().join("f"), &bytes).unwrap());
    (options.socket, options.strict, options.daemon_command) = (None, false, vec![program().into()]);
    let (client, buffer) = (Client::connect_with(options).unwrap(), Buffer::new(Device::Host, MIB).unwrap());
    let far = client.open(Open::read(fuse.point.path().join("f"))).unwrap();
    // The client closes its own descriptors of the file, which must not be what gets stuck.
    client.run(Transfer::read(&far).segment(0, buffer.slice(0, 4096))).unwrap();

    let stall = fuse.freeze();
    let stuck = client.submit(Transfer::read(&far).segment(0, &buffer));
    thread::sleep(STRAGGLER_TIME);
    let first = client.as_async().daemon().pid;
    kill_process(Pid::from_raw(first as i32).unwrap(), Signal::KILL).unwrap();
    thread::sleep(STRAGGLER_TIME);
    reads(&client, near.path().join("f").to_str().unwrap(), &bytes);
    assert!(client.as_async().daemon().pid != first && !stuck.is_done());
    drop(stall);
    finish(stuck);
    assert_same(&contents(&buffer), &bytes);
}

#[test]
fn stuck_folders_and_profiles_hold_up_no_start_or_reload() {
    let Some(fuse) = Fuse::mount() else { return };
    let (config, near, run) =
        (tempfile::NamedTempFile::new().unwrap(), scratch(), tempfile::tempdir_in("/tmp").unwrap());
    let on_fuse = |name: &str| fuse.point.path().join(name);
    fs::create_dir(fuse.backing.path().join("sub")).unwrap();
    [near.path(), &fuse.backing.path().join("sub")]
        .iter()
        .for_each(|it| fs::write(it.join("f"), b"bytes").unwrap());
    let mut settings =
        format!("profile_directory = {:?}\nfolders.far.path = {:?}\n", on_fuse("profiles"), on_fuse("sub"));
    fs::write(&config, &settings).unwrap();
    let notifications = UnixDatagram::bind(run.path().join("notify")).unwrap();
    notifications.set_read_timeout(Some(Duration::from_secs(60))).unwrap();

    let stall = fuse.freeze();
    let daemon = Daemon::with(|serve| {
        serve.arg("--config").arg(config.path()).env("NOTIFY_SOCKET", run.path().join("notify"));
    });
    let mut message = [0; 64];
    assert!(notifications.recv(&mut message).is_ok() && message.starts_with(b"READY=1"));
    assert_mentions(&daemon.log(), &["has not answered", "check its mount", "set profile_directory"]);
    let client = daemon.client();
    reads(&client, &daemon.put("f", b"local"), b"local");

    settings +=
        &format!("folders.near.path = {:?}\nfolders.typo.path = {:?}\n", near.path(), on_fuse("typo"));
    fs::write(&config, &settings).unwrap();
    daemon.signal(Signal::HUP);
    command().args(["serve", "--check", "--config"]).arg(config.path()).succeeds();
    eventually("the client knows", || client.as_async().daemon().folders.len() == 4);
    reads(&client, "near:f", b"bytes");
    daemon.command("status").succeeds();
    let opening = thread::spawn({
        let client = client.clone();
        move || client.open(Open::read("far:f")).map(drop)
    });
    thread::sleep(STRAGGLER_TIME);
    assert!(!opening.is_finished());

    drop(stall);
    opening.join().unwrap().unwrap();
    assert_fails(client.read_into("typo:f", 0, &mut [0; 5]), libc::ENOENT, &["cannot serve folder typo"]);

    // A folder that is served already stays so, with the files that are open in it.
    settings = settings.replace("folders.typo", "#").replace("folders.near", "#");
    fs::write(&config, &settings).unwrap();
    let stall = fuse.freeze();
    daemon.signal(Signal::HUP);
    eventually("the client knows", || client.as_async().daemon().folders.len() == 2);
    assert!(client.as_async().daemon().folders.iter().all(|folder| folder.unavailable.is_none()));
    drop(stall);
    reads(&client, "far:f", b"bytes");
}
