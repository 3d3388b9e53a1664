//! Faults that users of similar tools have met, on every route and engine.

use std::{fs::File, os::fd::AsRawFd, ptr, thread};

use gpuferry_client::{Buffer, Engine, Open, Pending, Route, Transfer, WriteMode};

use crate::support::{
    daemon::can_mount,
    rig::{Memory, Rig},
    *,
};

on_every_route!(
    odd_lengths_are_written_exactly,
    a_read_past_the_end_gives_both_sizes,
    a_file_truncated_during_a_read_fails_it,
    writes_to_one_page_at_once_both_land,
    misaligned_memory_works_and_is_reported,
    a_filesystem_without_direct_io_works_and_is_reported,
    many_small_ranges_all_land,
    a_reusable_buffer_can_be_overwritten,
    nothing_lands_after_a_cancel,
    direct_writes_leave_the_page_cache_alone,
    more_in_flight_than_the_pools_hold,
    a_full_drive_fails_the_write_and_not_the_next,
    timing_adds_up,
    a_release_waits_for_transfers,
);

fn odd_lengths_are_written_exactly(rig: &Rig) {
    for len in [0, 1, 511, 4097, 28_824_000] {
        let bytes = random(len as u64, len);
        let buffer = rig.buffer(&bytes);
        for mode in [WriteMode::InPlace, WriteMode::Sync, WriteMode::Atomic] {
            let name = format!("{len}-{mode}");
            assert_eq!(
                rig.run(rig.write(format!("data:{name}")).segment(0, &buffer).mode(mode)).bytes,
                len as u64
            );
            assert_same(&rig.daemon.get(&name), &bytes);
        }
    }
}

fn a_read_past_the_end_gives_both_sizes(rig: &Rig) {
    let buffer = rig.buffer(&vec![0; 16 * MIB]);
    for size in [8 * MIB, 8 * MIB + 5, 0] {
        let bytes = random(1, size);
        let result = rig.client.run(rig.read(rig.daemon.put("short", &bytes)).segment(0, &buffer));
        let error = assert_fails(
            result,
            libc::ENODATA,
            &["data:short", "needs 16777216 bytes", &format!("has {size}")],
        );
        assert_eq!(error.bytes_done(), size as u64);
        assert_same(&contents(&buffer)[..size], &bytes);
    }
}

/// Starts a read of 1 GiB in small steps, all into one buffer, and waits until it is under way.
pub fn start_slow_read(rig: &Rig, buffer: &Buffer, offset_step: usize) -> Pending {
    let segments = (0..(1 << 30) / buffer.len()).map(|round| ((round * offset_step) as u64, buffer.into()));
    let pending = rig.client.submit(rig.read("data:slow").segments(segments).block_size(4096).queue_depth(8));
    eventually("the read makes progress", || pending.progress() > 0);
    pending
}

fn a_file_truncated_during_a_read_fails_it(rig: &Rig) {
    let file = File::create(rig.daemon.path("slow")).unwrap();
    file.set_len(1 << 30).unwrap();
    let pending = start_slow_read(rig, &rig.buffer(&vec![1; 16 * MIB]), 16 * MIB);
    file.set_len(1000).unwrap();
    assert_fails(pending.wait(), libc::ENODATA, &["needs 1073741824 bytes", "has 1000"]);
}

fn writes_to_one_page_at_once_both_land(rig: &Rig) {
    let other = rig.daemon.client();
    let (first, second) = (rig.buffer(&[1; 100]), rig.buffer(&[2; 100]));
    let mut expected = vec![0xaa; 16384];
    expected[4000..4100].fill(1);
    expected[4100..4200].fill(2);
    for _ in 0..50 {
        let name = rig.daemon.put("page", &[0xaa; 16384]);
        let pending = [
            rig.client.submit(rig.write(&name).segment(4000, &first)),
            other.submit(rig.write(&name).segment(4100, &second)),
        ];
        assert_eq!(pending.map(|pending| pending.wait().unwrap().bytes), [100, 100]);
        assert_same(&rig.daemon.get("page"), &expected);
    }
}

fn read_to_offset_64(rig: &Rig, route: Route) -> gpuferry_client::Completion {
    let bytes = random(1, 32 * MIB);
    let buffer = rig.buffer(&vec![7; 32 * MIB + 128]);
    let done = rig
        .client
        .run(Transfer::read(rig.daemon.put("f", &bytes)).route(route).segment(0, buffer.slice(64, 32 * MIB)))
        .unwrap();
    assert_same(&contents(&buffer), &[&[7; 64][..], &bytes, &[7; 64]].concat());
    done
}

fn misaligned_memory_works_and_is_reported(rig: &Rig) {
    let done = read_to_offset_64(rig, rig.route());
    assert_eq!(done.bytes_bounced, done.bytes);
    if rig.memory == Memory::Shared {
        assert_mentions(&done.reason, &["misaligned"]);
        let aligned = rig.run(rig.read("data:f").segment(0, &rig.buffer(&vec![0; 4 * MIB])));
        assert_eq!((aligned.bytes_bounced, aligned.reason.as_str()), (0, ""));
    }
}

fn a_filesystem_without_direct_io_works_and_is_reported(rig: &Rig) {
    require!(can_mount() && (is_root() || rig.route() == Route::Host), "it needs to mount a ramfs");
    let rig = rig.remounted(daemon::RAMFS);
    let route = if rig.memory == Memory::Gds { Route::Auto } else { rig.route() };
    assert_mentions(&read_to_offset_64(&rig, route).reason, &["O_DIRECT", "page cache"]);

    let bytes = random(2, 9 * MIB + 3);
    let buffer = rig.buffer(&bytes);
    for mode in [WriteMode::Atomic, WriteMode::Sync] {
        rig.client.run(Transfer::write("data:f").route(route).mode(mode).segment(5, &buffer)).unwrap();
        assert_same(&rig.daemon.get("f"), &[&[0; 5][..], &bytes].concat());
    }
    if rig.memory == Memory::Gds {
        assert_fails(
            rig.client.run(rig.read("data:f").segment(0, &buffer)),
            libc::EOPNOTSUPP,
            &["gds", "O_DIRECT"],
        );
    }
}

fn many_small_ranges_all_land(rig: &Rig) {
    // Pages of 16 MiB, taken in an order that leaves few neighbours in memory.
    const PAGES: usize = 4096;
    let bytes = random(1, PAGES * 4096);
    let source = rig.buffer(&bytes);
    let page_of = |index: usize| index * 1237 % PAGES;
    for count in [1280, 100_000] {
        let gather = (0..count).map(|index| (index as u64 * 4096, source.slice(page_of(index) * 4096, 4096)));
        assert_eq!(rig.run(rig.write("data:ranges").segments(gather)).bytes, count as u64 * 4096);
        let expected: Vec<&[u8]> = (0..count).map(|index| &bytes[page_of(index) * 4096..][..4096]).collect();
        assert_same(&rig.daemon.get("ranges"), &expected.concat());

        let destination = rig.buffer(&vec![0; count * 4096]);
        let scatter = (0..count)
            .map(|index| (index as u64 * 4096, destination.slice((count - 1 - index) * 4096, 4096)));
        assert_eq!(rig.run(rig.read("data:ranges").segments(scatter)).bytes, count as u64 * 4096);
        assert!(contents(&destination).chunks(4096).rev().eq(expected), "wrong bytes in memory");
    }
}

fn a_reusable_buffer_can_be_overwritten(rig: &Rig) {
    let bytes = random(1, 40 * MIB + 64);
    let junk = vec![0xee; bytes.len()];
    let buffer = rig.buffer(&bytes);
    for (mode, at) in
        [(WriteMode::InPlace, 0), (WriteMode::InPlace, 64), (WriteMode::Sync, 64), (WriteMode::Atomic, 0)]
    {
        buffer.copy_from(0, &bytes).unwrap();
        let pending =
            rig.client.submit(rig.write("data:f").segment(0, buffer.slice(at, 40 * MIB)).mode(mode));
        pending.wait_reusable();
        // The end first, since that is what the write took last.
        buffer.copy_from(38 * MIB, &junk[38 * MIB..]).unwrap();
        buffer.copy_from(0, &junk).unwrap();
        pending.wait().unwrap();
        assert_same(&rig.daemon.get("f"), &bytes[at..][..40 * MIB]);
    }
}

fn nothing_lands_after_a_cancel(rig: &Rig) {
    rig.daemon.put("slow", &random(1, 4 * MIB));
    let marker = vec![0xee; 4 * MIB];
    let buffer = rig.buffer(&marker);
    let pending = start_slow_read(rig, &buffer, 0);
    pending.cancel();
    pending.cancel();
    let error = assert_fails(pending.wait(), libc::ECANCELED, &["cancelled"]);
    buffer.copy_from(0, &marker).unwrap();
    assert!((1..1 << 30).contains(&error.bytes_done()));
    rig.client.release(&buffer).unwrap();
    rig.client.release(&buffer).unwrap();
    thread::sleep(STRAGGLER_TIME);
    assert_same(&contents(&buffer), &marker);
    rig.run(rig.read("data:slow").segment(0, &buffer));
    assert_same(&contents(&buffer), &random(1, 4 * MIB));
}

fn cached_pages(file: &File) -> usize {
    let len = file.metadata().unwrap().len() as usize;
    let mut pages = vec![0u8; len.div_ceil(4096)];
    // SAFETY: the mapping is only asked about, and is gone before this returns; `pages` has a byte for each page.
    unsafe {
        let mapping =
            libc::mmap(ptr::null_mut(), len, libc::PROT_READ, libc::MAP_SHARED, file.as_raw_fd(), 0);
        assert_eq!(libc::mincore(mapping, len, pages.as_mut_ptr()), 0);
        libc::munmap(mapping, len);
    }
    pages.iter().filter(|&page| page & 1 == 1).count()
}

fn direct_writes_leave_the_page_cache_alone(rig: &Rig) {
    require!(!crate::sandbox::is_gvisor(), "gVisor does not show the page cache");
    let size =
        if (rig.memory, rig.engine) == (Memory::Shared, Engine::IoUring) { 2048 * MIB } else { 128 * MIB };
    let buffer = rig.buffer(&random(1, 32 * MIB));
    let done = rig.run(
        rig.write("data:f")
            .segments((0..size as u64).step_by(32 * MIB).map(|offset| (offset, (&buffer).into()))),
    );
    assert!(!done.reason.contains("page cache"), "{}", done.reason);
    let file = File::open(rig.daemon.path("f")).unwrap();
    assert_eq!((file.metadata().unwrap().len(), cached_pages(&file)), (size as u64, 0));
}

fn more_in_flight_than_the_pools_hold(rig: &Rig) {
    let bytes = random(1, 160 * MIB + 1);
    let (source, destination) = (rig.buffer(&bytes), rig.buffer(&vec![0; bytes.len()]));
    let file = rig.client.open(Open::write("data:f", WriteMode::InPlace)).unwrap();
    let all_at_once = |transfer: &dyn Fn() -> Transfer, buffer: &Buffer| {
        let submit =
            |at: usize| rig.client.submit(transfer().segment(at as u64, buffer.slice(at + 1, 2 * MIB)));
        let pending: Vec<_> = (0..160 * MIB).step_by(2 * MIB).map(submit).collect();
        pending.into_iter().for_each(|pending| drop(pending.wait().unwrap()));
    };
    all_at_once(&|| rig.write(&file), &source);
    assert_same(&rig.daemon.get("f"), &bytes[1..]);
    all_at_once(&|| rig.read(&file), &destination);
    assert_same(&contents(&destination)[1..], &bytes[1..]);
}

fn a_full_drive_fails_the_write_and_not_the_next(rig: &Rig) {
    require!(can_mount() && (is_root() || rig.route() == Route::Host), "it needs to mount a small tmpfs");
    require!(rig.memory != Memory::Gds || cuda::on_double(), "tmpfs has no GPUDirect Storage");
    let rig = rig.remounted(r#"mount -t tmpfs -o size=10m none "$0""#);
    let bytes = random(1, 64 * MIB);
    let buffer = rig.buffer(&bytes);
    rig.daemon.put("old", b"old");
    assert_fails(
        rig.client.run(rig.write("data:old").segment(0, &buffer).mode(WriteMode::Atomic)),
        libc::ENOSPC,
        &["No space", "free some"],
    );
    assert_eq!((names_in(&rig.daemon.directory), rig.daemon.get("old")), (vec!["old".into()], b"old".into()));

    let done =
        assert_fails(rig.client.run(rig.write("data:f").segment(0, &buffer)), libc::ENOSPC, &["data:f"])
            .bytes_done() as usize;
    let written = rig.daemon.get("f");
    assert!(done <= 10 * MIB && written.len() < bytes.len(), "a failed write must not look complete");
    assert_same(&written[..done], &bytes[..done]);

    rig.daemon.put("f", b"");
    let end_first = rig.write("data:f").segment(64 << 20, buffer.slice(0, 5000)).segment(0, &buffer);
    assert!(assert_fails(rig.client.run(end_first), libc::ENOSPC, &[]).bytes_done() < 5000);
    assert!(rig.daemon.get("f").len() < 64 * MIB + 5000, "a failed write must not look complete");

    std::fs::remove_file(rig.daemon.path("f")).unwrap();
    eventually("the next write works", || {
        rig.client.run(rig.write("data:g").segment(0, buffer.slice(0, MIB))).is_ok()
    });
}

fn timing_adds_up(rig: &Rig) {
    let buffer = rig.buffer(&random(1, 12 * MIB));
    let written = rig.run(rig.write("data:f").segment(0, &buffer).mode(WriteMode::Sync)).timing;
    let read = rig.run(rig.read("data:f").segment(0, &buffer)).timing;
    assert!(!written.sync.is_zero() && read.sync.is_zero());
    for timing in [written, read] {
        assert!(!timing.storage.is_zero() && timing.start.elapsed().unwrap() >= timing.total, "{timing:?}");
        assert_eq!(timing.copy.is_zero(), rig.memory == Memory::Shared, "{timing:?}");
        assert!(timing.queued + timing.storage.max(timing.copy) + timing.sync <= timing.total, "{timing:?}");
    }
}

fn a_release_waits_for_transfers(rig: &Rig) {
    let bytes = random(1, 16 * MIB);
    let buffer = rig.buffer(&vec![0; bytes.len()]);
    let pending = rig.client.submit(rig.read(rig.daemon.put("f", &bytes)).segment(0, &buffer));
    rig.client.release(&buffer).unwrap();
    assert_same(&contents(&buffer), &bytes);
    pending.wait().unwrap();
}
