//! Transfers beside the job's own GPU work. Each test holds a stream or captures one, in its own process.

use std::thread::sleep;

use gpuferry_client::{Buffer, Copier, Device, Transfer};

use crate::support::{
    child::alone,
    cuda::{self, HeldStream, NO_GPU, NOT_DOUBLE},
    daemon::Daemon,
    rig::{Memory, rigs},
    *,
};

const WAYS: [Memory; 3] = [Memory::Staged, Memory::Gds, Memory::GpuPool];

fn after(stream: usize, transfer: Transfer) -> Transfer {
    // SAFETY: the tests never destroy a stream.
    unsafe { transfer.after_stream(stream) }
}

fn check_waiting_for_a_held_stream() {
    for rig in rigs(&WAYS, |_| {}) {
        let (bytes, source, destination) =
            (random(1, 9 * MIB), rig.buffer(&vec![0; 9 * MIB]), rig.buffer(&vec![0; 9 * MIB]));
        let file = rig.daemon.put("in", &bytes);
        for (value, names_stream) in [(100, false), (200, true)] {
            let (write, read) =
                (rig.write("data:out").segment(0, &source), rig.read(&file).segment(0, &destination));
            // With everything set up, an unordered transfer would be over in moments.
            rig.run(write.clone());
            rig.run(read.clone());

            let held = HeldStream::new();
            held.fill(&source, value);
            held.fill(&destination, value);
            let pending = [write, read]
                .map(|it| rig.client.submit(if names_stream { after(held.raw, it) } else { it }));
            sleep(STRAGGLER_TIME);
            assert!(pending.iter().all(|it| !it.is_done()), "{:?} did not wait", rig.memory);
            drop(held);
            pending.into_iter().for_each(|it| drop(it.wait().unwrap()));
            assert_same(&rig.daemon.get("out"), &vec![value; 9 * MIB]);
            assert_same(&contents(&destination), &bytes);
        }
    }
}

#[test]
fn a_transfer_waits_for_a_held_stream() {
    alone(&[], check_waiting_for_a_held_stream);
}

#[test]
fn so_does_one_on_the_oldest_driver() {
    require!(cuda::on_double(), NOT_DOUBLE);
    alone(&[("CUDA_DOUBLE_VERSION", "12020")], check_waiting_for_a_held_stream);
}

#[test]
fn a_held_stream_stops_neither_the_drive_nor_other_transfers_nor_a_cancel() {
    require!(!cuda::gpus().is_empty(), NO_GPU);
    alone(&[], || {
        let (daemon, bytes) = (Daemon::start(), random(1, 8 * MIB));
        let (client, file) = (daemon.client(), daemon.put("f", &bytes));
        let [waiting, free] = [(); 2].map(|()| Buffer::new(Device::Gpu(0), 8 * MIB).unwrap());
        let read =
            |stream, buffer| after(stream, Transfer::read(&file).segment(0, buffer).copy(Copier::Client));
        // The driver may wait for the whole GPU while it pins, so the pinned buffers are made first.
        // The test makes few streams, since many might share the GPU's queues with the held one.
        let other_stream = cuda::new_stream();
        let warm_up = Vec::from_iter((0..64).map(|_| client.submit(read(other_stream, &waiting))));
        warm_up.into_iter().for_each(|it| drop(it.wait().unwrap()));
        let bytes_read = || client.stats().unwrap().traffic.iter().map(|it| it.bytes).sum::<u64>();
        let before = bytes_read();

        let held = HeldStream::new();
        held.fill(&waiting, 7);
        // These are more than the client has pinned buffers and threads for.
        let pending = Vec::from_iter((0..100).map(|_| client.submit(read(held.raw, &waiting))));
        eventually("the drive reads ahead", || bytes_read() >= before + 8 * MIB as u64);
        client.run(read(other_stream, &free)).unwrap();
        for pending in pending {
            pending.cancel();
            assert_eq!(assert_fails(pending.wait(), libc::ECANCELED, &[]).bytes_done(), 0);
        }
        drop(held);
        assert_same(&contents(&free), &bytes);
        assert_same(&contents(&waiting), &vec![7; 8 * MIB]);
    });
}

#[test]
fn transfers_leave_a_graph_capture_whole() {
    alone(&[], || {
        for rig in rigs(&WAYS, |_| {}) {
            let (bytes, buffer) = (random(1, 9 * MIB), rig.buffer(&vec![0; 9 * MIB]));
            let (file, stream) = (rig.daemon.put("in", &bytes), cuda::new_stream());
            // The first use of everything, and the freeing of a buffer, fall within the capture.
            cuda::during_capture(|captured| {
                let read = rig.read(&file).segment(0, &buffer);
                rig.run(after(stream, read.clone()));
                rig.run(after(stream, rig.write("data:out").segment(0, &buffer)));
                assert_fails(
                    rig.client.run(after(captured, read)),
                    libc::EINVAL,
                    &["being captured", "another stream"],
                );
                rig.client.release(&buffer).unwrap();
                drop(Buffer::new(Device::Gpu(0), 4 * MIB).unwrap());
            });
            assert_same(&rig.daemon.get("out"), &bytes);
        }
    });
}
