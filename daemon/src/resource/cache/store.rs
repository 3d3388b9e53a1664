//! One directory of the cache, and reading the blocks in it. All of this blocks.

use std::{
    ffi::CString,
    fs::{DirBuilder, File},
    io,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::fs::{DirBuilderExt, FileExt},
    },
    path::{Path, PathBuf},
    sync::{Arc, atomic::AtomicU64},
    time::{Duration, SystemTime},
};

use gpuferry_os::{
    file::{open_directory, settle},
    filesystem::Kind,
};
use parking_lot::Mutex;
use rustix::{
    fs::{self, AtFlags, Dir, Mode, OFlags, Stat},
    io::Errno,
};

use super::claims::{Claimed, Claims};
use super::format::{self, BlockName, PARTIAL, SHARDS, Trailer};
use super::usage::Usage;
use crate::base::{CacheConfig, CacheCounters};
use crate::policy::{
    eviction::{Block, Evicted, Use},
    pieces::{PAGE, block_range},
};
use crate::resource::{files::OpenFile, filesystems};

const USAGE: &str = "usage";

pub struct Store {
    path: PathBuf,
    pub(super) root: OwnedFd,
    pub(super) usage: File,
    /// The `st_dev` and inode of `usage`.
    identity: (u64, u64),
    pub(super) claims: Arc<Claims>,
    pub(super) config: CacheConfig,
    pub(super) counters: Arc<CacheCounters>,
    /// A thread holds this for as long as it has locked `usage`.
    pub(super) evictor: Mutex<Evictor>,
    /// The space in use when `usage` was last locked.
    pub used_bytes: AtomicU64,
}

pub(super) struct Evictor {
    /// The next victim is last.
    pub victims: Vec<Block<BlockName>>,
    /// The shard with which the next sample begins.
    pub next_shard: usize,
    pub evicted: Evicted,
}

/// What a shard holds.
#[derive(Default)]
pub(super) struct Listing {
    pub blocks: Vec<Block<BlockName>>,
    /// The blocks that are being written, or were when their daemon died.
    pub partial: Vec<Block<BlockName>>,
    /// The space of all its files, and of the directory itself.
    pub bytes: u64,
}

/// Opens a directory that only this daemon's user can reach, and makes it if it is missing.
pub fn private_directory(path: &Path) -> io::Result<OwnedFd> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let directory = fs::open(path, flags, Mode::empty())?;
    let stat = fs::fstat(&directory)?;
    if stat.st_uid != rustix::process::geteuid().as_raw() {
        return Err(io::Error::other(format!(
            "user {} owns its {:?}",
            stat.st_uid,
            path.file_name().unwrap_or_default()
        )));
    }
    if stat.st_mode & 0o077 != 0 {
        fs::fchmod(&directory, Mode::RWXU)?;
    }
    Ok(directory)
}

pub(super) fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

pub(super) fn as_block(name: BlockName, stat: &Stat) -> Block<BlockName> {
    let modified = Duration::new(u64::try_from(stat.st_mtime).unwrap_or(0), stat.st_mtime_nsec as u32);
    Block { name, bytes: format::cost(stat.st_size as u64), used: format::use_of_time(modified) }
}

/// Turns the error for a missing file into `None`.
pub(super) fn if_present<T>(result: rustix::io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(Errno::NOENT) => Ok(None),
        result => Ok(Some(result?)),
    }
}

/// The file that the daemons lock.
impl AsFd for Store {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.usage.as_fd()
    }
}

impl Store {
    /// Opens the cache in a configured directory, and makes whatever is missing. It reads none of the blocks.
    pub fn open(directory: &Path, config: CacheConfig, counters: Arc<CacheCounters>) -> io::Result<Self> {
        let path = directory.join(format::DIRECTORY);
        let root = private_directory(&path)?;
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let usage = File::from(fs::openat(&root, USAGE, flags, Mode::RUSR | Mode::WUSR)?);
        Usage::join(&usage)?;
        let (stat, claims) = (fs::fstat(&usage)?, Claims::new(usage.try_clone()?));
        let next_shard = rand::random_range(0..SHARDS);
        let evictor = Evictor { victims: Vec::new(), next_shard, evicted: Evicted::new() }.into();
        let identity = (stat.st_dev, stat.st_ino);
        Ok(Self { path, root, usage, identity, claims, config, counters, evictor, used_bytes: 0.into() })
    }

    /// The `st_dev` of its filesystem.
    pub fn filesystem(&self) -> u64 {
        self.identity.0
    }

    pub fn filesystem_kind(&self) -> Kind {
        filesystems::kind(filesystems::type_of(self.filesystem(), self.root.as_fd()))
    }

    /// False once somebody has deleted the directory, or mounted another over it.
    pub fn is_in_place(&self) -> io::Result<bool> {
        let stat = if_present(fs::stat(self.path.join(USAGE)))?;
        Ok(stat.is_some_and(|stat| (stat.st_dev, stat.st_ino) == self.identity))
    }

    /// This does not block.
    pub fn claim(&self, name: BlockName) -> Claimed {
        self.claims.take(name)
    }

    pub fn has(&self, name: BlockName) -> io::Result<bool> {
        Ok(if_present(fs::statat(&self.root, name.path(), AtFlags::SYMLINK_NOFOLLOW))?.is_some())
    }

    fn open_with_trailer(&self, name: BlockName) -> io::Result<Option<(File, Use, Trailer)>> {
        // cuFile refuses a file that was opened with O_NOFOLLOW.
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        let Some(file) = if_present(fs::openat(&self.root, name.path(), flags, Mode::empty()))? else {
            return Ok(None);
        };
        let (stat, file) = (fs::fstat(&file)?, File::from(file));
        let trailer = Trailer::read(&file, stat.st_size as u64, name)?;
        Ok(Some((file, as_block(name, &stat).used, trailer)))
    }

    /// Fails with `InvalidData` if the block is damaged, as do the next two methods.
    pub fn trailer(&self, name: BlockName) -> io::Result<Option<Trailer>> {
        Ok(self.open_with_trailer(name)?.map(|(.., trailer)| trailer))
    }

    /// Opens a block for a read of this many bytes, and records that use.
    pub fn open_block(&self, name: BlockName, bytes: u64) -> io::Result<Option<OpenFile>> {
        let Some((file, used, trailer)) = self.open_with_trailer(name)? else { return Ok(None) };
        let range = block_range(name.index, trailer.size);
        let used = used.after(bytes, range.end - range.start, unix_time());
        // A drive that has become read-only can still serve its blocks.
        let _ = file.set_modified(SystemTime::UNIX_EPOCH + format::use_as_time(used));
        OpenFile::cached_block(file.into(), trailer.checksums.into()).map(Some)
    }

    /// Reads a block from the drive, and compares it with its checksums.
    pub fn verify(&self, name: BlockName) -> io::Result<()> {
        let Some((file, _, trailer)) = self.open_with_trailer(name)? else { return Ok(()) };
        let (len, page) = (trailer.padded_len() as usize, PAGE as usize);
        let mut memory = vec![0; len + page];
        let start = memory.as_ptr().align_offset(page);
        let bytes = &mut memory[start..start + len];
        settle(file.as_fd(), true)?;
        // A filesystem with larger sectors refuses the direct read.
        file.read_exact_at(bytes, 0)
            .or_else(|_| settle(file.as_fd(), false).and(file.read_exact_at(bytes, 0)))?;
        match bytes.chunks(page).map(crc32fast::hash).eq(trailer.checksums) {
            true => Ok(()),
            false => Err(io::Error::new(io::ErrorKind::InvalidData, "its bytes differ from their checksums")),
        }
    }

    /// Calls `each` for every complete block. Blocks that come or go meanwhile may be missed.
    pub fn for_each(&self, mut each: impl FnMut(Block<BlockName>) -> io::Result<()>) -> io::Result<()> {
        (0..SHARDS).try_for_each(|shard| self.list(shard)?.blocks.into_iter().try_for_each(&mut each))
    }

    pub(super) fn list(&self, shard: usize) -> io::Result<Listing> {
        let Some(directory) = if_present(open_directory(&self.root, format::shard_name(shard)))? else {
            return Ok(Listing::default());
        };
        let mut listing =
            Listing { bytes: fs::fstat(&directory)?.st_blocks as u64 * 512, ..Listing::default() };
        let names =
            Dir::read_from(&directory)?.map(|entry| entry.map(|entry| CString::from(entry.file_name())));
        for name in names {
            let name = name?;
            let text = name.to_str().unwrap_or_default();
            let Some(block) = BlockName::parse(text.strip_suffix(PARTIAL).unwrap_or(text)) else { continue };
            let Some(stat) = if_present(fs::statat(&directory, &name, AtFlags::SYMLINK_NOFOLLOW))? else {
                continue;
            };
            if !fs::FileType::from_raw_mode(stat.st_mode).is_file() {
                continue;
            }
            let block = as_block(block, &stat);
            listing.bytes = listing.bytes.saturating_add(block.bytes);
            if text.ends_with(PARTIAL) { &mut listing.partial } else { &mut listing.blocks }.push(block);
        }
        Ok(listing)
    }
}
