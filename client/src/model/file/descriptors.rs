//! The descriptors that this process keeps of a file that a daemon is writing. They outlive that daemon.

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::atomic::{AtomicU64, Ordering},
};

use gpuferry_os::{claim::has_posix_lock, fork::Generation};
use parking_lot::Mutex;
use rustix::{
    fs::{AtFlags, unlinkat},
    process::{Resource, getrlimit},
};

static COUNT: AtomicU64 = AtomicU64::new(0);

/// Dropping this blocks.
pub(crate) struct OwnDescriptors {
    /// Opened before the first write. The kernel reports every later failure to write back the file's cached
    /// pages to an fsync of this descriptor, even if it has reported that to another already.
    file: Option<(OwnedFd, Counted)>,
    _temporary: Option<ClaimedTemporary>,
}

impl OwnDescriptors {
    pub fn new(file: OwnedFd, temporary: Option<ClaimedTemporary>, counted: Counted) -> Self {
        Self { file: Some((file, counted)), _temporary: temporary }
    }

    pub fn sync(&self) -> rustix::io::Result<()> {
        self.file.iter().try_for_each(|(file, _)| rustix::fs::fsync(file))
    }
}

impl Drop for OwnDescriptors {
    /// Closing a descriptor would drop the caller's POSIX locks on its file, so a later drop closes that one.
    fn drop(&mut self) {
        static LOCKED: Mutex<Vec<(OwnedFd, Counted)>> = Mutex::new(Vec::new());
        // In a forked child, a thread of the parent may hold this lock forever.
        let mut files = LOCKED.try_lock().map(|mut locked| std::mem::take(&mut *locked)).unwrap_or_default();
        files.extend(self.file.take());
        files.retain(|(file, _)| has_posix_lock(file.as_fd()));
        match LOCKED.try_lock() {
            Some(mut locked) => locked.append(&mut files),
            None => std::mem::forget(files),
        }
    }
}

/// An atomic write's temporary file, which no sweep removes while this lives. Dropping this removes it.
pub(crate) struct ClaimedTemporary {
    /// Holds the claim.
    pub directory: OwnedFd,
    pub name: String,
    pub generation: Generation,
}

impl Drop for ClaimedTemporary {
    fn drop(&mut self) {
        // Usually the daemon has renamed or removed it already. In a forked child, it is the parent's.
        if !self.generation.is_inherited() {
            let _ = unlinkat(&self.directory, &self.name, AtFlags::empty());
        }
    }
}

/// Limits all [`OwnDescriptors`] together to an eighth of this process's descriptors.
pub(crate) struct Counted(());

impl Counted {
    pub fn new() -> Option<Self> {
        let (before, this) = (COUNT.fetch_add(1, Ordering::Relaxed), Self(()));
        (before < getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 16).then_some(this)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        COUNT.fetch_sub(1, Ordering::Relaxed);
    }
}
