//! Registering a buffer with a daemon on first use, and giving it back.

use std::{
    collections::HashMap,
    os::fd::AsFd,
    sync::{Arc, Weak},
};

use gpuferry_gpu::Chunk;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    Buffer, Error, Result, Slice,
    buffer::{Place, Storage},
    connection::Connection,
    gpu,
    proto::{self, command::Kind, register_buffer::Memory},
};

/// Whether a daemon uses a buffer itself.
#[derive(Clone)]
pub(crate) enum Reach {
    Registered(Arc<Registration>),
    /// The client stages its bytes, for this reason.
    Unreachable(Arc<str>),
}

/// A buffer that a daemon holds. Dropping it gives the buffer back, and keeps the memory until the
/// daemon has answered: GPU memory must not be freed while it is imported.
pub(crate) struct Registration {
    /// The daemon's buffers that it consists of, in order, each with the offset at which it ends.
    parts: Vec<(u64, u64)>,
    /// For GPU memory that is mapped in chunks, those that were exported.
    pub chunks: Option<Arc<[Chunk]>>,
    connection: Weak<Connection>,
    storage: Arc<Storage>,
    released: CancellationToken,
}

impl Registration {
    /// The daemon's number for a host buffer, which is always one part.
    pub fn id(&self) -> u64 {
        self.parts[0].0
    }

    /// Registers the next `length` bytes.
    pub async fn add(&mut self, connection: &Connection, memory: Memory, length: u64) -> Result<()> {
        let (id, _) =
            connection.ask(Kind::RegisterBuffer(proto::RegisterBuffer { memory: Some(memory) })).await?;
        self.parts.push((id, self.parts.last().map_or(0, |&(_, end)| end) + length));
        Ok(())
    }

    /// A slice as the daemon knows it.
    fn segments(&self, file_offset: u64, slice: &Slice) -> impl Iterator<Item = proto::Segment> + use<'_> {
        let (from, to) = (slice.offset as u64, (slice.offset + slice.len) as u64);
        let last = self.parts.len() - 1;
        let first = self.parts.partition_point(|&(_, end)| end <= from).min(last);
        let last = self.parts.partition_point(|&(_, end)| end < to).clamp(first, last);
        (first..=last).map(move |index| {
            let (buffer, end) = self.parts[index];
            let base = index.checked_sub(1).map_or(0, |before| self.parts[before].1);
            let start = from.max(base);
            let (file_offset, buffer_offset) = (file_offset + (start - from), start - base);
            proto::Segment { file_offset, buffer, buffer_offset, length: to.min(end) - start }
        })
    }

    /// Whether every chunk that the slices touch is still the one that the daemon imported. An allocator
    /// can map new memory at an old address, and the driver's buffer id need not show that.
    fn is_current<'a>(&self, slices: impl Iterator<Item = &'a Slice>) -> bool {
        let Some(chunks) = &self.chunks else { return true };
        let mut is_touched = vec![false; chunks.len()];
        for slice in slices {
            let start = self.storage.address + slice.offset as u64;
            let first = chunks.partition_point(|chunk| chunk.address + chunk.size <= start);
            let end = chunks.partition_point(|chunk| chunk.address < start + slice.len as u64);
            is_touched[first..end.max(first)].fill(true);
        }
        chunks.iter().zip(is_touched).all(|(chunk, is_touched)| !is_touched || chunk.is_still_mapped())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let until_answered =
            Arc::new((self.chunks.take(), self.storage.clone(), self.released.clone().drop_guard()));
        if let Some(connection) = self.connection.upgrade() {
            for &(buffer, _) in &self.parts {
                connection.tell(Kind::ReleaseBuffer(proto::ReleaseBuffer { buffer }), until_answered.clone());
            }
        }
    }
}

/// How the daemon stands with each of a transfer's buffers. It keeps their registrations.
#[derive(Default)]
pub(crate) struct Reaches(HashMap<usize, Reach>);

impl Reaches {
    pub fn insert(&mut self, buffer: &Buffer, reach: Reach) {
        self.0.insert(buffer.identity(), reach);
    }

    /// A range as the daemon knows it, if it uses the buffer itself.
    pub fn segments(
        &self,
        file_offset: u64,
        slice: &Slice,
    ) -> Option<impl Iterator<Item = proto::Segment> + use<'_>> {
        let Reach::Registered(registration) = self.0.get(&slice.buffer.identity())? else { return None };
        Some(registration.segments(file_offset, slice))
    }

    /// Why the client stages one of the buffers that are on a GPU, or one of those that are not.
    pub fn why_unreachable(&self, buffers: &[Buffer], on_gpu: bool) -> Option<&str> {
        let mut of_that_kind = buffers.iter().filter(|buffer| buffer.storage().gpu().is_some() == on_gpu);
        of_that_kind.find_map(|buffer| match self.0.get(&buffer.identity())? {
            Reach::Unreachable(why) => Some(&**why),
            Reach::Registered(_) => None,
        })
    }
}

type Cell = Arc<OnceCell<Arc<Registration>>>;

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

    pub async fn idle(&self) {
        // Closing only lets the wait end; the tracker goes on counting.
        self.transfers.close();
        self.transfers.wait().await;
    }

    /// Waits until the daemons at these connections have let go of the buffer, which is after the
    /// transfers that use it. This needs no runtime.
    pub async fn release(&self, is_wanted: impl Fn(*const Connection) -> bool) {
        let _one_at_a_time = self.releasing.lock().await;
        self.idle().await;
        let is_due =
            |(known, cell): &mut (Weak<Connection>, Cell)| is_wanted(known.as_ptr()) && cell.initialized();
        let cells = Vec::from_iter(self.cells.lock().extract_if(.., is_due));
        let answers =
            Vec::from_iter(cells.into_iter().filter_map(|(_, cell)| Some(cell.get()?.released.clone())));
        self.released.notify_waiters();
        for released in answers {
            released.cancelled().await;
        }
    }
}

pub(crate) fn is_registered(connection: &Arc<Connection>, buffer: &Buffer) -> bool {
    buffer.registrations().cell(connection).initialized()
}

/// Registers a buffer unless it is registered. A refusal is not kept here, so the next call asks again.
pub(crate) async fn reach(connection: &Arc<Connection>, buffer: &Buffer) -> Result<Reach> {
    let cell = buffer.registrations().cell(connection);
    let register = || Box::pin(register(connection, buffer.storage()));
    match cell.get_or_try_init(register).await {
        Ok(registration) => Ok(Reach::Registered(registration.clone())),
        Err(Unregistered::Unreachable(why)) => Ok(Reach::Unreachable(why)),
        Err(Unregistered::Failed(error)) => Err(error),
    }
}

/// As [`reach`], but imports the buffer anew if other memory has been mapped where these segments lie.
pub(crate) async fn reach_ranges(
    connection: &Arc<Connection>,
    buffer: &Buffer,
    segments: &[(u64, Slice)],
) -> Result<Reach> {
    let cell = buffer.registrations().cell(connection);
    let own =
        segments.iter().map(|(_, slice)| slice).filter(|slice| slice.buffer.identity() == buffer.identity());
    if cell.get().is_some_and(|registration| !registration.is_current(own)) {
        buffer.registrations().cells.lock().retain(|(_, known)| !Arc::ptr_eq(known, &cell));
    }
    drop(cell);
    reach(connection, buffer).await
}

enum Unregistered {
    Unreachable(Arc<str>),
    Failed(Error),
}

impl From<Error> for Unregistered {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

async fn register(
    connection: &Arc<Connection>,
    storage: &Arc<Storage>,
) -> Result<Arc<Registration>, Unregistered> {
    let empty = || Registration {
        parts: Vec::new(),
        chunks: None,
        connection: Arc::downgrade(connection),
        storage: storage.clone(),
        released: CancellationToken::new(),
    };
    match &storage.place {
        Place::Private => Err(Unregistered::Unreachable(
            "the memory is not shared with the daemon (allocate it through gpuferry to avoid a copy)".into(),
        )),
        Place::Shared(memfd) => {
            let (mut registration, length) = (empty(), storage.len.max(1) as u64);
            let descriptors = connection.pass(&[memfd.as_fd()]).await?;
            registration
                .add(connection, Memory::Host(proto::HostMemory { descriptors, length }), length)
                .await?;
            Ok(registration.into())
        }
        Place::Gpu(place) => {
            let mut registration = empty();
            gpu::register(connection, place, &mut registration).await?.map_err(Unregistered::Unreachable)?;
            Ok(registration.into())
        }
    }
}
