//! Adding blocks to a directory of the cache and removing them, within its limits. All of this blocks.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use gpuferry_os::size;
use parking_lot::MutexGuard;
use rustix::{
    fs::{self, AtFlags, FallocateFlags, Mode, OFlags, Timestamps},
    io::Errno,
};

use super::claims::Claim;
use super::format::{self, BlockName, PARTIAL, SHARDS, Trailer};
use super::store::{Evictor, Listing, Store, as_block, if_present, unix_time};
use super::usage::Usage;
use crate::policy::eviction::{self, Use};
use crate::resource::files::OpenFile;

/// A sample has at least this many blocks, or all that there are.
const SAMPLE_BLOCKS: usize = 2048;
/// Counting and evicting give the lock up after this long, and go on in a later call.
const TIME_SLICE: Duration = Duration::from_millis(100);

pub enum Room<T> {
    Made(T),
    /// The shards are still being counted, or blocks that are being written take the space.
    Later,
    /// The block cannot fit without displacing blocks that are in use.
    None,
}

/// The right to change the directory. The fields drop in this order, so no other thread shares the file's lock.
struct Locked<'a> {
    usage: Usage<'a>,
    evictor: MutexGuard<'a, Evictor>,
    store: &'a Store,
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.store.used_bytes.store(self.usage.total(), Relaxed);
    }
}

fn partial_path(name: BlockName) -> String {
    name.path() + PARTIAL
}

impl Store {
    fn lock(&self) -> io::Result<Locked<'_>> {
        let evictor = self.evictor.lock();
        Ok(Locked { usage: Usage::lock(&self.usage)?, evictor, store: self })
    }

    /// Makes room for a block, and creates its file with the trailer in place. `commit` or `abandon` must follow.
    pub fn begin(&self, claim: &Claim, trailer: &Trailer) -> io::Result<Room<OpenFile>> {
        let (name, bytes) = (claim.name, trailer.to_bytes());
        let (len, path) = (trailer.padded_len() + bytes.len() as u64, partial_path(name));
        let mut locked = self.lock()?;
        // A dead daemon's writes may still be on their way to the file that it left, so that is never reused.
        locked.unlink(name, &path)?;
        match locked.make_room(format::cost(len))? {
            Room::Made(()) => locked.usage.add(name.shard(), format::cost(len) as i64)?,
            Room::Later => return Ok(Room::Later),
            Room::None => return Ok(Room::None),
        }
        match fs::mkdirat(&self.root, format::shard_name(name.shard()), Mode::RWXU) {
            Err(Errno::EXIST) => {}
            result => result?,
        }
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = File::from(fs::openat(&self.root, &path, flags, Mode::RUSR | Mode::WUSR)?);
        // Whoever counts the shard next must see the file at its full length.
        match fs::fallocate(&file, FallocateFlags::empty(), 0, len) {
            Err(Errno::OPNOTSUPP) => file.set_len(len)?,
            result => result?,
        }
        drop(locked);
        file.write_all_at(&bytes, trailer.padded_len())?;
        OpenFile::new_block(file.into()).map(Room::Made)
    }

    /// Gives a block its name. Its bytes must be durable, so that a power cut leaves it whole or absent.
    pub fn commit(&self, claim: &Claim, served: u64, len: u64) -> io::Result<()> {
        let (name, now, mut locked) = (claim.name, unix_time(), self.lock()?);
        let amount = if locked.evictor.evicted.take(name.id()) { Use::REUSED } else { 0 };
        let time = format::use_as_time(Use { last: now, amount }.after(served, len, now));
        let time = time.try_into().map_err(io::Error::other)?;
        let times = Timestamps { last_access: time, last_modification: time };
        fs::utimensat(&self.root, partial_path(name), &times, AtFlags::SYMLINK_NOFOLLOW)?;
        Ok(fs::renameat(&self.root, partial_path(name), &self.root, name.path())?)
    }

    pub fn abandon(&self, claim: &Claim) -> io::Result<()> {
        self.lock()?.unlink(claim.name, &partial_path(claim.name)).map(drop)
    }

    /// Returns whether the block was there.
    pub fn remove(&self, name: BlockName) -> io::Result<bool> {
        self.lock()?.unlink(name, &name.path())
    }

    /// Counts the shards that need it, and evicts until the limits hold. Returns whether there is more to do.
    pub fn trim(&self) -> io::Result<bool> {
        Ok(matches!(self.lock()?.make_room(0)?, Room::Later))
    }
}

impl Locked<'_> {
    fn unlink(&mut self, name: BlockName, path: &str) -> io::Result<bool> {
        let root = &self.store.root;
        let Some(stat) = if_present(fs::statat(root, path, AtFlags::SYMLINK_NOFOLLOW))? else {
            return Ok(false);
        };
        if_present(fs::unlinkat(root, path, AtFlags::empty()))?;
        match fs::unlinkat(root, format::shard_name(name.shard()), AtFlags::REMOVEDIR) {
            Ok(()) => self.usage.set(name.shard(), 0)?,
            Err(_) => self.usage.add(name.shard(), -(as_block(name, &stat).bytes as i64))?,
        }
        Ok(true)
    }

    /// Lists a shard, corrects its figure, and removes what dead daemons have left in it.
    fn count(&mut self, shard: usize) -> io::Result<Listing> {
        let mut listing = self.store.list(shard)?;
        self.usage.set(shard, listing.bytes)?;
        for left in listing.partial.extract_if(.., |block| !self.store.claims.exists(block.name)) {
            self.unlink(left.name, &partial_path(left.name))?;
        }
        Ok(listing)
    }

    fn make_room(&mut self, needed: u64) -> io::Result<Room<()>> {
        let deadline = Instant::now() + TIME_SLICE;
        while let Some(shard) = self.usage.first_unknown() {
            if Instant::now() >= deadline {
                return Ok(Room::Later);
            }
            self.count(shard)?;
        }
        // Some filesystems report freed space only later, so the free space is read just once.
        let (drive, config) = (fs::fstatvfs(&self.store.root)?, &self.store.config);
        let min_free = config.min_free_bytes(drive.f_blocks.saturating_mul(drive.f_frsize));
        let available = drive.f_bavail.saturating_mul(drive.f_frsize);
        let by_free_space = self.usage.total().saturating_add(available).saturating_sub(min_free);
        let ceiling = by_free_space.min(config.max_bytes_per_directory().unwrap_or(u64::MAX));
        while self.usage.total().saturating_add(needed) > ceiling && needed <= ceiling {
            if Instant::now() >= deadline {
                return Ok(Room::Later);
            }
            if let Some(victim) = self.evictor.victims.pop() {
                self.evict(victim, ceiling)?;
                continue;
            }
            let may_change = self.sample(needed)?;
            if self.evictor.victims.is_empty() && self.usage.total().saturating_add(needed) > ceiling {
                if may_change {
                    return Ok(Room::Later);
                }
                break;
            }
        }
        match self.usage.total().saturating_add(needed) {
            wanted if wanted <= ceiling => Ok(Room::Made(())),
            wanted if wanted <= by_free_space => Ok(Room::None),
            _ => Err(io::Error::new(
                io::ErrorKind::StorageFull,
                format!(
                    "its drive is full, counting the {} that must stay free",
                    size::format(min_free >> 20 << 20)
                ),
            )),
        }
    }

    /// Chooses the next victims. Returns whether a later sample may have some even if this one has none.
    fn sample(&mut self, needed: u64) -> io::Result<bool> {
        let (mut blocks, mut being_written, mut shards) = (Vec::new(), 0, 0);
        while shards < SHARDS && blocks.len() < SAMPLE_BLOCKS {
            let shard = self.evictor.next_shard;
            (self.evictor.next_shard, shards) = ((shard + 1) % SHARDS, shards + 1);
            if !self.usage.is_empty(shard) {
                let listing = self.count(shard)?;
                being_written += listing.partial.iter().map(|block| block.bytes).sum::<u64>();
                blocks.extend(listing.blocks);
            }
        }
        self.evictor.victims = eviction::victims(blocks, needed + being_written, unix_time());
        Ok(being_written > 0 || shards < SHARDS)
    }

    /// Removes a block, unless it has been used since it was chosen.
    fn evict(&mut self, victim: eviction::Block<BlockName>, cache_bytes: u64) -> io::Result<()> {
        let (name, counters) = (victim.name, &self.store.counters);
        let stat = if_present(fs::statat(&self.store.root, name.path(), AtFlags::SYMLINK_NOFOLLOW))?;
        if stat.is_some_and(|stat| as_block(name, &stat).used == victim.used)
            && self.unlink(name, &name.path())?
        {
            self.evictor.evicted.add(name.id(), victim.bytes, cache_bytes);
            counters.evictions.add(1);
            counters.evicted_bytes.add(victim.bytes);
        }
        Ok(())
    }
}
