//! The client for code that is not `async`.

use super::{Handle, Open, Pending, pending::block_on};
use crate::daemons::Options;
use crate::model::{Buffer, Completion, Device, FileRef, Result, Transfer};
use crate::proto;
use crate::request::Placement;

/// [`crate::Client`] with methods that block. Each does the same as the method of that name there.
#[derive(Clone)]
pub struct Client(super::Client);

impl From<super::Client> for Client {
    fn from(client: super::Client) -> Self {
        Self(client)
    }
}

/// Defines methods that wait for the `async` method of the same name.
macro_rules! forward {
    ($($(#[$doc:meta])* fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)?;)*) => {$(
        $(#[$doc])*
        pub fn $name(&self, $($argument: $type),*) $(-> $output)? {
            block_on(self.0.$name($($argument),*))
        }
    )*};
}

impl Client {
    /// Connects as the environment says: see [`Options`].
    pub fn connect() -> Result<Self> {
        Self::connect_with(Options::default())
    }

    /// Connects with these options.
    pub fn connect_with(options: Options) -> Result<Self> {
        block_on(super::Client::connect_with(options)).map(Self)
    }

    /// The same connection with `async` methods, and the methods that never wait.
    pub fn as_async(&self) -> &super::Client {
        &self.0
    }

    forward! {
        /// Waits for every transfer and ends the connection, even if other clones exist.
        fn disconnect();
        /// Opens a file for many transfers.
        fn open(open: Open) -> Result<Handle>;
        /// The daemon that a transfer between this file and memory would go to now.
        fn place(file: &FileRef, device: Device) -> Result<Placement>;
        /// Registers a buffer now. Returns whether the daemon can reach it.
        fn register(buffer: &Buffer) -> Result<bool>;
        /// Waits until the daemon has unregistered a buffer.
        fn release(buffer: &Buffer) -> Result<()>;
        /// The daemon's GPUs, and which routes it can run.
        fn describe() -> Result<proto::DescribeResponse>;
        /// The daemon's counters.
        fn stats() -> Result<proto::StatsResponse>;
        /// Has the daemon store and use tuned settings for the drive behind a filesystem.
        fn save_profile(filesystem: u64, profile: proto::Profile) -> Result<proto::SaveProfileResponse>;
        /// The files in the read-through cache.
        fn list_cache(verify: bool) -> Result<proto::ListCacheResponse>;
        /// Removes files from the read-through cache.
        fn drop_from_cache(paths: &[std::path::PathBuf]) -> Result<proto::DropCacheResponse>;
        /// The daemon's jobs, with their rates over `measure`.
        fn jobs(measure: std::time::Duration) -> Result<Vec<proto::Job>>;
        /// Limits, demotes or cancels a job.
        fn steer_job(id: &str, action: proto::steer_job_request::Action) -> Result<proto::JobControls>;
        /// The oldest unfinished work.
        fn in_flight() -> Result<proto::InFlightResponse>;
    }

    /// Starts a transfer without blocking.
    pub fn submit(&self, transfer: Transfer) -> Pending {
        self.0.submit(transfer)
    }

    /// Submits a transfer and waits for it.
    pub fn run(&self, transfer: Transfer) -> Result<Completion> {
        self.submit(transfer).wait()
    }

    /// Fills ordinary memory from a file, through the client's staging buffers.
    pub fn read_into(&self, file: impl Into<FileRef>, offset: u64, bytes: &mut [u8]) -> Result<Completion> {
        // SAFETY: the slice is borrowed until the transfer has ended, and the buffer goes no further.
        let buffer = unsafe { Buffer::from_host_pointer(bytes.as_mut_ptr(), bytes.len(), ()) };
        self.run(Transfer::read(file).segment(offset, &buffer))
    }

    /// Writes ordinary memory to a file in place, through the client's staging buffers.
    pub fn write_from(&self, file: impl Into<FileRef>, offset: u64, bytes: &[u8]) -> Result<Completion> {
        // SAFETY: the slice is borrowed until the transfer has ended, and a write only reads it.
        let buffer = unsafe { Buffer::from_host_pointer(bytes.as_ptr().cast_mut(), bytes.len(), ()) };
        self.run(Transfer::write(file).segment(offset, &buffer))
    }

    /// Makes a handle's finished writes durable, and drops the file from the page cache.
    pub fn flush(&self, handle: &Handle) -> Result<()> {
        block_on(handle.flush())
    }

    /// Waits for a handle's transfers, carries out its write mode, and closes it.
    pub fn commit(&self, handle: Handle) -> Result<()> {
        block_on(handle.commit())
    }

    /// Waits for a handle's transfers and closes it. An atomic write is discarded.
    pub fn close(&self, handle: Handle) -> Result<()> {
        block_on(handle.close())
    }

    /// Every completion from now on, until the daemon stops.
    pub fn watch(&self) -> Result<impl Iterator<Item = Result<proto::WatchResponse>> + use<>> {
        let mut watch = block_on(self.0.watch())?;
        Ok(std::iter::from_fn(move || block_on(watch.next()).transpose()))
    }
}
