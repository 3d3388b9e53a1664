//! What the cache keeps, and how it serves it.

use std::{fs, os::unix::fs::MetadataExt, time::Instant};

use gpuferry_client::{Buffer, Device, Engine, Open, Route, Sharing, Transfer};
use rustix::process::Signal;

use super::*;
use crate::support::{
    daemon::{can_mount, in_own_mounts},
    fuse::Fuse,
    rig::{Memory, Rig},
};

#[test]
fn after_a_restart_a_load_reads_nothing_from_the_source_and_uses_both_drives() {
    let Some(fuse) = Fuse::mount() else { return };
    let host = Host::on(fuse.point.path(), "");
    let (bytes, mut daemon) = (host.put("model", 1, 8 * BLOCK - 1234), host.serve());
    let before = fuse.bytes_read();
    assert_eq!(read_at(&daemon.client(), "far:model", 0, &bytes).bytes_from_cache, 0);
    // The fills that are under way end before the daemon does.
    assert!(daemon.stop(Signal::TERM).success());
    assert!(fuse.bytes_read() - before < bytes.len() + MIB);
    assert_eq!(["a", "b"].map(|name| host.blocks_in(name).len()), [4, 4]);
    assert_eq!(fs::metadata(host.directory("a/gpuferry-v1")).unwrap().mode() & 0o777, 0o700);

    daemon.restart_with(|serve| host.add_to(serve));
    let (client, before) = (daemon.client(), fuse.bytes_read());
    assert_eq!(load(&client, "far:model", &bytes), bytes.len());
    assert_eq!(load(&client, host.source.join("model"), &bytes), bytes.len());
    assert!(fuse.bytes_read() - before < 4096);
    assert_eq!((stats(&client).hits, stats(&client).miss_bytes), (16, 0));
}

#[test]
fn every_route_serves_any_ranges_from_misses_and_from_hits() {
    for (memory, engine) in [
        (Memory::Shared, Engine::IoUring),
        (Memory::Shared, Engine::Threads),
        (Memory::Staged, Engine::Unspecified),
        (Memory::Gds, Engine::Unspecified),
        (Memory::Heap, Engine::Unspecified),
        (Memory::GpuPool, Engine::Unspecified),
    ] {
        let host = Host::new("");
        let Some(rig) = Rig::new(memory, engine, |serve| host.add_to(serve)) else { continue };
        let bytes = host.put("f", 2, 3 * BLOCK + 777);
        let ranges = [(2 * BLOCK - 5, BLOCK + 782), (1, 10), (4096, MIB), (BLOCK - 3, 70_000), (20, 1)];
        let len = ranges.iter().map(|(_, len)| len + 3).sum();
        for is_hit in [false, true] {
            let (buffer, mut expected, mut at) = (rig.buffer(&vec![9; len]), vec![9; len], 0);
            let mut transfer = rig.read("far:f");
            for (offset, len) in ranges {
                transfer = transfer.segment(offset as u64, buffer.slice(at, len));
                expected[at..][..len].copy_from_slice(&bytes[offset..][..len]);
                at += len + 3;
            }
            let done = rig.run(transfer);
            assert_same(&contents(&buffer), &expected);
            assert_eq!(done.bytes_from_cache == done.bytes, is_hit, "{memory:?}");
            wait_for_fills(&rig.client);
        }
        // The blocks that were read only in part have been completed.
        assert_eq!(load(&rig.client, "far:f", &bytes), bytes.len());
    }
}

#[test]
fn the_auto_route_takes_gds_for_a_hit() {
    let host = Host::new("");
    let Some(rig) = Rig::new(Memory::Gds, Engine::Unspecified, |serve| host.add_to(serve)) else { return };
    let (bytes, buffer) = (host.put("f", 3, 2 * BLOCK), rig.buffer(&vec![0; 2 * BLOCK]));
    let route = || {
        let done =
            rig.client.run(Transfer::read("far:f").copy(gpuferry_client::Copier::Daemon).segment(0, &buffer));
        assert_same(&contents(&buffer), &bytes);
        wait_for_fills(&rig.client);
        done.unwrap().route
    };
    assert_eq!([route(), route()], [Route::Staged, Route::Gds]);
}

#[test]
fn handles_small_reads_and_descriptors_use_the_cache_unless_told_not_to() {
    let host = Host::new("");
    let (bytes, daemon) = (host.put("f", 4, BLOCK + 5000), host.serve());
    let client = daemon.client();
    let handle = client.open(Open::read("far:f")).unwrap();
    assert_eq!(read_at(&client, &handle, 5, &bytes[5..9]).bytes_from_cache, 0);
    wait_for_fills(&client);
    assert_eq!(host.blocks().len(), 1, "a small read fills its own block and no other");
    // So many reads would otherwise move to a ring.
    let buffer = Buffer::new(Device::Host, 4096).unwrap();
    for offset in (0..BLOCK).step_by(BLOCK / 256) {
        let done = client.run(Transfer::read(&handle).segment(offset as u64, &buffer)).unwrap();
        assert_same(&contents(&buffer), &bytes[offset..][..4096]);
        assert_eq!(done.bytes_from_cache, 4096);
    }
    let passed = FileRef::descriptor(fs::File::open(host.source.join("f")).unwrap()).unwrap();
    assert_eq!(load(&client, passed, &bytes), BLOCK);
    let never = Transfer::read(&handle).sharing(Sharing::Never).segment(0, &buffer);
    assert_eq!(client.run(never).unwrap().bytes_from_cache, 0);
    let past_end = Transfer::read("far:f").segment(BLOCK as u64 + 4000, &buffer);
    assert_eq!(assert_fails(client.run(past_end), libc::ENODATA, &["far:f"]).bytes_done(), 1000);

    // The folder `data` is on the same filesystem, and is not cached.
    let other = daemon.put("other", &bytes);
    let passed = FileRef::descriptor(fs::File::open(daemon.path("other")).unwrap()).unwrap();
    assert_eq!(
        [load(&client, &other, &bytes), load(&client, passed, &bytes), load(&client, &other, &bytes)],
        [0; 3]
    );
}

#[test]
fn scattered_reads_get_only_their_own_bytes_until_the_reader_pauses() {
    let Some(fuse) = Fuse::with(&["--read-rate=10M"]) else { return };
    let host = Host::on(fuse.point.path(), "");
    let (bytes, daemon) = (host.put("f", 9, 10 * BLOCK), host.serve());
    let (client, buffer) = (daemon.client(), Buffer::new(Device::Host, 40 * 4096).unwrap());
    let pages = (0..40).map(|index| ((index * MIB) as u64, buffer.slice(index * 4096, 4096)));
    let before = fuse.bytes_read();
    let done = client.run(Transfer::read("far:f").segments(pages)).unwrap();
    assert!(done.bytes_bounced == 0 && fuse.bytes_read() - before < bytes.len() / 2, "{done:?}");
    wait_for_fills(&client);
    assert_eq!(load(&client, "far:f", &bytes), bytes.len());
}

#[test]
fn a_sequential_reader_in_small_steps_reads_the_source_about_once() {
    let Some(fuse) = Fuse::mount() else { return };
    let host = Host::on(fuse.point.path(), "");
    let (bytes, daemon) = (host.put("f", 10, 3 * BLOCK), host.serve());
    let (client, before) = (daemon.client(), fuse.bytes_read());
    let handle = client.open(Open::read("far:f")).unwrap();
    (0..)
        .zip(bytes.chunks(32 << 10))
        .for_each(|(index, part)| drop(read_at(&client, &handle, index << 15, part)));
    wait_for_fills(&client);
    assert!(fuse.bytes_read() - before < bytes.len() / 20 * 21 && host.blocks().len() == 3);
}

#[test]
fn a_container_that_mounts_a_part_of_the_folder_uses_the_cache() {
    require!(is_root() && can_mount(), "it needs to mount");
    let (host, inside) = (Host::new(""), scratch());
    fs::create_dir(host.source.join("llama")).unwrap();
    let (bytes, daemon) = (host.put("llama/f", 5, MIB), host.serve());
    let mut contained = in_own_mounts(
        &format!(r#"mount --bind {:?} "$0""#, host.source.join("llama")),
        inside.path().to_str().unwrap(),
    );
    contained.arg(program()).arg("read").arg(inside.path().join("f")).env("GPUFERRY_SOCKET", &daemon.socket);
    assert_same(&contained.succeeds().stdout, &bytes);
    wait_for_fills(&daemon.client());
    assert_eq!(load(&daemon.client(), "far:llama/f", &bytes), MIB);
}

#[test]
fn the_least_recently_used_file_goes_and_a_scan_spares_a_model_in_use() {
    let host = Host::new("max_bytes = '20M'");
    let (daemon, len) = (host.serve(), 400_000);
    let (client, model) = (daemon.client(), host.put("model", 0, 2 * BLOCK));
    assert_eq!([0; 2].map(|_| load(&client, "far:model", &model)), [0, model.len()]);
    let files =
        Vec::from_iter((1..=150).map(|seed| (format!("far:{seed}"), host.put(&seed.to_string(), seed, len))));
    for (name, bytes) in &files {
        // Reading a file in two steps is not a second use of it.
        read_at(&client, name, 0, &bytes[..len / 2]);
        read_at(&client, name, len / 2, &bytes[len / 2..]);
        wait_for_fills(&client);
        assert!(host.space_of("a").max(host.space_of("b")) <= 10 << 20);
    }
    assert_eq!(load(&client, "far:model", &model), model.len());
    assert_eq!([148, 0].map(|index| load(&client, &files[index].0, &files[index].1)), [len, 0]);
    assert!(stats(&client).evictions > 100);
}

#[test]
fn a_lower_limit_and_another_set_of_directories_apply_to_the_blocks_that_are_there() {
    let host = Host::new("directories = ['b']");
    let (bytes, mut daemon) = (host.put("f", 6, 6 * BLOCK), host.serve());
    load(&daemon.client(), "far:f", &bytes);
    let host = host.configure("");
    daemon.stop(Signal::TERM);
    daemon.restart_with(|serve| host.add_to(serve));
    assert_eq!(load(&daemon.client(), "far:f", &bytes), bytes.len());
    let host = host.configure("max_bytes = '20M'");
    daemon.stop(Signal::TERM);
    daemon.restart_with(|serve| host.add_to(serve));
    eventually("it is trimmed", || host.blocks().len() == 2);
}

/// `GPUFERRY_TEST_BLOCKS=1000000` gives the figures in the manual.
#[test]
fn neither_memory_nor_the_start_depends_on_the_number_of_blocks() {
    let (count, host) = (setting("BLOCKS", 20_000), Host::new("directories = ['a']"));
    let (bytes, mut daemon) = (host.put("f", 7, 100), host.serve());
    load(&daemon.client(), "far:f", &bytes);
    daemon.stop(Signal::TERM);
    // A block of another file differs only in its name and in its trailer, which has the name.
    let block = fs::read(&host.blocks()[0]).unwrap();
    for key in
        (1..count).map(|index| u128::from(index).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835))
    {
        let (name, mut block) = (format!("{key:032x}-0"), block.clone());
        let footer = block.len() - 16;
        block[4098..][..name.len()].copy_from_slice(name.as_bytes());
        let checksum = crc32fast::hash(&block[4096..footer]);
        block[footer + 4..][..4].copy_from_slice(&checksum.to_le_bytes());
        let shard = host.directory(&format!("a/gpuferry-v1/{:02x}", key as u64 >> 56));
        fs::create_dir_all(&shard).unwrap();
        fs::write(shard.join(name), block).unwrap();
    }
    let host = host.configure(&format!("directories = ['a']\nmax_bytes = {}", count * 12_288));

    let started = Instant::now();
    daemon.restart_with(|serve| host.add_to(serve));
    let client = daemon.client();
    assert_eq!(read_at(&client, "far:f", 0, &bytes).bytes_from_cache, 100);
    let (first_hit, new) = (started.elapsed(), host.put("new", 8, 4 * BLOCK));
    assert_eq!([0; 2].map(|_| load(&client, "far:new", &new)), [0, new.len()]);
    let (first_fill, evictions) = (started.elapsed(), stats(&client).evictions);
    let listed = client.list_cache(false).unwrap().files.len() as u64;
    assert!(evictions > 1000 && listed + stats(&client).evictions == count + 1, "{evictions} {listed}");
    let peak = resident_kib(daemon.child.id(), "VmHWM") >> 10;
    println!(
        "{count} blocks: first hit after {first_hit:?}, first fill after {first_fill:?}, {peak} MiB at most"
    );
    assert!(peak < 256);
}
