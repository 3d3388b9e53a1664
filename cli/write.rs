//! `gpuferry write`.

use std::{
    collections::VecDeque,
    io::{self, Read, stdin},
    path::PathBuf,
};

use anyhow::{Context, Result};
use gpuferry_client::{Buffer, Device, FileRef, Open, Pending, Transfer, WriteMode};
use gpuferry_os::size;

use crate::connect::{Daemon, Via};
use crate::pieces::{self, PIECE, Piece};

const PIECES_IN_FLIGHT: usize = 4;

#[derive(clap::Args)]
pub struct Arguments {
    /// The file. It is replaced atomically unless --offset is given
    file: PathBuf,
    /// Write in place from here, and leave the rest of the file as it is
    #[arg(long, value_name = "N", value_parser = size::parse)]
    offset: Option<u64>,
    #[command(flatten)]
    via: Via,
}

pub fn run(arguments: &Arguments, daemon: Daemon) -> Result<()> {
    let client = daemon.connect()?;
    let name = FileRef::from(&arguments.file);
    let device = arguments.via.device(&client, &[&name])?;
    let mut spare = Some(Buffer::new(device, PIECE)?);
    // Writing in place goes one piece at a time, so that a failed write leaves no hole before later bytes.
    let (mode, max_in_flight) =
        if arguments.offset.is_some() { (WriteMode::Sync, 1) } else { (WriteMode::Atomic, PIECES_IN_FLIGHT) };
    let file = client.open(Open::write(&name, mode).device(device))?;

    let mut writing: VecDeque<(Buffer, Pending)> = VecDeque::new();
    let mut to_upload = Vec::new();
    for room in pieces::cut(arguments.offset.unwrap_or(0)..u64::MAX) {
        let buffer = spare.take().map_or_else(|| Buffer::new(device, PIECE), Ok)?;
        let len = if device == Device::Host {
            fill(&mut buffer.bytes_mut()?[room.at()..][..room.len])?
        } else {
            to_upload.resize(room.len, 0);
            let len = fill(&mut to_upload)?;
            buffer.copy_from(room.at(), &to_upload[..len])?;
            len
        };
        let is_full = writing.len() == max_in_flight;
        if let Some((buffer, pending)) = writing.pop_front_if(|_| is_full) {
            pending.wait()?;
            spare = Some(buffer);
        }
        let piece = Piece { len, ..room };
        let pending = client
            .submit(arguments.via.apply(Transfer::write(&file).segment(piece.offset, piece.of(&buffer))));
        writing.push_back((buffer, pending));
        if len < room.len {
            break;
        }
    }
    writing.into_iter().try_for_each(|(_, pending)| pending.wait().map(drop))?;
    Ok(client.commit(file)?)
}

/// Reads standard input until `bytes` is full or the input ends. Returns the count.
fn fill(bytes: &mut [u8]) -> Result<usize> {
    let mut filled = 0;
    while filled < bytes.len() {
        match stdin().read(&mut bytes[filled..]) {
            Ok(0) => break,
            Ok(count) => filled += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error).context("cannot read standard input"),
        }
    }
    Ok(filled)
}
