//! A file kept open for many transfers.

use std::sync::Arc;

use super::thread::ClientThread;
use crate::daemons::{Destination, retry};
use crate::model::{Device, FileKind, FileRef, OpenFile, Purpose, Result};
use crate::proto::{self, WriteMode};
use crate::request::handle;

/// How to open a file, to give to [`Client::open`](crate::Client::open).
#[derive(Debug, Clone)]
#[must_use]
pub struct Open {
    pub(super) file: FileRef,
    pub(super) device: Device,
    pub(super) expected_size: u64,
    write: Option<WriteMode>,
    permissions: u32,
    replaces_name: bool,
}

impl Open {
    /// Opens it for reading.
    pub fn read(file: impl Into<FileRef>) -> Self {
        Self {
            file: file.into(),
            device: Device::Host,
            write: None,
            expected_size: 0,
            permissions: 0o666,
            replaces_name: false,
        }
    }

    /// Opens it for writing, and for reading too if allowed. The mode takes effect at [`Handle::commit`].
    pub fn write(file: impl Into<FileRef>, mode: WriteMode) -> Self {
        Self { write: Some(mode), ..Self::read(file) }
    }

    /// Allocates space in advance for an atomic write, which makes it faster and finds a full drive early.
    pub fn expected_size(self, bytes: u64) -> Self {
        Self { expected_size: bytes, ..self }
    }

    /// Sets a new file's permission bits, before the umask. The default is `0o666`.
    pub fn permissions(self, bits: u32) -> Self {
        Self { permissions: bits, ..self }
    }

    /// Makes an atomic write replace the name: see [`Transfer::replace_name`](crate::Transfer::replace_name).
    pub fn replace_name(self, replace_name: bool) -> Self {
        Self { replaces_name: replace_name, ..self }
    }

    /// Says which memory it will be used with, so that it is opened on that GPU's daemon. This matters
    /// for writing: a handle that only reads is opened on other daemons as needed.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    pub(super) fn purpose(&self) -> Purpose {
        let replaces_name = self.replaces_name && self.write == Some(WriteMode::Atomic);
        Purpose {
            write: self.write,
            as_handle: true,
            permissions: self.permissions,
            umask: None,
            cached: true,
            replaces_name,
        }
    }
}

/// An open file, to give to [`Transfer`](crate::Transfer) in place of a path. Dropping it closes it
/// without a commit, once its transfers have ended.
pub struct Handle {
    pub(super) file: Arc<OpenFile>,
    pub(super) thread: Arc<ClientThread>,
}

impl Handle {
    /// The file's size, permissions and identity when it was opened.
    pub fn state(&self) -> proto::FileState {
        self.file.state
    }

    /// Makes the writes that have finished durable, and drops the file from the page cache, so that
    /// the next read comes from the drive.
    pub async fn flush(&self) -> Result<()> {
        let (file, in_use) = (self.file.clone(), self.file.users.token());
        let task = self.thread.run(|shared| async move {
            let (file, _in_use) = (&file, in_use);
            let flush = |target| async move { handle::flush(&target, file).await };
            retry(&shared.daemons, Destination::Daemon(file.daemon), flush).await
        });
        task.await
    }

    /// Waits for the transfers submitted so far, carries out the write mode, and closes the file. If any
    /// write or flush on this handle failed, this fails too, and an atomic write leaves the old file in place.
    pub async fn commit(self) -> Result<()> {
        self.finish(true).await
    }

    /// Waits for the transfers submitted so far, and closes the file. An atomic write is discarded.
    pub async fn close(self) -> Result<()> {
        self.finish(false).await
    }

    async fn finish(self, commit: bool) -> Result<()> {
        let file = self.file.clone();
        let task = self.thread.run(|shared| async move {
            let file = &file;
            file.closing.cancel();
            file.users.close();
            file.users.wait().await;
            let close = |target| async move { handle::close(&target, file, commit).await };
            retry(&shared.daemons, Destination::Daemon(file.daemon), close).await
        });
        task.await
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if !self.thread.is_closed() {
            self.file.closing.cancel();
        }
    }
}

impl From<&Handle> for FileRef {
    fn from(handle: &Handle) -> Self {
        Self(FileKind::Handle(handle.file.clone()))
    }
}
