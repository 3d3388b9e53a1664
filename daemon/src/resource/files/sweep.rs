//! Removing the temporaries of atomic writes whose daemon died.

use std::{
    collections::BTreeMap,
    fs::File,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::Path,
    sync::LazyLock,
    thread,
    time::{Duration, Instant},
};

use gpuferry_os::{
    file::{CAUTIOUS, temporary_boot},
    text::Printable,
};
use parking_lot::Mutex;
use rustix::fs::{self, AtFlags, FlockOperation, Mode, OFlags};

use crate::resource::identity;

const INTERVAL: Duration = Duration::from_secs(600);
/// Another host's lock may be invisible here, so its temporary is removed only once it is this old.
const FOREIGN_AGE: Duration = Duration::from_secs(24 * 3600);
/// The walk at start-up stops after this many entries, to limit its load on a large shared filesystem.
const MAX_ENTRIES: usize = 200_000;

/// Identifies the running kernel, whose locks we can see.
pub fn this_boot() -> u64 {
    static BOOT: LazyLock<u64> = LazyLock::new(|| {
        let id =
            std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().replace('-', "");
        id.get(..16).and_then(|half| u64::from_str_radix(half, 16).ok()).unwrap_or_else(rand::random)
    });
    *BOOT
}

/// Sweeps a directory as the user that this thread acts for, unless that was done within `INTERVAL`.
pub fn sweep_now_and_then(directory: BorrowedFd<'_>, uid: u32) {
    static SWEPT: Mutex<BTreeMap<(u64, u64, u32), Instant>> = Mutex::new(BTreeMap::new());
    let Ok(stat) = fs::fstat(directory) else { return };
    {
        let mut swept = SWEPT.lock();
        if swept.get(&(stat.st_dev, stat.st_ino, uid)).is_some_and(|when| when.elapsed() < INTERVAL) {
            return;
        }
        if swept.len() >= 4096 {
            swept.clear();
        }
        swept.insert((stat.st_dev, stat.st_ino, uid), Instant::now());
    }
    let readable =
        fs::openat(directory, ".", OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
    for entry in readable.and_then(fs::Dir::new).into_iter().flatten().map_while(Result::ok) {
        sweep_one(directory, entry.file_name().to_bytes());
    }
}

/// Sweeps a folder and the directories beneath it. A daemon that has only just died keeps its locks
/// until the kernel has stopped its I/O, so what is locked is tried again for a while.
pub fn sweep_tree(root: &Path) {
    let entries = walkdir::WalkDir::new(root).same_file_system(true).into_iter().take(MAX_ENTRIES).flatten();
    let mut temporaries: Vec<_> =
        entries.filter(|entry| temporary_boot(entry.file_name().as_bytes()).is_some()).collect();
    for milliseconds in [0, 20, 200, 2000, 20_000] {
        if temporaries.is_empty() {
            return;
        }
        thread::sleep(Duration::from_millis(milliseconds));
        temporaries.retain(|entry| {
            let Some(Ok(directory)) = entry.path().parent().map(File::open) else { return false };
            let owners = entry.metadata().ok().zip(directory.metadata().ok());
            let _as_owner =
                owners.map(|(file, parent)| identity::assume_owner(file.uid(), file.gid(), parent.gid()));
            sweep_one(directory.as_fd(), entry.file_name().as_bytes()) == Some(Found::Locked)
        });
    }
}

#[derive(PartialEq)]
enum Found {
    Locked,
    Removed,
}

/// Removes one temporary unless it is locked. Returns `None` for a file that may not or cannot be removed.
fn sweep_one(directory: BorrowedFd<'_>, name: &[u8]) -> Option<Found> {
    let boot = temporary_boot(name)?;
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | CAUTIOUS;
    let file = File::from(fs::openat(directory, name, flags, Mode::empty()).ok()?);
    let metadata = file.metadata().ok()?;
    let is_local = fs::major(metadata.dev()) != 0;
    let is_old = metadata.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age > FOREIGN_AGE));
    if !metadata.is_file() || !(boot == this_boot() || is_local || is_old) {
        return None;
    }
    if fs::flock(&file, FlockOperation::NonBlockingLockShared).is_err() {
        return Some(Found::Locked);
    }
    fs::unlinkat(directory, name, AtFlags::empty()).ok()?;
    tracing::info!(name = %Printable(name), "removed an abandoned temporary");
    Some(Found::Removed)
}
