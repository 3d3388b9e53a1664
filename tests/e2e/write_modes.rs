//! In place, sync and atomic.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink},
};

use gpuferry_client::{Buffer, Device, Open, Transfer, WriteMode};
use rustix::process::Signal;

use crate::support::{daemon::Daemon, *};

fn bytes(text: &str) -> Buffer {
    text.as_bytes().to_vec().into()
}

#[test]
fn only_atomic_writes_shorten_a_file_and_they_keep_its_permissions() {
    let daemon = Daemon::start();
    let (client, outside) = (daemon.client(), scratch());
    for path in [daemon.path("f"), outside.path().join("f")] {
        fs::write(&path, "0123456789").unwrap();
        let owner = if is_root() { 12345 } else { rustix::process::geteuid().as_raw() };
        chown(&path, Some(owner), None).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o671)).unwrap();
        let held_open = fs::File::open(&path).unwrap();
        for (mode, text, expected) in [
            (WriteMode::InPlace, "ab", "ab23456789"),
            (WriteMode::Sync, "c", "cb23456789"),
            (WriteMode::Atomic, "new", "new"),
        ] {
            client.run(Transfer::write(&path).segment(0, &bytes(text)).mode(mode)).unwrap();
            assert_eq!(fs::read_to_string(&path).unwrap(), expected);
        }
        let metadata = fs::metadata(&path).unwrap();
        assert_eq!((metadata.mode() & 0o7777, metadata.uid()), (0o671, owner));
        assert_eq!(std::io::read_to_string(held_open).unwrap(), "cb23456789", "the old file was changed");
        assert_eq!(names_in(path.parent().unwrap()), ["f"]);
    }
}

#[test]
fn a_new_file_gets_the_clients_umask() {
    let daemon = Daemon::start();
    for (umask, arguments, mode) in
        [("027", "write data:a", 0o640), ("002", "write --offset 0 data:b", 0o664)]
    {
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", &format!(r#"umask {umask}; echo | "$0" {arguments}"#)]).arg(program());
        shell.env("GPUFERRY_SOCKET", &daemon.socket).succeeds();
        assert_eq!(
            fs::metadata(daemon.path(&arguments[arguments.len() - 1..])).unwrap().mode() & 0o777,
            mode
        );
    }
}

#[test]
fn an_atomic_write_through_a_link_replaces_its_target() {
    let daemon = Daemon::start();
    fs::create_dir(daemon.path("d")).unwrap();
    daemon.put("target", b"old");
    symlink("../target", daemon.path("d/link")).unwrap();
    daemon
        .client()
        .run(Transfer::write("data:d/link").segment(0, &bytes("new")).mode(WriteMode::Atomic))
        .unwrap();
    assert!(daemon.path("d/link").is_symlink());
    assert_eq!(daemon.get("target"), b"new");
}

#[test]
fn replacing_the_name_leaves_a_links_target_as_it_is() {
    let (daemon, outside) = (Daemon::start(), scratch());
    let (client, blob) = (daemon.client(), outside.path().join("blob"));
    [&blob, &daemon.path("blob")].iter().for_each(|path| fs::write(path, "old").unwrap());
    let (inside, beside) = (daemon.path("link"), outside.path().join("link"));
    for (link, name) in [(&inside, &"data:link".into()), (&inside, &inside), (&beside, &beside)] {
        for (target, by_handle) in ["blob".as_ref(), blob.as_path(), "missing".as_ref()]
            .into_iter()
            .flat_map(|it| [(it, false), (it, true)])
        {
            symlink(target, link).unwrap();
            if by_handle {
                let file = client.open(Open::write(name, WriteMode::Atomic).replace_name(true)).unwrap();
                client.run(Transfer::write(&file).segment(0, &bytes("new"))).unwrap();
                client.commit(file).unwrap();
            } else {
                client
                    .run(
                        Transfer::write(name)
                            .segment(0, &bytes("new"))
                            .mode(WriteMode::Atomic)
                            .replace_name(true),
                    )
                    .unwrap();
            }
            assert!(!link.is_symlink() && fs::read(link).unwrap() == b"new", "{name:?} to {target:?}");
            fs::remove_file(link).unwrap();
        }
    }
    assert_eq!([daemon.get("blob"), fs::read(&blob).unwrap()], [b"old"; 2]);
    assert_eq!([names_in(&daemon.directory), names_in(outside.path())], [["blob"]; 2]);
}

#[test]
fn a_handle_shows_nothing_before_its_commit_and_ends_at_its_last_byte() {
    let daemon = Daemon::start();
    let (client, name) = (daemon.client(), daemon.put("f", b"old"));
    let open = || client.open(Open::write(&name, WriteMode::Atomic).expected_size(1 << 20)).unwrap();
    for finish in [&|file| client.close(file).unwrap(), &drop as &dyn Fn(_)] {
        let file = open();
        client.run(Transfer::write(&file).segment(0, &bytes("discarded"))).unwrap();
        finish(file);
        eventually("the temporary goes", || names_in(&daemon.directory) == ["f"]);
        assert_eq!(daemon.get("f"), b"old");
    }

    let file = open();
    client.run(Transfer::write(&file).segment(3, &bytes("def"))).unwrap();
    assert_eq!(daemon.get("f"), b"old");
    // The commit waits for this one.
    drop(client.submit(Transfer::write(&file).segment(0, &bytes("abc"))));
    client.commit(file).unwrap();
    assert_eq!(daemon.get("f"), b"abcdef");
}

#[test]
fn a_failed_write_bars_the_commit() {
    let daemon = Daemon::start();
    let (client, name) = (daemon.client(), daemon.put("f", b"old"));
    let file = client.open(Open::write(&name, WriteMode::Atomic)).unwrap();
    client.run(Transfer::write(&file).segment(0, &bytes("good"))).unwrap();
    drop(client.submit(Transfer::write(&file).segment(4, bytes("bad").slice(0, 99))));
    assert_fails(client.commit(file), libc::EINVAL, &["not committed", "outside their buffer"]);
    assert_eq!((names_in(&daemon.directory), daemon.get("f")), (vec!["f".into()], b"old".into()));
}

#[test]
fn a_cancelled_atomic_write_leaves_the_old_file() {
    let daemon = Daemon::start();
    let (client, buffer) = (daemon.client(), Buffer::new(Device::Host, 4 * MIB).unwrap());
    let segments = (0..1 << 30).step_by(4 * MIB).map(|offset| (offset, (&buffer).into()));
    let pending = client.submit(
        Transfer::write(daemon.put("f", b"old"))
            .segments(segments)
            .mode(WriteMode::Atomic)
            .block_size(4096)
            .queue_depth(1),
    );
    eventually("the write makes progress", || pending.progress() > 0);
    pending.cancel();
    assert_fails(pending.wait(), libc::ECANCELED, &[]);
    assert_eq!((names_in(&daemon.directory), daemon.get("f")), (vec!["f".into()], b"old".into()));
}

#[test]
fn abandoned_temporaries_are_swept_and_live_ones_kept() {
    let mut daemon = Daemon::start();
    let (survivor, outside) = (Daemon::start(), scratch());
    fs::create_dir(daemon.path("sub")).unwrap();
    daemon.put("sub/.gpuferry-notes.tmp", b"not ours");
    // Another host can write to a local filesystem too, through an export. Its locks are not seen here.
    let foreign = gpuferry_os::file::temporary_name(1, 2);
    daemon.put(&format!("sub/{foreign}"), b"another host's");
    fs::File::open(daemon.path("sub").join(&foreign)).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    let (doomed, living) = (daemon.impatient_client(), survivor.client());
    let abandon = |path| doomed.open(Open::write(path, WriteMode::Atomic)).unwrap();
    let _abandoned = [abandon(daemon.path("sub/a")), abandon(outside.path().join("b"))];
    let live = living.open(Open::write(daemon.path("sub/live"), WriteMode::Atomic)).unwrap();
    daemon.stop(Signal::KILL);
    assert_eq!((names_in(&daemon.path("sub")).len(), names_in(outside.path()).len()), (4, 1));
    // Once this fails, the dead daemon's locks are gone.
    assert!(doomed.run(Transfer::read("data:x")).is_err());

    // A folder is swept at the start, any other directory by the first atomic write into it.
    daemon.restart();
    eventually("the folder is swept", || names_in(&daemon.path("sub")).len() == 3);
    daemon.client().run(Transfer::write(outside.path().join("c")).mode(WriteMode::Atomic)).unwrap();
    assert_eq!(names_in(outside.path()), ["c"]);
    living.commit(live).unwrap();
    assert_eq!(names_in(&daemon.path("sub")), [&foreign, ".gpuferry-notes.tmp", "live"]);

    let reserved = format!("data:{foreign}");
    assert_fails(daemon.client().run(Transfer::write(reserved)), libc::EINVAL, &["reserved"]);
}

#[test]
fn a_failed_fsync_fails_only_the_modes_that_promise_durability() {
    let daemon = Daemon::with(|serve| seccomp::deny(serve, libc::SYS_fsync, libc::EIO));
    let (client, name) = (daemon.client(), daemon.put("f", b"old"));
    let write = |mode| client.run(Transfer::write(&name).segment(0, &bytes("new")).mode(mode));
    assert_fails(write(WriteMode::Atomic), libc::EIO, &["durable"]);
    assert_eq!((names_in(&daemon.directory), daemon.get("f")), (vec!["f".into()], b"old".into()));
    assert_eq!(assert_fails(write(WriteMode::Sync), libc::EIO, &["durable"]).bytes_done(), 0);
    write(WriteMode::InPlace).unwrap();
}
