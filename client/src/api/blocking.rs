//! The client for code that is not `async`.

use super::{Handle, Open, Pending, pending::block_on};
use crate::{
    daemons::Options,
    model::{Buffer, Completion, Device, FileRef, Result, Transfer},
    proto,
    request::Placement,
};

/// [`crate::Client`] with methods that block. Each does the same as the method of that name there.
#[derive(Clone)]
pub struct Client(super::Client);

impl From<super::Client> for Client {
    fn from(client: super::Client) -> Self {
        Self(client)
    }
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

    /// Waits for every transfer and ends the connection, even if other clones exist.
    pub fn disconnect(&self) {
        block_on(self.0.disconnect());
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

    /// Opens a file for many transfers.
    pub fn open(&self, open: Open) -> Result<Handle> {
        block_on(self.0.open(open))
    }

    /// The daemon that a transfer between this file and memory would go to now.
    pub fn place(&self, file: &FileRef, device: Device) -> Result<Placement> {
        block_on(self.0.place(file, device))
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

    /// Registers a buffer now. Returns whether the daemon can reach it.
    pub fn register(&self, buffer: &Buffer) -> Result<bool> {
        block_on(self.0.register(buffer))
    }

    /// Waits until the daemon has unregistered a buffer.
    pub fn release(&self, buffer: &Buffer) -> Result<()> {
        block_on(self.0.release(buffer))
    }

    /// The daemon's GPUs, and which routes it can run.
    pub fn describe(&self) -> Result<proto::DescribeResponse> {
        block_on(self.0.describe())
    }

    /// The daemon's counters.
    pub fn stats(&self) -> Result<proto::StatsResponse> {
        block_on(self.0.stats())
    }

    /// Has the daemon store and use tuned settings for the drive behind a filesystem.
    pub fn save_profile(
        &self,
        filesystem: u64,
        profile: proto::Profile,
    ) -> Result<proto::SaveProfileResponse> {
        block_on(self.0.save_profile(filesystem, profile))
    }

    /// The oldest unfinished work.
    pub fn in_flight(&self) -> Result<proto::InFlightResponse> {
        block_on(self.0.in_flight())
    }

    /// Every completion from now on, until the daemon stops.
    pub fn watch(&self) -> Result<impl Iterator<Item = Result<proto::WatchResponse>> + use<>> {
        let mut watch = block_on(self.0.watch())?;
        Ok(std::iter::from_fn(move || block_on(watch.next()).transpose()))
    }
}
