//! Removing the temporaries of atomic writes whose daemon died.

use std::{
    collections::BTreeMap,
    fs::File,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
    sync::LazyLock,
    time::{Duration, Instant},
};

use gpuferry_os::{
    file::{CAUTIOUS, temporary_boot},
    text::Printable,
};
use parking_lot::Mutex;
use rustix::fs::{self, AtFlags, FlockOperation, Mode, OFlags};

const INTERVAL: Duration = Duration::from_secs(600);
/// Another host's lock may be invisible here, so its temporary must also have lain this long.
const FOREIGN_AGE: Duration = Duration::from_secs(24 * 3600);
/// The walk at start-up stops here, to spare a large shared filesystem.
const MOST_ENTRIES: usize = 200_000;

/// Identifies the running kernel, whose locks we can see.
pub fn this_boot() -> u64 {
    static BOOT: LazyLock<u64> = LazyLock::new(|| {
        let id =
            std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().replace('-', "");
        id.get(..16).and_then(|half| u64::from_str_radix(half, 16).ok()).unwrap_or_else(rand::random)
    });
    *BOOT
}

/// Sweeps a directory, unless that was done lately.
pub fn sweep_now_and_then(directory: BorrowedFd<'_>) {
    static SWEPT: Mutex<BTreeMap<(u64, u64), Instant>> = Mutex::new(BTreeMap::new());
    let Ok(stat) = fs::fstat(directory) else { return };
    {
        let mut swept = SWEPT.lock();
        if swept.get(&(stat.st_dev, stat.st_ino)).is_some_and(|when| when.elapsed() < INTERVAL) {
            return;
        }
        if swept.len() >= 4096 {
            swept.clear();
        }
        swept.insert((stat.st_dev, stat.st_ino), Instant::now());
    }
    let readable =
        fs::openat(directory, ".", OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
    for entry in readable.and_then(fs::Dir::new).into_iter().flatten().map_while(Result::ok) {
        remove_if_abandoned(directory, entry.file_name().to_bytes());
    }
}

/// Sweeps a folder and the directories beneath it.
pub fn sweep_tree(root: &Path) {
    for entry in walkdir::WalkDir::new(root).same_file_system(true).into_iter().take(MOST_ENTRIES).flatten() {
        let name = entry.file_name().as_bytes();
        if let Some(directory) = temporary_boot(name).and_then(|_| File::open(entry.path().parent()?).ok()) {
            remove_if_abandoned(directory.as_fd(), name);
        }
    }
}

fn remove_if_abandoned(directory: BorrowedFd<'_>, name: &[u8]) {
    let Some(boot) = temporary_boot(name) else { return };
    let Ok(file) = fs::openat(directory, name, OFlags::RDONLY | OFlags::NOFOLLOW | CAUTIOUS, Mode::empty())
    else {
        return;
    };
    let file = File::from(file);
    let Ok(metadata) = file.metadata() else { return };
    let is_local = fs::major(std::os::unix::fs::MetadataExt::dev(&metadata)) != 0;
    let is_old = metadata.modified().is_ok_and(|time| time.elapsed().is_ok_and(|age| age > FOREIGN_AGE));
    if metadata.is_file()
        && (boot == this_boot() || is_local || is_old)
        && fs::flock(&file, FlockOperation::NonBlockingLockShared).is_ok()
        && fs::unlinkat(directory, name, AtFlags::empty()).is_ok()
    {
        tracing::info!(name = %Printable(name), "removed an abandoned temporary");
    }
}
