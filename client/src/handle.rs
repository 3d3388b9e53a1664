//! A file kept open for many transfers.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
};

use tokio_util::task::TaskTracker;

use crate::{
    Client, Device, Direction, Error, FileRef, Result, WriteMode,
    connection::Connection,
    file::Purpose,
    lanes::Lanes,
    link::Core,
    proto::{self, command::Kind},
    ring::Rings,
};

/// How to open a file, to give to [`Client::open`].
#[derive(Debug, Clone)]
#[must_use]
pub struct Open {
    pub(crate) file: FileRef,
    pub(crate) device: Device,
    write: Option<WriteMode>,
    expected_size: u64,
    permissions: u32,
}

impl Open {
    /// To read.
    pub fn read(file: impl Into<FileRef>) -> Self {
        Self { file: file.into(), device: Device::Host, write: None, expected_size: 0, permissions: 0o666 }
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

    /// Says which memory it will be used with, so that it is opened on that GPU's daemon. This matters
    /// for writing: a handle that only reads is opened on other daemons as needed.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    pub(crate) async fn send(self, core: Arc<Core>) -> Result<Arc<OpenHandle>> {
        let purpose =
            Purpose { write: self.write, as_handle: true, permissions: self.permissions, cached: true };
        OpenHandle::open(&core, &self.file, purpose, self.expected_size).await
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
        let flush = move |core: Arc<Core>| {
            let (open, in_use) = (open.clone(), in_use.clone());
            async move {
                let _in_use = in_use;
                core.connection
                    .ask(Kind::Flush(proto::Flush { handle: open.id_on(&core).await? }))
                    .await
                    .map(drop)
            }
        };
        self.client.persist_at(self.open.seat, flush).await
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
        let close = move |core: Arc<Core>| {
            let open = open.clone();
            async move { open.close(&core, commit).await }
        };
        self.client.persist_at(self.open.seat, close).await
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if !self.client.is_closed() {
            self.open.rings.lock().bar();
        }
    }
}

pub(crate) struct OpenHandle {
    pub name: String,
    /// Which of the client's daemons has it open.
    pub seat: usize,
    /// The same file on the others, by seat, or why it could not be opened there.
    twins: tokio::sync::Mutex<HashMap<usize, Result<Arc<Self>>>>,
    pub state: proto::FileState,
    /// `None` if it only reads.
    pub mode: Option<WriteMode>,
    /// Transfers and flushes that have not ended.
    pub users: TaskTracker,
    pub rings: parking_lot::Mutex<Rings>,
    /// The first write that failed, also if it never reached the daemon.
    pub failed: OnceLock<Error>,
    file: FileRef,
    purpose: Purpose,
    /// Tells its client from any other.
    client: Arc<Lanes>,
    /// The connection that has it open, and its number there. `None` once it is closed.
    binding: tokio::sync::Mutex<Option<(Arc<Connection>, u64)>>,
}

async fn send_open(
    connection: &Arc<Connection>,
    file: &FileRef,
    purpose: Purpose,
    expected_size: u64,
) -> Result<(u64, proto::FileState)> {
    let open = proto::Open {
        file: Some(file.send(connection, purpose).await?),
        direction: purpose.write.map_or(Direction::Read, |_| Direction::Write).into(),
        mode: purpose.write.unwrap_or_default().into(),
        expected_size,
        permissions: purpose.masked_permissions(),
    };
    let (id, reply) = connection.ask(Kind::Open(open)).await?;
    Ok((id, reply.file.unwrap_or_default()))
}

fn identity(state: proto::FileState) -> impl PartialEq {
    (state.filesystem, state.inode, state.birth_unix_ns)
}

fn discard(connection: &Connection, handle: u64) {
    connection.tell(Kind::Close(proto::Close { handle, commit: false }), ());
}

impl OpenHandle {
    pub async fn open(
        core: &Core,
        file: &FileRef,
        purpose: Purpose,
        expected_size: u64,
    ) -> Result<Arc<Self>> {
        let (id, state) = send_open(&core.connection, file, purpose, expected_size).await?;
        Ok(Arc::new(Self {
            name: file.to_string(),
            seat: core.seat,
            twins: Default::default(),
            state,
            mode: purpose.write,
            users: TaskTracker::new(),
            rings: Default::default(),
            failed: OnceLock::new(),
            file: file.clone(),
            purpose,
            client: core.lanes.clone(),
            binding: Some((core.connection.clone(), id)).into(),
        }))
    }

    /// The same file, open on another daemon. Writes stay with the daemon that will commit them.
    pub async fn twin(&self, core: &Core) -> Result<Arc<Self>> {
        let refused = |why| Error::new(libc::ESTALE, format!("{} {why}", self.name));
        if self.mode.is_some() {
            return Err(refused("was opened to write without naming this device"));
        }
        if !Arc::ptr_eq(&self.client, &core.lanes) || self.binding.lock().await.is_none() {
            return Err(refused("is not open in this client"));
        }
        let mut twins = self.twins.lock().await;
        if let Some(known) = twins.get(&core.seat) {
            return known.clone();
        }
        let twin = match Self::open(core, &self.file, self.purpose, 0).await {
            Err(error) if error.is_loss => return Err(error),
            Ok(twin) if identity(twin.state) != identity(self.state) => {
                Err(refused("is another file by now"))
            }
            twin => twin,
        };
        twins.entry(core.seat).or_insert(twin).clone()
    }

    /// Its number on a connection. After a restart the file is opened again, if it is still the same.
    pub async fn id_on(&self, core: &Core) -> Result<u64> {
        if !Arc::ptr_eq(&self.client, &core.lanes) {
            return Err(Error::new(
                libc::EBADF,
                "the handle belongs to another client; open the file with this one",
            ));
        }
        let stale = |why| Error::new(libc::ESTALE, format!("the daemon restarted, and {} {why}", self.name));
        let mut binding = self.binding.lock().await;
        match &*binding {
            Some((connection, id)) if Arc::ptr_eq(connection, &core.connection) => return Ok(*id),
            None => {
                return Err(Error::new(libc::EBADF, format!("{} has been closed; open it again", self.name)));
            }
            Some(_) if self.mode == Some(WriteMode::Atomic) => {
                return Err(stale("lost its unfinished atomic write; write it again"));
            }
            Some(_) => {}
        }
        let (id, now) = Box::pin(send_open(&core.connection, &self.file, self.purpose, 0)).await?;
        if identity(now) != identity(self.state) {
            discard(&core.connection, id);
            return Err(stale("is another file by now; open it again"));
        }
        *binding = Some((core.connection.clone(), id));
        Ok(id)
    }

    pub async fn close(&self, core: &Core, commit: bool) -> Result<()> {
        self.rings.lock().bar();
        self.users.close();
        self.users.wait().await;
        self.twins.lock().await.clear();
        let failed = self.failed.get().filter(|_| commit);
        if commit && failed.is_none() && self.mode.is_some_and(|mode| mode != WriteMode::InPlace) {
            let result = core
                .connection
                .ask(Kind::Close(proto::Close { handle: self.id_on(core).await?, commit }))
                .await;
            if !result.as_ref().is_err_and(|error| error.is_loss) {
                *self.binding.lock().await = None;
            }
            return result.map(drop);
        }
        if let Some((connection, handle)) = self.binding.lock().await.take() {
            // A daemon that is gone has closed it too.
            let _ = connection.ask(Kind::Close(proto::Close { handle, commit: false })).await;
        }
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
        if let Some((connection, handle)) = self.binding.get_mut() {
            discard(connection, *handle);
        }
    }
}
