//! Several drives in one daemon.

use std::{fs, ptr};

use gpuferry_client::{Buffer, Device, Engine, Sharing, Transfer};

use crate::support::{daemon::Daemon, *};

/// A thread of a child process, which stays stopped wherever it was until this is dropped.
struct Frozen(libc::pid_t);

impl Frozen {
    /// `None` if the thread has ended.
    fn new(thread: libc::pid_t) -> Option<Self> {
        // SAFETY: none of these calls touches this process's memory.
        unsafe {
            (libc::ptrace(libc::PTRACE_SEIZE, thread, 0usize, 0usize) == 0).then_some(())?;
            libc::ptrace(libc::PTRACE_INTERRUPT, thread, 0usize, 0usize);
            libc::waitpid(thread, ptr::null_mut(), libc::__WALL);
        }
        Some(Self(thread))
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        // SAFETY: the call touches no memory.
        unsafe { libc::ptrace(libc::PTRACE_DETACH, self.0, 0usize, 0usize) };
    }
}

#[test]
fn a_drives_chunks_move_while_every_other_thread_of_the_daemon_is_frozen() {
    const DRIVES: usize = 8;
    require!(is_root() && daemon::can_mount(), "it needs to mount a filesystem");
    let (mounts, config) = (scratch(), tempfile::NamedTempFile::new().unwrap());
    let point = |drive| mounts.path().join(format!("{drive}"));
    let folder =
        |drive| format!("folders.d{drive} = {{ path = {:?}, bytes_per_second = '2M' }}\n", point(drive));
    fs::write(&config, String::from_iter((0..DRIVES).map(folder))).unwrap();
    let mount = |drive| format!("mkdir {0:?} && mount -t tmpfs none {0:?}", point(drive));
    let script = Vec::from_iter((0..DRIVES).map(mount)).join(" && ");
    let daemon = Daemon::on_mount(Some(&script), |serve| _ = serve.arg("--config").arg(config.path()));
    let (client, pid) = (daemon.client(), daemon.child.id());
    let described = client.as_async().daemon();
    require!(described.engine() == Engine::IoUring, "io_uring is not available");

    let bytes = Vec::from_iter((0..DRIVES).map(|drive| random(drive as u64, 10 * MIB)));
    for (drive, bytes) in bytes.iter().enumerate() {
        fs::write(format!("/proc/{pid}/root{}/f", point(drive).display()), bytes).unwrap();
    }
    let buffers = Vec::from_iter((0..DRIVES).map(|_| Buffer::new(Device::Host, 10 * MIB).unwrap()));
    let read =
        |drive| Transfer::read(format!("d{drive}:f")).sharing(Sharing::Never).segment(0, &buffers[drive]);
    let reads = Vec::from_iter((0..DRIVES).map(|drive| client.submit(read(drive))));
    let has_arrived = |drive: usize, at: usize| {
        // SAFETY: the range is inside a buffer that outlives the test's reads.
        let seen = unsafe { ((buffers[drive].address() as usize + at) as *const [u8; 16]).read_volatile() };
        seen == bytes[drive][at..at + 16]
    };
    eventually("every drive is at work", || (0..DRIVES).all(|drive| has_arrived(drive, MIB / 2)));

    let own = format!("io-{}\n", described.folders.iter().find(|it| it.name == "d0").unwrap().drive);
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let name = |thread: &fs::DirEntry| fs::read_to_string(thread.path().join("comm")).unwrap_or_default();
    // The kernel's workers each serve one drive's ring.
    let others = threads.filter(|thread| name(thread) != own && !name(thread).starts_with("iou-"));
    let frozen = Vec::from_iter(others.filter_map(|it| Frozen::new(it.file_name().to_str()?.parse().ok()?)));
    assert!(frozen.len() > DRIVES && !has_arrived(0, 10 * MIB - 16));
    eventually("the one drive reaches its end", || has_arrived(0, 10 * MIB - 16));
    assert!((1..DRIVES).all(|drive| !has_arrived(drive, 10 * MIB - 16)));

    drop(frozen);
    reads.into_iter().for_each(|read| _ = read.wait().unwrap());
    buffers.iter().zip(&bytes).for_each(|(buffer, bytes)| assert_same(&contents(buffer), bytes));
}
