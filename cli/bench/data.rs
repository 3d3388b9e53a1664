//! Reproducible random data for validation. Zeros would not do: some drives and filesystems are faster on
//! them.

use std::{fs::File, ops::Range, os::unix::fs::FileExt};

use anyhow::{Result, bail};
use gpuferry_client::Buffer;
use rand::{RngCore, SeedableRng, rngs::SmallRng};

use crate::pieces;

/// Each page is seeded separately, so a range must start at a multiple of this.
const PAGE: usize = 4096;

#[derive(Clone, Copy)]
pub struct Data(u64);

impl Data {
    pub fn new() -> Self {
        Self(rand::random())
    }

    fn generate(self, piece: pieces::Piece, bytes: &mut Vec<u8>) {
        bytes.resize(piece.len, 0);
        for (page, number) in bytes.chunks_mut(PAGE).zip(piece.offset / PAGE as u64..) {
            SmallRng::seed_from_u64(self.0.wrapping_add(number)).fill_bytes(page);
        }
    }

    pub fn fill(self, buffer: &Buffer, range: Range<u64>) -> Result<()> {
        let mut bytes = Vec::new();
        pieces::cut(range).try_for_each(|piece| {
            self.generate(piece, &mut bytes);
            Ok(buffer.copy_from(piece.offset as usize, &bytes)?)
        })
    }

    /// Fails unless the whole buffer holds this data. `place` is where its bytes came from.
    pub fn check(self, buffer: &Buffer, place: &str) -> Result<()> {
        check(buffer, place, |piece, bytes| {
            self.generate(piece, bytes);
            Ok(())
        })
    }
}

/// Fails unless the whole buffer holds what plain reads find at the start of the file.
pub fn check_against(file: &File, buffer: &Buffer) -> Result<()> {
    check(buffer, "the data read", |piece, bytes| {
        bytes.resize(piece.len, 0);
        Ok(file.read_exact_at(bytes, piece.offset)?)
    })
}

fn check(
    buffer: &Buffer,
    place: &str,
    expect: impl Fn(pieces::Piece, &mut Vec<u8>) -> Result<()>,
) -> Result<()> {
    let (mut expected, mut actual) = (Vec::new(), Vec::new());
    for piece in pieces::cut(0..buffer.len() as u64) {
        expect(piece, &mut expected)?;
        actual.resize(piece.len, 0);
        buffer.copy_to(piece.offset as usize, &mut actual)?;
        if actual != expected {
            let at = piece.offset + pieces::common_prefix(&actual, &expected);
            bail!(
                "validation failed: {place} has a wrong byte at offset {at}; do not trust this drive or route"
            );
        }
    }
    Ok(())
}
