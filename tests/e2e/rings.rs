//! Small reads that come close together, and so go through a ring.

use std::{
    collections::VecDeque,
    fs,
    io::{BufRead, BufReader},
    process::Stdio,
    thread,
    time::Duration,
};

use gpuferry_client::{Buffer, Device, Handle, Open, Pending, Transfer, WriteMode, blocking::Client};
use gpuferry_os::mapping::Mapping;
use gpuferry_proto::{self as proto, command::Kind, ring::Page};
use rand::{Rng, SeedableRng, rngs::SmallRng};
use rustix::process::Signal;

use crate::support::{daemon::Daemon, raw::Raw, *};

fn ring_reads(client: &Client) -> u64 {
    client.stats().unwrap().drives.iter().map(|drive| drive.ring_reads).sum()
}

/// A range that lies in the buffer as it does in the file.
fn read(file: &Handle, buffer: &Buffer, at: usize, len: usize) -> Transfer {
    Transfer::read(file).segment(at as u64, buffer.slice(at, len))
}

/// Returns once a ring is in use.
fn warm(client: &Client, file: &Handle, buffer: &Buffer) {
    let before = ring_reads(client);
    eventually("a ring opens", || {
        (0..20).for_each(|_| _ = client.run(read(file, buffer, 0, 512)).unwrap());
        ring_reads(client) > before
    });
}

fn rig(engine: &str, len: usize) -> (Daemon, Client, Handle, Buffer, Vec<u8>) {
    let (daemon, bytes) = (Daemon::configured(&format!("engine = '{engine}'")), random(1, len));
    let client = daemon.client();
    let file = client.open(Open::read(daemon.put("f", &bytes))).unwrap();
    let buffer = Buffer::new(Device::Host, len + 4096).unwrap();
    warm(&client, &file, &buffer);
    (daemon, client, file, buffer, bytes)
}

#[test]
fn any_ranges_from_many_threads_land_exactly_and_are_counted() {
    for engine in ["auto", "threads"] {
        let (_daemon, client, file, buffer, bytes) = rig(engine, 16 * MIB);
        let transfers = || client.stats().unwrap().traffic.iter().map(|it| it.transfers).sum::<u64>();
        client.release(&buffer).unwrap();
        let (mut expected, counted, by_ring) = (random(2, buffer.len()), transfers(), ring_reads(&client));
        buffer.copy_from(0, &expected).unwrap();
        // Deeper than a ring, and one at a time with pauses in which both ends fall asleep.
        let ranges = thread::scope(|scope| {
            let reader = |(part, depth): (usize, usize)| {
                let (client, file, buffer) = (&client, &file, &buffer);
                scope.spawn(move || {
                    let (mut random, mut waiting) = (SmallRng::seed_from_u64(part as u64), VecDeque::new());
                    let finish = |(pending, len): (Pending, usize)| {
                        let done = pending.wait().unwrap();
                        assert!(done.bytes == len as u64 && done.timing.total >= done.timing.storage);
                    };
                    let ranges = Vec::from_iter((0..1024).map(|index| {
                        let (start, len) = (part * 4 * MIB + index * 4096, random.random_range(1..4000));
                        let (at, len) =
                            if index % 2 == 0 { (start, 4096) } else { (start + 4000 - len, len) };
                        waiting.push_back((client.submit(read(file, buffer, at, len)), len));
                        waiting.drain(..(waiting.len() + 1).saturating_sub(depth)).for_each(finish);
                        thread::sleep(
                            Duration::from_micros(random.random_range(0..500)) * u32::from(index % 8 == 0),
                        );
                        at..at + len
                    }));
                    waiting.into_iter().for_each(finish);
                    ranges
                })
            };
            [(0, 1), (1, 1), (2, 16), (3, 1024)].map(reader).map(|thread| thread.join().unwrap())
        });
        ranges.into_iter().flatten().for_each(|range| expected[range.clone()].copy_from_slice(&bytes[range]));
        assert_same(&contents(&buffer), &expected);
        client.close(file).unwrap();
        assert!(ring_reads(&client) > by_ring && transfers() - counted == 4096);
    }
}

#[test]
fn a_failure_is_explained_as_for_any_transfer() {
    let (_daemon, client, file, buffer, _) = rig("auto", 10_000);
    let error =
        assert_fails(client.run(read(&file, &buffer, 8192, 4096)), libc::ENODATA, &["data:f", "10000"]);
    assert_eq!(error.bytes_done(), 10_000 - 8192);
    assert_fails(client.run(Transfer::read(&file).segment(u64::MAX, buffer.slice(0, 1))), libc::EFBIG, &[]);
    assert_fails(client.run(read(&file, &buffer, buffer.len(), 1)), libc::EINVAL, &[]);
    let guard = buffer.bytes().unwrap();
    assert_fails(client.run(read(&file, &buffer, 0, 1)), libc::EBUSY, &["borrowed"]);
    drop(guard);
    let late = read(&file, &buffer, 0, 1);
    client.close(file).unwrap();
    assert_fails(client.run(late), libc::EBADF, &["closed"]);
}

#[test]
fn reads_that_nobody_waits_for_end_and_a_commit_follows_them() {
    let (daemon, client, _, buffer, bytes) = rig("auto", MIB);
    let file = client.open(Open::write("data:new", WriteMode::Atomic)).unwrap();
    eventually("the buffer is free", || buffer.copy_from(0, &bytes).is_ok());
    client.run(Transfer::write(&file).segment(0, buffer.slice(0, MIB))).unwrap();
    let target = Buffer::new(Device::Host, MIB).unwrap();
    warm(&client, &file, &target);
    (0..256).for_each(|index| drop(client.submit(read(&file, &target, index * 4096, 4096))));
    eventually("they end", || target.bytes().is_ok());
    assert_same(&contents(&target), &bytes);
    (0..256).for_each(|index| drop(client.submit(read(&file, &target, index * 4096, 4096))));
    client.commit(file).unwrap();
    assert!(target.bytes().is_ok() && names_in(&daemon.directory) == ["f", "new"]);
}

#[test]
fn a_stream_of_reads_outlives_its_daemon() {
    let (mut daemon, client, file, buffer, bytes) = rig("auto", 4 * MIB);
    for signal in [Signal::KILL, Signal::TERM, Signal::KILL] {
        buffer.copy_from(0, &vec![0; 4 * MIB]).unwrap();
        warm(&client, &file, &buffer);
        let submit = |index: usize| client.submit(read(&file, &buffer, index * 16384, 16384));
        let mut pending = Vec::from_iter((0..200).map(submit));
        daemon.signal(signal);
        pending.extend((200..256).map(submit));
        daemon.restart();
        pending.into_iter().for_each(|it| _ = it.wait().unwrap());
        assert_same(&contents(&buffer)[..4 * MIB], &bytes);
    }
}

#[test]
fn an_idle_ring_lets_go_of_its_file_and_its_thread_sleeps() {
    let (daemon, client, file, buffer, _) = rig("auto", MIB);
    let open = || {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", daemon.child.id())).unwrap().flatten();
        descriptors.filter(|it| fs::read_link(it.path()).is_ok_and(|path| path.ends_with("f"))).count()
    };
    assert!(open() > 0);
    drop((file, buffer));
    eventually("it is closed", || open() == 0);
    let cpu = || client.stats().unwrap().cpu_ns;
    eventually("it rests", || {
        let before = cpu();
        thread::sleep(Duration::from_millis(200));
        cpu() - before < 10_000_000
    });
}

#[tokio::test]
async fn a_spoiled_page_harms_nothing_and_a_ring_holds_its_handle() {
    let daemon = Daemon::start();
    daemon.put("f", &[7; 8192]);
    let mut raw = Raw::attach(&daemon.socket).await;
    let [(page_file, page), (buffer_file, memory)] =
        [size_of::<Page>(), 8192].map(|len| Mapping::shareable(len).unwrap());
    let page_id = raw.register(page_file, size_of::<Page>() as u64).await.unwrap();
    let buffer = raw.register(buffer_file, 4096).await.unwrap();
    let handle =
        raw.ask(Kind::Open(proto::Open { file: raw::in_data("f"), ..Default::default() })).await.unwrap();
    let ring = proto::Ring { page: page_id, handle, buffer, priority: 0 };
    for bad in [
        proto::Ring { page: buffer, ..ring },
        proto::Ring { handle: 999, ..ring },
        proto::Ring { priority: 9, ..ring },
    ] {
        assert!(raw.ask(Kind::Ring(bad)).await.is_err());
    }

    // SAFETY: `page` is mapped until the test ends.
    let shared = unsafe { Page::at(page.address()) };
    let put = |reads: &[[u64; 4]]| {
        // SAFETY: no ring is using the page.
        unsafe { page.as_ptr().write_bytes(0, size_of::<Page>()) };
        reads.iter().zip(0..).for_each(|(read, number)| shared.reads.put(number, *read));
    };
    for bad in [[1, 0, 4000, 200], [2, 0, u64::MAX, 2], [3, u64::MAX, 0, 1], [4, 0, 0, 0]] {
        put(&[[5, 0, 0, 4096], bad]);
        // A count that promises reads without end.
        shared.reads.put(u64::MAX - 1, [0; 4]);
        assert_eq!(raw.ask(Kind::Ring(ring)).await.unwrap_err().errno, libc::ECANCELED);
        let results = Vec::from_iter((0..shared.results.count()).map(|number| shared.results.get(number)));
        assert_eq!(
            Vec::from_iter(results.iter().map(|it| (it[0], it[1] != 0))),
            [(bad[0], false), (5, true)]
        );
    }
    // SAFETY: it is mapped, and every ring has ended.
    let bytes = unsafe { std::slice::from_raw_parts(memory.as_ptr(), 8192) };
    assert!(bytes[..4096] == [7; 4096] && bytes[4096..] == [0; 4096]);

    put(&[]);
    let first = raw.send(std::iter::repeat_n(Kind::Ring(ring), 64)) - 63;
    assert_eq!(raw.ask(Kind::Ring(ring)).await.unwrap_err().errno, libc::EMFILE);
    let close = Kind::Close(proto::Close { handle, commit: false });
    assert_eq!(raw.ask(close.clone()).await.unwrap_err().errno, libc::EBUSY);
    raw.send((first..first + 64).map(|transfer| Kind::Cancel(proto::Cancel { transfer })));
    raw.endings(64).await;
    raw.ask(close).await.unwrap();
}

#[test]
fn a_buffer_is_released_beside_a_stream_of_reads_and_watchers_see_each() {
    let (_daemon, client, file, buffer, _) = rig("auto", MIB);
    let mut watch = client.watch().unwrap();
    thread::scope(|scope| {
        let releases = scope.spawn(|| {
            (0..20).for_each(|_| {
                thread::sleep(Duration::from_millis(5));
                client.release(&buffer).unwrap();
            })
        });
        while !releases.is_finished() {
            client.submit(read(&file, &buffer, 0, 512)).wait_reusable();
            thread::sleep(Duration::from_millis(1));
        }
    });
    warm(&client, &file, &buffer);
    client.run(read(&file, &buffer, 0, 777)).unwrap();
    assert!(watch.any(|event| event.is_ok_and(|it| it.path == b"f" && it.completion.unwrap().bytes == 777)));
}

#[test]
fn cancelling_some_reads_spares_the_others() {
    let (daemon, client, file, buffer, _) = rig("auto", MIB);
    // They may all be too far along, so it can take a few tries.
    eventually("one is cancelled", || {
        warm(&client, &file, &buffer);
        daemon.signal(Signal::STOP);
        let pending = Vec::from_iter((0..256).map(|_| client.submit(read(&file, &buffer, 0, 100 << 10))));
        pending[1..].iter().for_each(Pending::cancel);
        daemon.signal(Signal::CONT);
        let errors = Vec::from_iter(pending.into_iter().map(|it| it.wait().err().map(|error| error.errno())));
        assert!(errors[0].is_none() && errors.iter().flatten().all(|&errno| errno == libc::ECANCELED));
        errors[..200].iter().any(Option::is_some)
    });
}

#[test]
fn every_read_of_a_ring_reaches_the_recorder_and_a_plain_watcher() {
    const READS: usize = 3000;
    let (daemon, client, file, buffer, _) = rig("auto", READS * 4096);
    client.release(&buffer).unwrap();
    let mut events = client.watch().unwrap();
    let mut recorder = daemon.command("trace record -o trace.json").stderr(Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(recorder.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(said.any(|line| line.starts_with("Recording")));

    let by_ring = ring_reads(&client);
    for first in (0..READS).step_by(50) {
        let reads =
            (first..first + 50).map(|index| client.submit(read(&file, &buffer, index * 4096, index + 1)));
        Vec::from_iter(reads).into_iter().for_each(|it| _ = it.wait().unwrap());
    }
    assert!(ring_reads(&client) > by_ring);
    let each_length_once = |mut lengths: Vec<u64>| {
        lengths.sort();
        lengths.into_iter().eq(1..=READS as u64)
    };
    let watched = Vec::from_iter(events.by_ref().take(READS).map(Result::unwrap));
    assert!(watched.iter().all(|event| event.more.is_empty() && event.missed == 0));
    assert!(each_length_once(watched.into_iter().map(|event| event.completion.unwrap().bytes).collect()));

    eventually("the trace has each read once", || {
        let trace: serde_json::Value = serde_json::from_slice(&daemon.get("trace.json")).unwrap_or_default();
        let slices =
            trace["traceEvents"].as_array().into_iter().flatten().filter(|it| it["name"] == "read data:f");
        each_length_once(slices.map(|it| it["args"]["bytes"].as_u64().unwrap()).collect())
    });
    rustix::process::kill_process(rustix::process::Pid::from_child(&recorder), Signal::INT).unwrap();
    assert_eq!(said.last().unwrap(), format!("Recorded {READS} transfers, and missed 0"));
    assert!(recorder.wait().unwrap().success());
}
