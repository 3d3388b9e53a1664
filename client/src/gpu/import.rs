//! Having a daemon import GPU memory, by its IPC handle or by a descriptor for each of its chunks.

use std::{os::fd::AsFd, sync::Arc};

use gpuferry_gpu::{Chunk, DeviceRange, Sharing};
use gpuferry_os::socket::MAX_DESCRIPTORS;
use tokio::task::spawn_blocking;

use crate::{
    Error, Result,
    buffer::GpuPlace,
    connection::Connection,
    proto::{self, register_buffer::Memory},
    registration::Registration,
};

/// Why an import did not happen.
enum Failure {
    /// This process could not export this memory.
    Export(Error),
    Daemon(Error),
}

impl From<gpuferry_gpu::Error> for Failure {
    fn from(error: gpuferry_gpu::Error) -> Self {
        Self::Export(error.into())
    }
}

impl From<tokio::task::JoinError> for Failure {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::Export(error.into())
    }
}

/// Fills in an empty registration. The inner error is why the daemon cannot reach the memory, which the
/// client can then copy itself.
pub(crate) async fn register(
    connection: &Connection,
    place: &GpuPlace,
    registration: &mut Registration,
) -> Result<Result<(), Arc<str>>> {
    let (range, gpu) = (place.range.clone(), place.range.context.gpu().uuid());
    let sharing = place.allocation.sharing.unwrap_or(Sharing::Handle);
    let result = match sharing {
        Sharing::Handle => by_handle(connection, range, registration).await,
        Sharing::Descriptors => by_descriptors(connection, range, registration).await,
    };
    let Err(Failure::Export(error) | Failure::Daemon(error)) = &result else {
        connection.copies.note_import(gpu, sharing);
        return Ok(Ok(()));
    };
    if !matches!(error.errno(), libc::EOPNOTSUPP | libc::EIO | libc::ENODEV | libc::ENOMEM) {
        return Err(error.clone());
    }
    let why: Arc<str> = format!("the daemon cannot reach the GPU memory: {error}").into();
    if matches!(result, Err(Failure::Daemon(_))) {
        connection.copies.note_refusal(gpu, sharing, error.errno(), why.clone());
    }
    Ok(Err(why))
}

async fn by_handle(
    connection: &Connection,
    range: DeviceRange,
    registration: &mut Registration,
) -> Result<(), Failure> {
    let (uuid, length) = (range.context.gpu().uuid().to_string(), range.len);
    let export = spawn_blocking(move || range.export()).await??;
    let memory = proto::GpuMemory { uuid, ipc_handle: export.handle.into(), offset: export.offset, length };
    registration.add(connection, Memory::Gpu(memory), length).await.map_err(Failure::Daemon)
}

/// One packet holds only so many descriptors, so a long range becomes several of the daemon's buffers.
async fn by_descriptors(
    connection: &Connection,
    range: DeviceRange,
    registration: &mut Registration,
) -> Result<(), Failure> {
    let (uuid, mut start, end) =
        (range.context.gpu().uuid().to_string(), range.address, range.address + range.len);
    let chunks: Arc<[Chunk]> = spawn_blocking(move || Chunk::all_in(&range)).await??.into();
    registration.chunks = Some(chunks.clone());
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
        registration.add(connection, Memory::GpuChunks(memory), length).await.map_err(|error| {
            // An older daemon takes the command for an empty one.
            let is_unknown = error.errno() == libc::EINVAL;
            Failure::Daemon(if is_unknown { Error::new(libc::EOPNOTSUPP, error.to_string()) } else { error })
        })?;
        start += length;
    }
    Ok(())
}
