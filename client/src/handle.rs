//! A file kept open for many transfers.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering},
};

use tokio_util::task::TaskTracker;

use crate::{
    Client, Direction, Error, FileRef, Result, WriteMode,
    connection::Connection,
    file::Purpose,
    proto::{self, command::Kind},
};

/// How to open a file, to give to [`Client::open`].
#[derive(Debug, Clone)]
#[must_use]
pub struct Open {
    file: FileRef,
    write: Option<WriteMode>,
    expected_size: u64,
    permissions: u32,
}

impl Open {
    /// To read.
    pub fn read(file: impl Into<FileRef>) -> Self {
        Self { file: file.into(), write: None, expected_size: 0, permissions: 0o666 }
    }

    /// To write, and to read too where that is allowed. The mode takes effect at [`Handle::commit`].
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

    pub(crate) async fn send(self, connection: Arc<Connection>) -> Result<Arc<OpenHandle>> {
        let purpose = Purpose { write: self.write, as_handle: true, permissions: self.permissions };
        OpenHandle::open(&connection, &self.file, purpose, self.expected_size).await
    }
}

/// An open file, to give to [`Transfer`](crate::Transfer) in place of a path. Dropping it closes it
/// without a commit, once its transfers have ended.
pub struct Handle {
    pub(crate) open: Arc<OpenHandle>,
    pub(crate) client: Client,
}

impl Handle {
    /// The file's size, permissions and identity when it was opened.
    pub fn state(&self) -> proto::FileState {
        self.open.state
    }

    /// Makes the writes that have finished durable, and drops the file from the page cache, so that
    /// the next read comes from the drive.
    pub async fn flush(&self) -> Result<()> {
        let (open, in_use) = (self.open.clone(), self.open.users.token());
        self.client
            .spawn(async move {
                let _in_use = in_use;
                open.connection.ask(Kind::Flush(proto::Flush { handle: open.id })).await.map(drop)
            })
            .await?
    }

    /// Waits for the transfers submitted so far, carries out the write mode, and closes the file. It
    /// fails, and an atomic write leaves the old file, if any write to this handle failed.
    pub async fn commit(self) -> Result<()> {
        self.finish(true).await
    }

    /// Waits for the transfers submitted so far, and closes the file. An atomic write is discarded.
    pub async fn close(self) -> Result<()> {
        self.finish(false).await
    }

    async fn finish(self, commit: bool) -> Result<()> {
        let open = self.open.clone();
        self.client.spawn(async move { open.close(commit).await }).await?
    }
}

pub(crate) struct OpenHandle {
    id: u64,
    pub name: String,
    connection: Arc<Connection>,
    pub state: proto::FileState,
    /// `None` if it only reads.
    pub mode: Option<WriteMode>,
    /// Transfers and flushes that have not ended.
    pub users: TaskTracker,
    /// The first write that failed, also if it never reached the daemon.
    pub failed: OnceLock<Error>,
    closed: AtomicBool,
}

impl OpenHandle {
    pub async fn open(
        connection: &Arc<Connection>,
        file: &FileRef,
        purpose: Purpose,
        expected_size: u64,
    ) -> Result<Arc<Self>> {
        let open = proto::Open {
            file: Some(file.send(connection, purpose).await?),
            direction: purpose.write.map_or(Direction::Read, |_| Direction::Write).into(),
            mode: purpose.write.unwrap_or_default().into(),
            expected_size,
            permissions: purpose.masked_permissions(),
        };
        let (id, reply) = connection.ask(Kind::Open(open)).await?;
        Ok(Arc::new(Self {
            id,
            name: file.to_string(),
            connection: connection.clone(),
            state: reply.file.unwrap_or_default(),
            mode: purpose.write,
            users: TaskTracker::new(),
            failed: OnceLock::new(),
            closed: false.into(),
        }))
    }

    /// On another connection the same number would be another file.
    pub fn id_on(&self, connection: &Arc<Connection>) -> Result<u64> {
        if !Arc::ptr_eq(&self.connection, connection) {
            return Err(Error::new(
                libc::EBADF,
                "the handle belongs to another client; open the file with this one",
            ));
        }
        Ok(self.id)
    }

    pub async fn close(&self, commit: bool) -> Result<()> {
        self.users.close();
        self.users.wait().await;
        self.closed.store(true, Ordering::Relaxed);
        let failed = self.failed.get().filter(|_| commit);
        self.connection
            .ask(Kind::Close(proto::Close { handle: self.id, commit: commit && failed.is_none() }))
            .await?;
        failed.map_or(Ok(()), |error| {
            Err(Error::new(
                error.errno(),
                format!("{} is not committed, since a write failed: {error}", self.name),
            ))
        })
    }
}

impl Drop for OpenHandle {
    fn drop(&mut self) {
        if !*self.closed.get_mut() {
            self.connection.tell(Kind::Close(proto::Close { handle: self.id, commit: false }), ());
        }
    }
}
