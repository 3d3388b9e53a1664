//! What is particular to GPU memory.

mod copiers;
mod imports;
mod ordering;
mod start_up;

use std::sync::Arc;

use gpuferry_client::{Buffer, Device, Route, Transfer, WriteMode};

use crate::support::{
    cuda::{self, Allocation, NO_GPU, NOT_DOUBLE},
    daemon::Daemon,
    rig::{Memory, rigs},
    *,
};

#[test]
fn a_slice_of_a_larger_allocation_gets_the_right_bytes() {
    for rig in rigs(&[Memory::Staged, Memory::Gds, Memory::GpuPool], |_| {}) {
        let block = Arc::new(Allocation::new(20 * MIB, rig.memory != Memory::GpuPool));
        let (at, mut expected, bytes) = (7 * MIB + 512, random(1, 20 * MIB), random(2, 4 * MIB));
        let (whole, tensor) = (block.part(0, 20 * MIB), block.part(at, 4 * MIB));
        whole.copy_from(0, &expected).unwrap();
        rig.run(rig.write("data:out").segment(0, &tensor));
        assert_same(&rig.daemon.get("out"), &expected[at..][..4 * MIB]);
        rig.run(rig.read(rig.daemon.put("in", &bytes)).segment(0, &tensor));
        expected[at..][..4 * MIB].copy_from_slice(&bytes);
        assert_same(&contents(&whole), &expected);
        if rig.memory == Memory::GpuPool {
            let named = Transfer::read("data:in").segment(0, &tensor).route(Route::Staged);
            assert_fails(rig.client.run(named), libc::EOPNOTSUPP, &["staged route cannot run", "CUDA IPC"]);
        }
    }
}

#[test]
fn tensors_of_one_allocation_share_one_import() {
    require!(!cuda::gpus().is_empty(), NO_GPU);
    let daemon = Daemon::start();
    let (client, block, bytes) = (daemon.client(), Arc::new(Allocation::new(8 * MIB, true)), random(1, MIB));
    let (first, second) = (block.part(0, MIB), block.part(4 * MIB, MIB));
    assert!(client.register(&first).unwrap() && client.register(&second).unwrap());
    client.release(&first).unwrap();
    client.run(Transfer::read(daemon.put("f", &bytes)).segment(0, &second)).unwrap();
    assert_same(&contents(&second), &bytes);
    client.release(&second).unwrap();
    if cuda::on_double() {
        assert_eq!((daemon.cuda_count("imported"), daemon.cuda_count("import-closed")), (1, 1));
        assert_fails(
            client.register(&block.part(7 * MIB, 2 * MIB)),
            libc::EINVAL,
            &["outside the GPU allocation"],
        );
    }
}

#[test]
fn one_transfer_may_mix_every_kind_of_memory() {
    require!(!cuda::gpus().is_empty(), NO_GPU);
    let daemon = Daemon::start();
    let (client, len) = (daemon.client(), 5 * MIB + 1);
    let last_gpu = Device::Gpu(cuda::gpus().len() as u32 - 1);
    let mut buffers =
        [Device::Gpu(0), Device::Host, last_gpu].map(|device| Buffer::new(device, len).unwrap()).to_vec();
    buffers.extend([vec![0; len].into(), Arc::new(Allocation::new(len, false)).part(0, len)]);
    let segments = || buffers.iter().enumerate().map(|(index, buffer)| ((index * len) as u64, buffer.into()));
    let bytes = random(1, 5 * len);
    client.run(Transfer::read(daemon.put("in", &bytes)).segments(segments())).unwrap();
    assert_same(&buffers.iter().flat_map(contents).collect::<Vec<_>>(), &bytes);
    client.run(Transfer::write("data:out").segments(segments()).mode(WriteMode::Atomic)).unwrap();
    assert_same(&daemon.get("out"), &bytes);
}

#[test]
fn auto_takes_gds_for_large_ranges_and_says_why() {
    for rig in rigs(&[Memory::Gds], |_| {}) {
        let (file, buffer) = (rig.daemon.put("f", &random(1, 4 * MIB)), rig.buffer(&vec![0; 4 * MIB]));
        for (len, route, why) in
            [(4 * MIB, Route::Gds, "works for this file"), (4096, Route::Staged, "under 256 KiB")]
        {
            let done = rig.client.run(Transfer::read(&file).segment(0, buffer.slice(0, len))).unwrap();
            assert_eq!(done.route, route);
            assert_mentions(&done.reason, &[why]);
        }
        // Neither route may leave the driver or cuFile to add a copy of its own.
        assert_eq!(rig.daemon.cuda_count("pageable-copy") + rig.daemon.cuda_count("cufile-bounced"), 0);
    }
}

fn assert_gds_is_refused(variable: &str, value: &str, why: &str) {
    let daemon = Daemon::with(|serve| _ = serve.env(variable, value));
    let bytes = random(1, 3 * MIB);
    daemon.put("a", &bytes);
    let auto = daemon.command("cp a b --device 0 --json").json();
    assert_eq!(auto["route"], "staged");
    assert_mentions(auto["reason"].as_str().unwrap(), &[why]);
    assert_same(&daemon.get("b"), &bytes);
    daemon.command("cp a c --device 0 --route gds").fails(1, &["gds route cannot", why]);
    daemon.command("cp a c --device 0").env("GPUFERRY_STRICT", "1").fails(1, &["strict"]);
    assert_eq!(names_in(&daemon.directory), ["a", "b"]);
}

#[test]
fn compatibility_mode_is_not_taken_for_gds() {
    require!(!cuda::gpus().is_empty(), NO_GPU);
    require!(gpuferry_gpu::cufile::installed_version().is_ok(), "cuFile is not installed");
    assert_gds_is_refused("CUFILE_FORCE_COMPAT_MODE", "true", "compatibility mode");
    if cuda::on_double() {
        assert_gds_is_refused("CUDA_DOUBLE_GDS", "compat", "compatibility mode");
        assert_gds_is_refused("CUDA_DOUBLE_GDS", "no-mount", "mount has no GPUDirect Storage");
    }
}

#[test]
fn a_cufile_that_never_opens_is_given_up() {
    require!(cuda::on_double(), NOT_DOUBLE);
    assert_gds_is_refused("CUDA_DOUBLE_GDS", "hang", "did not open within");
}

#[test]
fn reordered_devices_reach_the_right_gpu_and_no_other() {
    let gpus = cuda::gpus();
    require!(gpus.len() >= 2, "it needs two GPUs");
    let daemon = Daemon::start();
    let (client, bytes) = (daemon.client(), random(1, 3 * MIB));
    let mut watch = client.watch().unwrap();
    daemon.put("a", &bytes);
    assert_eq!(client.describe().unwrap().gpus.len(), gpus.len());
    daemon
        .command("cp a b --device 0")
        .env("CUDA_VISIBLE_DEVICES", format!("{},{}", gpus[1], gpus[0]))
        .succeeds();
    assert_same(&daemon.get("b"), &bytes);
    assert_eq!(watch.next().unwrap().unwrap().device, gpus[1]);
    if cuda::on_double() {
        eventually("the daemon's context goes", || daemon.cuda_count("context-destroyed") == 1);
        assert!(daemon.cuda_events().iter().all(|(_, _, gpu)| *gpu == 1), "{:?}", daemon.cuda_events());
        // And it comes back.
        daemon.command("cp a c --device 1 --route gds").succeeds();
        assert_eq!((daemon.cuda_count("context-created"), daemon.get("c") == bytes), (2, true));
    }
}

#[test]
fn a_folders_default_device_is_numbered_as_in_nvidia_smi() {
    require!(cuda::gpus().len() >= 2, "it needs two GPUs");
    let (directory, second) = (scratch(), gpuferry_gpu::nvml::uuid_by_index(1).unwrap().to_string());
    let folder = format!("--folder=fast={}:1", directory.path().display());
    let daemon = Daemon::with(|serve| _ = serve.arg(&folder).env("CUDA_VISIBLE_DEVICES", &second));
    daemon.put("a", b"abc");
    assert_eq!(daemon.command("cp a fast:b --json").json()["device"], second);
    assert_eq!(daemon.command("cp a fast:b --json --device host").json()["route"], "host");
    // A GPU that the daemon cannot see is staged by the client.
    let hidden = gpuferry_gpu::nvml::uuid_by_index(0).unwrap();
    let done = daemon.command(&format!("cp a c --json --device {hidden}")).json();
    assert_mentions(done["reason"].as_str().unwrap(), &["staged by the client", "unknown device"]);
    daemon.command("cp a c --device 99").fails(1, &["unknown device 99", "nvidia-smi"]);
    command()
        .args(["serve", "--socket=@unused", "--folder=x=/:99"])
        .fails(1, &["folder x", "unknown device 99"]);
}

#[test]
fn refused_imports_and_registrations_still_move_the_bytes() {
    require!(cuda::on_double(), NOT_DOUBLE);
    for (fault, route) in [
        ("cuIpcOpenMemHandle_v2:1:201", "host"),
        ("cuFileBufRegister:1:5036", "gds"),
        ("cuMemHostRegister_v2:1:2", "gds"),
    ] {
        let (daemon, bytes) =
            (Daemon::with(|serve| _ = serve.env("CUDA_DOUBLE_FAULTS", fault)), random(1, 20 * MIB + 1));
        daemon.put("a", &bytes);
        assert_eq!(daemon.command("cp a b --device 0 --json").json()["route"], route);
        assert_same(&daemon.get("b"), &bytes);
    }
}

#[test]
fn injected_faults_fail_transfers_with_a_true_prefix() {
    require!(cuda::on_double(), NOT_DOUBLE);
    let faults = "cuMemcpyHtoDAsync_v2:0.03:1,cuMemcpyDtoHAsync_v2:0.03:1,cuMemcpyBatchAsync_v2:0.03:999,cuEventRecord:0.03:1,cuFileRead:0.03:5030,cuFileWrite:0.03:5";
    for rig in rigs(&[Memory::Staged, Memory::Gds], |serve| _ = serve.env("CUDA_DOUBLE_FAULTS", faults)) {
        let (bytes, zeros) = (random(1, 20 * MIB), vec![0; 20 * MIB]);
        let (file, source, destination) =
            (rig.daemon.put("in", &bytes), rig.buffer(&bytes), rig.buffer(&zeros));
        let mut outcomes = [0; 2];
        let mut done_by = |transfer| {
            let result = rig.client.run(transfer);
            outcomes[usize::from(result.is_ok())] += 1;
            result.map_or_else(
                |error| assert_fails::<()>(Err(error), libc::EIO, &["failed"]).bytes_done(),
                |done| done.bytes,
            ) as usize
        };
        for _ in 0..20 {
            destination.copy_from(0, &zeros).unwrap();
            let done = done_by(rig.read(&file).segment(0, &destination));
            assert_same(&contents(&destination)[..done], &bytes[..done]);
            let done = done_by(rig.write(rig.daemon.put("out", b"")).segment(0, &source));
            let written = rig.daemon.get("out");
            assert_same(&written[..done], &bytes[..done]);
            assert_eq!(
                written.len() == bytes.len(),
                done == bytes.len(),
                "a failed write must not look complete"
            );
        }
        assert!(outcomes[0] > 0 && outcomes[1] > 0, "{outcomes:?}");
    }
}

#[test]
fn storage_and_copies_overlap() {
    require!(cuda::on_double(), NOT_DOUBLE);
    for rig in rigs(&[Memory::Staged, Memory::Gds], |serve| _ = serve.env("CUDA_DOUBLE_COPY_US", "2000")) {
        let buffer = rig.buffer(&random(1, 128 * MIB));
        // This one also waits for the pools to grow.
        rig.run(rig.write("data:f").segment(0, &buffer));
        for transfer in [rig.write("data:f"), rig.read("data:f")] {
            let timing = rig.run(transfer.segment(0, &buffer)).timing;
            assert!(timing.queued + timing.storage + timing.copy > timing.total, "{timing:?}");
        }
    }
}
