//! The record of a file that a daemon holds open. `request::handle` opens, reopens and closes it.

use std::{
    any::Any,
    collections::HashMap,
    sync::{Arc, OnceLock},
};

use tokio::sync::Mutex;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::Name;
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
    /// Whether reads may go through the page cache.
    pub cached: bool,
}

impl Purpose {
    /// Whether the daemon needs a descriptor without `O_DIRECT`, beside one with it.
    pub fn needs_buffered(&self) -> bool {
        self.write.is_some() || self.cached
    }

    /// The permissions for the daemon to give a new file.
    pub fn masked_permissions(&self) -> Option<u32> {
        self.write.map(|_| self.permissions & !gpuferry_os::file::umask())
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
    /// The first write that failed, even one that never reached the daemon.
    pub write_error: OnceLock<Error>,
    /// A slot for the `run` layer's table of rings, so that finding a ring takes no client-wide lock.
    pub rings: OnceLock<Box<dyn Any + Send + Sync>>,
}
