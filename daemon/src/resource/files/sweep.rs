//! Removing the temporaries of atomic writes whose daemon died.

use std::{
    collections::BTreeMap,
    fs::File,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::Path,
    thread,
    time::{Duration, Instant, UNIX_EPOCH},
};

use gpuferry_os::{
    claim,
    file::{CAUTIOUS, open_directory, temporary_boot, temporary_numbers},
    text::{Printable, printable},
};
use gpuferry_proto::Temporary;
use parking_lot::Mutex;
use rustix::fs::{self, AtFlags, FlockOperation, Mode, OFlags};

use super::origin::{Mount, Writer};
use crate::resource::identity;

const INTERVAL: Duration = Duration::from_secs(600);
/// A temporary that cannot be proved abandoned is reported to the operator once it is this old.
const REPORTED_AGE: Duration = Duration::from_secs(24 * 3600);
/// The walk at start-up stops after this many entries, to limit its load on a large shared filesystem.
const MAX_ENTRIES: usize = 200_000;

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
    let Ok(readable) = open_directory(directory, ".") else { return };
    for entry in fs::Dir::read_from(&readable).into_iter().flatten().map_while(Result::ok) {
        sweep_one(readable.as_fd(), entry.file_name().to_bytes());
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

/// Removes one temporary if its writer is proved to have gone. `directory` must be open to read. Returns `None`
/// for a file that may not or cannot be removed.
fn sweep_one(directory: BorrowedFd<'_>, name: &[u8]) -> Option<Found> {
    let (origin, unique) = temporary_numbers(name)?;
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | CAUTIOUS;
    let file = File::from(fs::openat(directory, name, flags, Mode::empty()).ok()?);
    let metadata = file.metadata().ok().filter(|metadata| metadata.is_file())?;
    let changed = UNIX_EPOCH + Duration::new(metadata.ctime().try_into().ok()?, metadata.ctime_nsec() as u32);
    if Mount::of(directory).ok()?.writer_of(Temporary { origin, unique }, changed) == Writer::Unknown {
        if changed.elapsed().is_ok_and(|age| age > REPORTED_AGE) {
            let path = std::fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap_or_default();
            tracing::warn!(
                "{} has not changed for over a day, but another host may still be writing it; if none is, remove it",
                printable(&path)
            );
        }
        return None;
    }
    if claim::exists(directory, unique) || fs::flock(&file, FlockOperation::NonBlockingLockShared).is_err() {
        return Some(Found::Locked);
    }
    fs::unlinkat(directory, name, AtFlags::empty()).ok()?;
    tracing::info!(name = %Printable(name), "removed an abandoned temporary");
    Some(Found::Removed)
}
