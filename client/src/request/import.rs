//! Having a daemon import GPU memory, by its IPC handle or by a descriptor for each of its chunks.

use std::{os::fd::AsFd, sync::Arc};

use gpuferry_gpu::{Chunk, DeviceRange, Sharing};
use gpuferry_os::socket::MAX_DESCRIPTORS;
use tokio::task::spawn_blocking;

use crate::model::{Error, GpuMemory, Registration, Result, Storage};
use crate::proto::{self, command::Kind, register_buffer::Memory};
use crate::wire::Connection;

/// Why a buffer was not registered.
pub(super) enum Unregistered {
    /// The daemon cannot reach the memory, so the client can stage it instead.
    Unreachable(Arc<str>),
    Failed(Error),
}

impl From<Error> for Unregistered {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Which side an import failed on.
enum Failure {
    /// This process could not export this memory.
    Export(Error),
    Daemon(Error),
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Export(error.into())
    }
}

/// Registers the next `length` bytes of a buffer as one of the daemon's buffers.
pub(super) async fn add_part(
    connection: &Connection,
    registration: &mut Registration,
    memory: Memory,
    length: u64,
) -> Result<()> {
    let command = Kind::RegisterBuffer(proto::RegisterBuffer { memory: Some(memory) });
    let (lease, _) = connection.create(command, registration.resource()).await?;
    registration.push(lease, length);
    Ok(())
}

pub(super) async fn import(
    connection: &Connection,
    storage: &Arc<Storage>,
    memory: &GpuMemory,
) -> Result<Registration, Unregistered> {
    let (range, gpu) = (memory.range.clone(), memory.range.context.gpu().uuid());
    let sharing = memory.allocation.sharing.unwrap_or(Sharing::Handle);
    let result = match sharing {
        Sharing::Handle => by_handle(connection, storage, range).await,
        Sharing::Descriptors => by_descriptors(connection, storage, range).await,
    };
    let failure = match result.inspect(|_| connection.copy_info.note_import(gpu, sharing)) {
        Ok(registration) => return Ok(registration),
        Err(failure) => failure,
    };
    let (Failure::Export(error) | Failure::Daemon(error)) = &failure;
    if !matches!(error.errno(), libc::EOPNOTSUPP | libc::EIO | libc::ENODEV | libc::ENOMEM) {
        return Err(error.clone().into());
    }
    let why: Arc<str> = format!("the daemon cannot reach the GPU memory: {error}").into();
    if matches!(failure, Failure::Daemon(_)) {
        connection.copy_info.note_refusal(gpu, sharing, error.errno(), why.clone());
    }
    Err(Unregistered::Unreachable(why))
}

async fn by_handle(
    connection: &Connection,
    storage: &Arc<Storage>,
    range: DeviceRange,
) -> Result<Registration, Failure> {
    let (uuid, length) = (range.context.gpu().uuid().to_string(), range.len);
    let export = spawn_blocking(move || range.export()).await??;
    let memory = proto::GpuMemory { uuid, ipc_handle: export.handle.into(), offset: export.offset, length };
    let mut registration = Registration::new(storage, None);
    add_part(connection, &mut registration, Memory::Gpu(memory), length).await.map_err(Failure::Daemon)?;
    Ok(registration)
}

/// A packet carries at most `MAX_DESCRIPTORS`, so a long range becomes several of the daemon's buffers.
async fn by_descriptors(
    connection: &Connection,
    storage: &Arc<Storage>,
    range: DeviceRange,
) -> Result<Registration, Failure> {
    let (uuid, mut start, end) =
        (range.context.gpu().uuid().to_string(), range.address, range.address + range.len);
    let chunks: Arc<[Chunk]> = spawn_blocking(move || Chunk::all_in(&range)).await??.into();
    let mut registration = Registration::new(storage, Some(chunks.clone()));
    for first in (0..chunks.len()).step_by(MAX_DESCRIPTORS) {
        let group = first..chunks.len().min(first + MAX_DESCRIPTORS);
        let _room = connection.chunk_descriptors.acquire_many(group.len() as u32).await;
        let (all, own) = (chunks.clone(), group.clone());
        let exported =
            spawn_blocking(move || all[own].iter().map(Chunk::export).collect::<Result<Vec<_>, _>>())
                .await??;
        let descriptors = connection.pass(&Vec::from_iter(exported.iter().map(AsFd::as_fd))).await;
        let descriptors = descriptors.map_err(Failure::Daemon)?;
        drop(exported);

        let sizes = Vec::from_iter(chunks[group].iter().map(|chunk| chunk.size));
        let base = chunks[first].address;
        let length = end.min(base + sizes.iter().sum::<u64>()) - start;
        let memory =
            proto::GpuChunks { uuid: uuid.clone(), descriptors, sizes, offset: start - base, length };
        let added = add_part(connection, &mut registration, Memory::GpuChunks(memory), length).await;
        added.map_err(|error| match error.errno() {
            // An older daemon does not know this kind of memory, and refuses the command as empty.
            libc::EINVAL => Failure::Daemon(Error::new(libc::EOPNOTSUPP, error.to_string())),
            _ => Failure::Daemon(error),
        })?;
        start += length;
    }
    Ok(registration)
}
