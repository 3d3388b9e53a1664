//! The directory through which a host's daemons share reads.
//!
//! Each fetch is a file there. Its owner locks it, and makes it read-only once it is complete. Only a daemon that holds
//! a file's lock removes its name. Locks on bytes of the directory show which daemons run, and what their clients read.

use std::{
    collections::HashSet,
    fs, io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
    sync::Arc,
};

use gpuferry_os::{byte_lock, mapping::Mapping};
use parking_lot::Mutex;
use rustix::{
    fs::{AtFlags, FallocateFlags, FlockOperation, Mode, OFlags},
    io::Errno,
};

use super::cache::{BlockName, Key, private_directory};
use super::files::{File, OpenFile};
use super::shared_memory::{NAME, SharedMemory};
use crate::base::Workers;
use crate::policy::pieces::PAGE;

/// Every daemon holds a shared lock on this byte.
const RUNNING: u64 = 0;

/// The byte that a daemon locks while its clients read a source. The kernel searches a file's locks one by one, so
/// there are few such bytes. If two sources have the same one, the fetches of one are only kept for longer.
fn byte_of(key: Key) -> u64 {
    RUNNING + 1 + BlockName { key, index: 0 }.id() % 1024
}

/// A file's name in the exchange, which is removed when this is dropped.
struct Name(Arc<OwnedFd>, String);

impl Drop for Name {
    fn drop(&mut self) {
        let _ = rustix::fs::unlinkat(&self.0, &self.1, AtFlags::empty());
    }
}

pub enum Offer {
    /// No daemon has the bytes. The caller is to fetch them into this memory, and publish it.
    Empty(SharedMemory),
    /// Another daemon is fetching them, or may be. The caller is to ask again.
    Coming,
    Complete(Arc<File>),
}

pub struct Exchange {
    path: PathBuf,
    directory: Arc<OwnedFd>,
    /// The bytes that this daemon has locked for the sources that it reads.
    announced: Mutex<HashSet<u64>>,
}

impl AsFd for Exchange {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

impl Exchange {
    pub fn open(peer_directory: &Path) -> io::Result<Self> {
        let path = peer_directory.join("v1.reads");
        let exchange =
            Self { directory: private_directory(&path)?.into(), path, announced: Mutex::default() };
        byte_lock::share(exchange.as_fd(), RUNNING)?;
        exchange.sweep();
        Ok(exchange)
    }

    /// This does not block.
    pub fn has_peers(&self) -> bool {
        byte_lock::is_held_elsewhere(self.as_fd(), RUNNING)
    }

    /// Asks the other daemons to keep their fetches of a source. This does not block.
    pub fn announce(&self, key: Key) {
        let mut announced = self.announced.lock();
        if announced.insert(byte_of(key)) {
            // If this fails, a reader that falls behind only fetches the bytes again.
            let _ = byte_lock::share(self.as_fd(), byte_of(key));
        }
    }

    /// Withdraws what has been announced, except for these sources. This does not block.
    pub fn withdraw_all_but(&self, keys: impl Iterator<Item = Key>) {
        let kept = HashSet::<u64>::from_iter(keys.map(byte_of));
        for byte in self.announced.lock().extract_if(|byte| !kept.contains(byte)) {
            let _ = byte_lock::release(self.as_fd(), byte);
        }
    }

    /// Whether another daemon has announced a source. This does not block.
    pub fn is_read_elsewhere(&self, key: Key) -> bool {
        byte_lock::is_held_elsewhere(self.as_fd(), byte_of(key))
    }

    pub fn take(&self, name: String, len: u64, workers: &Workers) -> io::Result<Offer> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = match rustix::fs::openat(&self.directory, &name, flags, Mode::RUSR | Mode::WUSR) {
            Err(Errno::EXIST) => return self.join(&name, workers),
            file => file?,
        };
        rustix::fs::flock(&file, FlockOperation::LockExclusive)?;
        // Until it was locked, the file looked abandoned. If it has been removed, the name may be another daemon's.
        if !has_name(&file) {
            return Ok(Offer::Coming);
        }
        let name = Name(self.directory.clone(), name);
        // The directory is usually under /run, which the whole host needs.
        let space = rustix::fs::fstatvfs(&file)?;
        if space.f_bavail.saturating_mul(space.f_frsize)
            < (space.f_blocks / 2).saturating_mul(space.f_frsize).min(4 << 30)
        {
            return Err(io::ErrorKind::StorageFull.into());
        }
        rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, len.next_multiple_of(PAGE))?;
        let mapping = Mapping::of(&file, len as usize)?;
        SharedMemory::of(file, mapping, name, workers).map(Offer::Empty)
    }

    fn join(&self, name: &str, workers: &Workers) -> io::Result<Offer> {
        let Some(file) = self.open_unless_abandoned(name) else { return Ok(Offer::Coming) };
        Ok(match Mode::from_raw_mode(rustix::fs::fstat(&file)?.st_mode).contains(Mode::WUSR) {
            true => Offer::Coming,
            false => Offer::Complete(workers.defer(OpenFile::own(file, NAME)?).into()),
        })
    }

    /// Removes the file instead if its owner has died.
    fn open_unless_abandoned(&self, name: &str) -> Option<OwnedFd> {
        let file = rustix::fs::openat(&self.directory, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
            .ok()?;
        let is_owned = rustix::fs::flock(&file, FlockOperation::NonBlockingLockExclusive).is_err();
        if !is_owned && has_name(&file) {
            drop(Name(self.directory.clone(), name.into()));
        }
        is_owned.then_some(file)
    }

    /// Removes what dead daemons have left.
    pub fn sweep(&self) {
        for entry in fs::read_dir(&self.path).into_iter().flatten().flatten() {
            self.open_unless_abandoned(&entry.file_name().to_string_lossy());
        }
    }
}

fn has_name(file: &OwnedFd) -> bool {
    rustix::fs::fstat(file).is_ok_and(|status| status.st_nlink > 0)
}

#[test]
fn of_the_daemons_that_want_a_range_at_once_exactly_one_fetches_it() {
    const RANGES: usize = 2000;
    let (peers, workers) = (tempfile::tempdir_in("/dev/shm").unwrap(), Workers::new("test", 1));
    let (barrier, fetched) = (std::sync::Barrier::new(4), Mutex::new(Vec::new()));
    let daemon = || {
        let exchange = Exchange::open(peers.path()).unwrap();
        for range in 0..RANGES {
            barrier.wait();
            let memory = loop {
                match exchange.take(range.to_string(), 1, &workers).unwrap() {
                    Offer::Coming => exchange.sweep(),
                    Offer::Complete(_) => break None,
                    Offer::Empty(memory) => break Some(memory),
                }
            };
            fetched.lock().extend(memory.as_ref().map(|memory| (memory.publish(), range).1));
            barrier.wait();
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(daemon))));
    assert_eq!(fetched.into_inner().len(), RANGES);
}
