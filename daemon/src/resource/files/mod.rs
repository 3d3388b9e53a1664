//! Open files: their descriptors, and making their writes durable. Every open of a client's file goes through
//! [`open`].

mod atomic;
mod beneath;
mod open;
mod origin;
mod own;
mod sweep;
mod version;
mod walk;

use std::{
    fmt,
    os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd},
    path::PathBuf,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use atomic::{Replacement, sync_directory};
use gpuferry_gpu::cufile::{self, CuFile};
use gpuferry_os::{
    file::{identity, unix_ns},
    filesystem::{Kind, Type},
    text::Printable,
};
use gpuferry_proto::{Error, FileState};
pub use open::{Purpose, Source, open};
use parking_lot::Mutex;
use rustix::fs::{AtFlags, Statx, StatxFlags};
pub use sweep::sweep_tree;

use super::{filesystems, identity::Caller};
use crate::base::{Deferred, Result, gpu_error};
use crate::policy::{Alignment, RateLimit, Version};

/// A file as its client named it.
#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub struct Label {
    /// Empty for a passed file.
    pub folder: String,
    pub path: Vec<u8>,
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.folder.is_empty() {
            write!(f, "{}:", self.folder)?;
        }
        Printable(&self.path).fmt(f)
    }
}

/// An open file, closed on a thread pool since closing can block.
pub type File = Deferred<OpenFile>;

pub struct OpenFile {
    pub label: Arc<Label>,
    /// The caller that opened the file. Every call on the file is made with its credentials.
    pub caller: Arc<Caller>,
    /// The rate limit of the folder through which the file was opened.
    pub limit: Option<RateLimit>,
    pub state: FileState,
    /// Its version when it was opened.
    pub version: Version,
    /// When that was, by `host_time`.
    pub version_seen: Duration,
    /// Set if it is in a folder that is read through the cache.
    pub in_cache: Option<InCache>,
    /// For a block of the cache, the CRC-32 of each page.
    pub checksums: Option<Arc<[u32]>>,
    /// Most FUSE servers give the attributes of whatever a file's path names by now. So if the file was replaced
    /// just after it was opened, `version` describes the new file and the descriptor reads the old.
    pub may_mistake_its_version: bool,
    /// The result of `reopen_for_sharing`, once that has been needed.
    pub reopened: OnceLock<Option<Arc<File>>>,
    pub filesystem_kind: Kind,
    pub readable: bool,
    pub writable: bool,
    /// Whether this is an atomic write's file, which nobody sees before the commit.
    pub unpublished: bool,
    /// The alignment that direct I/O requires, or `None` if the file has no direct I/O.
    pub alignment: Option<Alignment>,
    cufile: OnceLock<Result<Arc<cufile::File>>>,
    /// Opened with O_DIRECT if the file supports that.
    main: OwnedFd,
    /// If `main` has O_DIRECT, a descriptor without it, for cached reads and the partial pages of writes.
    buffered: Option<OwnedFd>,
    written_end: AtomicU64,
    durability: Mutex<Durability>,
    is_left_for_next_daemon: AtomicBool,
}

/// A file in a cached folder.
#[derive(Clone)]
pub struct InCache {
    /// The daemon's path of it, without symbolic links.
    pub path: PathBuf,
    /// Everything that tells this version of this file from any other, even after a reboot. That includes its path,
    /// since some filesystems number their inodes anew on each mount.
    pub identity: Vec<u8>,
}

#[derive(Default)]
struct Durability {
    /// The file's directory, until it has been synced to make the file's name durable.
    directory: Option<OwnedFd>,
    replacement: Option<Replacement>,
    /// The first fsync error. The kernel drops the dirty pages then, so a second fsync would falsely succeed.
    failed: Option<Error>,
}

impl AsFd for OpenFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.main.as_fd()
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        if let Some(replacement) = self.durability.get_mut().replacement.take()
            && *self.is_left_for_next_daemon.get_mut()
        {
            replacement.discard_unless_claimed();
        }
    }
}

impl OpenFile {
    /// A file that is open to read and has no direct I/O. The callers change what differs from that.
    fn new(main: OwnedFd, stat: &Statx, label: Arc<Label>, caller: Arc<Caller>) -> Self {
        let (filesystem, inode, birth_unix_ns) = identity(stat);
        let (version, filesystem_type) = (version_of(stat), filesystems::type_of(filesystem, main.as_fd()));
        let (size, modified_unix_ns, permissions) =
            (version.size, version.modified, u32::from(stat.stx_mode) & 0o7777);
        Self {
            label,
            caller,
            limit: None,
            state: FileState {
                size,
                permissions,
                filesystem,
                inode,
                birth_unix_ns,
                modified_unix_ns,
                ..FileState::default()
            },
            version,
            version_seen: gpuferry_os::host_time(),
            in_cache: None,
            checksums: None,
            reopened: OnceLock::new(),
            may_mistake_its_version: filesystem_type.is_none_or(Type::is_fuse),
            filesystem_kind: filesystems::kind(filesystem_type),
            readable: true,
            writable: false,
            unpublished: false,
            alignment: None,
            cufile: OnceLock::new(),
            main,
            buffered: None,
            written_end: 0.into(),
            durability: Mutex::default(),
            is_left_for_next_daemon: false.into(),
        }
    }

    pub fn descriptor(&self, direct: bool) -> RawFd {
        self.buffered.as_ref().filter(|_| !direct).unwrap_or(&self.main).as_raw_fd()
    }

    pub fn can_use_cache(&self) -> bool {
        self.buffered.is_some() || self.alignment.is_none()
    }

    /// The file's length when it was opened, extended by the writes made through this open.
    pub fn known_size(&self) -> u64 {
        self.state.size.max(self.written_end.load(Ordering::Relaxed))
    }

    pub fn note_written(&self, end: u64) {
        self.written_end.fetch_max(end, Ordering::Relaxed);
    }

    /// Makes closing the file keep an atomic write's temporary, if its client can resume the write.
    pub fn leave_for_next_daemon(&self) {
        self.is_left_for_next_daemon.store(true, Ordering::Relaxed);
    }

    /// Whether other hosts may use the filesystem, and not see this host's page cache.
    pub fn may_be_remote(&self) -> bool {
        self.filesystem_kind != Kind::Local
    }

    /// The file's length now. This blocks, as do all the methods below.
    pub fn size(&self) -> Result<u64> {
        let _as_caller = self.caller.assume()?;
        Ok(rustix::fs::fstat(&self.main).map_err(|error| self.error("examine", error))?.st_size as u64)
    }

    pub fn cufile(&self, cufile: &CuFile) -> Result<Arc<cufile::File>> {
        let register = || {
            // cuFile reopens the file, which must happen with the caller's rights.
            let _as_caller = self.caller.assume()?;
            let descriptor = self.main.try_clone().map_err(|error| self.error("open", error))?;
            cufile::File::new(cufile, descriptor).map(Arc::new).map_err(gpu_error)
        };
        self.cufile.get_or_init(register).clone()
    }

    /// Sends cached writes to a network filesystem's server, by closing a duplicate of the descriptor. NFS and
    /// FUSE flush on every close, and return the server's errors from it.
    pub fn write_back(&self) -> Result<()> {
        let _as_caller = self.caller.assume()?;
        let buffered = self.buffered.as_ref().unwrap_or(&self.main);
        let copy = buffered.try_clone().map_err(|error| self.error("write", error))?;
        // SAFETY: closes only the descriptor just made, whose ownership is given up here.
        match unsafe { libc::close(copy.into_raw_fd()) } {
            0 => Ok(()),
            _ => Err(self.error("write", std::io::Error::last_os_error())),
        }
    }

    /// Makes the finished writes and the file's name durable.
    pub fn sync(&self) -> Result<()> {
        let _as_caller = self.caller.assume()?;
        self.sync_locked(&mut self.durability.lock())
    }

    fn sync_locked(&self, durability: &mut Durability) -> Result<()> {
        if durability.failed.is_none() {
            let sync_name = |directory: OwnedFd| sync_directory(directory.as_fd(), self.main.as_fd());
            let synced = rustix::fs::fsync(&self.main)
                .and_then(|()| durability.directory.take().map_or(Ok(()), sync_name));
            let doing =
                || format!("cannot make {} durable, so its data may be lost; write it again", self.label);
            durability.failed = synced.err().map(|error| Error::os(doing(), error));
        }
        durability.failed.clone().map_or(Ok(()), Err)
    }

    pub fn check_no_sync_failed(&self) -> Result<()> {
        self.durability.lock().failed.clone().map_or(Ok(()), Err)
    }

    /// Removes an atomic write's temporary, and makes its commit fail with this error.
    pub fn discard(&self, why: Error) {
        let mut durability = self.durability.lock();
        if durability.replacement.take().is_some() {
            durability.failed = Some(why);
        }
    }

    /// Syncs, and drops the file from the page cache.
    pub fn flush(&self) -> Result<()> {
        self.sync()?;
        rustix::fs::fadvise(&self.main, 0, None, rustix::fs::Advice::DontNeed)
            .map_err(|error| self.error("flush", error))
    }

    /// Syncs, and puts an atomic write's file in place of the old one.
    pub fn commit(&self, syncs_directory: bool) -> Result<()> {
        let _as_caller = self.caller.assume()?;
        let mut durability = self.durability.lock();
        let Some(replacement) = durability.replacement.take() else {
            return self.sync_locked(&mut durability);
        };
        let failed = |error| self.error("replace", error);
        replacement.finish(self.written_end.load(Ordering::Relaxed)).map_err(failed)?;
        self.sync_locked(&mut durability)?;
        replacement.publish(syncs_directory).map_err(failed)
    }

    fn error(&self, verb: &str, cause: impl Into<std::io::Error>) -> Error {
        Error::os(format!("cannot {verb} {}", self.label), cause)
    }
}

fn version_of(stat: &Statx) -> Version {
    let (modified, changed) = (unix_ns(stat.stx_mtime), unix_ns(stat.stx_ctime));
    Version { inode: stat.stx_ino, size: stat.stx_size, modified, changed }
}

/// The alignment for direct I/O. It is assumed to be 4 KiB if statx does not report it. A reported 0 means
/// that the file has no direct I/O.
fn alignment(stat: &Statx) -> Option<Alignment> {
    let (file, memory) = match stat.stx_mask & StatxFlags::DIOALIGN.bits() {
        0 => (4096, 4096),
        _ => (u64::from(stat.stx_dio_offset_align), u64::from(stat.stx_dio_mem_align)),
    };
    let is_usable = [file, memory].iter().all(|unit| unit.is_power_of_two() && *unit <= 64 << 10);
    // NVMe reports a memory alignment of a few bytes. But many kernels split an io_uring registered buffer at
    // page boundaries and require each piece to be whole blocks, so memory needs the file's alignment too.
    is_usable.then_some(Alignment { file, memory: memory.max(file) })
}

/// Everything that `OpenFile::new` and `alignment` need. `flags` may ask for a call to the server.
fn examine(file: impl AsFd, flags: AtFlags) -> std::io::Result<Statx> {
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME | StatxFlags::DIOALIGN;
    Ok(rustix::fs::statx(file, "", AtFlags::EMPTY_PATH | flags, wanted)?)
}
