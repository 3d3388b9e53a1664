//! Describing a transfer.

use std::{any::Any, sync::Arc};

use super::{FileRef, Purpose, Slice};
use crate::proto::{self, Copier, Direction, Priority, Route, Sharing, WriteMode};

/// A read or write of one file, to give to [`Client::submit`](crate::Client::submit).
#[derive(Debug, Clone)]
#[must_use]
pub struct Transfer {
    pub(crate) file: FileRef,
    pub(crate) segments: Vec<(u64, Slice)>,
    pub(crate) settings: Settings,
    pub(crate) streams: Vec<usize>,
    kept: Vec<Arc<dyn Any + Send + Sync>>,
}

/// A transfer's options: everything except its file and memory.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Settings {
    pub direction: Direction,
    pub route: Route,
    pub copy: Copier,
    pub mode: WriteMode,
    pub priority: Priority,
    pub tuning: proto::Tuning,
    pub permissions: u32,
    pub umask: Option<u32>,
    pub skips_directory_sync: bool,
    pub cached: bool,
    pub sharing: Sharing,
    pub warms: bool,
    pub replaces_name: bool,
    pub any_memory: bool,
}

impl Settings {
    pub fn writes(&self) -> bool {
        self.direction == Direction::Write
    }

    pub fn purpose(&self, as_handle: bool) -> Purpose {
        Purpose {
            write: self.writes().then_some(self.mode),
            as_handle,
            permissions: self.permissions,
            umask: self.umask,
            cached: self.cached,
            replaces_name: self.replaces_name && self.writes() && self.mode == WriteMode::Atomic,
        }
    }
}

impl Transfer {
    /// A read, with no segments yet.
    pub fn read(file: impl Into<FileRef>) -> Self {
        Self::new(Direction::Read, file)
    }

    /// A write in place, with no segments yet.
    pub fn write(file: impl Into<FileRef>) -> Self {
        Self::new(Direction::Write, file)
    }

    /// Brings a whole file of a cached folder into the read-through cache. It takes no segments. The
    /// completion's bytes are those that the cache now holds.
    pub fn warm(file: impl Into<FileRef>) -> Self {
        let mut transfer = Self::read(file);
        transfer.settings.warms = true;
        transfer
    }

    /// A read or a write, with no segments yet.
    pub fn new(direction: Direction, file: impl Into<FileRef>) -> Self {
        let settings = Settings {
            direction,
            route: Route::Auto,
            copy: Copier::Auto,
            mode: WriteMode::InPlace,
            priority: Priority::Normal,
            tuning: proto::Tuning::default(),
            permissions: 0o666,
            umask: None,
            skips_directory_sync: false,
            cached: false,
            sharing: Sharing::Auto,
            warms: false,
            replaces_name: false,
            any_memory: false,
        };
        Self { file: file.into(), segments: Vec::new(), settings, streams: Vec::new(), kept: Vec::new() }
    }

    /// The file offset just past its last byte.
    pub(crate) fn end(&self) -> u64 {
        let filled = self.segments.iter().filter(|(_, slice)| slice.len > 0);
        filled.map(|(offset, slice)| offset + slice.len as u64).max().unwrap_or(0)
    }

    /// Adds a range of the file and its memory: a whole buffer, or a slice of one. Any offset, length
    /// and address will do. Segments in file order merge best.
    pub fn segment(self, file_offset: u64, memory: impl Into<Slice>) -> Self {
        self.segments([(file_offset, memory.into())])
    }

    /// Adds many segments.
    pub fn segments(mut self, segments: impl IntoIterator<Item = (u64, Slice)>) -> Self {
        self.segments.extend(segments);
        self
    }

    /// Asks for a route by name. It then runs or fails, and never falls back.
    pub fn route(mut self, route: Route) -> Self {
        self.settings.route = route;
        self
    }

    /// Says who copies to or from the GPU. [`Copier::Daemon`] never falls back. [`Copier::Auto`] follows the
    /// route if one was named, then [`Options::copy`](crate::Options::copy), and otherwise picks the cheaper
    /// copier. Host memory is not affected.
    pub fn copy(mut self, copier: Copier) -> Self {
        self.settings.copy = copier;
        self
    }

    /// Sets what a finished write guarantees.
    pub fn mode(mut self, mode: WriteMode) -> Self {
        self.settings.mode = mode;
        self
    }

    /// Makes an atomic write replace the name, as a rename does: a symbolic link is itself replaced, and the
    /// old file need not be writable. By default, the write replaces the file that a link leads to.
    pub fn replace_name(mut self, replace_name: bool) -> Self {
        self.settings.replaces_name = replace_name;
        self
    }

    /// Sets the priority.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.settings.priority = priority;
        self
    }

    /// Sets the bytes per I/O: a multiple of 4 KiB, up to 64 MiB.
    pub fn block_size(mut self, bytes: u32) -> Self {
        self.settings.tuning.block_size = bytes;
        self
    }

    /// Sets how many of its I/Os are in flight at once, up to 256.
    pub fn queue_depth(mut self, depth: u32) -> Self {
        self.settings.tuning.queue_depth = depth;
        self
    }

    /// Sets block size, queue depth, parallelism and the manner of submission at once.
    pub fn tuning(mut self, tuning: proto::Tuning) -> Self {
        self.settings.tuning = tuning;
        self
    }

    /// Makes a read go through the page cache. That is slower from the drive, and suits a file that is there
    /// already or that will be read again. In a cached folder, the read-through cache is used instead.
    pub fn cached(mut self, cached: bool) -> Self {
        self.settings.cached = cached;
        self
    }

    /// Says whether a read may get its bytes from another client's read or from the read-through cache.
    /// [`Sharing::Expected`] also sets [`cached`](Self::cached), for a daemon that cannot share the read.
    pub fn sharing(mut self, sharing: Sharing) -> Self {
        self.settings.sharing = sharing;
        self.settings.cached |= sharing == Sharing::Expected;
        self
    }

    /// Says that the caller could not choose the memory. The fallbacks `client_staging` and `misaligned` are
    /// then only named in the completion: they are not logged, and strict mode allows them.
    pub fn any_memory(mut self, any_memory: bool) -> Self {
        self.settings.any_memory = any_memory;
        self
    }

    /// Keeps a value alive until the transfer has ended.
    pub fn keep(mut self, value: impl Any + Send + Sync) -> Self {
        self.kept.push(Arc::new(value));
        self
    }

    /// Sets a new file's permission bits, before the umask. The default is `0o666`.
    pub fn permissions(mut self, bits: u32) -> Self {
        self.settings.permissions = bits;
        self
    }

    /// Gives the process's umask, which saves a write by path from looking it up.
    pub fn umask(mut self, bits: u32) -> Self {
        self.settings.umask = Some(bits);
        self
    }

    /// Leaves the fsync of an atomic write's directory to the caller, who can do it once for many files. Until
    /// then a crash can bring back the old file, but never leaves a partial one.
    pub fn skip_directory_sync(mut self, skip: bool) -> Self {
        self.settings.skips_directory_sync = skip;
        self
    }

    /// Orders the transfer after the work that this CUDA stream holds when it is submitted. Each call adds a
    /// stream. If no stream is given for a GPU, the transfer waits for all of this process's work there,
    /// which CUDA does not allow while a graph is being captured.
    ///
    /// # Safety
    /// When the transfer is submitted, `stream` is a live `CUstream` of a GPU that holds its memory,
    /// or one of CUDA's numbers for a default stream.
    pub unsafe fn after_stream(mut self, stream: usize) -> Self {
        self.streams.push(stream);
        self
    }
}
