//! Copying one file: pieces go from the source through memory into an atomic handle.

use std::cell::{Cell, RefCell};

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, TryStreamExt};
use gpuferry_client::{
    Buffer, Client, Completion, Device, Direction, FileRef, Handle, Open, Transfer, WriteMode,
};
use indicatif::ProgressBar;

use super::{Arguments, buffers::Buffers};
use crate::pieces::{self, PIECE, Piece};

const PIECES_AT_ONCE: usize = 6;
/// Small files get small buffers, so that many can be in flight.
const SMALL_PIECE: usize = 256 << 10;
pub const FILES_AT_ONCE: usize = 16;

pub enum Failure {
    SourceIsDirectory,
    Other(anyhow::Error),
}

pub struct Copier<'a> {
    client: &'a Client,
    arguments: &'a Arguments,
    device: Device,
    /// Small and large, on the device.
    copying: [Buffers; 2],
    /// Small and large, on the host, with room for both sides.
    comparing: [Buffers; 2],
    /// For bytes that nobody looks at.
    scratch: Buffer,
    pub bar: ProgressBar,
    total: RefCell<Completion>,
    files: Cell<u64>,
}

impl<'a> Copier<'a> {
    pub fn new(
        client: &'a Client,
        arguments: &'a Arguments,
        device: Device,
        bar: ProgressBar,
    ) -> Result<Self> {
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
            arguments,
            device,
            copying,
            comparing,
            scratch,
            bar,
            total: RefCell::default(),
            files: Cell::new(0),
        })
    }

    /// How the bytes travelled, and how many files there were.
    pub fn finish(self) -> (Completion, u64) {
        self.bar.finish_and_clear();
        (self.total.into_inner(), self.files.get())
    }

    /// With `into_directory`, a destination that is a directory gets the copy under the source's name.
    pub async fn copy(
        &self,
        source: &FileRef,
        destination: &FileRef,
        into_directory: bool,
    ) -> Result<(), Failure> {
        match self.client.open(Open::read(source).device(self.device)).await {
            Ok(from) => {
                self.copy_open(from, source, destination, into_directory).await.map_err(Failure::Other)
            }
            Err(error) if error.errno() == libc::EISDIR => Err(Failure::SourceIsDirectory),
            Err(error) => Err(Failure::Other(error.into())),
        }
    }

    async fn copy_open(
        &self,
        from: Handle,
        source: &FileRef,
        destination: &FileRef,
        into_directory: bool,
    ) -> Result<()> {
        let state = from.state();
        let open = |name: &FileRef| {
            self.client.open(
                Open::write(name, WriteMode::Atomic)
                    .expected_size(state.size)
                    .device(self.device)
                    .permissions(state.permissions & 0o777),
            )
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

        self.bar.inc_length(state.size * if self.arguments.verify { 2 } else { 1 });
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
        if self.arguments.verify {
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
                    self.client.run(self.arguments.via.apply(transfer))
                };
                let mut read = run(Direction::Read, from).await?;
                let written = run(Direction::Write, to).await?;
                // The bytes count once, but both sides have their reasons.
                read.bytes = 0;
                self.total.borrow_mut().absorb(&written);
                self.total.borrow_mut().absorb(&read);
                self.bar.inc(piece.len as u64);
                Ok(())
            })
            .await
    }

    /// Reads both files on the host route, so that a fault on the way through a GPU cannot hide itself.
    async fn compare_piece(&self, buffers: &Buffers, from: &Handle, to: &Handle, piece: Piece) -> Result<()> {
        buffers
            .with(async |buffer| {
                let half = buffers.size / 2;
                let read = |file, at| {
                    self.client.submit(
                        self.transfer(Direction::Read, file)
                            .segment(piece.offset, buffer.slice(at, piece.len)),
                    )
                };
                futures::future::try_join(read(from, 0), read(to, half)).await?;
                let bytes = buffer.bytes()?;
                let (original, copy) = (&bytes[..piece.len], &bytes[half..][..piece.len]);
                if original != copy {
                    let same = original.iter().zip(copy).take_while(|(a, b)| a == b).count();
                    bail!(
                        "they differ at offset {}; the source has changed, or a drive or GPU is faulty",
                        piece.offset + same as u64
                    );
                }
                self.bar.inc(piece.len as u64);
                Ok(())
            })
            .await
    }

    fn transfer(&self, direction: Direction, file: &Handle) -> Transfer {
        Transfer::new(direction, file).priority(self.arguments.priority)
    }
}
