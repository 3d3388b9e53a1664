//! The path of a chunk allocates nothing. The daemon runs in this process, under an allocator that counts.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    process::Command,
    sync::{
        atomic::{AtomicU64, Ordering},
        mpsc,
    },
    thread,
};

use gpuferry_daemon::{Config, EngineChoice, Launch};

struct Counting;

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: as the caller promised.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as the caller promised.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn more_chunks_make_no_more_allocations() {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let has_gpu = gpuferry_gpu::Gpu::all().is_ok_and(|gpus| !gpus.is_empty());
    for engine in [EngineChoice::Auto, EngineChoice::Threads] {
        let socket = format!("@gpuferry-test-{}", rand::random::<u64>());
        let (mut config, (ready, is_ready), (parent, alive)) =
            (Config::default(), mpsc::channel(), std::io::pipe().unwrap());
        (config.engine, config.socket) = (engine, Some(socket.clone().into()));
        let daemon = thread::spawn(move || {
            let mut launch = Launch::default();
            launch.parent = Some(parent.into());
            launch.on_ready = Some(Box::new(move |_| ready.send(()).unwrap()));
            gpuferry_daemon::serve(&config, launch)
        });
        is_ready.recv().unwrap();

        let routes = ["", "--gpu --route staged", "--gpu --route auto"];
        for route in routes.into_iter().filter(|route| has_gpu || route.is_empty()) {
            // Each writes 16 MiB, in a few chunks or in 4,096, and then reads it.
            let count = |block| {
                let flags = format!(
                    "bench --socket {socket} --folder . --io_size 16M --block_size {block} --loops 1 --warmup_loops 0 --validate {route}"
                );
                let (before, mut bench) =
                    (ALLOCATIONS.load(Ordering::Relaxed), Command::new(env!("CARGO_BIN_EXE_gpuferry")));
                let output = bench.args(flags.split_whitespace()).current_dir(&directory).output().unwrap();
                assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
                ALLOCATIONS.load(Ordering::Relaxed) - before
            };
            count("4K");
            let (few, many) = (count("16M"), count("4K"));
            // Threads and pools that start on demand account for some.
            assert!(
                many < few + 400,
                "{engine:?} {route}: {few} allocations, and with 4,096 more chunks {many}"
            );
        }
        drop(alive);
        daemon.join().unwrap().unwrap();
    }
}
