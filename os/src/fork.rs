//! Fork safety. A forked child inherits objects whose threads do not exist in it, and sockets that its parent
//! still uses.

use std::{
    os::fd::{AsFd, AsRawFd},
    sync::{
        Once,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
};

static GENERATION: AtomicU64 = AtomicU64::new(0);
static FORKS: AtomicU64 = AtomicU64::new(0);

/// The most recent descriptors that children must close, each as its number and the low half of its inode.
static KEPT: [AtomicU64; 256] = [const { AtomicU64::new(0) }; 256];

/// Distinguishes a process from the children that are forked from it later.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Generation(u64);

impl Generation {
    /// The generation of this process.
    pub fn current() -> Self {
        static HOOK: Once = Once::new();
        // SAFETY: the handlers make only calls that are safe in a forked child.
        HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before_fork), None, Some(in_child)) });
        Self(GENERATION.load(Ordering::Relaxed))
    }

    /// Whether this value was created before a fork, by an ancestor of this process.
    pub fn is_inherited(self) -> bool {
        self != Self::current()
    }
}

impl Default for Generation {
    fn default() -> Self {
        Self::current()
    }
}

/// A number that every fork changes, in both the parent and the child.
pub fn count() -> u64 {
    Generation::current();
    FORKS.load(Ordering::Relaxed)
}

/// Identifies a socket or pipe. If its number is closed and reused, the key changes.
fn key(descriptor: i32) -> Option<u64> {
    // SAFETY: zeros are a valid `stat`, and `fstat` takes any number and only fills in the local.
    let (stat, result) = unsafe {
        let mut stat: libc::stat = std::mem::zeroed();
        let result = libc::fstat(descriptor, &mut stat);
        (stat, result)
    };
    (result == 0 && matches!(stat.st_mode & libc::S_IFMT, libc::S_IFSOCK | libc::S_IFIFO))
        .then(|| (descriptor as u64) << 32 | u64::from(stat.st_ino as u32))
}

/// Makes forked children close a socket or pipe, so that the peer sees a hang-up when this process dies.
pub fn keep_from_children(descriptor: impl AsFd) {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    Generation::current();
    let slot = &KEPT[NEXT.fetch_add(1, Ordering::Relaxed) % KEPT.len()];
    slot.store(key(descriptor.as_fd().as_raw_fd()).unwrap_or(0), Ordering::Relaxed);
}

extern "C" fn before_fork() {
    FORKS.fetch_add(1, Ordering::Relaxed);
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    for kept in KEPT.iter().map(|slot| slot.swap(0, Ordering::Relaxed)).filter(|&kept| kept != 0) {
        let descriptor = (kept >> 32) as i32;
        if key(descriptor) == Some(kept) {
            // SAFETY: the number stays open, on /dev/null, so its owner cannot close an unrelated file.
            unsafe {
                let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC);
                libc::dup3(null, descriptor, libc::O_CLOEXEC);
                libc::close(null);
            }
        }
    }
}
