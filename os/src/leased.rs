//! Private mappings of files that keep their bytes when the file is changed in place.
//!
//! An ordinary mapping shows later writes to its file, and crashes the process if the file is truncated. So the
//! process holds a read lease (`fcntl(2)`) on each file. Whoever opens that file to write must wait while a thread
//! here replaces the mapped pages with copies.

use std::{
    io::{self, PipeReader, PipeWriter, Read, Write},
    mem,
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
    process, ptr,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, Weak,
        atomic::{AtomicU32, Ordering},
        mpsc,
    },
    thread,
};

use rustix::{
    io::DupFlags,
    process::{Resource, getrlimit},
};

use crate::file::{path_of, reopen};
use crate::filesystem::Type;
use crate::fork::Generation;
use crate::mapping::Mapping;
use crate::text::printable;

/// The kernel sends this to the watching thread alone. A thread that does not expect it ignores it.
const SIGNAL: i32 = libc::SIGURG;
// From linux/fcntl.h. The `libc` crate lacks them.
const F_SETSIG: i32 = 10;
const F_SETOWN_EX: i32 = 15;
const F_OWNER_TID: i32 = 0;

/// Each lease takes a descriptor, and they may have one in this many.
const SHARE_OF_DESCRIPTORS: u64 = 32;

/// From this size, another thread fills a mapping's page tables while the caller goes on.
const MIN_BYTES_FOR_THREAD: usize = 128 << 20;

const LOST: &str = "is being overwritten, and this process was stopped for too long or lacked the memory to copy what \
    it had mapped from it, so any use of those tensors will end the process; load them again, with backend=\"pread\"";

struct Watched {
    /// The id of the thread that waits for the signal.
    thread: Option<(Generation, i32)>,
    /// The leases that are in force, each with its mappings.
    leases: Vec<(Weak<Lease>, Vec<Weak<LeasedMapping>>)>,
}

/// No destructor takes this lock. It is the standard library's, which a forked child may unlock.
static WATCHED: Mutex<Watched> = Mutex::new(Watched { thread: None, leases: Vec::new() });

fn watched() -> MutexGuard<'static, Watched> {
    WATCHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A read lease on a file. It ends when this and its mappings are dropped, or when a writer comes.
#[derive(Debug)]
pub struct Lease {
    /// Nothing is mapped through this open file, since a mapping would keep the lease alive in a forked child.
    file: OwnedFd,
    /// The file's size and time of last change, when the lease was taken.
    version: Version,
    /// The process whose lease `file` holds. Any other has inherited the descriptor.
    holder: AtomicU32,
}

type Version = (u64, i64, u64);

fn version_of(file: &OwnedFd) -> io::Result<Version> {
    let stat = rustix::fs::fstat(file)?;
    Ok((stat.st_size as _, stat.st_mtime as _, stat.st_mtime_nsec as _))
}

/// Part of a file, as copy-on-write memory.
#[derive(Debug)]
pub struct LeasedMapping {
    /// The pages.
    pub memory: Mapping,
    _lease: Arc<Lease>,
}

impl Lease {
    /// Fails if the file is open for writing, is another user's, or may be changed by another host.
    pub fn take(file: impl AsFd) -> io::Result<Arc<Self>> {
        if !Type::of(&file)?.sees_every_write() {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let mut watched = watched();
        watched.leases.retain(|(lease, _)| lease.strong_count() > 0);
        let allowed = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / SHARE_OF_DESCRIPTORS;
        if watched.leases.len() as u64 >= allowed {
            return Err(io::Error::from_raw_os_error(libc::EMFILE));
        }
        let file = watched.open_leased(file)?;
        let lease = Arc::new(Self { version: version_of(&file)?, file, holder: process::id().into() });
        watched.leases.push((Arc::downgrade(&lease), Vec::new()));
        Ok(lease)
    }

    /// Maps the file from a page boundary. Fails once the lease has ended, or if the file is too short.
    pub fn map(self: &Arc<Self>, file_offset: u64, len: usize) -> io::Result<Arc<LeasedMapping>> {
        let mut watched = watched();
        let own = watched.leases.iter_mut().find(|(lease, _)| ptr::eq(lease.as_ptr(), &**self));
        let (_, mappings) = own.ok_or(io::ErrorKind::WouldBlock)?;
        if file_offset.saturating_add(len as u64) > self.version.0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let memory = Mapping::copy_on_write(reopen(&self.file, false)?, file_offset, len)?;
        let mapping = Arc::new(LeasedMapping { memory, _lease: self.clone() });
        if mappings.len() == mappings.capacity() {
            mappings.retain(|it| it.strong_count() > 0);
        }
        mappings.push(Arc::downgrade(&mapping));
        drop(watched);
        if len < MIN_BYTES_FOR_THREAD {
            mapping.memory.populate_to_read();
        } else {
            let mapping = mapping.clone();
            // Without the thread, the caller takes the faults itself.
            let _ = thread::Builder::new()
                .name("gpuferry-map".into())
                .spawn(move || mapping.memory.populate_to_read());
        }
        Ok(mapping)
    }

    fn is_wanted_back(&self) -> bool {
        fcntl(&self.file, libc::F_GETLEASE, 0).ok() != Some(libc::F_RDLCK)
    }

    /// Ends the lease, once nothing depends on the file any more. The caller holds `WATCHED`.
    fn end(&self, mappings: &[Weak<LeasedMapping>]) {
        // A writer waits only for `lease-break-time`, which a stopped process can outlast.
        let is_intact = || version_of(&self.file).is_ok_and(|now| now == self.version);
        for mapping in mappings.iter().filter_map(Weak::upgrade) {
            // SAFETY: the lock admits one thread at a time.
            if !(is_intact() && unsafe { mapping.memory.replace_with_copies() }.is_ok() && is_intact()) {
                mapping.memory.forbid_access();
                let path = path_of(&self.file).unwrap_or_default();
                let _ = writeln!(io::stderr(), "gpuferry: {} {LOST}", printable(&path));
            }
        }
        self.unlock();
    }

    fn unlock(&self) {
        if self.holder.load(Ordering::Relaxed) == process::id() {
            let _ = fcntl(&self.file, libc::F_SETLEASE, libc::F_UNLCK as usize);
        }
    }
}

impl Drop for Lease {
    /// Closing is not enough, since a child may still have the descriptor.
    fn drop(&mut self) {
        self.unlock();
    }
}

fn fcntl(file: &OwnedFd, command: i32, argument: usize) -> io::Result<i32> {
    // SAFETY: callers pass a number, or the address of a structure that outlives the call and is only read.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

impl Watched {
    /// Opens the file again, with a lease whose end the thread hears of.
    fn open_leased(&mut self, file: impl AsFd) -> io::Result<OwnedFd> {
        let thread = match self.thread.filter(|(generation, _)| !generation.is_inherited()) {
            Some((_, thread)) => thread,
            None => self.thread.insert((Generation::current(), start_thread()?)).1,
        };
        let (file, owner) = (reopen(file, false)?, [F_OWNER_TID, thread]);
        fcntl(&file, F_SETSIG, SIGNAL as usize)?;
        fcntl(&file, F_SETOWN_EX, owner.as_ptr() as usize)?;
        fcntl(&file, libc::F_SETLEASE, libc::F_RDLCK as usize)?;
        Ok(file)
    }

    /// Ends each lease that fails the test.
    fn keep_leases(&mut self, mut may_stay: impl FnMut(&mut Self, &Lease) -> bool) {
        for (weak, mappings) in mem::take(&mut self.leases) {
            match weak.upgrade() {
                Some(lease) if may_stay(self, &lease) => self.leases.push((weak, mappings)),
                Some(lease) => lease.end(&mappings),
                None => {}
            }
        }
    }
}

fn start_thread() -> io::Result<i32> {
    let (report, id) = mpsc::channel();
    // SAFETY: zeros are a valid set of signals, and the calls write only to that local.
    let watch = move || unsafe {
        let mut signals: libc::sigset_t = mem::zeroed();
        libc::sigaddset(&mut signals, SIGNAL);
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, ptr::null_mut());
        let _ = report.send(rustix::thread::gettid().as_raw_pid());
        loop {
            libc::sigwaitinfo(&signals, ptr::null_mut());
            watched().keep_leases(|_, lease| !lease.is_wanted_back());
        }
    };
    thread::Builder::new().name("gpuferry-lease".into()).spawn(watch)?;
    id.recv().map_err(io::Error::other)
}

/// Held across a fork, so that the parent ends no lease before the child has one of its own.
pub struct ForkGuard {
    watched: MutexGuard<'static, Watched>,
    /// If there are leases, the child closes this when it is ready.
    pipe: Option<(PipeReader, PipeWriter)>,
}

impl ForkGuard {
    /// Waits for any copy that is under way.
    pub fn acquire() -> Self {
        let watched = watched();
        let has_leases = watched.leases.iter().any(|(lease, _)| lease.strong_count() > 0);
        Self { watched, pipe: has_leases.then(io::pipe).and_then(Result::ok) }
    }

    /// Waits for the child.
    pub fn release_in_parent(self) {
        if let Some((mut closed, own_end)) = self.pipe {
            drop(own_end);
            let _ = closed.read_to_end(&mut Vec::new());
        }
    }

    /// Gives the child leases of its own in place of its parent's.
    pub fn release_in_child(mut self) {
        self.watched.keep_leases(|watched, lease| {
            // SAFETY: the lease goes on owning this number, which stays open throughout.
            let mut number = mem::ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(lease.file.as_raw_fd()) });
            let own = watched.open_leased(&lease.file);
            let is_renewed =
                own.is_ok_and(|own| rustix::io::dup3(own, &mut number, DupFlags::CLOEXEC).is_ok());
            is_renewed.then(|| lease.holder.store(process::id(), Ordering::Relaxed)).is_some()
        });
    }
}
