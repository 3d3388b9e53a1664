//! Clients that want the same bytes read the source once, and never depend on each other.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use gpuferry_client::{Buffer, Device, Engine, Priority, Sharing, Transfer};
use rustix::process::Signal;

use super::*;
use crate::support::{
    child::{Helper, as_child, say_ready},
    fuse::Fuse,
    rig::{Memory, Rig},
};

const LEN: usize = 10 * BLOCK + 321;

fn source_at(rate: &str) -> Option<(Fuse, Vec<u8>)> {
    let (fuse, bytes) = (Fuse::with(&[&format!("--read-rate={rate}")])?, random(1, LEN));
    fs::write(fuse.backing.path().join("f"), &bytes).unwrap();
    Some((fuse, bytes))
}

fn slow_source() -> Option<(Fuse, Vec<u8>)> {
    source_at("100M")
}

/// Its file takes four seconds to read, so even on a busy machine a test can act before the read has ended.
fn very_slow_source() -> Option<(Fuse, Vec<u8>)> {
    source_at("10M")
}

/// The bytes of the blocks that a daemon has claimed so far, including those that it has cached since.
fn bytes_claimed(client: &Client) -> usize {
    let stats = stats(client);
    (stats.memory_bytes + stats.fill_bytes) as usize
}

/// Two daemons with no cache, and their peer directory.
fn two_daemons(fuse: &Fuse) -> (TempDir, [Daemon; 2]) {
    let peers = scratch();
    let settings = format!("peer_directory = {:?}\nfolders.far.path = {:?}", peers.path(), fuse.point.path());
    (peers, [0; 2].map(|_| Daemon::configured(&settings)))
}

/// Eight clients read the file in steps, each a little after the one before. Returns the source's bytes per byte.
fn read_together(fuse: &Fuse, daemons: &[Daemon], bytes: &[u8], steps: [usize; 2]) -> f64 {
    // They all stay connected, since a file's bytes are freed when its last reader disconnects.
    let clients = Vec::from_iter(daemons.iter().cycle().take(8).map(Daemon::client));
    let before = fuse.bytes_read();
    thread::scope(|scope| {
        for (client, &step) in clients.iter().zip(steps.iter().cycle()) {
            scope.spawn(move || {
                (0..)
                    .zip(bytes.chunks(step))
                    .for_each(|(at, part)| drop(read_at(client, "far:f", at * step, part)))
            });
            thread::sleep(Duration::from_millis(20));
        }
    });
    (fuse.bytes_read() - before) as f64 / bytes.len() as f64
}

#[test]
fn eight_clients_read_the_source_once_whatever_their_steps() {
    let Some((fuse, bytes)) = slow_source() else { return };
    for engine in [Engine::IoUring, Engine::Threads] {
        let daemons = [fuse.serve(engine)];
        let share = read_together(&fuse, &daemons, &bytes, [LEN, 3 * MIB + 11]);
        assert!((1.0..1.05).contains(&share), "{share}");
        assert!(stats(&daemons[0].client()).bytes_shared > 6 * LEN as u64);
        wait_for_fills(&daemons[0].client());
    }
}

#[test]
fn two_daemons_read_the_source_once_with_a_cache_and_without() {
    let Some((fuse, bytes)) = slow_source() else { return };
    let host = Host::on(fuse.point.path(), "");
    let share = read_together(&fuse, &[host.serve(), host.serve()], &bytes, [LEN, 3 * MIB + 11]);
    assert!((1.0..1.05).contains(&share), "{share}");

    let (peers, daemons) = two_daemons(&fuse);
    let share = read_together(&fuse, &daemons, &bytes, [LEN, 2 * BLOCK]);
    assert!((1.0..1.05).contains(&share), "{share}");
    eventually("the shared files have gone", || names_in(&peers.path().join("v1.reads")).is_empty());
}

#[test]
fn a_daemon_keeps_its_bytes_for_another_daemons_reader_after_its_own_has_gone() {
    let Some((fuse, bytes)) = slow_source() else { return };
    let (peers, daemons) = two_daemons(&fuse);
    let ([ahead, behind], before) = (daemons.each_ref().map(Daemon::client), fuse.bytes_read());
    read_at(&behind, "far:f", 0, &bytes[..BLOCK]);
    thread::scope(|scope| {
        let leader = scope.spawn(|| (read_at(&ahead, "far:f", 0, &bytes), drop(ahead)));
        // The other reader stays at the start for longer than the bytes of an unread file are kept.
        let mut last_seen_reading = Instant::now();
        while last_seen_reading.elapsed() < Duration::from_millis(2600) {
            read_at(&behind, "far:f", 0, &bytes[..MIB]);
            if !leader.is_finished() {
                last_seen_reading = Instant::now();
            }
            thread::sleep(Duration::from_millis(100));
        }
    });
    assert_eq!(read_at(&behind, "far:f", BLOCK, &bytes[BLOCK..]).bytes_shared as usize, LEN - BLOCK);
    assert!(fuse.bytes_read() - before < LEN + BLOCK + MIB);
    eventually("the shared files have gone", || names_in(&peers.path().join("v1.reads")).is_empty());
}

#[test]
fn a_daemon_that_is_killed_while_it_fetches_fails_no_reader_of_another() {
    let Some((fuse, bytes)) = very_slow_source() else { return };
    let (peers, [mut first, second]) = two_daemons(&fuse);
    let doomed = first
        .impatient_client()
        .submit(Transfer::read("far:f").segment(0, &Buffer::new(Device::Host, LEN).unwrap()));
    eventually("the fetches have begun", || names_in(&peers.path().join("v1.reads")).len() > 5);
    thread::scope(|scope| {
        scope.spawn(|| read_at(&second.client(), "far:f", 0, &bytes));
        first.stop(Signal::KILL);
    });
    drop(doomed.wait());
    eventually("the shared files have gone", || names_in(&peers.path().join("v1.reads")).is_empty());
}

#[test]
fn each_reader_gets_its_own_copy_on_the_host_or_on_its_gpu() {
    let Some((fuse, bytes)) = slow_source() else { return };
    let Some(rig) =
        Rig::new(Memory::Staged, Engine::Unspecified, |serve| fuse.add_to(serve, Engine::Threads))
    else {
        return;
    };
    let buffers =
        [Device::Gpu(0), Device::Host, Device::Gpu(0)].map(|device| Buffer::new(device, LEN).unwrap());
    let (clients, before) = ([0; 3].map(|_| rig.daemon.client()), fuse.bytes_read());
    // The daemon may need longer to create its context than the first reader needs for the whole file.
    clients.iter().zip(&buffers).for_each(|(client, buffer)| assert!(client.register(buffer).unwrap()));
    let read = |(client, buffer): (&Client, &Buffer)| {
        client.submit(Transfer::read("far:f").copy(gpuferry_client::Copier::Daemon).segment(0, buffer))
    };
    let pending = Vec::from_iter(clients.iter().zip(&buffers).map(read));
    pending.into_iter().for_each(|pending| drop(pending.wait().unwrap()));
    buffers.iter().for_each(|buffer| assert_same(&contents(buffer), &bytes));
    assert!(fuse.bytes_read() - before < LEN + MIB);
}

#[test]
fn a_reader_that_is_stopped_killed_or_cancelled_holds_up_no_other() {
    if let Some((client, _)) = as_child() {
        let pending =
            client.submit(Transfer::read("far:f").segment(0, &Buffer::new(Device::Host, LEN).unwrap()));
        say_ready();
        return drop(pending.wait());
    }
    let Some((fuse, bytes)) = very_slow_source() else { return };
    for signal in [Some(Signal::STOP), Some(Signal::KILL), None] {
        let (daemon, buffers) =
            (fuse.serve(Engine::IoUring), [0; 2].map(|_| Buffer::new(Device::Host, LEN).unwrap()));
        let (clients, before) = ([daemon.client(), daemon.client()], fuse.bytes_read());
        let read = |index: usize| clients[index].submit(Transfer::read("far:f").segment(0, &buffers[index]));
        let (mut process, cancelled) =
            (signal.map(|_| Helper::start(&daemon, "read")), signal.is_none().then(|| read(0)));
        process.iter_mut().for_each(Helper::wait_until_ready);
        eventually("the first reader has begun", || fuse.bytes_read() > before + MIB);
        let second = read(1);
        eventually("the second has joined it", || {
            let unfinished = clients[1].in_flight().unwrap().oldest;
            second.is_done()
                || unfinished.iter().all(|it| it.stage() != proto::Stage::Opening) && unfinished.len() == 2
        });
        if let Some((process, signal)) = process.as_ref().zip(signal) {
            rustix::process::kill_process(rustix::process::Pid::from_child(&process.0), signal).unwrap();
        }
        cancelled.iter().for_each(|pending| pending.cancel());
        assert!(second.wait().unwrap().bytes_shared > 0);
        assert_same(&contents(&buffers[1]), &bytes);
        assert!(fuse.bytes_read() - before < LEN + MIB, "{signal:?}");
        drop(cancelled.map(|pending| pending.wait()));
    }
}

#[test]
fn a_cancel_ends_a_reader_at_once_even_while_its_fetch_is_stuck() {
    let Some((fuse, bytes)) = very_slow_source() else { return };
    let (daemon, buffer) = (fuse.serve(Engine::IoUring), Buffer::new(Device::Host, LEN).unwrap());
    let (client, before) = (daemon.client(), fuse.bytes_read());
    let pending = client.submit(Transfer::read("far:f").segment(0, &buffer));
    eventually("it has begun", || fuse.bytes_read() > before + MIB);
    let _stall = fuse.freeze();
    pending.cancel();
    let done = assert_fails(pending.wait(), libc::ECANCELED, &["cancelled"]).bytes_done() as usize;
    assert_same(&contents(&buffer)[..done], &bytes[..done]);
}

#[test]
fn a_lone_reader_reads_in_place_on_a_local_drive_and_no_more_than_it_asks_on_a_slow_one() {
    let Some((fuse, bytes)) = slow_source() else { return };
    let daemon = fuse.serve(Engine::IoUring);
    let (client, local) = (daemon.client(), daemon.put("f", &bytes));
    let before = fuse.bytes_read();
    for (offset, len) in [(5 * MIB, MIB), (5 * MIB, MIB), (9 * MIB, 4096)] {
        assert_eq!(read_at(&client, "far:f", offset, &bytes[offset..][..len]).bytes_shared, 0);
    }
    assert!((2 * MIB + 4096..2 * MIB + 16_000).contains(&(fuse.bytes_read() - before)));
    thread::sleep(Duration::from_millis(1100));
    for client in [client, daemon.client()] {
        let done = read_at(&client, &local, 0, &bytes[..10 * BLOCK]);
        assert_eq!((done.bytes_bounced, done.bytes_shared, done.reason.as_str()), (0, 0, ""));
    }
}

#[test]
fn on_a_fast_drive_reads_are_shared_once_others_come_or_are_expected() {
    // The limit keeps the first read running, and leaves the drive a local one.
    let (folder, bytes) = (scratch(), random(2, 16 * BLOCK));
    fs::write(folder.path().join("f"), &bytes).unwrap();
    let daemon = Daemon::configured(&format!(
        "folders.near = {{ path = {:?}, bytes_per_second = '24M' }}",
        folder.path()
    ));
    thread::sleep(Duration::from_millis(1100));
    let (clients, buffers) =
        ([0; 4].map(|_| daemon.client()), [0; 4].map(|_| Buffer::new(Device::Host, bytes.len()).unwrap()));
    let from_drive = || {
        let drives = clients[0].stats().unwrap().drives;
        drives.iter().filter(|drive| drive.name != "memory").map(|drive| drive.bytes_read as f64).sum::<f64>()
            / bytes.len() as f64
    };
    let read = |index: usize, sharing| {
        clients[index].submit(Transfer::read("near:f").sharing(sharing).segment(0, &buffers[index]))
    };
    for pending in [0, 1, 2, 3].map(|index| read(index, Sharing::Auto)) {
        pending.wait().unwrap();
    }
    buffers.iter().for_each(|buffer| assert_same(&contents(buffer), &bytes));
    let first = from_drive();
    assert!(first < 1.8, "{first}");

    wait_for_fills(&clients[0]);
    assert_eq!(
        [0, 1].map(|index| read(index, Sharing::Expected).wait().unwrap().bytes_shared),
        [0, bytes.len() as u64]
    );
    assert_eq!(from_drive() - first, 1.0);
    assert_eq!(read(2, Sharing::Never).wait().unwrap().bytes_shared, 0);
}

#[test]
fn bytes_that_were_fetched_before_a_change_are_not_shared_after_it() {
    let Some((fuse, old)) = slow_source() else { return };
    let (daemon, new) = (fuse.serve(Engine::IoUring), random(9, MIB));
    let clients = [daemon.client(), daemon.client()];
    let handle = clients[1].open(gpuferry_client::Open::read("far:f")).unwrap();
    read_at(&clients[0], "far:f", 0, &old[..MIB]);
    super::versions::rewrite_secretly(&fuse.backing.path().join("f"), &new);
    assert_eq!(read_at(&clients[1], &handle, 0, &new).bytes_shared, 0);
    assert_eq!(read_at(&clients[1], "far:f", 0, &new).bytes_shared, 0);
}

#[test]
fn an_urgent_reader_does_not_wait_for_a_bulk_one() {
    let Some((fuse, bytes)) = slow_source() else { return };
    let (daemon, buffers) =
        (fuse.serve(Engine::IoUring), [LEN, MIB].map(|len| Buffer::new(Device::Host, len).unwrap()));
    let (clients, before) = ([daemon.client(), daemon.client()], fuse.bytes_read());
    let bulk = clients[0].submit(Transfer::read("far:f").priority(Priority::Bulk).segment(0, &buffers[0]));
    eventually("it has begun", || fuse.bytes_read() > before + MIB);
    let urgent = Transfer::read("far:f").priority(Priority::Urgent).segment(9 * BLOCK as u64, &buffers[1]);
    let done = clients[1].run(urgent).unwrap();
    assert!(done.bytes_shared == 0 || done.timing.storage < Duration::from_millis(100), "{done:?}");
    assert_same(&contents(&buffers[1]), &bytes[9 * BLOCK..][..MIB]);
    bulk.wait().unwrap();
}

#[test]
fn a_reader_under_a_rate_limit_holds_up_no_reader_of_the_same_cached_file() {
    let host = Host::new("");
    let limited = format!("[folders.slow]\npath = {:?}\ncache = true\nbytes_per_second = '64K'", host.source);
    let host = host.configure(&limited);
    let (bytes, mut daemon) = (host.put("f", 3, 2 * BLOCK), host.serve());
    let (client, buffer) = (daemon.client(), Buffer::new(Device::Host, bytes.len()).unwrap());
    let slow = client.submit(Transfer::read("slow:f").segment(0, &buffer));
    eventually("it is being fetched", || stats(&client).memory_bytes == bytes.len() as u64);
    assert_eq!(read_at(&daemon.client(), "far:f", 0, &bytes).bytes_shared, 0);
    assert!(!slow.is_done());
    slow.cancel();
    assert_fails(slow.wait(), libc::ECANCELED, &[]);
    // The fills would take two minutes.
    daemon.stop(Signal::KILL);
}

#[test]
fn a_limited_job_takes_little_more_than_its_limit_from_the_source() {
    let Some(fuse) = Fuse::with(&[]) else { return };
    let bytes = random(1, 16 * BLOCK);
    fs::write(fuse.backing.path().join("f"), &bytes).unwrap();
    let host = Host::on(fuse.point.path(), "");
    let daemon = host.serve();
    let (client, buffer) = (daemon.client(), Buffer::new(Device::Host, bytes.len()).unwrap());
    client.write_from("data:g", 0, b"x").unwrap();
    let id = client.jobs(Duration::ZERO).unwrap().remove(0).id;
    let limit = |rate| client.steer_job(&id, proto::steer_job_request::Action::BytesPerSecond(rate)).unwrap();
    // A younger file's last blocks are not kept.
    thread::sleep(Duration::from_secs(2));
    limit(MIB as u64);
    let taken_by = |work: &dyn Fn()| {
        let before = fuse.bytes_read();
        work();
        wait_for_fills(&client);
        fuse.bytes_read() - before
    };
    let for_a_second = |pending: gpuferry_client::Pending| {
        thread::sleep(Duration::from_secs(1));
        pending.cancel();
        assert_fails(pending.wait(), libc::ECANCELED, &[]);
    };
    let read_page = |block| drop(read_at(&client, "far:f", block * BLOCK, &bytes[block * BLOCK..][..4096]));
    let pages = taken_by(&|| (0..16).for_each(read_page));
    let whole = taken_by(&|| for_a_second(client.submit(Transfer::read("far:f").segment(0, &buffer))));
    let warmed = taken_by(&|| for_a_second(client.submit(Transfer::warm("far:f"))));
    assert!(pages < BLOCK && whole < 4 * BLOCK && warmed < 2 * BLOCK, "{pages}, {whole}, {warmed}");
    limit(200 * MIB as u64);
    load(&client, "far:f", &bytes);
    assert_eq!(load(&client, "far:f", &bytes), bytes.len());
}

#[test]
fn a_stopped_daemon_holds_up_no_urgent_reader_of_another() {
    let Some((fuse, bytes)) = slow_source() else { return };
    let host = Host::on(fuse.point.path(), "");
    let (mut first, second, buffer) = (host.serve(), host.serve(), Buffer::new(Device::Host, LEN).unwrap());
    let client = first.impatient_client();
    let stopped = client.submit(Transfer::read("far:f").segment(0, &buffer));
    eventually("it has claimed the last blocks", || bytes_claimed(&client) > 9 * BLOCK);
    first.signal(Signal::STOP);
    let buffer = Buffer::new(Device::Host, LEN).unwrap();
    let done = second.client().run(Transfer::read("far:f").priority(Priority::Urgent).segment(0, &buffer));
    first.stop(Signal::KILL);
    drop(stopped.wait());
    // A reader that is not urgent gives up only after this long.
    assert!(done.unwrap().timing.total < Duration::from_secs(5), "it waited for the stopped daemon");
    assert_same(&contents(&buffer), &bytes);
}

#[test]
fn a_daemon_waits_for_one_that_is_slow_and_not_for_one_that_is_stopped() {
    let Some((fuse, bytes)) = very_slow_source() else { return };
    let host = Host::on(fuse.point.path(), "");
    let (mut first, second) = (host.serve(), host.serve());
    let (clients, buffers) = (
        [first.impatient_client(), second.client()],
        [0; 2].map(|_| Buffer::new(Device::Host, LEN).unwrap()),
    );
    let begin = || {
        let handles =
            clients.each_ref().map(|client| client.open(gpuferry_client::Open::read("far:f")).unwrap());
        let read =
            |index: usize| clients[index].submit(Transfer::read(&handles[index]).segment(0, &buffers[index]));
        let (earlier, leader) = (bytes_claimed(&clients[0]), read(0));
        eventually("it has claimed the blocks", || bytes_claimed(&clients[0]) > earlier + 9 * BLOCK);
        let follower = read(1);
        eventually("the other waits", || {
            follower.is_done() || clients[1].in_flight().unwrap().oldest.len() == 1
        });
        thread::sleep(Duration::from_millis(100));
        (leader, follower)
    };
    let (before, (leader, follower), stall) = (fuse.bytes_read(), begin(), fuse.freeze());
    thread::sleep(Duration::from_secs(7));
    drop(stall);
    leader.wait().and(follower.wait()).unwrap();
    assert!(fuse.bytes_read() - before < LEN + MIB);

    clients[0].drop_from_cache(&["/".into()]).unwrap();
    let (leader, follower) = begin();
    first.signal(Signal::STOP);
    let done = follower.wait();
    first.stop(Signal::KILL);
    drop(leader.wait());
    assert!(done.unwrap().timing.total < Duration::from_secs(50), "it waited for the stopped daemon");
    assert_same(&contents(&buffers[1]), &bytes);
}

#[test]
fn readers_finish_when_there_is_too_little_memory_to_share() {
    let Some((fuse, bytes)) = slow_source() else { return };
    let settings = format!("cache.memory_bytes = '8M'\nfolders.far.path = {:?}", fuse.point.path());
    let daemon = Daemon::configured(&settings);
    thread::scope(|scope| {
        let readers = [0; 2].map(|_| scope.spawn(|| read_at(&daemon.client(), "far:f", 0, &bytes)));
        let client = daemon.client();
        while !readers.iter().all(|reader| reader.is_finished()) {
            assert!(stats(&client).memory_bytes <= 8 << 20);
            thread::sleep(Duration::from_millis(5));
        }
    });
}
