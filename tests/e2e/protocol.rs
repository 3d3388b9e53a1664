//! The protocol, as a client with only the `.proto` file meets it.

use std::os::fd::AsFd;

use gpuferry_os::mapping::Mapping;
use gpuferry_proto::{command::Kind, ferry_client::FerryClient, *};
use rustix::fs::{MemfdFlags, SealFlags};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest,
};

use crate::support::{
    MIB, assert_mentions, cuda,
    daemon::Daemon,
    names_in, random,
    raw::{self, Raw},
};

#[track_caller]
fn assert_refused(result: Result<u64, Error>, errno: i32, part: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.errno, errno, "{error}");
    assert_mentions(&error.message, &[part]);
}

#[tokio::test]
async fn health_and_reflection_answer() {
    let daemon = Daemon::start();
    let channel = raw::channel(&daemon.socket).await;
    for service in ["", "gpuferry.v1.Ferry"] {
        let health =
            HealthClient::new(channel.clone()).check(HealthCheckRequest { service: service.into() }).await;
        assert_eq!(health.unwrap().into_inner().status(), ServingStatus::Serving);
    }
    let list = ServerReflectionRequest {
        host: String::new(),
        message_request: Some(MessageRequest::ListServices(String::new())),
    };
    let mut answers = ServerReflectionClient::new(channel)
        .server_reflection_info(tokio_stream::once(list))
        .await
        .unwrap()
        .into_inner();
    assert_mentions(
        &format!("{:?}", answers.message().await.unwrap()),
        &["gpuferry.v1.Ferry", "grpc.health.v1.Health"],
    );
}

#[tokio::test]
async fn bad_transfers_are_refused_and_the_stream_goes_on() {
    let daemon = Daemon::start();
    daemon.put("f", &random(1, 4096));
    let mut raw = Raw::attach(&daemon.socket).await;
    let buffer = raw.buffer(4096).await;
    type Spoil = fn(&mut Transfer);
    let cases: [(Spoil, i32, &str); 12] = [
        (|it| it.segments[0].buffer_offset = 1, libc::EINVAL, "outside their buffer of 4096"),
        (|it| it.segments[0].buffer_offset = u64::MAX, libc::EINVAL, "outside their buffer"),
        (|it| it.segments[0].file_offset = u64::MAX - 9, libc::EFBIG, "file offset"),
        (|it| it.segments[0].buffer = 999, libc::EBADF, "unknown buffer 999"),
        (|it| it.device = "GPU-7".into(), libc::ENODEV, "unknown device 'GPU-7'"),
        (|it| it.route = 9, libc::EINVAL, "route 9 is unknown"),
        (|it| it.direction = 9, libc::EINVAL, "direction 9 is unknown"),
        (|it| it.tuning = Some(Tuning { block_size: 1000, ..Tuning::default() }), libc::EINVAL, "block size"),
        (|it| it.file = None, libc::EINVAL, "a file must be given"),
        (
            |it| it.file = Some(File { source: Some(file::Source::Handle(999)) }),
            libc::EBADF,
            "unknown handle",
        ),
        (
            |it| it.file = Some(File { source: Some(file::Source::Passed(PassedFile::default())) }),
            libc::EINVAL,
            "have not arrived",
        ),
        (|it| it.segments = vec![Segment::default(); 300_000], libc::E2BIG, "at most 262144 segments"),
    ];
    for (spoil, errno, part) in cases {
        let mut transfer = raw::read("f", buffer, 4096);
        spoil(&mut transfer);
        assert_refused(raw.ask(Kind::Transfer(transfer)).await, errno, part);
    }
    raw.ask(Kind::Transfer(Transfer { device: "host".into(), ..raw::read("f", buffer, 4096) }))
        .await
        .unwrap();
}

#[tokio::test]
async fn unsafe_or_unknown_memory_is_refused() {
    let daemon = Daemon::start();
    let mut raw = Raw::attach(&daemon.socket).await;
    let memfd = rustix::fs::memfd_create("test", MemfdFlags::ALLOW_SEALING | MemfdFlags::CLOEXEC).unwrap();
    rustix::fs::ftruncate(&memfd, 1 << 20).unwrap();
    assert_refused(raw.register(&memfd, 1 << 20).await, libc::EINVAL, "F_SEAL_SHRINK");
    rustix::fs::fcntl_add_seals(&memfd, SealFlags::SHRINK).unwrap();
    assert_refused(raw.register(&memfd, 1 << 20).await, libc::EINVAL, "pages missing");
    assert_refused(
        raw.register(Mapping::shareable(4096).unwrap().0, 4097).await,
        libc::EINVAL,
        "memfd of 4096",
    );

    let on = |uuid: &str| {
        let memory = GpuMemory { uuid: uuid.into(), ipc_handle: vec![0; 64], offset: 0, length: 1 };
        Kind::RegisterBuffer(RegisterBuffer { memory: Some(register_buffer::Memory::Gpu(memory)) })
    };
    assert_refused(raw.ask(on("0")).await, libc::ENODEV, "unknown device");
    if let Some(gpu) = cuda::gpus().first() {
        assert_refused(
            raw.ask(on("GPU-00000000-0000-0000-0000-000000000000")).await,
            libc::ENODEV,
            "unknown device",
        );
        assert_refused(raw.ask(on(gpu)).await, libc::EIO, "cuIpcOpenMemHandle");
    }
}

#[tokio::test]
async fn a_release_is_answered_after_the_transfers_and_only_once() {
    let daemon = Daemon::start();
    daemon.put("f", &random(1, MIB));
    let mut raw = Raw::attach(&daemon.socket).await;
    let buffer = raw.buffer(MIB).await;
    let mut slow = raw::read("f", buffer, MIB as u64);
    (slow.segments, slow.tuning) =
        (slow.segments.repeat(1024), Some(Tuning { block_size: 4096, queue_depth: 1, ..Tuning::default() }));
    let transfer = raw.send([Kind::Transfer(slow)]);
    let release = raw.send([Kind::ReleaseBuffer(ReleaseBuffer { buffer })]);
    assert_refused(
        raw.ask(Kind::ReleaseBuffer(ReleaseBuffer { buffer })).await,
        libc::EBADF,
        "unknown buffer",
    );
    raw.send([Kind::Cancel(Cancel { transfer }), Kind::Cancel(Cancel { transfer })]);
    let mut endings: Vec<_> =
        raw.endings(2).await.into_iter().map(|(id, error)| (id, error.map(|it| it.errno))).collect();
    endings.sort();
    assert_eq!(endings, [(transfer, Some(libc::ECANCELED)), (release, None)]);
}

#[tokio::test]
async fn credits_are_per_priority_and_a_half_closed_stream_finishes() {
    let daemon = Daemon::configured("[limits]\ncredits = 1024");
    daemon.put("f", b"x");
    let mut raw = Raw::attach(&daemon.socket).await;
    let buffer = raw.buffer(1).await;
    let read = |priority: Priority| {
        Kind::Transfer(Transfer { priority: priority.into(), ..raw::read("f", buffer, 1) })
    };
    let urgent = raw.send(std::iter::repeat_n(read(Priority::Bulk), 257).chain([read(Priority::Urgent)]));
    raw.requests = tokio::sync::mpsc::unbounded_channel().0;
    let failures: Vec<_> =
        raw.endings(258).await.into_iter().filter_map(|(id, error)| Some((id, error?.errno))).collect();
    assert_eq!(failures, [(urgent - 1, libc::EAGAIN)]);
    assert!(raw.responses.message().await.unwrap().is_none());
}

#[tokio::test]
async fn a_clashing_id_ends_the_stream_and_a_token_works_once() {
    let daemon = Daemon::start();
    let mut raw = Raw::attach(&daemon.socket).await;
    for token in [raw.token.clone(), vec![7; 32]] {
        assert!(matches!(raw::knock(&daemon.socket, token).await.1, side_event::Kind::Refused(_)));
    }
    let id = raw.buffer(1).await;
    raw.requests
        .send(AttachRequest {
            commands: vec![Command { id, kind: Some(Kind::Transfer(Transfer::default())) }],
        })
        .unwrap();
    assert_eq!(raw.responses.message().await.unwrap_err().code(), tonic::Code::InvalidArgument);
}

#[tokio::test]
async fn the_daemon_itself_bars_a_commit_after_a_failed_write() {
    let daemon = Daemon::start();
    let mut raw = Raw::attach(&daemon.socket).await;
    let directory = std::fs::File::open(&daemon.directory).unwrap();
    let passed = PassedFile { descriptors: raw.pass(&[directory.as_fd()]).await, path: "/anywhere/f".into() };
    let file = Some(File { source: Some(file::Source::Passed(passed)) });
    let (direction, mode) = (Direction::Write.into(), WriteMode::Atomic.into());
    let handle = raw.ask(Kind::Open(Open { file, direction, mode, ..Open::default() })).await.unwrap();
    let file = Some(File { source: Some(file::Source::Handle(handle)) });
    raw.ask(Kind::Transfer(Transfer { file, direction, ..raw::read("", 999, 1) })).await.unwrap_err();
    assert_refused(raw.ask(Kind::Close(Close { handle, commit: true })).await, libc::EBADF, "not committed");
    assert!(names_in(&daemon.directory).is_empty());
}

#[tokio::test]
async fn watch_and_stats_account_for_every_transfer() {
    let daemon = Daemon::start();
    daemon.put("f", b"abc");
    let mut ferry = FerryClient::new(raw::channel(&daemon.socket).await);
    let mut watch = ferry.watch(WatchRequest::default()).await.unwrap().into_inner();
    let mut raw = Raw::attach(&daemon.socket).await;
    let buffer = raw.buffer(4).await;
    raw.send([Kind::Labels(Labels { job: "train".into(), rank: "3".into() })]);
    raw.ask(Kind::Transfer(raw::read("f", buffer, 4))).await.unwrap_err();
    let event = watch.message().await.unwrap().unwrap();
    assert_eq!(
        (event.folder.as_str(), event.device.as_str(), event.pid),
        ("data", "host", std::process::id())
    );
    assert_eq!((event.labels.unwrap().job.as_str(), event.completion.unwrap().bytes), ("train", 3));

    // The watcher reads nothing meanwhile.
    for _ in 0..100 {
        raw.send(std::iter::repeat_n(Kind::Transfer(raw::read("f", buffer, 3)), 500));
        assert!(raw.endings(500).await.iter().all(|(_, error)| error.is_none()));
    }
    let (mut seen, mut missed) = (0, 0);
    while seen + missed < 50_000 {
        missed += watch.message().await.unwrap().unwrap().missed;
        seen += 1;
    }
    assert!(missed > 0 && seen + missed == 50_000);
    let stats = ferry.stats(StatsRequest {}).await.unwrap().into_inner();
    assert_eq!((stats.clients, stats.transfers_in_flight), (1, 0));
    assert_eq!(
        stats.traffic.iter().map(|it| (it.transfers, it.errors, it.bytes)).collect::<Vec<_>>(),
        [(50_001, 1, 150_003)]
    );
}
