//! Everything that a stream's ids name: its buffers, its handles and its unfinished operations.

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
};

use gpuferry_proto::{self as proto, Direction, Error, Priority, WriteMode};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::base::Result;
use crate::dispatch::FileOnDrive;
use crate::drive::RingHandle;
use crate::resource::{Buffer, Charge, Label};
use crate::transfer::Tracker;

#[derive(Default)]
pub struct Tables {
    pub buffers: HashMap<u64, BufferState>,
    pub handles: HashMap<u64, Arc<Handle>>,
    operations: HashMap<u64, Operation>,
    /// How many of the operations are transfers, and how many are rings.
    transfers: usize,
    rings: usize,
}

pub enum BufferState {
    Registered(Arc<Buffer>),
    /// The command with this id is answered when the last user of the memory has dropped it.
    Releasing(u64),
}

/// An open file. Each operation that uses it holds a reference, so it can be closed only while unshared.
pub struct Handle {
    pub opened: FileOnDrive,
    pub mode: WriteMode,
    /// The error of the first write that failed. A commit is refused if there is one.
    pub failed: OnceLock<Error>,
    /// Limits concurrent flushes, since each occupies one of the drive's threads while it waits for the file.
    pub flushes: Arc<Semaphore>,
    pub _charges: [Charge; 2],
}

/// A command that has been started and not yet answered.
#[derive(Default)]
pub struct Operation {
    pub kind: Kind,
    pub handle: Option<Arc<Handle>>,
    pub tracker: Arc<Tracker>,
    pub direction: Direction,
    pub priority: Priority,
    pub label: Option<Arc<Label>>,
    pub device: Device,
    pub len: u64,
    /// The bytes of an unfinished transfer that its job's account has already.
    pub counted: u64,
    /// The credits that a transfer holds, and the charge for a file that is opened for it alone.
    pub credits: u32,
    pub descriptors: Option<Charge>,
}

#[derive(Default)]
pub enum Kind {
    #[default]
    Transfer,
    Ring(RingHandle),
    RegisterOrRelease,
    OpenOrClose,
    Flush {
        _permit: OwnedSemaphorePermit,
    },
}

#[derive(Default)]
pub enum Device {
    /// The operation has no buffers, or was refused before they were checked.
    #[default]
    Unknown,
    Host,
    Gpu(Arc<str>),
}

impl Device {
    pub fn name(&self) -> &str {
        match self {
            Self::Unknown => "",
            Self::Host => proto::HOST,
            Self::Gpu(name) => name,
        }
    }
}

impl Operation {
    pub fn ring(&self) -> Option<&RingHandle> {
        if let Kind::Ring(ring) = &self.kind { Some(ring) } else { None }
    }

    /// Cancels a transfer or a ring. Returns whether the drives still have to be told to look for it.
    pub fn cancel(&self) -> bool {
        match &self.kind {
            Kind::Transfer => self.tracker.cancel(),
            Kind::Ring(ring) => ring.cancel(),
            _ => {}
        }
        matches!(self.kind, Kind::Transfer)
    }
}

impl Tables {
    pub fn is_in_use(&self, id: u64) -> bool {
        self.operations.contains_key(&id) || self.buffers.contains_key(&id) || self.handles.contains_key(&id)
    }

    pub fn buffer(&self, id: u64) -> Result<&Arc<Buffer>> {
        match self.buffers.get(&id) {
            Some(BufferState::Registered(buffer)) => Ok(buffer),
            _ => Err(unknown("buffer", id)),
        }
    }

    pub fn handle(&self, id: u64) -> Result<&Arc<Handle>> {
        self.handles.get(&id).ok_or_else(|| unknown("handle", id))
    }

    /// Removes a handle, unless an operation is using it.
    pub fn take_handle(&mut self, id: u64) -> Result<Handle> {
        Arc::try_unwrap(self.handles.remove(&id).ok_or_else(|| unknown("handle", id))?).map_err(|shared| {
            self.handles.insert(id, shared);
            Error::new(libc::EBUSY, "the handle has transfers in flight; wait for them before closing it")
        })
    }

    pub fn operations(&self) -> &HashMap<u64, Operation> {
        &self.operations
    }

    pub fn transfers_mut(&mut self) -> impl Iterator<Item = &mut Operation> {
        self.operations.values_mut().filter(|operation| matches!(operation.kind, Kind::Transfer))
    }

    pub fn rings(&self) -> usize {
        self.rings
    }

    /// The number of operations that neither credits nor the limit on rings bound.
    pub fn replies_owed(&self) -> usize {
        self.operations.len() - self.transfers - self.rings
    }

    pub fn insert(&mut self, id: u64, operation: Operation) {
        self.transfers += usize::from(matches!(operation.kind, Kind::Transfer));
        self.rings += usize::from(operation.ring().is_some());
        self.operations.insert(id, operation);
    }

    pub fn remove(&mut self, id: u64) -> Option<Operation> {
        let operation = self.operations.remove(&id)?;
        self.transfers -= usize::from(matches!(operation.kind, Kind::Transfer));
        self.rings -= usize::from(operation.ring().is_some());
        Some(operation)
    }
}

fn unknown(what: &str, id: u64) -> Error {
    Error::new(libc::EBADF, format!("unknown {what} {id}: this stream has released it, or never created it"))
}
