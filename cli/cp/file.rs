//! Copies one file: each piece is read into a buffer and then written to an atomic handle.

use std::cell::{Cell, RefCell};

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, TryStreamExt};
use gpuferry_client::{
    Buffer, Client, Completion, Device, Direction, FileRef, Handle, Open, Priority, Transfer, WriteMode,
};
use indicatif::ProgressBar;

use super::buffers::Buffers;
use crate::connect::Via;
use crate::pieces::{self, PIECE, Piece};

const PIECES_AT_ONCE: usize = 6;
/// Small files get small buffers, so that many can be in flight.
const SMALL_PIECE: usize = 256 << 10;
pub const FILES_AT_ONCE: usize = 16;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    pub via: Via,
    /// Read each copy back from the drive and compare it, before it replaces anything
    #[arg(long)]
    pub verify: bool,
    /// urgent, normal or bulk
    #[arg(long, value_name = "P", default_value = "normal")]
    priority: Priority,
}

pub struct Copier<'a> {
    client: &'a Client,
    options: &'a Options,
    device: Device,
    /// Pools of small and of large buffers on the device.
    copying: [Buffers; 2],
    /// Pools of small and of large host buffers, each with room for a piece of both files.
    comparing: [Buffers; 2],
    /// Receives the byte with which `check_end` probes the source.
    scratch: Buffer,
    pub bar: ProgressBar,
    total: RefCell<Completion>,
    files: Cell<u64>,
}

impl<'a> Copier<'a> {
    pub fn new(client: &'a Client, options: &'a Options, device: Device, bar: ProgressBar) -> Result<Self> {
        let sizes = |device, sides| {
            [
                Buffers::new(device, sides * SMALL_PIECE, FILES_AT_ONCE),
                Buffers::new(device, sides * PIECE, PIECES_AT_ONCE / sides),
            ]
        };
        let (copying, comparing, scratch) =
            (sizes(device, 1), sizes(Device::Host, 2), Buffer::new(Device::Host, 1)?);
        Ok(Self {
            client,
            options,
            device,
            copying,
            comparing,
            scratch,
            bar,
            total: RefCell::default(),
            files: Cell::new(0),
        })
    }

    /// The sum of all completions, and the number of files copied.
    pub fn finish(self) -> (Completion, u64) {
        self.bar.finish_and_clear();
        (self.total.into_inner(), self.files.get())
    }

    pub async fn open(&self, source: &FileRef) -> gpuferry_client::Result<Handle> {
        self.client.open(Open::read(source).device(self.device)).await
    }

    /// With `into_directory`, a destination that is a directory gets the copy under the source's name.
    pub async fn copy(
        &self,
        from: Handle,
        source: &FileRef,
        destination: &FileRef,
        into_directory: bool,
    ) -> Result<()> {
        let state = from.state();
        let open = |name: &FileRef| {
            let atomic = Open::write(name, WriteMode::Atomic).expected_size(state.size);
            self.client.open(atomic.device(self.device).permissions(state.permissions & 0o777))
        };
        let mut destination = destination.clone();
        let to = match open(&destination).await {
            Err(error) if into_directory && error.errno() == libc::EISDIR => {
                destination = destination.join(self.client.file_name(source).context(error)?)?;
                open(&destination).await?
            }
            result => result?,
        };
        let is_itself = (to.state().filesystem, to.state().inode) == (state.filesystem, state.inode);
        ensure!(!is_itself, "{source} and {destination} are the same file; choose another destination");

        self.bar.inc_length(state.size * if self.options.verify { 2 } else { 1 });
        self.bar.set_message("copying");
        // An empty file has one empty piece, so that its device and route are tried like any other's.
        let empty = (state.size == 0).then_some(Piece { offset: 0, len: 0 });
        let pieces = || futures::stream::iter(pieces::cut(0..state.size).chain(empty)).map(Ok);
        let class = usize::from(state.size > SMALL_PIECE as u64);
        pieces()
            .try_for_each_concurrent(PIECES_AT_ONCE, |piece| {
                self.copy_piece(&self.copying[class], &from, &to, piece)
            })
            .await?;
        pieces::check_end(self.client, &from, source, &self.scratch).await?;
        if self.options.verify {
            self.bar.set_message("verifying");
            to.flush().await?;
            let compared = pieces().try_for_each_concurrent(PIECES_AT_ONCE, |piece| {
                self.compare_piece(&self.comparing[class], &from, &to, piece)
            });
            compared.await.with_context(|| {
                format!("{destination} is left as it was, since the copy of {source} did not verify")
            })?;
        }
        self.bar.set_message("syncing");
        to.commit().await?;
        self.files.set(self.files.get() + 1);
        Ok(())
    }

    async fn copy_piece(&self, buffers: &Buffers, from: &Handle, to: &Handle, piece: Piece) -> Result<()> {
        buffers
            .with(async |buffer| {
                let run = |direction, file| {
                    let transfer = self.transfer(direction, file).segment(piece.offset, piece.of(buffer));
                    self.client.run(self.options.via.apply(transfer))
                };
                let mut read = run(Direction::Read, from).await?;
                let written = run(Direction::Write, to).await?;
                // Count the bytes once, but keep the reasons of both the read and the write.
                read.bytes = 0;
                self.total.borrow_mut().absorb(&written);
                self.total.borrow_mut().absorb(&read);
                self.bar.inc(piece.len as u64);
                Ok(())
            })
            .await
    }

    /// Reads both files by the host route, so that a fault on the GPU path cannot cancel itself out.
    async fn compare_piece(&self, buffers: &Buffers, from: &Handle, to: &Handle, piece: Piece) -> Result<()> {
        buffers
            .with(async |buffer| {
                let half = buffers.size / 2;
                let read = |file, at| {
                    let slice = buffer.slice(at, piece.len);
                    self.client.submit(self.transfer(Direction::Read, file).segment(piece.offset, slice))
                };
                futures::future::try_join(read(from, 0), read(to, half)).await?;
                let bytes = buffer.bytes()?;
                let (original, copy) = (&bytes[..piece.len], &bytes[half..][..piece.len]);
                if original != copy {
                    let at = piece.offset + pieces::common_prefix(original, copy);
                    bail!("they differ at offset {at}; the source has changed, or a drive or GPU is faulty");
                }
                self.bar.inc(piece.len as u64);
                Ok(())
            })
            .await
    }

    fn transfer(&self, direction: Direction, file: &Handle) -> Transfer {
        Transfer::new(direction, file).priority(self.options.priority)
    }
}
