//! Registering a buffer with a daemon on first use, and giving it back.

use std::{
    os::fd::AsFd,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    Buffer, Error, Result,
    buffer::{Place, Storage},
    connection::Connection,
    placement::Daemons,
    proto::{self, command::Kind, register_buffer::Memory},
};

/// Whether a daemon can use a buffer itself.
#[derive(Clone)]
pub(crate) enum Reach {
    Registered(Arc<Registration>),
    /// It cannot, for this reason.
    Unreachable(Arc<str>),
}

/// A buffer that a daemon holds. Dropping it gives the buffer back, and keeps the memory until the
/// daemon has answered: GPU memory must not be freed while it is imported.
pub(crate) struct Registration {
    pub id: u64,
    connection: Weak<Connection>,
    storage: Arc<Storage>,
    released: CancellationToken,
}

impl Drop for Registration {
    fn drop(&mut self) {
        let until_answered = (self.storage.clone(), self.released.clone().drop_guard());
        if let Some(connection) = self.connection.upgrade() {
            connection.tell(Kind::ReleaseBuffer(proto::ReleaseBuffer { buffer: self.id }), until_answered);
        }
    }
}

type Cell = Arc<OnceCell<Reach>>;

/// A buffer's standing with each connection that has used it.
#[derive(Default)]
pub(crate) struct Registrations {
    cells: Mutex<Vec<(Weak<Connection>, Cell)>>,
    /// The transfers that use the buffer, from submission to their end.
    pub transfers: TaskTracker,
    /// Tells rings to let go of their registration.
    pub released: tokio::sync::Notify,
    releasing: tokio::sync::Mutex<()>,
}

impl Registrations {
    fn cell(&self, connection: &Arc<Connection>) -> Cell {
        let mut cells = self.cells.lock();
        if let Some((_, cell)) = cells.iter().find(|(known, _)| known.as_ptr() == Arc::as_ptr(connection)) {
            return cell.clone();
        }
        cells.retain(|(known, _)| known.strong_count() > 0);
        let cell = Cell::default();
        cells.push((Arc::downgrade(connection), cell.clone()));
        cell
    }
}

pub(crate) async fn reach(connection: &Arc<Connection>, buffer: &Buffer) -> Result<Reach> {
    let cell = buffer.registrations().cell(connection);
    cell.get_or_try_init(|| Box::pin(register(connection, buffer.storage()))).await.cloned()
}

/// Waits until every daemon has let go of a buffer, which is after the transfers that use it.
pub(crate) async fn release(daemons: &Daemons, buffer: &Buffer) {
    let registrations = buffer.registrations();
    let _one_at_a_time = registrations.releasing.lock().await;
    // Closing only lets the wait end; the tracker goes on counting.
    registrations.transfers.close();
    registrations.transfers.wait().await;
    for link in Vec::from_iter(daemons.links()) {
        // Any earlier connection had ended before this one was made.
        let connection = &link.current().connection;
        let Some(Reach::Registered(registration)) = registrations.cell(connection).get().cloned() else {
            continue;
        };
        let released = registration.released.clone();
        registrations.cells.lock().retain(|(known, _)| known.as_ptr() != Arc::as_ptr(connection));
        drop(registration);
        registrations.released.notify_waiters();
        released.cancelled().await;
    }
}

async fn register(connection: &Arc<Connection>, storage: &Arc<Storage>) -> Result<Reach> {
    let send = async |memory| {
        let (id, _) =
            connection.ask(Kind::RegisterBuffer(proto::RegisterBuffer { memory: Some(memory) })).await?;
        let (connection, storage) = (Arc::downgrade(connection), storage.clone());
        Ok(Reach::Registered(Arc::new(Registration {
            id,
            connection,
            storage,
            released: CancellationToken::new(),
        })))
    };
    let length = storage.len.max(1) as u64;
    match &storage.place {
        Place::Private => Ok(Reach::Unreachable(
            "the memory is not shared with the daemon (allocate it through gpuferry to avoid a copy)".into(),
        )),
        Place::Shared(memfd) => {
            let descriptors = connection.pass(&[memfd.as_fd()]).await?;
            send(Memory::Host(proto::HostMemory { descriptors, length })).await
        }
        Place::Gpu(range) => {
            let (uuid, length, range) = (range.context.gpu().uuid().to_string(), range.len, range.clone());
            let registered: Result<Reach> = match tokio::task::spawn_blocking(move || range.export()).await? {
                Ok(export) => {
                    send(Memory::Gpu(proto::GpuMemory {
                        uuid,
                        ipc_handle: export.handle.into(),
                        offset: export.offset,
                        length,
                    }))
                    .await
                }
                Err(error) => Err(Error::from(error)),
            };
            registered.or_else(|error| match error.errno() {
                libc::EOPNOTSUPP | libc::EIO | libc::ENODEV | libc::ENOMEM => {
                    Ok(Reach::Unreachable(format!("the daemon cannot reach the GPU memory: {error}").into()))
                }
                _ => Err(error),
            })
        }
    }
}
