//! The space that each shard takes, in a file that all the daemons share. All of this blocks.
//!
//! A figure rises before a file is made and falls after one is removed, so a killed daemon leaves it too high and
//! never too low. The file is not synced. Instead, a daemon that finds no other using it has every shard counted again.

use std::{
    fs::File,
    io,
    os::{fd::AsFd, unix::fs::FileExt},
};

use gpuferry_os::byte_lock;

use super::format::SHARDS;

const UNKNOWN: u64 = u64::MAX;
/// Each daemon holds a shared lock on this byte.
const PRESENCE: u64 = 0;
/// The space of this file and of the directories above the shards.
const OVERHEAD: u64 = 16 << 10;

/// The figures, while this daemon has the lock under which files are made, renamed and removed. The daemon's own
/// threads must exclude each other in some other way.
pub struct Usage<'a> {
    file: &'a File,
    shards: [u64; SHARDS],
}

impl<'a> Usage<'a> {
    /// Announces this daemon as a user of the file, until the file is closed.
    pub fn join(file: &File) -> io::Result<()> {
        let _locked = Usage::lock(file)?;
        if !byte_lock::is_held_elsewhere(file.as_fd(), PRESENCE) {
            file.write_all_at([UNKNOWN.to_le_bytes(); SHARDS].as_flattened(), 0)?;
        }
        byte_lock::share(file.as_fd(), PRESENCE)
    }

    pub fn lock(file: &'a File) -> io::Result<Self> {
        file.lock()?;
        let (mut usage, mut bytes) =
            (Self { file, shards: [UNKNOWN; SHARDS] }, [UNKNOWN.to_le_bytes(); SHARDS]);
        if file.read_at(bytes.as_flattened_mut(), 0)? < size_of_val(&bytes) {
            file.write_all_at(bytes.as_flattened(), 0)?;
        }
        usage.shards = bytes.map(u64::from_le_bytes);
        Ok(usage)
    }

    pub fn first_unknown(&self) -> Option<usize> {
        self.shards.iter().position(|&bytes| bytes == UNKNOWN)
    }

    pub fn is_empty(&self, shard: usize) -> bool {
        self.shards[shard] == 0
    }

    /// The space in use, leaving out the shards that have yet to be counted.
    pub fn total(&self) -> u64 {
        self.shards
            .iter()
            .filter(|&&bytes| bytes != UNKNOWN)
            .fold(OVERHEAD, |sum, &it| sum.saturating_add(it))
    }

    pub fn set(&mut self, shard: usize, bytes: u64) -> io::Result<()> {
        self.shards[shard] = bytes;
        self.file.write_all_at(&bytes.to_le_bytes(), 8 * shard as u64)
    }

    pub fn add(&mut self, shard: usize, bytes: i64) -> io::Result<()> {
        match self.shards[shard] {
            UNKNOWN => Ok(()),
            known => self.set(shard, known.saturating_add_signed(bytes)),
        }
    }
}

impl Drop for Usage<'_> {
    fn drop(&mut self) {
        // Unlocking an open file cannot fail.
        let _ = self.file.unlock();
    }
}
