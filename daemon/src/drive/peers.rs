//! The shared page through which the daemons that use one drive publish their demand for it.
//!
//! Each daemon writes only its own row, and no daemon waits for another. Every entry has a timestamp from
//! the host's monotonic clock, so the entries of a dead daemon expire by themselves.

use std::{
    fs::{DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use gpuferry_os::mapping::Mapping;

use crate::policy::{Demand, LIFETIME, Scheduler};

/// Part of each file's name, so that daemons with different layouts never share a page.
const LAYOUT: &str = "v1";
const ROWS: usize = 32;
/// A daemon has one entry for each pair of job and priority. When its row is full, it reuses the oldest.
const ENTRIES: usize = 64;
/// Reading cache lines that other cores write is slow, so the page is read at most this often.
const READ_INTERVAL: Duration = Duration::from_micros(100);

const WAITING: u64 = 1 << 8;
const IN_FLIGHT: u64 = 1 << 9;

#[repr(C)]
struct Entry {
    job: AtomicU64,
    /// The priority's rank in the low byte, and the flags.
    state: AtomicU64,
    /// A running total of bytes. It is not reset when another job takes over the entry.
    issued: AtomicU64,
    last_chunk: AtomicU64,
    last_heavy: AtomicU64,
}

#[repr(C, align(128))]
struct Row {
    last_chunk: AtomicU64,
    used: AtomicU64,
    entries: [Entry; ENTRIES],
}

impl Row {
    fn entries(&self) -> &[Entry] {
        &self.entries[..(self.used.load(Relaxed) as usize).min(ENTRIES)]
    }
}

/// The row that this daemon owns on every page in a directory. A file lock reserves it.
pub struct Membership {
    directory: PathBuf,
    row: usize,
    _lock: File,
}

fn open(path: PathBuf) -> io::Result<File> {
    File::options().read(true).write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW).open(path)
}

impl Membership {
    pub fn take(directory: &Path) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o755).create(directory)?;
        for row in 0..ROWS {
            let lock = open(directory.join(format!("{LAYOUT}.row{row}")))?;
            if lock.try_lock().is_ok() {
                return Ok(Self { directory: directory.into(), row, _lock: lock });
            }
        }
        Err(io::Error::other(format!("{ROWS} daemons use it already, which is the limit")))
    }

    pub fn page(&self, drive: &str) -> io::Result<Peers> {
        let (file, len) =
            (open(self.directory.join(format!("{LAYOUT}.drive.{drive}")))?, size_of::<[Row; ROWS]>());
        rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, len as u64)?;
        let (page, seen) = (Mapping::of(file, len)?, vec![[0; ENTRIES]; ROWS]);
        Ok(Peers { page, row: self.row, seen, last_read: Duration::ZERO, had_peers: false })
    }
}

/// One drive's page.
pub struct Peers {
    page: Mapping,
    row: usize,
    /// Each entry's `issued` when it was last read.
    seen: Vec<[u64; ENTRIES]>,
    last_read: Duration,
    had_peers: bool,
}

fn rows(page: &Mapping) -> &[Row; ROWS] {
    // SAFETY: the mapping is large and aligned enough and lives as long as the reference. The rows are
    // only atomics, so any bytes are valid and other processes may write them.
    unsafe { &*page.as_ptr().cast() }
}

impl Peers {
    pub fn publish(&self, scheduler: &mut Scheduler) {
        let row = &rows(&self.page)[self.row];
        scheduler.take_demands(|demand| {
            let matches = |entry: &&Entry| {
                entry.job.load(Relaxed) == demand.job && entry.state.load(Relaxed) as u8 == demand.rank
            };
            let entry =
                row.entries().iter().find(matches).unwrap_or_else(|| free_entry(row, demand.last_chunk));
            let flags = u64::from(demand.is_waiting) * WAITING + u64::from(demand.is_in_flight) * IN_FLIGHT;
            entry.job.store(demand.job, Relaxed);
            entry.state.store(u64::from(demand.rank) | flags, Relaxed);
            entry.issued.store(entry.issued.load(Relaxed).wrapping_add(demand.issued), Relaxed);
            entry.last_heavy.store(demand.last_heavy.as_nanos() as u64, Relaxed);
            entry.last_chunk.store(demand.last_chunk.as_nanos() as u64, Relaxed);
            row.last_chunk.fetch_max(demand.last_chunk.as_nanos() as u64, Relaxed);
        });
    }

    /// Gives the scheduler the other daemons' demands. A torn entry misleads it only until the next read.
    pub fn read(&mut self, scheduler: &mut Scheduler, now: Duration) {
        if now.abs_diff(self.last_read) < READ_INTERVAL {
            return;
        }
        self.last_read = now;
        let time = |nanoseconds: &AtomicU64| Duration::from_nanos(nanoseconds.load(Relaxed));
        let is_live =
            |daemon, row: &Row| daemon != self.row && time(&row.last_chunk).abs_diff(now) < LIFETIME;
        let others = rows(&self.page).iter().zip(&mut self.seen).enumerate();
        let mut others = others.filter(|(daemon, (row, _))| is_live(*daemon, row)).peekable();
        if !std::mem::replace(&mut self.had_peers, others.peek().is_some()) && !self.had_peers {
            return;
        }
        let demands = others.flat_map(|(daemon, (row, seen))| {
            row.entries().iter().zip(seen).map(move |(entry, seen)| {
                let (state, issued) = (entry.state.load(Relaxed), entry.issued.load(Relaxed));
                let demand = Demand {
                    rank: state as u8,
                    job: entry.job.load(Relaxed),
                    issued: issued.wrapping_sub(std::mem::replace(seen, issued)),
                    is_waiting: state & WAITING != 0,
                    is_in_flight: state & IN_FLIGHT != 0,
                    last_chunk: time(&entry.last_chunk),
                    last_heavy: time(&entry.last_heavy),
                };
                (daemon, demand)
            })
        });
        scheduler.set_peer_demands(demands, now);
    }
}

/// Chooses an expired entry if there is one, then an unused one, and as a last resort the oldest.
fn free_entry(row: &Row, now: Duration) -> &Entry {
    let used = row.entries().len();
    let last_chunk = |entry: &&Entry| Duration::from_nanos(entry.last_chunk.load(Relaxed));
    match row.entries().iter().min_by_key(last_chunk) {
        Some(oldest) if used == ENTRIES || last_chunk(&oldest).abs_diff(now) >= LIFETIME => oldest,
        _ => {
            row.used.store(used as u64 + 1, Relaxed);
            &row.entries[used]
        }
    }
}
