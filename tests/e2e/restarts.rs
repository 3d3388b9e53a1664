//! Handles and writes that span a restart: they go on with the same file, or fail.

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    process::Command,
    thread,
};

use gpuferry_client::{Buffer, Device, Open, Transfer, WriteMode};
use rustix::process::Signal;
use seccompiler::SeccompAction;

use crate::support::seccomp::{deny, filter};
use crate::support::{daemon::Daemon, rig::Rig, *};

on_every_route!(
    an_atomic_handle_survives_restarts,
    no_commit_succeeds_after_a_failed_flush,
    a_retry_creates_and_changes_no_other_file,
);

/// Stops the daemon, and starts another on the rig's engine.
fn restart(daemon: &mut Daemon, rig: &Rig, signal: Signal, adjust: impl FnOnce(&mut Command)) {
    daemon.stop(signal);
    daemon.restart_with(|serve| adjust(serve.args(["--engine", rig.engine.name()])));
}

fn bytes(text: &str) -> Buffer {
    text.as_bytes().to_vec().into()
}

fn an_atomic_handle_survives_restarts(rig: &Rig) {
    let (mut daemon, outside, data) = (Daemon::start(), scratch(), random(1, 3 * MIB + 77));
    let (client, buffer) = (daemon.client(), rig.buffer(&data));
    let paths = [daemon.path("a"), daemon.path("b"), outside.path().join("c")];
    paths.iter().for_each(|path| fs::write(path, "old").unwrap());
    let open = |name| client.open(Open::write(name, WriteMode::Atomic).expected_size(8 << 20)).unwrap();
    let handles = ["data:a".into(), paths[1].clone(), paths[2].clone()].map(open);
    // The file's end goes to the first daemon, so that the last one must be told its length.
    for (signal, from, to) in [
        (Signal::KILL, 2 * MIB + 5, data.len()),
        (Signal::TERM, 0, MIB + 1),
        (Signal::KILL, MIB + 1, 2 * MIB + 5),
    ] {
        for handle in &handles {
            client.run(rig.write(handle).segment(from as u64, buffer.slice(from, to - from))).unwrap();
        }
        restart(&mut daemon, rig, signal, |_| {});
        // These sweep the two directories.
        for other in [daemon.path("other"), outside.path().join("other")] {
            client.run(Transfer::write(other).mode(WriteMode::Atomic)).unwrap();
        }
        assert!(paths.iter().all(|path| fs::read(path).unwrap() == b"old"));
    }
    handles.into_iter().for_each(|handle| client.commit(handle).unwrap());
    paths.iter().for_each(|path| assert_same(&fs::read(path).unwrap(), &data));
    assert_eq!(
        [names_in(&daemon.directory), names_in(outside.path())].concat(),
        ["a", "b", "other", "c", "other"]
    );
}

fn no_commit_succeeds_after_a_failed_flush(rig: &Rig) {
    let mut daemon = Daemon::start();
    let (client, buffer) = (daemon.client(), rig.buffer(&random(1, MIB + 1)));
    restart(&mut daemon, rig, Signal::KILL, |serve| deny(serve, libc::SYS_fsync, libc::EIO));
    let handles = [WriteMode::InPlace, WriteMode::Sync, WriteMode::Atomic].map(|mode| {
        let handle = client.open(Open::write(daemon.put(mode.name(), b"old"), mode)).unwrap();
        client.run(rig.write(&handle).segment(0, &buffer)).unwrap();
        assert_fails(client.flush(&handle), libc::EIO, &["durable"]);
        handle
    });
    restart(&mut daemon, rig, Signal::KILL, |_| {});
    for handle in handles {
        assert_fails(client.flush(&handle), libc::EIO, &["durable"]);
        assert_fails(client.commit(handle), libc::EIO, &["not committed", "a flush failed"]);
    }
    assert_eq!(daemon.get("atomic"), b"old");
    assert_eq!(names_in(&daemon.directory), ["atomic", "in_place", "sync"]);
}

fn a_retry_creates_and_changes_no_other_file(rig: &Rig) {
    let (mut daemon, outside) = (Daemon::start(), scratch());
    let (client, buffer) = (daemon.client(), rig.buffer(&random(1, 5 * MIB)));
    client.run(rig.write("data:warm").segment(0, &buffer)).unwrap();
    let mut cases = Vec::new();
    for (directory, prefix) in [
        (&daemon.directory, "data:".into()),
        (&outside.path().into(), format!("{}/", outside.path().display())),
    ] {
        for name in ["handle-renamed", "handle-replaced", "path-renamed", "path-replaced"] {
            fs::write(directory.join(name), "old").unwrap();
            let file = format!("{prefix}{name}");
            let handle =
                name.starts_with("handle").then(|| client.open(Open::write(&file, WriteMode::Sync)).unwrap());
            cases.push((directory.join(name), file, handle));
        }
    }
    daemon.signal(Signal::STOP);
    let pending = Vec::from_iter(cases.iter().map(|(_, file, handle)| {
        client.submit(handle.as_ref().map_or_else(|| rig.write(file), |it| rig.write(it)).segment(0, &buffer))
    }));
    thread::sleep(STRAGGLER_TIME);
    for (path, file, _) in &cases {
        fs::rename(path, path.with_extension("moved")).unwrap();
        if file.ends_with("replaced") {
            fs::write(path, "another").unwrap();
        }
    }
    restart(&mut daemon, rig, Signal::KILL, |_| {});
    for ((path, file, _), pending) in cases.iter().zip(pending) {
        assert_fails(pending.wait(), libc::ESTALE, &["restarted", "another file"]);
        assert_eq!(fs::read(path).ok(), file.ends_with("replaced").then(|| b"another".into()), "{file}");
    }
}

#[test]
fn a_sync_whose_answer_was_lost_is_not_repeated() {
    for mode in [WriteMode::Sync, WriteMode::Atomic] {
        let mut daemon = Daemon::with(|serve| filter(serve, libc::SYS_fsync, SeccompAction::KillProcess));
        let client = daemon.client();
        let handle = client.open(Open::write(daemon.put("f", b"old"), mode)).unwrap();
        client.run(Transfer::write(&handle).segment(0, &bytes("new"))).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| daemon.restart());
            assert_fails(client.commit(handle), libc::ESTALE, &["not known", "write it again"]);
        });
        assert_eq!(names_in(&daemon.directory), ["f"]);
    }
}

#[test]
fn writes_that_each_sync_themselves_are_repeated_after_a_lost_sync() {
    let mut daemon = Daemon::with(|serve| filter(serve, libc::SYS_fsync, SeccompAction::KillProcess));
    let client = daemon.client();
    let handle = client.open(Open::write("data:log", WriteMode::Sync)).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| daemon.restart());
        client.run(Transfer::write(&handle).segment(0, &bytes("line")).mode(WriteMode::Sync)).unwrap();
    });
    client.commit(handle).unwrap();
    assert_eq!(daemon.get("log"), b"line");
}

#[test]
fn no_flush_succeeds_after_a_synced_write_failed_on_an_earlier_daemon() {
    let mut daemon = Daemon::with(|serve| deny(serve, libc::SYS_fsync, libc::EIO));
    let client = daemon.client();
    let handle = client.open(Open::write("data:log", WriteMode::Sync)).unwrap();
    let write = Transfer::write(&handle).segment(0, &bytes("line")).mode(WriteMode::Sync);
    assert_fails(client.run(write), libc::EIO, &["durable"]);
    daemon.stop(Signal::KILL);
    daemon.restart();
    assert_fails(client.flush(&handle), libc::EIO, &["a write failed"]);
}

#[test]
fn closing_a_handle_leaves_the_callers_posix_lock() {
    let daemon = Daemon::start();
    let (client, file) = (daemon.client(), File::create(daemon.path("f")).unwrap());
    rustix::fs::fcntl_lock(&file, rustix::fs::FlockOperation::LockExclusive).unwrap();
    client.commit(client.open(Open::write("data:f", WriteMode::Sync)).unwrap()).unwrap();
    assert!(gpuferry_os::claim::has_posix_lock(std::os::fd::AsFd::as_fd(&file)));
}

/// A filesystem on a loop device whose backing file has no room to grow, so that writing back a page fails.
struct FailingDisk(tempfile::TempDir);

impl FailingDisk {
    fn mount() -> Option<Self> {
        let script = "mkdir back disk && mount -t tmpfs -o size=24m none back && truncate -s 64m back/image \
            && mkfs.ext4 -q -b 4096 -E nodiscard,lazy_itable_init=0,lazy_journal_init=0 back/image \
            && fallocate -l 8m back/image && mount -o loop back/image disk";
        let this = Self(scratch());
        let mounted = is_root()
            && Command::new("sh").args(["-c", script]).current_dir(&this.0).status().unwrap().success();
        mounted.then_some(this)
    }
}

impl Drop for FailingDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").args(["-lq", "disk", "back"]).current_dir(&self.0).status();
    }
}

#[test]
fn a_failed_writeback_that_another_process_saw_bars_the_commit_after_a_restart() {
    let Some(disk) = FailingDisk::mount() else { return skip("it needs to mount a loop device") };
    let (mut daemon, path) = (Daemon::start(), disk.0.path().join("disk/f"));
    let client = daemon.client();
    let handle = client.open(Open::write(&path, WriteMode::Sync)).unwrap();
    File::open(&path).unwrap().sync_all().unwrap();
    // Partial pages go through the page cache. There are enough of them to reach blocks with no backing.
    let page = Buffer::from(random(1, 100));
    let partial_pages = (0..6000).map(|index| (index * 4096, (&page).into()));
    client.run(Transfer::write(&handle).segments(partial_pages)).unwrap();
    daemon.stop(Signal::KILL);
    assert!(File::open(&path).unwrap().sync_all().is_err(), "the disk took every page");
    daemon.restart();
    let error = client.commit(handle).expect_err("the commit succeeded");
    assert_mentions(&error.to_string(), &["durable", "write it again"]);
}

#[test]
fn an_atomic_handle_is_not_resumed_for_another_destination() {
    let mut daemon = Daemon::start();
    let client = daemon.client();
    fs::create_dir(daemon.path("d")).unwrap();
    ["first", "second", "d/f"].iter().for_each(|name| drop(daemon.put(name, b"old")));
    symlink("first", daemon.path("link")).unwrap();
    let handles =
        ["data:link", "data:d/f"].map(|name| client.open(Open::write(name, WriteMode::Atomic)).unwrap());
    daemon.stop(Signal::KILL);
    fs::remove_file(daemon.path("link")).unwrap();
    symlink("second", daemon.path("link")).unwrap();
    fs::rename(daemon.path("d"), daemon.path("moved")).unwrap();
    fs::create_dir(daemon.path("d")).unwrap();
    daemon.restart();
    for handle in handles {
        assert_fails(client.commit(handle), libc::ESTALE, &["restarted", "write it again"]);
    }
    assert!(["first", "second", "moved/f"].iter().all(|name| daemon.get(name) == b"old"));
    assert_eq!(names_in(&daemon.directory), ["d", "first", "link", "moved", "second"]);
    assert_eq!([names_in(&daemon.path("d")), names_in(&daemon.path("moved"))].concat(), ["f"]);
}

#[test]
fn an_atomic_handle_that_is_given_up_leaves_nothing_although_no_daemon_runs() {
    let mut daemon = Daemon::start();
    let client = daemon.client();
    let [closed, dropped] =
        ["data:a", "data:b"].map(|name| client.open(Open::write(name, WriteMode::Atomic)).unwrap());
    daemon.stop(Signal::TERM);
    assert_eq!(names_in(&daemon.directory).len(), 2);
    client.close(closed).unwrap();
    drop(dropped);
    eventually("both temporaries go", || names_in(&daemon.directory).is_empty());
}

#[test]
fn cp_carries_on_after_the_daemon_is_killed() {
    let (mut daemon, data) = (Daemon::start(), random(1, 3 * MIB));
    daemon.put("in", &data);
    daemon.stop(Signal::KILL);
    // The first daemon dies at the copy's first write.
    daemon.restart_with(|serve| {
        filter(serve.arg("--engine=threads"), libc::SYS_pwrite64, SeccompAction::KillProcess)
    });
    let mut cp = daemon.command("cp in out --verify");
    thread::scope(|scope| {
        scope.spawn(|| daemon.restart());
        cp.succeeds();
    });
    assert_same(&daemon.get("out"), &data);
    assert_eq!(names_in(&daemon.directory), ["in", "out"]);
}

#[test]
fn any_number_of_read_handles_fits_a_daemon_with_few_descriptors() {
    let daemon = Daemon::with(|serve| limit_descriptors(serve, 1024));
    let (client, buffer) = (daemon.client(), Buffer::new(Device::Host, 1433 * 4096).unwrap());
    let open = |index: usize| {
        client.open(Open::read(daemon.put(&index.to_string(), &random(index as u64, 4096)))).unwrap()
    };
    let handles = Vec::from_iter((0..1433).map(open));
    let read = |index: usize| Transfer::read(&handles[index]).segment(0, buffer.slice(index * 4096, 4096));
    fs::rename(daemon.path("1"), daemon.path("0")).unwrap();
    assert_fails(client.run(read(0)), libc::ESTALE, &["another file", "ran out of descriptors"]);

    let pending = Vec::from_iter((2..1433).map(|index| client.submit(read(index))));
    client.run(Transfer::write("data:new").segment(0, &bytes("new")).mode(WriteMode::Atomic)).unwrap();
    pending.into_iter().for_each(|pending| drop(pending.wait().unwrap()));
    assert_same(
        &contents(&buffer)[2 * 4096..],
        &Vec::from_iter((2..1433).flat_map(|seed| random(seed, 4096))),
    );
}

fn limit_descriptors(command: &mut Command, limit: u64) {
    use rustix::process::{Resource, Rlimit, setrlimit};
    let limit = Rlimit { current: Some(limit), maximum: Some(limit) };
    // SAFETY: between fork and exec this makes only one system call.
    unsafe {
        std::os::unix::process::CommandExt::pre_exec(command, move || Ok(setrlimit(Resource::Nofile, limit)?))
    };
}
