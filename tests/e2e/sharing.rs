//! The scheduler on a real drive. These check order and amounts; `benches/` measures the times.

use gpuferry_client::{Buffer, Device, Engine, Pending, Priority, Transfer, blocking::Client};

use crate::support::{daemon::Daemon, *};

#[test]
fn a_reader_does_not_wait_behind_eight_gibibytes_of_writes() {
    let _alone = take_the_machine();
    let daemon = Daemon::start();
    let (writer, reader) = (daemon.client(), daemon.client());
    let (source, block) =
        (Buffer::new(Device::Host, 32 * MIB).unwrap(), Buffer::new(Device::Host, 2 * MIB).unwrap());
    let file = daemon.put("in", &random(1, 2 * MIB));
    for (writes, reads) in [(Priority::Bulk, Priority::Urgent), (Priority::Normal, Priority::Normal)] {
        let queued: Vec<_> = (0..256)
            .map(|_| writer.submit(Transfer::write("data:out").segment(0, &source).priority(writes)))
            .collect();
        eventually("the writes are under way", || queued.iter().any(Pending::is_done));
        for _ in 0..20 {
            reader.run(Transfer::read(&file).segment(0, &block).priority(reads)).unwrap();
        }
        let written = queued.iter().filter(|pending| pending.is_done()).count();
        assert!(written < 200, "20 reads waited for {written} of 256 writes");
        queued.iter().for_each(Pending::cancel);
        queued.into_iter().for_each(|pending| drop(pending.wait()));
    }
}

#[test]
fn a_folders_rate_limit_is_kept_and_shared_equally() {
    let _alone = take_the_machine();
    let directory = scratch();
    std::fs::write(directory.path().join("f"), random(1, MIB)).unwrap();
    let daemon = Daemon::configured(&format!(
        "[folders.slow]\npath = {:?}\nbytes_per_second = '20M'",
        directory.path()
    ));
    let buffer = Buffer::new(Device::Host, MIB).unwrap();
    let queue = |client: Client, count| {
        Vec::from_iter((0..count).map(|_| client.submit(Transfer::read("slow:f").segment(0, &buffer))))
    };
    let started = std::time::Instant::now();
    let (deep, shallow) = (queue(daemon.client(), 400), queue(daemon.client(), 25));
    shallow.into_iter().for_each(|pending| drop(pending.wait().unwrap()));
    let done = deep.iter().filter(|pending| pending.is_done()).count();
    assert!((20..60).contains(&done), "the deep queue got {done} while the shallow one got 25");
    assert!((done + 25 - 3) as f64 / started.elapsed().as_secs_f64() < 20.0);
    deep.iter().for_each(Pending::cancel);
}

/// The bytes in the daemon's tables of registered buffers, which the kernel lists as `INDEX: ADDRESS/LENGTH`.
fn registered_bytes(daemon: &Daemon) -> usize {
    let files = std::fs::read_dir(format!("/proc/{}/fdinfo", daemon.child.id())).unwrap();
    let text = String::from_iter(files.flatten().flat_map(|file| std::fs::read_to_string(file.path())));
    text.lines().filter_map(|line| line.split_once(": 0x")?.1.split_once('/')?.1.parse::<usize>().ok()).sum()
}

#[test]
fn a_buffer_is_pinned_piece_by_piece_as_it_is_used_and_until_it_is_released() {
    let (daemon, bytes) = (Daemon::start(), random(1, 100 * MIB));
    let (client, file) = (daemon.client(), daemon.put("f", &bytes));
    let buffer = Buffer::new(Device::Host, bytes.len() + 4096).unwrap();
    let pinned_mib = || registered_bytes(&daemon) / MIB;
    // At this offset, chunks cross from one registered piece into the next.
    let read = || {
        buffer.copy_from(4096, &vec![0; bytes.len()]).unwrap();
        let done = client.run(Transfer::read(&file).segment(0, buffer.slice(4096, bytes.len()))).unwrap();
        assert_same(&contents(&buffer)[4096..], &bytes);
        done
    };
    let first = client.run(Transfer::read(&file).segment(0, buffer.slice(0, MIB))).unwrap();
    require!(first.engine == Engine::IoUring, "io_uring is not available");
    if first.fallbacks.iter().any(|it| it.kind == "unregistered") {
        // The memlock limit has no room for it.
        return assert_eq!(pinned_mib(), 0);
    }
    assert!(pinned_mib() <= 20);
    eventually("it is registered", || (read(), pinned_mib() > 32).1);
    read();
    client.release(&buffer).unwrap();
    assert_eq!(pinned_mib(), 0);
}
