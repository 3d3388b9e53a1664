//! The memory that the daemon imports, and what happens where the driver refuses that.

use std::sync::Arc;

use gpuferry_client::{Buffer, Copier, Device, Route, Transfer};

use crate::support::{
    cuda::{self, Allocation, CHUNK, Chunks, NO_GPU, NOT_DOUBLE},
    daemon::Daemon,
    rig::{Memory, rigs},
    *,
};

#[test]
fn memory_in_more_chunks_than_one_packet_holds_is_imported_by_descriptor() {
    for rig in rigs(&[Memory::Staged, Memory::Gds], |serve| _ = serve.env("CUDA_DOUBLE_IMPORTS", "no-legacy"))
    {
        let (chunks, bytes) = (Chunks::new(67, true), random(1, 65 * CHUNK + 99));
        let buffer = chunks.part(CHUNK + 700, bytes.len());
        rig.run(rig.read(rig.daemon.put("in", &bytes)).segment(0, &buffer));
        assert_same(&contents(&buffer), &bytes);
        // This slice lies across the end of the first packet's chunks.
        let start = 64 * CHUNK - 1000;
        rig.run(rig.write("data:out").segment(0, buffer.slice(start, 5000)));
        assert_same(&rig.daemon.get("out"), &bytes[start..][..5000]);
        rig.client.release(&buffer).unwrap();
        if cuda::on_double() {
            assert_eq!(["chunk-imported", "chunk-unmapped"].map(|it| rig.daemon.cuda_count(it)), [66, 66]);
        }
    }
}

#[test]
fn a_chunk_that_was_mapped_anew_is_imported_anew() {
    for rig in rigs(&[Memory::Staged], |_| {}) {
        let chunks = Chunks::new(3, true);
        let buffer = chunks.part(0, 3 * CHUNK);
        for seed in 0..3 {
            let bytes = random(seed, 3 * CHUNK);
            rig.run(rig.read(rig.daemon.put("f", &bytes)).segment(0, &buffer));
            assert_same(&contents(&buffer), &bytes);
            chunks.replace(seed as usize);
        }
    }
}

#[test]
fn the_client_copies_what_must_not_or_cannot_be_shared() {
    require!(!cuda::gpus().is_empty(), NO_GPU);
    let (daemon, bytes) = (Daemon::start(), random(1, 3 * MIB));
    let (client, file) = (daemon.client(), daemon.put("f", &bytes));
    let odd_size = Arc::new(Allocation::new(3 * MIB, true)).part(0, 3 * MIB);
    for (buffer, why) in
        [(odd_size, "no multiple of 2 MiB"), (Chunks::new(2, false).part(0, 3 * MIB), "descriptors")]
    {
        assert!(!client.register(&buffer).unwrap());
        let read = Transfer::read(&file).segment(0, &buffer);
        assert_mentions(&client.run(read.clone()).unwrap().reason, &["staged by the client", why]);
        assert_same(&contents(&buffer), &bytes);
        assert_fails(client.run(read.copy(Copier::Daemon)), libc::EOPNOTSUPP, &[why, "auto or client"]);
    }
    // gpuferry's own memory can be shared whatever its size, and small buffers share a block.
    let own = [1, 4097, 4097, 3 * MIB].map(|len| Buffer::new(Device::Gpu(0), len).unwrap());
    let read = |buffer| client.run(Transfer::read(&file).segment(0, buffer).copy(Copier::Daemon));
    own.iter().for_each(|buffer| drop(read(buffer).unwrap()));
    own.iter().for_each(|buffer| assert_same(&contents(buffer), &bytes[..buffer.len()]));
}

#[test]
fn refused_imports_do_not_make_a_context_each() {
    require!(cuda::on_double(), NOT_DOUBLE);
    let (daemon, bytes) =
        (Daemon::with(|serve| _ = serve.env("CUDA_DOUBLE_IMPORTS", "none")), random(1, 2 * MIB));
    let (client, file) = (daemon.client(), daemon.put("a", &bytes));
    let read = || Transfer::read(&file).segment(0, &Buffer::new(Device::Gpu(0), 2 * MIB).unwrap());
    for _ in 0..20 {
        let done = client.run(read()).unwrap();
        assert_mentions(&done.reason, &["staged by the client", "refuses the import"]);
    }
    assert_eq!((daemon.cuda_count("import-refused"), daemon.cuda_count("context-created")), (1, 1));

    // The daemon remembers too, for the job's other processes and for those that insist.
    assert_fails(client.run(read().route(Route::Staged)), libc::EOPNOTSUPP, &["refuses the import"]);
    let contexts = daemon.cuda_count("context-created");
    eventually("the context goes", || daemon.cuda_count("context-destroyed") == contexts);
    for _ in 0..3 {
        assert_eq!(daemon.command("cp a b --device 0 --json").json()["copied_by"], "client");
    }
    assert_same(&daemon.get("b"), &bytes);
    assert_eq!(daemon.cuda_count("context-created"), contexts);
}

#[test]
fn a_slow_import_holds_up_no_other() {
    require!(cuda::on_double(), NOT_DOUBLE);
    let daemon = Daemon::with(|serve| _ = serve.env("CUDA_DOUBLE_IMPORT_US", "3000000"));
    let (client, block) = (daemon.client(), Arc::new(Allocation::new(2 * MIB, true)));
    let (first, file) = (block.part(0, 4096), daemon.put("f", &[1; 4096]));
    assert!(client.register(&first).unwrap());
    let read = |buffer: &Buffer| {
        client.submit(Transfer::read(&file).segment(0, buffer.slice(0, 4096)).copy(Copier::Daemon))
    };
    let slow = read(&Buffer::new(Device::Gpu(0), 2 * MIB).unwrap());
    std::thread::sleep(STRAGGLER_TIME);
    read(&block.part(4096, 4096)).wait().unwrap();
    assert_eq!(daemon.cuda_count("imported"), 1, "the second part of the block waited for the slow import");
    slow.wait().unwrap();
}

#[test]
fn the_operator_chooses_when_the_daemon_holds_a_context() {
    require!(!cuda::gpus().is_empty(), NO_GPU);
    let (never, bytes) = (Daemon::configured("gpu_context = 'Never'"), random(1, 3 * MIB));
    never.put("a", &bytes);
    assert_mentions(
        never.command("cp a b --device 0 --json").json()["reason"].as_str().unwrap(),
        &["gpu_context"],
    );
    assert_same(&never.get("b"), &bytes);
    never.command("cp a b --copy daemon").fails(1, &["gpu_context is set to never"]);
    assert!(!never.log().contains("opened gpu"));

    let early = Daemon::with(|serve| _ = serve.arg("--gpu-context=start"));
    eventually("every GPU is open", || early.log().matches("opened gpu").count() == cuda::gpus().len());
    early.put("a", &bytes);
    early.command("cp a b --device 0").succeeds();
    std::thread::sleep(4 * STRAGGLER_TIME);
    assert!(!early.log().contains("closed"));
    command().args(["serve", "--gpu-context=always"]).fails(2, &["start, first_use, never"]);
}
