//! Clients and daemons that die.

use std::{fs, thread, time::Duration};

use gpuferry_client::{Buffer, Device, Open, Options, Pending, Transfer, WriteMode, blocking::Client};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::{
    child::{Helper, as_child, say_ready},
    daemon::Daemon,
    rig::Rig,
    *,
};

on_every_route!(pending_transfers_go_on_after_a_restart);

#[test]
fn a_killed_clients_memory_is_let_go_and_others_go_on() {
    if let Some((client, device)) = as_child() {
        let buffer =
            Buffer::new(device.parse().unwrap(), if device == "host" { 1 << 30 } else { 64 << 20 }).unwrap();
        let everywhere = (0..100_000).map(|index| (0, buffer.slice(index * 8 * MIB % buffer.len(), 8 * MIB)));
        let pending = client.submit(Transfer::read("data:f").segments(everywhere));
        eventually("the read makes progress", || pending.progress() > 0);
        say_ready();
        return drop(pending.wait());
    }
    let (daemon, bytes) = (Daemon::start(), random(1, 8 * MIB));
    let (other, file) = (daemon.client(), daemon.put("f", &bytes));
    let holds =
        |name| fs::read_to_string(format!("/proc/{}/maps", daemon.child.id())).unwrap().contains(name);
    for (device, mapping) in [("host", "memfd:gpuferry"), ("0", "memfd:cuda-double")]
        .into_iter()
        .take(if cuda::on_double() { 2 } else { 1 })
    {
        let mut victim = Helper::start(&daemon, device);
        victim.wait_until_ready();
        assert!(holds(mapping));
        drop(victim);
        eventually("its memory is let go", || {
            !holds(mapping) && other.stats().unwrap().transfers_in_flight == 0
        });
    }
    let mut read = vec![0; bytes.len()];
    other.read_into(file, 0, &mut read).unwrap();
    assert_same(&read, &bytes);
}

/// Has the daemon die with transfers pending that it cannot have finished.
fn kill_under<T>(daemon: &Daemon, submit: impl FnOnce() -> T) -> T {
    daemon.signal(Signal::STOP);
    let pending = submit();
    thread::sleep(Duration::from_millis(50));
    daemon.signal(Signal::KILL);
    pending
}

fn pending_transfers_go_on_after_a_restart(rig: &Rig) {
    let mut daemon = Daemon::start();
    let (client, bytes) = (daemon.client(), random(1, 32 * MIB));
    let (source, destination) = (rig.buffer(&bytes), rig.buffer(&vec![0; bytes.len()]));
    let (input, output) =
        (daemon.put("in", &bytes), client.open(Open::write("data:out", WriteMode::Sync)).unwrap());
    client.run(rig.read(&input).segment(0, destination.slice(0, 1))).unwrap();
    let pending: Vec<Pending> = kill_under(&daemon, || {
        let part = |index: usize| {
            let (at, len) = (index * 2 * MIB, 2 * MIB);
            [
                rig.read(&input).segment(at as u64, destination.slice(at, len)),
                rig.write(&output).segment(at as u64, source.slice(at, len)),
            ]
        };
        let whole = rig.write("data:whole").segment(0, &source).mode(WriteMode::Atomic);
        (0..16).flat_map(part).chain([whole]).map(|transfer| client.submit(transfer)).collect()
    });
    daemon.restart();
    pending.into_iter().for_each(|pending| drop(pending.wait().unwrap()));
    client.commit(output).unwrap();
    [contents(&destination), daemon.get("out"), daemon.get("whole")]
        .iter()
        .for_each(|actual| assert_same(actual, &bytes));
}

#[test]
fn what_cannot_be_repeated_fails_clearly() {
    let mut daemon = Daemon::start();
    let (client, buffer) = (daemon.client(), Buffer::new(Device::Host, 1).unwrap());
    let atomic = client.open(Open::write(daemon.put("kept", b"old"), WriteMode::Atomic)).unwrap();
    fs::remove_file(daemon.path(&names_in(&daemon.directory)[0])).unwrap();
    let replaced = client.open(Open::read(daemon.put("replaced", b"old"))).unwrap();
    daemon.stop(Signal::KILL);
    fs::remove_file(daemon.path("replaced")).unwrap();
    thread::sleep(Duration::from_millis(20));
    daemon.put("replaced", b"new");
    daemon.restart();
    assert_fails(
        client.run(Transfer::read(&replaced).segment(0, &buffer)),
        libc::ESTALE,
        &["restarted", "another file"],
    );
    assert_fails(client.commit(atomic), libc::ESTALE, &["restarted", "write it again"]);
    assert_eq!(daemon.get("kept"), b"old");
}

#[test]
fn a_write_whose_buffer_was_given_back_is_never_sent_again() {
    // Its fsync kills it, after the write has taken its bytes.
    let mut daemon = Daemon::with(|serve| {
        seccomp::filter(serve, libc::SYS_fsync, seccompiler::SeccompAction::KillProcess)
    });
    let (client, buffer) = (daemon.client(), Buffer::from(b"new".to_vec()));
    let pending =
        client.submit(Transfer::write(daemon.put("f", b"old")).segment(0, &buffer).mode(WriteMode::Atomic));
    thread::scope(|scope| {
        scope.spawn(|| daemon.restart());
        pending.wait_reusable();
        buffer.copy_from(0, b"bad").unwrap();
    });
    // The client may have seen the loss first, and then it kept the buffer until it had written it again.
    match pending.wait() {
        Ok(_) => assert_eq!(daemon.get("f"), b"new"),
        failed => assert_eq!(
            (assert_fails(failed, libc::ECONNRESET, &["given back"]).bytes_done(), daemon.get("f")),
            (0, b"old".into())
        ),
    }
}

#[test]
fn past_the_deadline_transfers_fail_and_a_late_daemon_is_still_found() {
    let mut daemon = Daemon::start();
    let mut options = daemon.options();
    options.reconnect = Duration::from_millis(300);
    let (client, file) = (Client::connect_with(options).unwrap(), daemon.put("f", b"x"));
    let patient = daemon.client();
    let (pending, cancelled) = kill_under(&daemon, || {
        (
            Vec::from_iter((0..32).map(|_| client.submit(Transfer::read(&file)))),
            patient.submit(Transfer::read(&file)),
        )
    });
    pending.into_iter().for_each(|pending| {
        drop(assert_fails(pending.wait(), libc::ECONNRESET, &["lost the daemon", "not back within 300ms"]))
    });
    cancelled.cancel();
    assert_fails(cancelled.wait(), libc::ECANCELED, &[]);
    daemon.restart();
    client.run(Transfer::read(&file)).unwrap();
}

#[test]
fn sigterm_cuts_a_long_transfer_short_and_the_next_daemon_does_it() {
    let mut daemon = Daemon::configured("drain_seconds = 0");
    let (client, buffer) = (daemon.client(), Buffer::new(Device::Host, MIB).unwrap());
    let rounds = std::iter::repeat_n((0, (&buffer).into()), 300);
    let pending = client.submit(
        Transfer::read(daemon.put("f", &random(1, MIB))).segments(rounds).block_size(4096).queue_depth(4),
    );
    eventually("the read makes progress", || pending.progress() > 0);
    assert!(daemon.stop(Signal::TERM).success() && !pending.is_done());
    daemon.restart();
    assert_eq!(pending.wait().unwrap().bytes, 300 << 20);
}

#[test]
fn a_killed_private_daemon_is_started_again() {
    require!(no_system_daemon(), "a daemon is running under /run/gpuferry");
    let (mut options, directory) = (Options::default(), scratch());
    (options.socket, options.strict, options.daemon_command) = (None, false, vec![program().into()]);
    let client = Client::connect_with(options).unwrap();
    let first = client.as_async().daemon().pid;
    kill_process(Pid::from_raw(first as i32).unwrap(), Signal::KILL).unwrap();
    client.write_from(directory.path().join("f"), 0, b"abc").unwrap();
    assert_ne!(client.as_async().daemon().pid, first);
}

#[test]
fn a_sticky_cuda_error_fails_the_transfer_and_ends_the_daemon() {
    require!(cuda::on_double(), cuda::NOT_DOUBLE);
    let mut daemon = Daemon::with(|serve| _ = serve.env("CUDA_DOUBLE_FAULTS", "cuMemcpyHtoDAsync_v2:1:700"));
    let (client, buffer) = (daemon.client(), Buffer::new(Device::Gpu(0), 3).unwrap());
    let read = Transfer::read(daemon.put("f", b"abc")).segment(0, &buffer);
    assert_fails(client.run(read.clone()), libc::EIO, &["ILLEGAL_ADDRESS", "restarted"]);
    assert_eq!(daemon.child.wait().unwrap().code(), Some(1));
    assert_mentions(&daemon.log(), &["CUDA cannot recover"]);
    daemon.restart();
    client.run(read).unwrap();
    assert_eq!(contents(&buffer), b"abc");
}

/// Each version of the file has its own length and bytes, and says which it is.
fn version(number: u8) -> Vec<u8> {
    [vec![number], random(number.into(), MIB + usize::from(number) * 21_001)].concat()
}

#[test]
fn kills_during_atomic_writes_leave_the_old_or_the_new_file() {
    if let Some((client, first)) = as_child() {
        let shared = Buffer::new(Device::Host, 8 * MIB).unwrap();
        client.register(&shared).unwrap();
        say_ready();
        for number in (first.parse::<u8>().unwrap()..=255).chain((0..=255).cycle()) {
            let bytes = version(number);
            shared.copy_from(0, &bytes).unwrap();
            let memory =
                if number % 2 == 0 { shared.slice(0, bytes.len()) } else { (&Buffer::from(bytes)).into() };
            client.run(Transfer::write("data:f").segment(0, memory).mode(WriteMode::Atomic)).unwrap();
        }
    }
    let (mut daemon, seed) = (Daemon::start(), setting("SEED", 1));
    let (mut random, mut changes, mut caught) = (SmallRng::seed_from_u64(seed), 0, 0);
    let mut current = version(0);
    daemon.put("f", &current);
    for kill in 0..200 {
        let mut writer = Helper::start(&daemon, &random.random::<u8>().to_string());
        writer.wait_until_ready();
        thread::sleep(Duration::from_micros(random.random_range(0..40_000)));
        caught += usize::from(names_in(&daemon.directory).len() > 1);
        if kill % 2 == 0 {
            // Its failure shows that the dead daemon's files are closed.
            let witness = daemon.impatient_client();
            daemon.stop(Signal::KILL);
            drop(writer);
            assert!(witness.run(Transfer::read("data:f")).is_err());
            daemon.restart();
        } else {
            drop(writer);
        }
        eventually("no stray file is left", || names_in(&daemon.directory) == ["f"]);
        let now = daemon.get("f");
        assert!(now == version(now[0]), "seed {seed}, kill {kill}: the file is neither old nor new");
        changes += usize::from(std::mem::replace(&mut current, now) != current);
    }
    assert!(changes > 10 && caught > 10, "the kills missed the writes: {changes} changes, {caught} caught");
}
