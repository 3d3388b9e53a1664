//! Version 1 of the cache's format: the names of blocks, their trailers, and the record of their use.

use std::{fmt, fs::File, io, os::unix::fs::FileExt, time::Duration};

use prost::Message;
use sha2::{Digest, Sha256};

use crate::policy::{
    eviction::Use,
    pieces::{BLOCK, PAGE, block_range},
};

/// The subdirectory that holds this version of the format.
pub const DIRECTORY: &str = "gpuferry-v1";
/// The blocks are spread over this many subdirectories.
pub const SHARDS: usize = 256;
/// A block has this after its name until it is complete and durable.
pub const PARTIAL: &str = ".part";

const MAGIC: &[u8; 8] = b"GPUFCAC1";
/// The trailer's length and checksum, and the magic.
const FOOTER: usize = 16;
/// Enough for the checksums of a whole block and the longest path.
const MAX_TRAILER: u64 = 12 << 10;

/// Identifies one version of one file. It is a cryptographic hash, so that no user can make a file collide with
/// another user's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(u128);

impl Key {
    pub fn of(identity: &[u8]) -> Self {
        Self(u128::from_be_bytes(*Sha256::digest(identity).first_chunk().expect("SHA-256 has 32 bytes")))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct BlockName {
    pub key: Key,
    pub index: u64,
}

impl BlockName {
    pub fn parse(name: &str) -> Option<Self> {
        let (key, index) = name.split_once('-')?;
        let parsed = Self { key: Key(u128::from_str_radix(key, 16).ok()?), index: index.parse().ok()? };
        (parsed.to_string() == name).then_some(parsed)
    }

    /// A number that is spread evenly, also among the blocks of one file.
    pub fn id(self) -> u64 {
        (self.key.0 as u64).wrapping_add(self.index.wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    pub fn shard(self) -> usize {
        (self.id() >> 56) as usize
    }

    /// Which of the cache's directories it belongs in. A file's blocks go to each in turn.
    pub fn home(self, directories: usize) -> usize {
        (((self.key.0 >> 96) as u64 + self.index) % directories as u64) as usize
    }

    pub fn path(self) -> String {
        format!("{}/{self}", shard_name(self.shard()))
    }
}

impl fmt::Display for BlockName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.key, self.index)
    }
}

pub fn shard_name(shard: usize) -> String {
    format!("{shard:02x}")
}

/// What follows a block's bytes, which are padded with zeros to whole pages.
#[derive(Clone, PartialEq, Message)]
pub struct Trailer {
    /// The block's own name.
    #[prost(string, tag = 1)]
    pub name: String,
    /// The source's path, length and ctime.
    #[prost(bytes, tag = 2)]
    pub path: Vec<u8>,
    #[prost(uint64, tag = 3)]
    pub size: u64,
    #[prost(fixed64, tag = 4)]
    pub changed_unix_ns: u64,
    /// The CRC-32 of each page.
    #[prost(fixed32, repeated, tag = 5)]
    pub checksums: Vec<u32>,
}

impl Trailer {
    pub fn padded_len(&self) -> u64 {
        self.checksums.len() as u64 * PAGE
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let body = self.encode_to_vec();
        let footer = [body.len() as u32, crc32fast::hash(&body)].map(u32::to_le_bytes);
        [&body, footer.as_flattened(), MAGIC].concat()
    }

    /// Fails with `InvalidData` unless the file, of `len` bytes, is a whole block with this name.
    pub fn read(file: &File, len: u64, name: BlockName) -> io::Result<Self> {
        let mut tail = vec![0; len.min(MAX_TRAILER) as usize];
        file.read_exact_at(&mut tail, len - len.min(MAX_TRAILER))?;
        let trailer = Self::parse(&tail, len, name);
        trailer.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "its trailer is damaged"))
    }

    fn parse(tail: &[u8], len: u64, name: BlockName) -> Option<Self> {
        let (rest, footer) =
            tail.split_last_chunk::<FOOTER>().filter(|(_, footer)| footer.ends_with(MAGIC))?;
        let [body_len, checksum] = [0, 1].map(|index| u32::from_le_bytes(footer.as_chunks().0[index]));
        let body = &rest[rest.len().checked_sub(body_len as usize)?..];
        let trailer = Self::decode(body).ok().filter(|_| crc32fast::hash(body) == checksum)?;
        let is_whole = || {
            let range = block_range(name.index, trailer.size);
            trailer.padded_len() == (range.end - range.start).next_multiple_of(PAGE)
                && len == trailer.padded_len() + (body.len() + FOOTER) as u64
        };
        (trailer.name == name.to_string() && name.index < trailer.size.div_ceil(BLOCK) && is_whole())
            .then_some(trailer)
    }
}

/// The space that a file of this length takes, with a page for its inode and its directory entry.
pub fn cost(len: u64) -> u64 {
    len.next_multiple_of(PAGE).saturating_add(PAGE)
}

/// A block's mtime: the time of its last use in whole milliseconds, plus the amount of its use as nanoseconds.
pub fn use_as_time(used: Use) -> Duration {
    Duration::new(used.last.as_secs(), used.last.subsec_millis() * 1_000_000 + used.amount)
}

pub fn use_of_time(time: Duration) -> Use {
    let amount = time.subsec_nanos() % 1_000_000;
    Use { last: time - Duration::from_nanos(amount.into()), amount }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    /// Users keep their caches across upgrades, so these values must never change.
    #[test]
    fn version_1_stays_as_it_is() {
        let name = BlockName { key: Key::of(b"abc"), index: 1 };
        assert_eq!(name.path(), "df/ba7816bf8f01cfea414140de5dae2223-1");
        assert_eq!((name.home(3), BlockName::parse(&name.to_string())), (1, Some(name)));
        let trailer =
            Trailer { name: "n".into(), path: "/p".into(), size: 5, changed_unix_ns: 6, checksums: vec![7] };
        let expected = b"\x0a\x01n\x12\x02/p\x18\x05\x21\x06\0\0\0\0\0\0\0\x2a\x04\x07\0\0\0\x18\0\0\0\x52\x11\xfe\xffGPUFCAC1";
        assert_eq!(trailer.to_bytes(), expected);
        let used = Use { last: Duration::from_millis(5001), amount: Use::REUSED };
        assert_eq!((use_as_time(used), use_of_time(use_as_time(used))), (Duration::new(5, 1_600_000), used));
    }

    #[test]
    fn a_block_with_any_byte_of_its_trailer_changed_or_cut_off_is_refused() {
        for (size, path_len) in [(5000, 9), (BLOCK - PAGE, 4000), (BLOCK, 1), (9 * BLOCK, 4095)] {
            let name = BlockName { key: Key::of(b"abc"), index: 0 };
            let checksums = vec![1; size.min(BLOCK).div_ceil(PAGE) as usize];
            let trailer = Trailer {
                name: name.to_string(),
                path: vec![b'p'; path_len],
                size,
                changed_unix_ns: 1,
                checksums,
            };
            let (mut file, bytes) = (tempfile::tempfile().unwrap(), trailer.to_bytes());
            file.write_all(&[&vec![0; trailer.padded_len() as usize][..], &bytes].concat()).unwrap();
            let len = file.metadata().unwrap().len();
            assert_eq!(Trailer::read(&file, len, name).unwrap(), trailer);
            assert!(Trailer::read(&file, len, BlockName { index: 1, ..name }).is_err());
            for (at, &byte) in (trailer.padded_len()..).zip(&bytes) {
                file.write_all_at(&[byte ^ 4], at).unwrap();
                assert!(Trailer::read(&file, len, name).is_err() && Trailer::read(&file, at, name).is_err());
                file.write_all_at(&[byte], at).unwrap();
            }
        }
    }
}
