//! `gpuferry read`.

use std::{
    collections::VecDeque,
    fs::File,
    io::{Write, stdout},
    os::fd::AsFd,
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use gpuferry_client::{Buffer, Device, FileRef, Open, Transfer, proto};
use gpuferry_os::size;

use crate::connect::{Daemon, Via};
use crate::pieces::{self, PIECE};

const PIECES_AHEAD: usize = 4;

#[derive(clap::Args)]
pub struct Arguments {
    /// The file
    file: PathBuf,
    /// Where to start
    #[arg(long, value_name = "N", default_value = "0", value_parser = size::parse)]
    offset: u64,
    /// How many bytes [default: up to the end]
    #[arg(long, value_name = "N", value_parser = size::parse)]
    length: Option<u64>,
    #[command(flatten)]
    via: Via,
}

pub fn run(arguments: &Arguments, daemon: Daemon) -> Result<()> {
    let client = daemon.connect()?;
    let name = FileRef::from(&arguments.file);
    let device = arguments.via.device(&client, &[&name])?;
    let mut spare = Some(Buffer::new(device, PIECE)?);
    let file = client.open(Open::read(&name).device(device))?;
    let size = file.state().size;
    let end = arguments.length.map_or(size.max(arguments.offset), |length| arguments.offset + length);
    ensure!(end <= size, proto::Error::past_end(&name, end, size));
    if size == 0 {
        let scratch = Buffer::new(Device::Host, 1)?;
        futures::executor::block_on(pieces::check_end(client.as_async(), &file, &name, &scratch))?;
    }

    let mut output = File::from(stdout().as_fd().try_clone_to_owned()?);
    let mut to_read = pieces::cut(arguments.offset..end);
    let mut reading = VecDeque::new();
    let mut downloaded = Vec::new();
    loop {
        for piece in to_read.by_ref().take(PIECES_AHEAD - reading.len()) {
            let buffer = spare.take().map_or_else(|| Buffer::new(device, PIECE), Ok)?;
            let pending = client
                .submit(arguments.via.apply(Transfer::read(&file).segment(piece.offset, piece.of(&buffer))));
            reading.push_back((piece, buffer, pending));
        }
        let Some((piece, buffer, pending)) = reading.pop_front() else { return Ok(()) };
        pending.wait()?;
        let written = if device == Device::Host {
            output.write_all(&buffer.bytes()?[piece.at()..][..piece.len])
        } else {
            downloaded.resize(piece.len, 0);
            buffer.copy_to(piece.at(), &mut downloaded)?;
            output.write_all(&downloaded)
        };
        written.context("cannot write to standard output")?;
        spare = Some(buffer);
    }
}
