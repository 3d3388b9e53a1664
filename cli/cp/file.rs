//! Copies regular files: each piece is read into a buffer, and then written to a file that replaces the target.

use std::cell::RefCell;

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use gpuferry_client::{
    Buffer, Client, Completion, Device, Direction, FileRef, Handle, Open, Priority, Transfer, WriteMode,
};
use gpuferry_os::file::umask;
use rustix::process::{Resource, getrlimit};
use tokio::sync::{Mutex, Semaphore};

use super::buffers::{Buffers, Loan};
use super::pace::Pace;
use super::place::{Entry, Place};
use super::progress::Progress;
use super::underway::Token;
use crate::connect::Via;
use crate::pieces::{self, PIECE, Piece};

const PIECES_AT_ONCE: usize = 6;
/// Small files get small buffers, so that many can be in flight.
const SMALL_PIECE: usize = 256 << 10;
const FILES_AT_ONCE: usize = 128;
/// The files that are copied through handles, each of which takes several of the daemon's descriptors.
const OPEN_AT_ONCE: usize = 32;

/// Fewer files are copied at once where descriptors are scarce. A private daemon has this process's hard limit.
pub fn files_at_once() -> usize {
    getrlimit(Resource::Nofile)
        .maximum
        .map_or(FILES_AT_ONCE, |limit| (limit as usize / 32).clamp(1, FILES_AT_ONCE))
}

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
    /// Copy at most this many bytes a second, such as 100M
    #[arg(long, value_name = "RATE", value_parser = crate::steering::parse_rate)]
    #[arg(aliases = ["bwlimit", "limit-rate", "rate-limit"])]
    limit: Option<u64>,
}

pub struct FileCopy {
    pub source: Place,
    /// The source, when it was found.
    pub entry: Entry,
    pub target: Place,
    /// Whether the target's directory is among those that are synced at the end.
    pub is_directory_synced: bool,
    pub _underway: Token,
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
    /// A file of several pieces holds this until its last piece has a buffer. So such files finish one by one, and an
    /// interrupted copy keeps all but the last few.
    turn: Mutex<()>,
    may_open: Semaphore,
    pace: Pace,
    umask: u32,
    progress: &'a Progress,
    /// The sum of all completions.
    pub total: RefCell<Completion>,
}

impl<'a> Copier<'a> {
    pub fn new(
        client: &'a Client,
        options: &'a Options,
        device: Device,
        progress: &'a Progress,
    ) -> Result<Self> {
        let sizes = |device, sides| {
            [
                Buffers::new(device, sides * SMALL_PIECE, FILES_AT_ONCE / sides),
                Buffers::new(device, sides * PIECE, PIECES_AT_ONCE / sides),
            ]
        };
        let (copying, comparing, scratch) =
            (sizes(device, 1), sizes(Device::Host, 2), Buffer::new(Device::Host, 1)?);
        let (pace, umask, (turn, total)) = (Pace::new(options.limit), umask(), Default::default());
        let may_open = Semaphore::new(OPEN_AT_ONCE);
        Ok(Self {
            client,
            options,
            device,
            copying,
            comparing,
            scratch,
            turn,
            may_open,
            pace,
            umask,
            progress,
            total,
        })
    }

    pub async fn copy(&self, file: &FileCopy) -> Result<()> {
        let is_one_piece = (1..=self.pace.piece_bytes(SMALL_PIECE) as u64).contains(&file.entry.size);
        if !(is_one_piece && !self.options.verify && self.copy_whole(file).await?) {
            self.copy_by_handles(file).await?;
        }
        self.progress.finish_file();
        Ok(())
    }

    /// Copies a small file with two transfers. Returns false, having written nothing, if the source may have changed
    /// since it was found.
    async fn copy_whole(&self, file: &FileCopy) -> Result<bool> {
        let FileCopy { source, entry, target, is_directory_synced, .. } = file;
        let Ok(path) = source.path() else { return Ok(false) };
        let loan = self.copying[0].borrow().await?;
        let slice = || loan.buffer.slice(0, entry.size as usize);
        self.pace.spend(entry.size as usize).await;
        let read = match self.run(self.transfer(Direction::Read, &source.file).segment(0, slice())).await {
            Err(error) if error.errno() == libc::ENODATA => return Ok(false),
            read => read?,
        };
        if Entry::at(path, true).ok() != Some(*entry) {
            return Ok(false);
        }
        let write = self.transfer(Direction::Write, &target.file).segment(0, slice());
        let write = write.umask(self.umask).skip_directory_sync(*is_directory_synced);
        let written = self.run(write.mode(WriteMode::Atomic).permissions(entry.permissions & 0o777)).await?;
        self.count(read, &written);
        loan.give_back();
        Ok(true)
    }

    async fn copy_by_handles(&self, FileCopy { source, entry, target, .. }: &FileCopy) -> Result<()> {
        let piece_bytes = self.pace.piece_bytes(PIECE);
        let mut turn = if entry.size > piece_bytes as u64 { Some(self.turn.lock().await) } else { None };
        let _open = self.may_open.acquire().await?;
        let from = self.client.open(Open::read(&source.file).device(self.device)).await?;
        let state = from.state();
        let atomic = Open::write(&target.file, WriteMode::Atomic).expected_size(state.size);
        let to = self.client.open(atomic.device(self.device).permissions(state.permissions & 0o777)).await?;
        let is_itself = (to.state().filesystem, to.state().inode) == (state.filesystem, state.inode);
        ensure!(!is_itself, "{source} and {target} are the same file; choose another destination");

        // An empty file has one empty piece, so that its device and route are tried like any other's.
        let starts = || stream::iter((0..state.size.max(1)).step_by(piece_bytes));
        let piece_at = |offset| Piece { offset, len: (state.size - offset).min(piece_bytes as u64) as usize };
        let class = usize::from(state.size > SMALL_PIECE as u64);
        let earn = async |offset| {
            self.pace.spend(piece_at(offset).len).await;
            piece_at(offset)
        };
        let lent =
            starts().then(async |offset| Ok((earn(offset).await, self.copying[class].borrow().await?)));
        let end_turn = stream::poll_fn(|_| {
            turn.take();
            std::task::Poll::Ready(None)
        });
        let copy = |(piece, loan)| self.copy_piece(loan, &from, &to, piece);
        lent.chain(end_turn).try_for_each_concurrent(None, copy).await?;
        pieces::check_end(self.client, &from, &source.file, &self.scratch).await?;
        if self.options.verify {
            to.flush().await?;
            let lent =
                starts().then(async |offset| Ok((earn(offset).await, self.comparing[class].borrow().await?)));
            let compared = lent
                .try_for_each_concurrent(None, |(piece, loan)| self.compare_piece(loan, &from, &to, piece));
            compared.await.with_context(|| {
                format!("{target} is left as it was, since the copy of {source} did not verify")
            })?;
        }
        Ok(to.commit().await?)
    }

    async fn copy_piece(&self, loan: Loan<'_>, from: &Handle, to: &Handle, piece: Piece) -> Result<()> {
        let run = |direction, file| {
            self.run(self.transfer(direction, file).segment(piece.offset, piece.of(&loan.buffer)))
        };
        let read = run(Direction::Read, from).await?;
        self.count(read, &run(Direction::Write, to).await?);
        loan.give_back();
        Ok(())
    }

    /// Reads both files by the host route, so that a fault on the GPU path cannot cancel itself out.
    async fn compare_piece(&self, loan: Loan<'_>, from: &Handle, to: &Handle, piece: Piece) -> Result<()> {
        let half = loan.buffer.len() / 2;
        let read = |file, at| {
            let slice = loan.buffer.slice(at, piece.len);
            self.client.submit(self.transfer(Direction::Read, file).segment(piece.offset, slice))
        };
        futures::future::try_join(read(from, 0), read(to, half)).await?;
        {
            let bytes = loan.buffer.bytes()?;
            let (original, copy) = (&bytes[..piece.len], &bytes[half..][..piece.len]);
            if original != copy {
                let at = piece.offset + pieces::common_prefix(original, copy);
                bail!("they differ at offset {at}; the source has changed, or a drive or GPU is faulty");
            }
        }
        self.progress.advance(piece.len as u64);
        loan.give_back();
        Ok(())
    }

    /// Counts the bytes once, but keeps the reasons of both the read and the write.
    fn count(&self, mut read: Completion, written: &Completion) {
        read.bytes = 0;
        self.total.borrow_mut().absorb(written);
        self.total.borrow_mut().absorb(&read);
        self.progress.advance(written.bytes);
    }

    async fn run(&self, transfer: Transfer) -> gpuferry_client::Result<Completion> {
        self.client.run(self.options.via.apply(transfer)).await
    }

    fn transfer(&self, direction: Direction, file: impl Into<FileRef>) -> Transfer {
        Transfer::new(direction, file).priority(self.options.priority)
    }
}
