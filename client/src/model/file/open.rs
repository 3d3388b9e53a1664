//! The record of a file that a daemon holds open. `request::handle` opens, reopens and closes it.

use std::{
    any::Any,
    collections::HashMap,
    path::PathBuf,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64},
    },
};

use tokio::sync::Mutex;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{Name, OwnDescriptors};
use crate::model::{Error, Lease, Result};
use crate::proto::{self, WriteMode};

/// What a file is opened for.
#[derive(Clone, Copy)]
pub(crate) struct Purpose {
    /// `None` to read.
    pub write: Option<WriteMode>,
    pub as_handle: bool,
    /// For a new file, before the umask.
    pub permissions: u32,
    /// `None` to look it up.
    pub umask: Option<u32>,
    /// Whether reads may go through the page cache.
    pub cached: bool,
    /// Whether an atomic write replaces the name, as a rename does, instead of the file that it leads to.
    pub replaces_name: bool,
}

impl Purpose {
    pub fn writes_in_place(self) -> bool {
        self.write.is_some_and(|mode| mode != WriteMode::Atomic)
    }

    /// Whether the daemon needs a descriptor without `O_DIRECT`, beside one with it.
    pub fn needs_buffered(&self) -> bool {
        self.write.is_some() || self.cached
    }

    /// The permissions for the daemon to give a new file.
    pub fn masked_permissions(&self) -> Option<u32> {
        self.write.map(|_| self.permissions & !self.umask.unwrap_or_else(gpuferry_os::file::umask))
    }
}

pub(crate) struct OpenFile {
    pub name: Name,
    pub purpose: Purpose,
    /// The file's size and identity when it was first opened.
    pub state: proto::FileState,
    /// The unique id of the client that owns it.
    pub client: u64,
    /// The index of the daemon that has it open, among that client's daemons.
    pub daemon: usize,
    /// The daemon's handle. It is replaced after a restart, and is `None` once the file is closed.
    pub lease: Mutex<Option<Lease>>,
    /// The same file opened on other daemons, by their index, or why it could not be opened there.
    pub on_other_daemons: Mutex<HashMap<usize, Result<Arc<Self>>>>,
    /// The transfers, flushes and rings that are using it.
    pub users: TaskTracker,
    /// Cancelled when it starts to close. Its rings then finish their reads and close too.
    pub closing: CancellationToken,
    pub writes: Writes,
    /// A slot for the `run` layer's table of rings, so that finding a ring takes no client-wide lock.
    pub rings: OnceLock<Box<dyn Any + Send + Sync>>,
}

/// What the client remembers of a handle's writes, since a daemon forgets when it restarts.
#[derive(Default)]
pub(crate) struct Writes {
    /// The first write that failed, even one that never reached the daemon.
    pub error: OnceLock<Error>,
    /// The first flush that failed, or whose result is not known. Every later flush and commit fails too.
    pub sync_error: OnceLock<Error>,
    /// Held during a flush, so that the next one knows its result even if a dead daemon is slow to exit.
    pub syncing: Mutex<()>,
    /// The file offset just past the last byte of any write.
    pub end: AtomicU64,
    /// Whether any write was submitted that does not make itself durable.
    pub has_unsynced: AtomicBool,
    /// Whether such a write, or one that failed, may have gone to an earlier daemon.
    pub spans_restart: AtomicBool,
    pub own: parking_lot::Mutex<Option<Arc<OwnDescriptors>>>,
    /// The real path that an atomic write replaces.
    pub destination: OnceLock<PathBuf>,
}

impl Drop for Writes {
    fn drop(&mut self) {
        // A client's thread must not block.
        if let Some(own) = self.own.get_mut().take()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn_blocking(move || drop(own));
        }
    }
}
