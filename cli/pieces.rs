//! Splits a file of any size into pieces that fit in fixed-size buffers.

use std::ops::Range;

use anyhow::{Result, bail};
use gpuferry_client::{Buffer, Client, Device, FileRef, Handle, Slice, Transfer};

/// The size of the commands' buffers.
pub const PIECE: usize = 8 << 20;

/// A range of a file that fits in a buffer.
#[derive(Clone, Copy)]
pub struct Piece {
    pub offset: u64,
    pub len: usize,
}

impl Piece {
    /// The piece's offset in a buffer. It has the same alignment as in the file, so the daemon needs no copy.
    pub fn at(self) -> usize {
        (self.offset % PIECE as u64) as usize
    }

    pub fn of(self, buffer: &Buffer) -> Slice {
        buffer.slice(self.at(), self.len)
    }
}

/// Cuts a range at the multiples of [`PIECE`].
pub fn cut(mut range: Range<u64>) -> impl Iterator<Item = Piece> {
    std::iter::from_fn(move || {
        let end = range.end.min((range.start / PIECE as u64 + 1).saturating_mul(PIECE as u64));
        let piece =
            (range.start < end).then(|| Piece { offset: range.start, len: (end - range.start) as usize })?;
        range.start = end;
        Some(piece)
    })
}

/// The number of leading bytes that are equal, which is the offset of the first difference.
pub fn common_prefix(a: &[u8], b: &[u8]) -> u64 {
    a.iter().zip(b).take_while(|(a, b)| a == b).count() as u64
}

/// Fails if a file has grown past the size that it had when opened, since those bytes would be skipped.
pub async fn check_end(client: &Client, file: &Handle, name: &FileRef, scratch: &Buffer) -> Result<()> {
    debug_assert_eq!(scratch.device(), Device::Host);
    let size = file.state().size;
    match client.run(Transfer::read(file).segment(size, scratch.slice(0, 1))).await {
        Err(error) if error.errno() == libc::ENODATA => Ok(()),
        Err(error) => Err(error.into()),
        Ok(_) => bail!(
            "{name} holds more than its size of {size} bytes; wait until it stops growing, or use cat if it is a pseudo-file"
        ),
    }
}
