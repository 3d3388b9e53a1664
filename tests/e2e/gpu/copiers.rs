//! Who copies to the GPU, and how many driver calls that takes.

use std::{fs, sync::Arc};

use gpuferry_client::{Buffer, Copier, Device, Route, Transfer, WriteMode, blocking::Client, proto};

use crate::support::{
    child::alone,
    cuda::{self, Allocation, NO_GPU, NOT_DOUBLE},
    daemon::Daemon,
    rig::{Memory, rigs},
    *,
};

fn tensor(len: usize) -> Buffer {
    Arc::new(Allocation::new(len.next_multiple_of(2 * MIB), true)).part(0, len)
}

/// A file for the double's log of this process, which `alone` then names in a variable.
fn own_log(variable: &str) -> (tempfile::NamedTempFile, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = std::env::var(variable).unwrap_or(file.path().display().to_string());
    (file, path)
}

#[test]
fn the_clients_copy_is_exact_needs_no_import_and_is_no_fallback() {
    require!(!cuda::gpus().is_empty(), NO_GPU);
    // io_uring would bring fallbacks of its own where it is missing, or where locked memory is limited.
    let daemon = Daemon::with(|serve| _ = serve.arg("--engine=threads"));
    let bytes = random(1, 150 * MIB + 3);
    let mut options = daemon.options();
    options.strict = true;
    let (client, buffer) =
        (Client::connect_with(options).unwrap(), Buffer::new(Device::Gpu(0), bytes.len() - 5).unwrap());
    let mut watch = client.watch().unwrap();
    let read = Transfer::read(daemon.put("in", &bytes)).segment(5, &buffer);
    for transfer in [read.clone(), Transfer::write("data:out").segment(0, &buffer).mode(WriteMode::Atomic)] {
        let done = client.run(transfer.copy(Copier::Client)).unwrap();
        assert_eq!((done.route, done.copied_by), (Route::Host, Some(Copier::Client)));
        assert!(done.fallbacks.is_empty(), "{}", done.reason);
    }
    assert_same(&daemon.get("out"), &bytes[5..]);
    let event = watch.next().unwrap().unwrap();
    assert_eq!((&event.device, event.completion.unwrap().copied_by()), (&cuda::gpus()[0], Copier::Client));
    assert!(!daemon.log().contains("opened gpu"), "{}", daemon.log());
    assert_fails(
        client.run(read.copy(Copier::Client).route(Route::Staged)),
        libc::EINVAL,
        &["leave one of them"],
    );

    let on_host = Transfer::read("data:in").segment(0, &Buffer::new(Device::Host, 4096).unwrap());
    assert_eq!(client.run(on_host.copy(Copier::Client)).unwrap().copied_by, None);
}

#[test]
fn the_clients_streams_events_and_pinned_buffers_are_made_once() {
    require!(cuda::on_double(), NOT_DOUBLE);
    let (_file, log) = own_log("CUDA_DOUBLE_LOG");
    alone(&[("CUDA_DOUBLE_LOG", &log)], || {
        let (daemon, buffer) = (Daemon::start(), tensor(200 * MIB));
        let client = daemon.client();
        for transfer in [Transfer::write("data:f"), Transfer::read("data:f")].into_iter().cycle().take(6) {
            client.run(transfer.segment(0, &buffer).copy(Copier::Client)).unwrap();
        }
        let count = |event| fs::read_to_string(&log).unwrap().matches(event).count();
        assert_eq!((count("stream-created"), count("pageable-copy")), (2, 0));
        let (events, buffers) = (count("event-created"), count("host-registered"));
        assert!(events <= 4 && (1..=9).contains(&buffers), "{events} events and {buffers} pinned buffers");
    });
}

#[test]
fn auto_weighs_the_import_and_says_why() {
    for rig in rigs(&[Memory::Gds], |_| {}) {
        let file = rig.daemon.put("f", &random(1, 8 * MIB));
        let check = |transfer: Transfer, copier, why| {
            let done = rig.client.run(transfer).unwrap();
            assert_eq!(done.copied_by, Some(copier), "{}", done.reason);
            assert_mentions(&done.reason, &[why]);
        };
        let (small, large) = (tensor(4096), tensor(8 * MIB));
        check(Transfer::read(&file).segment(0, &small), Copier::Client, "an import would take longer");
        check(Transfer::read(&file).segment(0, &large).cached(true), Copier::Client, "needs no import");
        check(Transfer::read(&file).segment(0, &large), Copier::Daemon, "only it can use GPUDirect Storage");
        assert!(rig.client.register(&small).unwrap());
        check(Transfer::read(&file).segment(0, &small), Copier::Daemon, "stays imported");
    }
}

#[test]
fn auto_follows_the_costs_in_the_profile() {
    require!(!cuda::gpus().is_empty(), NO_GPU);
    let daemon = Daemon::start();
    let (file, buffer) =
        (daemon.put("f", &random(1, 4 * MIB)), Buffer::new(Device::Gpu(0), 4 * MIB).unwrap());
    let speed = |rate| Some(proto::CopySpeed { read_bytes_per_second: rate, ..Default::default() });
    for (client_rate, copier) in [(3 << 30, Copier::Client), (1 << 30, Copier::Daemon)] {
        let costs =
            proto::CopyCosts { client: speed(client_rate), staged: speed(2 << 30), ..Default::default() };
        let client = daemon.client();
        let filesystem = client.as_async().daemon().folders[0].filesystem;
        futures::executor::block_on(client.as_async().save_copy_costs(filesystem, costs)).unwrap();
        let done = client.run(Transfer::read(&file).segment(0, &buffer)).unwrap();
        assert_eq!(done.copied_by, Some(copier));
        assert_mentions(&done.reason, &["the drive's profile has that as faster"]);
    }
}

#[test]
fn tune_measures_and_stores_the_costs_also_where_imports_are_refused() {
    require!(cuda::on_double(), NOT_DOUBLE);
    for (imports, has_routes) in [("same-user", true), ("none", false)] {
        let daemon = Daemon::with(|serve| {
            _ = serve.env("CUDA_DOUBLE_IMPORTS", imports).env("CUDA_DOUBLE_CONTEXT_US", "1500000")
        });
        daemon.put("sweep", b"{\"block_size\": [\"1M\"]}");
        let found =
            daemon.command("tune --gpu --nvme_dir . --io_size 4M --sweep_config sweep --apply --json").json();
        let costs = &found["copy_costs"];
        assert!(costs["client"]["write_bytes_per_second"].as_u64() > Some(0), "{costs}");
        for measured in [
            &costs["gds"]["latency_seconds"],
            &costs["staged"]["read_bytes_per_second"],
            &costs["import_seconds"],
        ] {
            assert_eq!(measured.is_number(), has_routes, "{costs}");
        }
        assert_eq!(costs["context_seconds"].as_f64().is_some_and(|it| it > 1.0), has_routes, "{costs}");
        let stored = daemon.command("status --json").json();
        assert_eq!(stored["copy_costs"].as_object().unwrap().values().next(), Some(costs));
    }
}

#[test]
fn strict_auto_takes_the_clients_copy_where_gds_turns_out_to_be_missing() {
    require!(cuda::on_double(), NOT_DOUBLE);
    let daemon = Daemon::with(|serve| _ = serve.env("CUDA_DOUBLE_GDS", "compat").arg("--engine=threads"));
    let (mut options, bytes, buffer) = (daemon.options(), random(1, 4 * MIB), tensor(4 * MIB));
    options.strict = true;
    let done = Client::connect_with(options)
        .unwrap()
        .run(Transfer::read(daemon.put("f", &bytes)).segment(0, &buffer));
    assert_eq!(done.unwrap().copied_by, Some(Copier::Client));
    assert_same(&contents(&buffer), &bytes);
}

#[test]
fn the_commands_take_a_copier() {
    require!(!cuda::gpus().is_empty(), NO_GPU);
    let (daemon, bytes) = (Daemon::start(), random(1, 9 * MIB + 1));
    daemon.put("a", &bytes);
    for copier in ["client", "daemon"] {
        assert_eq!(daemon.command(&format!("cp a b --copy {copier} --json")).json()["copied_by"], copier);
        assert_same(&daemon.command(&format!("read b --copy {copier}")).succeeds().stdout, &bytes);
        daemon
            .command(&format!("write c --copy {copier}"))
            .stdin(fs::File::open(daemon.path("b")).unwrap())
            .succeeds();
        assert_same(&daemon.get("c"), &bytes);
        let bench =
            format!("bench --folder . --io_size 4M --loops 1 --validate --gpu --copy {copier} --json");
        assert_eq!(daemon.command(&bench).json()["copied_by"], copier);
    }
    assert_eq!(
        daemon.command("cp a b --device 0 --json").env("GPUFERRY_COPY", " Client").json()["copied_by"],
        "client"
    );
    assert!(daemon.command("cp a b --json").json()["copied_by"].is_null());
    daemon.command("cp a b --copy both").fails(2, &["auto, daemon, client"]);
    daemon.command("bench --folder . --io_size 4M --copy client").fails(2, &["--copy client needs --gpu"]);
}

/// Counts the driver calls of both processes, once the context, the pools and their threads exist. Those grow on
/// demand over the first transfers.
fn check_calls_for_small_pieces(log: &str, spacing: fn(usize) -> usize) {
    const COUNT: usize = 10_000;
    let calls = || fs::read_to_string(log).unwrap().lines().count();
    for rig in rigs(&[Memory::Staged, Memory::Gds, Memory::GpuPool], |_| {}) {
        let (bytes, buffer) = (random(1, COUNT * 4096), rig.buffer(&vec![0; spacing(COUNT)]));
        let pieces = || (0..COUNT).map(|index| (index as u64 * 4096, buffer.slice(spacing(index), 4096)));
        let read = rig.read(rig.daemon.put("in", &bytes)).segments(pieces());
        for transfer in [read, rig.write("data:out").segments(pieces())] {
            let count = |_| {
                let before = calls();
                rig.run(transfer.clone());
                calls() - before
            };
            let counts = [(); 4].map(count);
            println!("{:?}: {counts:?} driver calls", rig.memory);
            assert!(counts.iter().min() <= Some(&100), "{:?} took {counts:?} calls", rig.memory);
        }
        assert_same(&rig.daemon.get("out"), &bytes);
        assert_same(&contents(&buffer)[spacing(COUNT - 1)..][..4096], &bytes[bytes.len() - 4096..]);
    }
}

#[test]
fn ten_thousand_small_pieces_take_at_most_a_hundred_driver_calls() {
    require!(cuda::on_double(), NOT_DOUBLE);
    let (_file, log) = own_log("CUDA_DOUBLE_CALL_LOG");
    alone(&[("CUDA_DOUBLE_CALL_LOG", &log)], || {
        check_calls_for_small_pieces(&log, |index| index * 5000 + index % 7)
    });
}

#[test]
fn so_do_pieces_that_are_scattered_in_the_file() {
    require!(cuda::on_double(), NOT_DOUBLE);
    let (_file, log) = own_log("CUDA_DOUBLE_CALL_LOG");
    alone(&[("CUDA_DOUBLE_CALL_LOG", &log)], || {
        let (daemon, buffer) = (Daemon::start(), Buffer::new(Device::Gpu(0), 10_000 * 4096).unwrap());
        let (client, bytes) = (daemon.client(), random(1, buffer.len()));
        // This step visits every page once, and no two neighbours in turn.
        let page = |index: usize| index * 4001 % 10_000 * 4096;
        let pieces = (0..10_000).map(|index| (page(index) as u64, buffer.slice(index * 4096, 4096)));
        let read = Transfer::read(daemon.put("f", &bytes)).segments(pieces);
        client.run(read.clone()).unwrap();
        let calls = || fs::read_to_string(&log).unwrap().lines().count();
        let before = calls();
        client.run(read).unwrap();
        println!("{} driver calls", calls() - before);
        assert!(calls() - before <= 100, "it took {} calls", calls() - before);
        assert_same(
            &contents(&buffer),
            &(0..10_000).map(|index| &bytes[page(index)..][..4096]).collect::<Vec<_>>().concat(),
        );
    });
}

#[test]
fn evenly_spaced_pieces_take_no_more_on_a_driver_without_batches() {
    require!(cuda::on_double(), NOT_DOUBLE);
    let (_file, log) = own_log("CUDA_DOUBLE_CALL_LOG");
    let variables = [("CUDA_DOUBLE_CALL_LOG", &*log), ("CUDA_DOUBLE_VERSION", "12020")];
    alone(&variables, || check_calls_for_small_pieces(&log, |index| index * 5000));
}
