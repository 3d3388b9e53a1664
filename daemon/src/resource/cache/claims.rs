//! Claims on blocks. A daemon claims a block before it fetches it, so that one fetch serves the whole host.
//!
//! A claim is a lock on one byte of a file that all the daemons have open, so it ends when its daemon dies. No call
//! here waits for another daemon or for the drive.

use std::{collections::HashSet, fs::File, os::fd::AsFd, sync::Arc};

use gpuferry_os::byte_lock;
use parking_lot::Mutex;

use super::format::BlockName;

pub struct Claims {
    file: File,
    /// The bytes that this daemon has locked, since its own locks do not conflict with each other.
    held: Mutex<HashSet<u64>>,
}

pub enum Claimed {
    Now(Claim),
    InThisDaemon,
    InAnotherDaemon,
}

/// The claim ends when this is dropped.
pub struct Claim {
    pub name: BlockName,
    claims: Arc<Claims>,
}

/// The file's first byte has another use.
fn byte_of(name: BlockName) -> u64 {
    1 + (name.id() >> 2)
}

impl Claims {
    pub fn new(file: File) -> Arc<Self> {
        Arc::new(Self { file, held: Mutex::default() })
    }

    pub fn take(self: &Arc<Self>, name: BlockName) -> Claimed {
        let (mut held, byte) = (self.held.lock(), byte_of(name));
        if held.contains(&byte) {
            return Claimed::InThisDaemon;
        }
        if byte_lock::take(self.file.as_fd(), byte).is_err() {
            return Claimed::InAnotherDaemon;
        }
        held.insert(byte);
        Claimed::Now(Claim { name, claims: self.clone() })
    }

    pub fn exists(&self, name: BlockName) -> bool {
        self.held.lock().contains(&byte_of(name))
            || byte_lock::is_held_elsewhere(self.file.as_fd(), byte_of(name))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let (mut held, byte) = (self.claims.held.lock(), byte_of(self.name));
        // If this fails, other daemons wait for the block in vain, and then read it themselves.
        let _ = byte_lock::release(self.claims.file.as_fd(), byte);
        held.remove(&byte);
    }
}
