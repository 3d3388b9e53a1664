//! Registering buffers with a daemon on first use.

use std::{collections::HashMap, os::fd::AsFd, sync::Arc};

use super::import::{Unregistered, add_part, import};
use crate::model::{Buffer, Location, Registration, Result, Slice, Storage};
use crate::proto::{self, register_buffer::Memory};
use crate::wire::Connection;

/// How a buffer's bytes reach a daemon.
pub(crate) enum Access {
    Registered(Arc<Registration>),
    /// The client copies them through its own buffers, for this reason.
    Staged(Arc<str>),
}

/// The [`Access`] of each of a transfer's buffers. This keeps their registrations alive.
#[derive(Default)]
pub(crate) struct AccessMap(HashMap<usize, Access>);

impl AccessMap {
    pub fn insert(&mut self, buffer: &Buffer, access: Access) {
        self.0.insert(buffer.identity(), access);
    }

    /// A slice as segments of the daemon's buffers, or `None` if its buffer is not registered.
    pub fn segments(
        &self,
        file_offset: u64,
        slice: &Slice,
    ) -> Option<impl Iterator<Item = proto::Segment> + use<'_>> {
        let Access::Registered(registration) = self.0.get(&slice.buffer.identity())? else { return None };
        Some(registration.segments(file_offset, slice.range()))
    }

    /// Why the client stages one of these buffers, looking only at GPU buffers or only at host buffers.
    pub fn why_staged(&self, buffers: &[Buffer], on_gpu: bool) -> Option<&str> {
        let mut of_that_kind = buffers.iter().filter(|buffer| buffer.storage().gpu().is_some() == on_gpu);
        of_that_kind.find_map(|buffer| match self.0.get(&buffer.identity())? {
            Access::Staged(why) => Some(&**why),
            Access::Registered(_) => None,
        })
    }
}

/// Registers a buffer unless it is registered already. A refusal is not cached, so the next call asks again.
pub(crate) async fn register(connection: &Arc<Connection>, buffer: &Buffer) -> Result<Access> {
    let slot = buffer.registrations().slot(connection);
    match slot.get_or_try_init(|| Box::pin(send_registration(connection, buffer.storage()))).await {
        Ok(registration) => Ok(Access::Registered(registration.clone())),
        Err(Unregistered::Unreachable(why)) => Ok(Access::Staged(why)),
        Err(Unregistered::Failed(error)) => Err(error),
    }
}

/// [`register`], but imports a GPU buffer again if other memory has been mapped under these segments.
pub(super) async fn register_current(
    connection: &Arc<Connection>,
    buffer: &Buffer,
    segments: &[(u64, Slice)],
) -> Result<Access> {
    let slot = buffer.registrations().slot(connection);
    let own = segments.iter().map(|(_, slice)| slice).filter(|it| it.buffer.identity() == buffer.identity());
    if slot.get().is_some_and(|registration| !registration.is_current(own.map(Slice::range))) {
        buffer.registrations().remove(&slot);
    }
    drop(slot);
    register(connection, buffer).await
}

async fn send_registration(
    connection: &Connection,
    storage: &Arc<Storage>,
) -> Result<Arc<Registration>, Unregistered> {
    match &storage.location {
        Location::Private => Err(Unregistered::Unreachable(
            "the memory is not shared with the daemon (allocate it through gpuferry to avoid a copy)".into(),
        )),
        Location::Shared(memfd) => {
            let (mut registration, length) = (Registration::new(storage, None), storage.len.max(1) as u64);
            let descriptors = connection.pass(&[memfd.as_fd()]).await?;
            let memory = Memory::Host(proto::HostMemory { descriptors, length });
            add_part(connection, &mut registration, memory, length).await?;
            Ok(registration.into())
        }
        Location::Gpu(memory) => Ok(import(connection, storage, memory).await?.into()),
    }
}
