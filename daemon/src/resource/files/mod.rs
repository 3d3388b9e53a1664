//! Open files: their descriptors, and making their writes durable. Every open goes through [`open`].

mod atomic;
mod beneath;
mod open;
mod sweep;
mod walk;

use std::{
    fmt,
    os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
};

use atomic::{Replacement, sync_directory};
use gpuferry_gpu::cufile::{self, CuFile};
use gpuferry_os::text::Printable;
use gpuferry_proto::{Error, FileState};
pub use open::{Purpose, Source, open};
use parking_lot::Mutex;
pub use sweep::sweep_tree;

use super::identity::Caller;
use crate::{
    base::{Deferred, Result, gpu_error},
    policy::{Alignment, RateLimit},
};

/// A file as its client named it.
#[derive(Debug, Default)]
pub struct Label {
    /// Empty for a passed file.
    pub folder: String,
    pub path: Vec<u8>,
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.folder.is_empty() {
            write!(f, "{}:", self.folder)?;
        }
        Printable(&self.path).fmt(f)
    }
}

/// An open file, closed on a thread pool since closing can block.
pub type File = Deferred<OpenFile>;

pub struct OpenFile {
    pub label: Arc<Label>,
    /// Whoever opened it, and as whom everything is done to it.
    pub caller: Arc<Caller>,
    /// That of the folder that it was named in.
    pub limit: Option<RateLimit>,
    pub state: FileState,
    pub readable: bool,
    pub writable: bool,
    /// Whether this is an atomic write's file, which nobody sees before the commit.
    pub unpublished: bool,
    /// What direct I/O demands, or `None` if there is none.
    pub alignment: Option<Alignment>,
    cufile: OnceLock<Result<Arc<cufile::File>>>,
    /// Direct where there is direct I/O.
    main: OwnedFd,
    /// For the partial pages of writes and for cached reads, where `main` is direct.
    buffered: Option<OwnedFd>,
    written_end: AtomicU64,
    durability: Mutex<Durability>,
}

#[derive(Default)]
struct Durability {
    /// Holds a name that may not be durable yet.
    directory: Option<OwnedFd>,
    replacement: Option<Replacement>,
    /// After a failed fsync the kernel drops the pages, and a second one would succeed.
    failed: Option<Error>,
}

impl AsFd for OpenFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.main.as_fd()
    }
}

impl OpenFile {
    pub fn descriptor(&self, direct: bool) -> RawFd {
        self.buffered.as_ref().filter(|_| !direct).unwrap_or(&self.main).as_raw_fd()
    }

    pub fn can_use_cache(&self) -> bool {
        self.buffered.is_some() || self.alignment.is_none()
    }

    /// The file's length as far as this open knows.
    pub fn known_size(&self) -> u64 {
        self.state.size.max(self.written_end.load(Ordering::Relaxed))
    }

    pub fn note_written(&self, end: u64) {
        self.written_end.fetch_max(end, Ordering::Relaxed);
    }

    /// Whether no block device is behind it, so that the page cache may not be all there is to see.
    pub fn may_be_remote(&self) -> bool {
        rustix::fs::major(self.state.filesystem) == 0
    }

    /// The file's length now. This blocks, as do all the methods below.
    pub fn size(&self) -> Result<u64> {
        let _as_caller = self.caller.assume()?;
        Ok(rustix::fs::fstat(&self.main).map_err(|error| self.error("examine", error))?.st_size as u64)
    }

    pub fn cufile(&self, cufile: &CuFile) -> Result<Arc<cufile::File>> {
        let register = || {
            // cuFile opens the file again.
            let _as_caller = self.caller.assume()?;
            let descriptor = self.main.try_clone().map_err(|error| self.error("open", error))?;
            cufile::File::new(cufile, descriptor).map(Arc::new).map_err(gpu_error)
        };
        self.cufile.get_or_init(register).clone()
    }

    /// Sends cached writes to a network filesystem's server and reports its verdict, as closing does.
    pub fn push_to_server(&self) -> Result<()> {
        let _as_caller = self.caller.assume()?;
        let copy = self
            .buffered
            .as_ref()
            .unwrap_or(&self.main)
            .try_clone()
            .map_err(|error| self.error("write", error))?;
        // SAFETY: closes only the descriptor just made, whose ownership is given up here.
        match unsafe { libc::close(copy.into_raw_fd()) } {
            0 => Ok(()),
            _ => Err(self.error("write", std::io::Error::last_os_error())),
        }
    }

    /// Makes finished writes durable, and the file's name.
    pub fn sync(&self) -> Result<()> {
        let _as_caller = self.caller.assume()?;
        self.sync_locked(&mut self.durability.lock())
    }

    fn sync_locked(&self, durability: &mut Durability) -> Result<()> {
        if durability.failed.is_none() {
            let synced = rustix::fs::fsync(&self.main).and_then(|()| {
                durability
                    .directory
                    .take()
                    .map_or(Ok(()), |directory| sync_directory(directory.as_fd(), self.main.as_fd()))
            });
            durability.failed = synced.err().map(|error| {
                Error::os(
                    format!("cannot make {} durable, so its data may be lost; write it again", self.label),
                    error,
                )
            });
        }
        durability.failed.clone().map_or(Ok(()), Err)
    }

    /// Syncs, and drops the file from the page cache.
    pub fn flush(&self) -> Result<()> {
        self.sync()?;
        rustix::fs::fadvise(&self.main, 0, None, rustix::fs::Advice::DontNeed)
            .map_err(|error| self.error("flush", error))
    }

    /// Syncs, and puts an atomic write's file in place of the old one.
    pub fn commit(&self) -> Result<()> {
        let _as_caller = self.caller.assume()?;
        let mut durability = self.durability.lock();
        let Some(replacement) = durability.replacement.take() else {
            return self.sync_locked(&mut durability);
        };
        let failed = |error| self.error("replace", error);
        replacement.finish(self.written_end.load(Ordering::Relaxed)).map_err(failed)?;
        self.sync_locked(&mut durability)?;
        replacement.publish().map_err(failed)
    }

    fn error(&self, verb: &str, cause: impl Into<std::io::Error>) -> Error {
        Error::os(format!("cannot {verb} {}", self.label), cause)
    }
}
