//! Past a limit, a client gets a quick refusal or waits, and nobody else notices.

use std::{os::unix::process::CommandExt, process::Command};

use gpuferry_client::{Buffer, Device, Open, Transfer, blocking::Client};
use gpuferry_proto::{self as proto, command::Kind};
use proptest::{prelude::*, test_runner::RngSeed};

use crate::support::{
    daemon::Daemon,
    raw::{self, Raw},
    *,
};

#[test]
fn a_users_limits_span_their_connections_and_come_back() {
    let daemon = Daemon::configured(
        "[limits]\nconnections_per_user = 2\nbuffers_per_user = 2\nregistered_bytes_per_user = '1M'\nopen_files_per_user = 1",
    );
    let (first, second) = (daemon.client(), daemon.client());
    assert_fails(
        Client::connect_with(daemon.options()),
        libc::EUSERS,
        &["at most 2 connections", "connections_per_user"],
    );

    let [a, b, c, large] = [1, 1, 1, MIB].map(|len| Buffer::new(Device::Host, len).unwrap());
    first.register(&a).unwrap();
    assert_fails(second.register(&large), libc::EDQUOT, &["1048576 registered bytes"]);
    second.register(&b).unwrap();
    assert_fails(second.register(&c), libc::EMFILE, &["at most 2 buffers", "buffers_per_user"]);
    let file = daemon.put("f", b"x");
    let handle = first.open(Open::read(&file)).unwrap();
    assert_fails(second.open(Open::read(&file)), libc::EMFILE, &["at most 1 open handles"]);

    drop((handle, first));
    second.register(&c).unwrap();
    second.open(Open::read(&file)).unwrap();
    eventually("there is room for a connection", || Client::connect_with(daemon.options()).is_ok());
}

#[test]
fn the_client_stays_within_the_tightest_limits() {
    let daemon = Daemon::configured("[limits]\ncredits = 64\nmessage_bytes = '64K'");
    let (client, bytes) = (daemon.client(), random(1, 20_000));
    let (file, buffer) = (daemon.put("f", &bytes), Buffer::new(Device::Host, 50 * bytes.len()).unwrap());
    let reversed = |copy: usize| (0..20_000).map(move |index| (index, copy * 20_000 + 19_999 - index));
    let submit = |copy| {
        client.submit(
            Transfer::read(&file)
                .segments(reversed(copy).map(|(from, to)| (from as u64, buffer.slice(to, 1)))),
        )
    };
    (0..50).map(submit).collect::<Vec<_>>().into_iter().for_each(|pending| drop(pending.wait().unwrap()));
    assert!(buffer.bytes().unwrap().chunks(20_000).all(|copy| copy.iter().rev().eq(&bytes)));
}

#[tokio::test]
async fn an_oversized_message_ends_only_its_stream() {
    let daemon = Daemon::configured("[limits]\nmessage_bytes = '64K'");
    let (mut offender, mut other) = (Raw::attach(&daemon.socket).await, Raw::attach(&daemon.socket).await);
    offender.send([Kind::Labels(proto::Labels { job: "x".repeat(70_000), rank: String::new() })]);
    assert_mentions(offender.responses.message().await.unwrap_err().message(), &["too large", "65536"]);
    other.buffer(1).await;
    other.requests.send(proto::AttachRequest { commands: vec![proto::Command::default(); 20_000] }).unwrap();
    assert_mentions(other.responses.message().await.unwrap_err().message(), &["at most 8192 commands"]);
}

#[tokio::test]
async fn a_client_that_never_reads_stalls_only_itself() {
    const SENT: usize = 400_000;
    let daemon = Daemon::start();
    daemon.put("f", b"x");
    let (mut deaf, mut other) = (Raw::attach(&daemon.socket).await, Raw::attach(&daemon.socket).await);
    let buffer = other.buffer(1).await;
    for _ in 0..SENT / 1000 {
        deaf.send(std::iter::repeat_n(Kind::Transfer(raw::read("f", 999_999_999, 1)), 1000));
    }
    let mut ferry = proto::ferry_client::FerryClient::new(raw::channel(&daemon.socket).await);
    let (mut refused, mut unchanged) = (0, 0);
    while unchanged < 300 {
        other.ask(Kind::Transfer(raw::read("f", buffer, 1))).await.unwrap();
        let now: u64 = ferry
            .stats(proto::StatsRequest {})
            .await
            .unwrap()
            .into_inner()
            .traffic
            .iter()
            .map(|it| it.errors)
            .sum();
        (refused, unchanged) = (now, if now == refused && now > 0 { unchanged + 1 } else { 0 });
    }
    assert!(refused < SENT as u64 / 2, "the daemon went on reading: {refused}");
    assert_eq!(deaf.endings(SENT).await.len(), SENT);
}

#[test]
fn it_works_unprivileged_with_almost_no_locked_memory() {
    require!(no_system_daemon(), "a daemon is running under /run/gpuferry");
    let (directory, bytes) = (tempfile::tempdir_in("/tmp").unwrap(), random(1, 20 * MIB + 1));
    std::fs::write(directory.path().join("a"), &bytes).unwrap();
    Command::new("cp").arg(program()).arg(directory.path()).succeeds();
    let mut copy = Command::new("sh");
    copy.args(["-c", "ulimit -l 64 && exec ./gpuferry cp a b --json"]).current_dir(&directory).env_clear();
    if is_root() {
        std::os::unix::fs::chown(&directory, Some(41003), None).unwrap();
        copy.uid(41003).gid(41003);
    }
    assert_mentions(copy.json()["reason"].as_str().unwrap(), &["memlock", "ulimit -l"]);
    assert_same(&std::fs::read(directory.path().join("b")).unwrap(), &bytes);
}

/// Small numbers, which may name a real buffer, handle or packet, and numbers at every edge.
fn number() -> impl Strategy<Value = u64> + Clone {
    prop_oneof![6 => 0..8u64, 3 => 0..70_000u64, 1 => (0..64u32, 0..3u64).prop_map(|(bit, off)| (1u64 << bit).wrapping_add(off).wrapping_sub(1)), 1 => Just(u64::MAX)]
}

fn any_file() -> impl Strategy<Value = Option<proto::File>> {
    use proto::file::Source;
    let path = || {
        prop::sample::select(vec!["f", "f", "g", "", ".", "d/", "d/../f", "\0", "f/x"])
            .prop_map(|path| path.as_bytes().to_vec())
    };
    let source = prop_oneof![
        4 => (prop::sample::select(vec!["data", "data", "data", "", "\u{1b}"]), path()).prop_map(|(folder, path)| Source::Path(proto::FolderPath { folder: folder.into(), path })),
        2 => number().prop_map(Source::Handle),
        1 => (number(), path()).prop_map(|(descriptors, path)| Source::Passed(proto::PassedFile { descriptors, path })),
    ];
    prop::option::weighted(
        0.95,
        prop::option::weighted(0.95, source).prop_map(|source| proto::File { source }),
    )
}

fn any_command() -> impl Strategy<Value = Option<Kind>> {
    use proto::register_buffer::Memory;
    let choice = || prop_oneof![8 => 0..2i32, 2 => -1..5i32];
    let buffer = prop_oneof![4 => Just(2), 1 => number()];
    let segment =
        (number(), buffer, number(), number()).prop_map(|(file_offset, buffer, buffer_offset, length)| {
            proto::Segment { file_offset, buffer, buffer_offset, length }
        });
    let tuning = prop::option::weighted(
        0.2,
        (number(), number(), number(), any::<(Option<bool>, Option<bool>)>()).prop_map(
            |(block, depth, parts, (single_submit, sequential_requests))| proto::Tuning {
                parallelism: parts as u32,
                single_submit,
                sequential_requests,
                block_size: (block as u32).wrapping_mul(4096),
                queue_depth: depth as u32,
            },
        ),
    );
    let transfer = (
        any_file(),
        [choice(), choice(), choice(), choice(), choice()],
        prop::collection::vec(segment, 0..4),
        tuning,
        any::<(bool, Option<u32>)>(),
    )
        .prop_map(
            |(file, [direction, route, mode, priority, copy], segments, tuning, (strict, permissions))| {
                Kind::Transfer(proto::Transfer {
                    client_copy_ns: 0,
                    skip_directory_sync: false,
                    cached: permissions.is_some(),
                    allow_misaligned: permissions.is_none(),
                    sharing: copy,
                    warm: strict && permissions.is_none(),
                    file,
                    direction,
                    segments,
                    device: String::new(),
                    route,
                    copy,
                    copy_device: if strict { "GPU-\u{1b}".into() } else { String::new() },
                    mode,
                    priority,
                    tuning,
                    strict,
                    permissions,
                })
            },
        );
    let uuid =
        prop::sample::select(cuda::gpus().into_iter().chain(["".into(), "GPU-é".into()]).collect::<Vec<_>>());
    let memory = prop_oneof![
        (number(), number())
            .prop_map(|(descriptors, length)| Memory::Host(proto::HostMemory { descriptors, length })),
        (uuid.clone(), prop::collection::vec(number(), 0..3), [number(), number(), number()]).prop_map(
            |(uuid, sizes, [descriptors, offset, length])| Memory::GpuChunks(proto::GpuChunks {
                uuid,
                descriptors,
                sizes,
                offset,
                length
            })
        ),
        (uuid, 63..66usize, number(), number()).prop_map(|(uuid, len, offset, length)| Memory::Gpu(
            proto::GpuMemory { uuid, ipc_handle: vec![0; len], offset, length }
        )),
    ];
    let kind = prop_oneof![
        10 => transfer,
        2 => (any_file(), choice(), choice(), number()).prop_map(|(file, direction, mode, expected_size)| Kind::Open(proto::Open { file, direction, mode, expected_size, permissions: None })),
        1 => prop::option::of(memory).prop_map(|memory| Kind::RegisterBuffer(proto::RegisterBuffer { memory })),
        1 => number().prop_map(|buffer| Kind::ReleaseBuffer(proto::ReleaseBuffer { buffer })),
        1 => number().prop_map(|handle| Kind::Flush(proto::Flush { handle })),
        1 => (number(), any::<bool>()).prop_map(|(handle, commit)| Kind::Close(proto::Close { handle, commit })),
        1 => number().prop_map(|transfer| Kind::Cancel(proto::Cancel { transfer })),
    ];
    prop::option::weighted(0.97, kind)
}

#[test]
fn malformed_requests_each_get_one_answer() {
    require!(daemon::can_mount(), "it needs to mount a small tmpfs");
    // Small, since some of these ask for terabytes.
    let daemon = Daemon::on_mount(Some(r#"mount -t tmpfs -o size=16m none "$0""#), |_| {});
    std::fs::create_dir(daemon.path("d")).unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (cases, rng_seed) = (10 * setting("CASES", 40) as u32, RngSeed::Fixed(setting("SEED", 1)));
    let config = ProptestConfig {
        cases,
        rng_seed,
        failure_persistence: None,
        max_shrink_iters: 0,
        ..ProptestConfig::default()
    };
    proptest!(config, |(batches in prop::collection::vec(prop::collection::vec(any_command(), 0..12), 1..4))| runtime.block_on(async {
        ["f", "g"].iter().for_each(|name| drop(std::fs::remove_file(daemon.path(name))));
        daemon.put("f", &[7; 50_000]);
        let mut raw = Raw::attach(&daemon.socket).await;
        assert_eq!(raw.buffer(100_000).await, 2);
        let (file, directory) = (std::fs::File::open(daemon.path("f")).unwrap(), std::fs::File::open(daemon.path("d")).unwrap());
        for descriptors in [&[][..], &[&file], &[&directory, &file]] {
            raw.pass(&descriptors.iter().map(std::os::fd::AsFd::as_fd).collect::<Vec<_>>()).await;
        }
        let mut ids = 3..;
        for batch in batches {
            let commands: Vec<_> = batch.into_iter().zip(&mut ids).map(|(kind, id)| proto::Command { id, kind }).collect();
            let expected: Vec<_> = commands.iter().filter(|it| !matches!(it.kind, Some(Kind::Cancel(_)))).map(|it| it.id).collect();
            raw.requests.send(proto::AttachRequest { commands }).unwrap();
            let mut answered: Vec<_> = raw.endings(expected.len()).await.into_iter().map(|(id, _)| id).collect();
            answered.sort();
            assert_eq!(answered, expected);
        }
    }));
}
