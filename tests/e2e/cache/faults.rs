//! A cache drive that is full, damaged, stuck or deleted costs only speed, and is reported.

use std::{fs, os::unix::fs::FileExt};

use gpuferry_client::{Buffer, Device, Engine, Transfer};
use rustix::process::Signal;

use super::*;
use crate::support::{
    fuse::Fuse,
    rig::{Memory, Rig},
};

pub fn flip_byte(block: &Path, at: u64) -> std::io::Result<()> {
    let (file, mut byte) = (fs::File::options().read(true).write(true).open(block)?, [0]);
    file.read_exact_at(&mut byte, at)?;
    file.write_all_at(&[!byte[0]], at)
}

#[test]
fn damaged_blocks_are_found_on_the_host_routes_and_read_again() {
    for memory in [Memory::Shared, Memory::Staged, Memory::Heap] {
        let host = Host::new("");
        let Some(rig) = Rig::new(memory, Engine::Unspecified, |serve| host.add_to(serve)) else { continue };
        let bytes = host.put("f", 1, 5 * BLOCK);
        load(&rig.client, "far:f", &bytes);
        let blocks = host.blocks();
        flip_byte(&blocks[0], 3 * MIB as u64 + 5).unwrap();
        flip_byte(&blocks[1], BLOCK as u64 + 100).unwrap();
        fs::File::options().write(true).open(&blocks[2]).unwrap().set_len(MIB as u64).unwrap();
        fs::copy(&blocks[4], &blocks[3]).unwrap();

        let buffer = rig.buffer(&vec![0; bytes.len()]);
        assert_eq!(
            rig.run(rig.read("far:f").segment(0, &buffer)).bytes_from_cache,
            BLOCK as u64,
            "{memory:?}"
        );
        assert_same(&contents(&buffer), &bytes);
        wait_for_fills(&rig.client);
        assert_eq!((stats(&rig.client).bad_blocks, load(&rig.client, "far:f", &bytes)), (4, bytes.len()));
        assert_mentions(&problems(&rig.client), &["was bad and has been removed", "check its drive"]);
    }
}

#[test]
fn a_reader_that_overwrites_its_own_memory_does_not_get_good_blocks_removed() {
    let host = Host::new("");
    let (bytes, daemon) = (host.put("f", 2, 8 * BLOCK), host.serve());
    let (client, buffer) = (daemon.client(), Buffer::new(Device::Host, BLOCK).unwrap());
    load(&client, "far:f", &bytes);
    let overlapping = (0..8).map(|index| ((index * BLOCK) as u64, buffer.slice(0, BLOCK)));
    client.run(Transfer::read("far:f").segments(overlapping)).unwrap();
    wait_for_fills(&client);
    assert_eq!((stats(&client).bad_blocks, load(&client, "far:f", &bytes)), (0, bytes.len()));
}

#[test]
fn a_deleted_directory_starts_again() {
    let host = Host::new("");
    let (bytes, daemon) = (host.put("f", 3, 4 * BLOCK), host.serve());
    let client = daemon.client();
    load(&client, "far:f", &bytes);
    fs::rename(host.directory("a"), host.directory("gone")).unwrap();
    assert_eq!([0; 2].map(|_| load(&client, "far:f", &bytes)), [2 * BLOCK, 4 * BLOCK]);
    assert_mentions(&daemon.log(), &["/a: it was deleted"]);
}

#[test]
fn a_directory_that_cannot_be_used_is_passed_over() {
    let host = Host::new("");
    fs::write(host.directory("a"), "a file").unwrap();
    let (bytes, daemon) = (host.put("f", 4, 2 * BLOCK), host.serve());
    assert_eq!([0; 2].map(|_| load(&daemon.client(), "far:f", &bytes)), [0, bytes.len()]);
    let report = String::from_utf8(daemon.command("doctor").output().unwrap().stdout).unwrap();
    assert_mentions(&report, &["WARN  cache", "/a: Not a directory"]);
    daemon.command("cache drop --all").fails(1, &["/a: Not a directory"]);
    assert_eq!(host.blocks().len(), 0);
}

#[test]
fn a_full_drive_keeps_its_free_space() {
    require!(is_root() && crate::support::daemon::can_mount(), "it needs to mount");
    let host = Host::new("directories = ['a']\nmin_free_bytes = '10M'");
    fs::create_dir(host.directory("a")).unwrap();
    let mount = format!("mount -t tmpfs -o size=24M none {:?}", host.directory("a"));
    let daemon = Daemon::on_mount(Some(&mount), |serve| host.add_to(serve));
    let drive = PathBuf::from(format!("/proc/{}/root{}", daemon.child.id(), host.directory("a").display()));
    let free = || rustix::fs::statvfs(&drive).map(|it| (it.f_bavail * it.f_frsize) as usize).unwrap();
    let (client, bytes) = (daemon.client(), host.put("f", 5, 6 * BLOCK));
    load(&client, "far:f", &bytes);
    assert!((10 * MIB..14 * MIB).contains(&free()), "{}", free());

    fs::write(drive.join("other"), vec![1; 11 * MIB]).unwrap();
    eventually("the cache has made way", || free() >= 10 * MIB);
    assert_eq!([0; 2].map(|_| read_at(&client, "far:f", 0, &bytes).bytes), [bytes.len() as u64; 2]);
    eventually("it is reported", || {
        problems(&client).contains("its drive is full, counting the 10M that must stay free")
    });
    daemon.command("cache warm far:f").fails(1, &["cannot cache far:f", "its drive is full"]);
}

#[test]
fn a_full_drive_leaves_its_blocks_to_the_others() {
    require!(is_root() && crate::support::daemon::can_mount(), "it needs to mount");
    let host = Host::new("");
    fs::create_dir(host.directory("a")).unwrap();
    let mount = format!("mount -t tmpfs -o size=1M none {:?}", host.directory("a"));
    let (bytes, daemon) =
        (host.put("f", 5, 4 * BLOCK), Daemon::on_mount(Some(&mount), |serve| host.add_to(serve)));
    daemon.client().run(Transfer::warm("far:f")).unwrap();
    assert_eq!((load(&daemon.client(), "far:f", &bytes), host.blocks_in("b").len()), (bytes.len(), 4));
}

#[test]
fn a_stuck_drive_is_passed_over_until_it_answers() {
    let Some(drive) = Fuse::with(&["-o", "attr_timeout=0,entry_timeout=0"]) else { return };
    let host = Host::new(&format!("directories = [{:?}]", drive.point.path()));
    let (bytes, daemon) = (host.put("f", 6, 2 * BLOCK), host.serve());
    let client = daemon.client();
    assert_eq!([0; 2].map(|_| load(&client, "far:f", &bytes)), [0, bytes.len()]);
    let stall = drive.freeze();
    assert_eq!(read_at(&client, "far:f", 0, &bytes).bytes_from_cache, 0);
    assert_mentions(&problems(&client), &["it does not answer"]);
    drop(stall);
    eventually("it is used again", || {
        load(&client, "far:f", &bytes) == bytes.len() && stats(&client).hits > 2
    });
}

#[test]
fn a_slow_drive_misses_blocks_and_neither_delays_readers_nor_ends_their_sharing() {
    let Some(drive) = Fuse::with(&["--write-rate=8M"]) else { return };
    let host = Host::new(&format!("directories = [{:?}]\nmemory_bytes = '32M'", drive.point.path()));
    let (bytes, daemon) = (host.put("f", 8, 20 * BLOCK), host.serve());
    let clients = [daemon.client(), daemon.client()];
    for (index, block) in bytes.chunks(BLOCK).enumerate() {
        read_at(&clients[0], "far:f", index * BLOCK, block);
        assert_eq!(read_at(&clients[1], "far:f", index * BLOCK, block).bytes_from_cache, BLOCK as u64);
    }
    assert!(stats(&clients[0]).skipped_fills > 0);
}

#[test]
fn a_daemon_that_is_killed_while_it_fills_leaves_no_block_and_blocks_no_other() {
    let Some(drive) = Fuse::with(&["--write-rate=2M"]) else { return };
    let host = Host::new(&format!("directories = [{:?}]", drive.point.path()));
    let (bytes, mut first, second) = (host.put("f", 7, 2 * BLOCK), host.serve(), host.serve());
    let partial = || {
        let entries = walkdir::WalkDir::new(drive.backing.path()).into_iter().flatten();
        entries.filter(|entry| entry.path().extension().is_some_and(|it| it == "part")).count()
    };
    // The read ends although its fills have four seconds to go, which leaves a busy machine time for the kill.
    read_at(&first.client(), "far:f", 0, &bytes);
    eventually("the fills have begun", || partial() == 2);
    first.stop(Signal::KILL);
    assert_eq!([0; 2].map(|_| load(&second.client(), "far:f", &bytes)), [0, bytes.len()]);
    assert_eq!((partial(), stats(&second.client()).bad_blocks), (0, 0));
}
