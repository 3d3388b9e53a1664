//! Containers, and filesystems that are not local.

use std::{fs, path::PathBuf, process::Command};

use gpuferry_client::{Buffer, Device, Engine, Open, Transfer, WriteMode, blocking::Client};
use rustix::process::Signal;

use crate::support::{daemon::Daemon, fuse::Fuse, *};

#[test]
fn a_fuse_mount_is_one_drive_and_takes_every_write_mode() {
    let Some(fuse) = Fuse::mount() else { return };
    for engine in [Engine::IoUring, Engine::Threads] {
        let daemon = fuse.serve(engine);
        let client = daemon.client();
        let folders = &client.as_async().daemon().folders;
        assert!(folders[1].drive.starts_with("0:") && folders[1].drive != folders[0].drive);
        for (seed, mode) in [WriteMode::InPlace, WriteMode::Sync, WriteMode::Atomic].into_iter().enumerate() {
            let bytes = random(seed as u64, 9 * MIB + 77);
            let buffer = Buffer::new(Device::Host, bytes.len()).unwrap();
            buffer.copy_from(0, &bytes).unwrap();
            client.run(Transfer::write("far:f").segment(0, &buffer).mode(mode)).unwrap();
            assert_same(&fs::read(fuse.backing.path().join("f")).unwrap(), &bytes);
            let mut read = vec![0; bytes.len() - 5];
            client.read_into("far:f", 5, &mut read).unwrap();
            assert_same(&read, &bytes[5..]);
        }
        assert_eq!(names_in(fuse.backing.path()), ["f", "mounted"]);
    }
}

#[test]
fn a_network_filesystem_gets_a_deeper_queue_and_larger_blocks() {
    let Some(fuse) = Fuse::mount() else { return };
    let bytes = random(1, 160 * MIB);
    fs::write(fuse.backing.path().join("f"), &bytes).unwrap();
    for (engine, worker) in [(Engine::IoUring, "iou-wrk"), (Engine::Threads, "ferry-pread")] {
        let daemon = fuse.serve(engine);
        let folder = daemon.command("status --json").json()["folders"][1].take();
        assert_eq!([&folder["filesystem_type"], &folder["filesystem_kind"]], ["fuse", "network"]);

        let (client, buffer) = (daemon.client(), Buffer::new(Device::Host, bytes.len()).unwrap());
        let file = client.open(Open::read("far:f")).unwrap();
        let stall = fuse.freeze();
        let read = client.submit(Transfer::read(&file).segment(0, &buffer));
        eventually("32 blocks of 4 MiB are in flight", || {
            let mut drives = client.stats().unwrap().drives.into_iter();
            drives.any(|it| (it.chunks_in_flight, it.bytes_in_flight) == (32, 128 << 20))
        });
        // A read of this mount blocks its thread, so one thread would make them one after another.
        eventually("each block has a thread", || {
            let threads = fs::read_dir(format!("/proc/{}/task", daemon.child.id())).unwrap().flatten();
            let names = threads.filter_map(|thread| fs::read_to_string(thread.path().join("comm")).ok());
            names.filter(|name| name.starts_with(worker)).count() >= 32
        });
        drop(stall);
        read.wait().unwrap();
        assert_same(&contents(&buffer), &bytes);
    }
}

#[test]
fn an_overlay_without_direct_io_beneath_it_is_read_through_the_page_cache() {
    require!(is_root() && daemon::can_mount(), "it needs to mount a filesystem");
    let mount = r#"mount -t ramfs none "$0" && mkdir "$0/a" "$0/b" && printf layered >"$0/a/f" &&
        mount -t overlay none -o "lowerdir=$0/a:$0/b" "$0""#;
    let (daemon, buffer) = (Daemon::on_mount(Some(mount), |_| {}), Buffer::new(Device::Host, 7).unwrap());
    let done = daemon.client().run(Transfer::read("data:f").segment(0, &buffer)).unwrap();
    assert_eq!((&contents(&buffer)[..], &*done.fallbacks[0].kind), (&b"layered"[..], "no_direct_io"));
}

/// A lock on the mount is not seen in the directory behind it, nor the reverse, as between two hosts.
#[test]
fn a_sweep_keeps_what_is_written_where_its_locks_cannot_be_seen() {
    let Some(fuse) = Fuse::mount() else { return };
    let (places, new) = ([fuse.point.path(), fuse.backing.path()], Buffer::from(b"new".to_vec()));
    let (living, mut doomed) = (Daemon::start(), Daemon::start());
    // Neither client holds a lock of its own, since neither would resume a write.
    let (client, abandoning) = (living.impatient_client(), doomed.impatient_client());
    let open = |client: &Client, path| client.open(Open::write(path, WriteMode::Atomic)).unwrap();
    let live = [open(&client, places[0].join("a")), open(&client, places[1].join("b"))];
    let _abandoned = places.map(|place| open(&abandoning, place.join("c")));
    doomed.stop(Signal::KILL);
    assert!(abandoning.run(Transfer::read("data:x")).is_err());
    for name in names_in(places[1]) {
        fs::File::open(places[1].join(name)).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }

    doomed.restart();
    for place in places {
        doomed.client().run(Transfer::write(place.join("sweeps")).mode(WriteMode::Atomic)).unwrap();
    }
    for handle in live {
        client.run(Transfer::write(&handle).segment(0, &new)).unwrap();
        client.commit(handle).unwrap();
    }
    eventually("only the abandoned files go", || names_in(places[1]) == ["a", "b", "mounted", "sweeps"]);
}

#[test]
fn a_stuck_drive_holds_up_no_other() {
    let Some(fuse) = Fuse::mount() else { return };
    for engine in [Engine::IoUring, Engine::Threads] {
        let (daemon, bytes) = (fuse.serve(engine), random(1, 64 * MIB + 1));
        let (client, fast) = (daemon.client(), daemon.put("f", &bytes[1..]));
        fs::write(fuse.backing.path().join("f"), &bytes).unwrap();
        let far = client.open(Open::read("far:f")).unwrap();
        let mut buffers = vec![Buffer::new(Device::Host, bytes.len()).unwrap(), vec![0; bytes.len()].into()];
        buffers.extend(Buffer::new(Device::Gpu(0), bytes.len()));

        // Misaligned, heap and GPU memory, so that every kind of bounce buffer is wanted. By handle
        // and by path, so that both the I/O and the opens are stuck.
        let stall = fuse.freeze();
        let stuck = |index: usize| {
            let read = if index.is_multiple_of(2) { Transfer::read(&far) } else { Transfer::read("far:f") };
            client.submit(read.segment(0, buffers[index % buffers.len()].slice(1, 2 * MIB)))
        };
        let queued: Vec<_> = (0..2048).map(stuck).collect();
        eventually("they reach the daemon", || client.stats().unwrap().transfers_in_flight > 100);
        for buffer in &buffers {
            let pending = client.submit(Transfer::read(&fast).segment(0, buffer.slice(1, 64 * MIB)));
            eventually("the other drive's read ends", || pending.is_done());
            pending.wait().unwrap();
        }
        assert!(!queued.iter().any(|pending| pending.is_done()));
        queued.iter().for_each(|pending| pending.cancel());
        drop(stall);
        queued.into_iter().for_each(|pending| {
            assert!(pending.wait().err().is_none_or(|error| error.errno() == libc::ECANCELED))
        });
    }
}

#[test]
fn a_container_uses_its_own_paths() {
    require!(daemon::can_mount(), "it needs to mount in a user namespace");
    let (daemon, inside) = (Daemon::start(), scratch());
    let client = daemon.client();
    let watch = client.watch().unwrap();
    fs::create_dir(daemon.path("sub")).unwrap();
    let bytes = random(1, 3 * MIB + 1);
    daemon.put("sub/a", &bytes);
    let contained = |source: PathBuf, options: &str, script: &str| {
        // The daemon's own path to the folder leads to an empty directory here.
        let mounts = format!(
            "mount -o {options} {} {1} && mount -t tmpfs none {2} && cd {1}",
            source.display(),
            inside.path().display(),
            daemon.directory.display()
        );
        let mut unshare = Command::new("unshare");
        unshare
            .args(["-Urm", "sh", "-c", &format!("{mounts} && {script}")])
            .arg(program())
            .env("GPUFERRY_SOCKET", &daemon.socket);
        unshare
    };

    for (source, prefix) in [("sub", ""), (".", "sub/")] {
        contained(daemon.path(source), "bind", &format!("$0 cp --verify {prefix}a {prefix}b")).succeeds();
        assert_same(&daemon.get("sub/b"), &bytes);
        let read_only = |script: String| contained(daemon.path(source), "bind,ro", &script);
        assert_same(&read_only(format!("$0 read {prefix}b")).succeeds().stdout, &bytes);
        for command in ["write", "write --offset 0"] {
            read_only(format!("echo x | $0 {command} {prefix}b")).fails(1, &["Read-only file system"]);
        }
        assert_same(&daemon.get("sub/b"), &bytes);
        fs::remove_file(daemon.path("sub/b")).unwrap();
    }
    // The whole folder is recognised wherever it is mounted.
    assert!(watch.map(Result::unwrap).any(|event| event.folder == "data" && event.path == b"sub/b"));
}

#[test]
fn containers_mounts_do_not_pile_up_as_drives() {
    require!(daemon::can_mount(), "it needs to mount in a user namespace");
    let (daemon, inside) = (Daemon::start(), scratch());
    let script = "for n in $(seq 40); do mkdir $n && mount -t tmpfs none $n && echo $n | $0 write $n/f && $0 read $n/f || exit; done";
    let mut unshare = Command::new("unshare");
    unshare
        .args(["-Urm", "sh", "-c", script])
        .arg(program())
        .current_dir(&inside)
        .env("GPUFERRY_SOCKET", &daemon.socket);
    assert!(unshare.succeeds().stdout.ends_with(b"39\n40\n"));
    let threads = names_in(format!("/proc/{}/task", daemon.child.id()).as_ref());
    let is_drive = |thread: &&String| {
        fs::read_to_string(format!("/proc/{thread}/comm")).is_ok_and(|name| name.starts_with("io-"))
    };
    assert!((2..=17).contains(&threads.iter().filter(is_drive).count()));
}
