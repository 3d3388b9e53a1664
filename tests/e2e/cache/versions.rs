//! The cache never serves bytes that the source would not.

use std::{
    fs,
    os::{
        fd::AsFd,
        unix::fs::{FileExt, OpenOptionsExt},
    },
    time::Duration,
};

use gpuferry_client::{Buffer, Device, Open, Transfer, WriteMode};

use super::*;
use crate::support::{
    fuse::Fuse,
    raw::{self, Raw},
};
use crate::users::{BOB, NOT_ROOT, set_mode, shell};

/// Changes a file's bytes and leaves its size and mtime as they were, as `rsync --inplace --times` does.
pub fn rewrite_secretly(path: &Path, bytes: &[u8]) {
    let file = fs::File::options().write(true).open(path).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(bytes, 0).unwrap();
    file.set_modified(modified).unwrap();
}

#[test]
fn a_file_that_changes_behind_the_mount_is_never_served_stale() {
    let Some(fuse) = Fuse::with(&["-o", "attr_timeout=600,entry_timeout=600"]) else { return };
    let (host, len) = (Host::on(fuse.point.path(), ""), BLOCK + 100);
    let (behind, daemon) = (fuse.backing.path().join("f"), host.serve());
    let (client, mut bytes) = (daemon.client(), host.put("f", 0, len));
    type Change<'a> = &'a dyn Fn(&[u8]);
    let changes: [Change; 4] = [
        &|bytes| fs::write(&behind, bytes).unwrap(),
        &|bytes| rewrite_secretly(&behind, bytes),
        &|bytes| {
            fs::write(behind.with_extension("new"), bytes).unwrap();
            fs::rename(behind.with_extension("new"), &behind).unwrap();
        },
        &|bytes| {
            drop(client.run(Transfer::write("far:f").segment(0, &Buffer::from(bytes.to_vec()))).unwrap())
        },
    ];
    for (seed, change) in (1..).zip(changes) {
        assert_eq!([0; 2].map(|_| load(&client, "far:f", &bytes)), [0, len]);
        bytes = random(seed, len);
        change(&bytes);
    }
    assert_eq!([0; 2].map(|_| load(&client, "far:f", &bytes)), [0, len]);
    fs::remove_file(&behind).unwrap();
    let buffer = Buffer::new(Device::Host, len).unwrap();
    assert_fails(client.run(Transfer::read("far:f").segment(0, &buffer)), libc::ENOENT, &["far:f"]);
}

#[test]
fn a_handle_sees_changes_to_its_file_and_never_passes_it_off_as_its_replacement() {
    let Some(fuse) = Fuse::mount() else { return };
    let (host, behind) = (Host::on(fuse.point.path(), ""), fuse.backing.path().join("f"));
    let ([first, second, third], daemon) = ([1, 2, 3].map(|seed| random(seed, MIB)), host.serve());
    fs::write(&behind, &first).unwrap();
    let client = daemon.client();
    let handle = client.open(Open::read("far:f")).unwrap();
    assert_eq!([0; 2].map(|_| load(&client, &handle, &first)), [0, MIB]);
    rewrite_secretly(&behind, &second);
    assert_mentions(&read_at(&client, &handle, 0, &second).reason, &["changed since it was opened"]);

    // The server now describes this descriptor with the attributes of the third file.
    let old =
        fs::File::options().read(true).custom_flags(libc::O_DIRECT).open(host.source.join("f")).unwrap();
    fs::write(behind.with_extension("new"), &third).unwrap();
    fs::rename(behind.with_extension("new"), &behind).unwrap();
    // The library would open the file again, so this passes the descriptor itself.
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let mut raw = Raw::attach(&daemon.socket).await;
        let (buffer, descriptors) = (raw.buffer(MIB).await, raw.pass(&[old.as_fd()]).await);
        let source = Some(proto::file::Source::Passed(proto::PassedFile { descriptors, path: "f".into() }));
        let read =
            proto::Transfer { file: Some(proto::File { source }), ..raw::read("", buffer, MIB as u64) };
        raw.ask(proto::command::Kind::Transfer(read)).await.unwrap();
    });
    wait_for_fills(&client);
    load(&client, "far:f", &third);
}

#[test]
fn a_file_that_changes_while_it_is_read_is_not_kept() {
    let Some(fuse) = Fuse::with(&["--read-rate=1M"]) else { return };
    let host = Host::on(fuse.point.path(), "");
    let (daemon, buffer) = (host.serve(), Buffer::new(Device::Host, BLOCK).unwrap());
    let (client, before) = (daemon.client(), (host.put("f", 1, BLOCK), fuse.bytes_read()).1);
    let pending = client.submit(Transfer::read("far:f").segment(0, &buffer));
    eventually("the read has begun", || fuse.bytes_read() > before + 100_000);
    let (stall, new) = (fuse.freeze(), random(2, BLOCK));
    rewrite_secretly(&fuse.backing.path().join("f"), &new);
    drop(stall);
    pending.wait().unwrap();
    wait_for_fills(&client);
    assert_eq!((host.blocks().len(), stats(&client).skipped_fills), (0, 1));
    assert_eq!(load(&client, "far:f", &new), 0);
}

/// The kernel sets the times when the call begins.
#[test]
fn a_block_that_a_running_write_call_has_yet_to_reach_is_not_kept() {
    let Some(fuse) = Fuse::with(&["--ctime-from-mtime"]) else { return };
    let (host, behind, len) =
        (Host::on(fuse.point.path(), ""), fuse.backing.path().join("f"), 400 * BLOCK as u64);
    let (file, daemon) = (fs::File::create(&behind).unwrap(), host.serve());
    let (client, last, began) = (daemon.client(), len - BLOCK as u64, std::time::SystemTime::now());
    file.set_len(len).and(file.set_modified(began)).unwrap();
    assert_eq!(read_at(&client, "far:f", last as usize, &vec![0; BLOCK]).bytes_from_cache, 0);
    // With this mount's option, the call can be imitated: it reaches the last block, and the times stay the same.
    let new = random(1, BLOCK);
    file.write_all_at(&new, last).and(file.set_modified(began)).unwrap();
    if began.elapsed().unwrap() < Duration::from_secs(2) {
        read_at(&client, "far:f", last as usize, &new);
    }
}

/// With this option, a file's ctime is whatever its mtime has been set to.
#[test]
fn timestamps_in_whole_seconds_are_trusted_only_once_their_second_is_over() {
    let Some(fuse) = Fuse::with(&["--ctime-from-mtime"]) else { return };
    let (host, behind) = (Host::on(fuse.point.path(), ""), fuse.backing.path().join("f"));
    let (daemon, now) = (host.serve(), std::time::UNIX_EPOCH.elapsed().unwrap());
    let write = |seed| {
        fs::write(&behind, random(seed, MIB)).unwrap();
        fs::File::open(&behind)
            .unwrap()
            .set_modified(std::time::UNIX_EPOCH + Duration::from_secs(now.as_secs()))
            .unwrap();
        random(seed, MIB)
    };
    let (client, first) = (daemon.client(), write(1));
    assert_mentions(&read_at(&client, "far:f", 0, &first).reason, &["changed too recently"]);
    let second = write(2);
    assert_eq!(load(&client, "far:f", &second), 0);
    client.run(Transfer::warm("far:f")).unwrap();
    assert_eq!(load(&client, "far:f", &second), MIB);
}

#[test]
fn a_write_gives_the_file_a_new_version_after_its_bytes_have_landed() {
    let host = Host::new("");
    let (daemon, buffer) = (host.serve(), Buffer::new(Device::Host, 16 * MIB).unwrap());
    let done = daemon
        .client()
        .run(Transfer::write("far:f").mode(WriteMode::InPlace).block_size(16 << 20).segment(0, &buffer))
        .unwrap();
    // A file's times lag the clock by up to a tick.
    let landed = done.timing.start + done.timing.queued + done.timing.storage - Duration::from_millis(11);
    assert!(fs::metadata(host.source.join("f")).unwrap().modified().unwrap() >= landed);
}

#[test]
fn nobody_reads_from_the_cache_what_they_may_not_read_at_the_source() {
    require!(is_root(), NOT_ROOT);
    let host = Host::new("");
    let (secret, daemon) = (host.put("secret", 1, MIB), host.serve());
    set_mode(&host.source, 0o755);
    assert_same(&shell(&daemon, BOB, "$0 read far:secret").succeeds().stdout, &secret);
    set_mode(host.source.join("secret"), 0o600);
    assert_eq!([0; 2].map(|_| load(&daemon.client(), "far:secret", &secret)), [0, MIB]);
    shell(&daemon, BOB, "$0 read far:secret").fails(1, &["Permission denied"]);
    // A change to the directory leaves the file's version as it is.
    set_mode(host.source.join("secret"), 0o644);
    load(&daemon.client(), "far:secret", &secret);
    assert_same(&shell(&daemon, BOB, "$0 read far:secret").succeeds().stdout, &secret);
    set_mode(&host.source, 0o700);
    shell(&daemon, BOB, "$0 read far:secret").fails(1, &["Permission denied"]);
    for script in ["$0 cache list", "$0 cache drop --all"] {
        shell(&daemon, BOB, script).fails(1, &["every user's files", "operator_group"]);
    }
}
