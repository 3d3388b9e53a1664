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
    /// How many of this daemon's reads are waiting for a claimed block.
    asking: Mutex<usize>,
}

pub enum Claimed {
    Now(Claim),
    InThisDaemon(Arc<Claims>),
    InAnotherDaemon(Arc<Claims>),
}

/// The claim ends when this is dropped.
pub struct Claim {
    pub name: BlockName,
    claims: Arc<Claims>,
}

/// A read is waiting for a claimed block, until this is dropped.
pub struct Asking(Arc<Claims>);

/// A daemon holds a shared lock on this byte while it has an `Asking`. The byte before it has another use.
const ASKING: u64 = 1;

fn byte_of(name: BlockName) -> u64 {
    2 + (name.id() >> 2)
}

impl Claims {
    pub fn new(file: File) -> Arc<Self> {
        Arc::new(Self { file, held: Mutex::default(), asking: Mutex::default() })
    }

    pub fn take(self: &Arc<Self>, name: BlockName) -> Claimed {
        let (mut held, byte) = (self.held.lock(), byte_of(name));
        if held.contains(&byte) {
            return Claimed::InThisDaemon(self.clone());
        }
        if byte_lock::take(self.file.as_fd(), byte).is_err() {
            return Claimed::InAnotherDaemon(self.clone());
        }
        held.insert(byte);
        Claimed::Now(Claim { name, claims: self.clone() })
    }

    /// Asks the holders of claims not to put their fills off.
    pub fn ask(self: Arc<Self>) -> Asking {
        let mut asking = self.asking.lock();
        if *asking == 0 {
            // If this fails, the wait only takes longer.
            let _ = byte_lock::share(self.file.as_fd(), ASKING);
        }
        *asking += 1;
        Asking(self.clone())
    }

    pub fn exists(&self, name: BlockName) -> bool {
        self.held.lock().contains(&byte_of(name))
            || byte_lock::is_held_elsewhere(self.file.as_fd(), byte_of(name))
    }
}

impl Drop for Asking {
    fn drop(&mut self) {
        let mut asking = self.0.asking.lock();
        *asking -= 1;
        if *asking == 0 {
            let _ = byte_lock::release(self.0.file.as_fd(), ASKING);
        }
    }
}

impl Claim {
    /// Whether any read on the host is waiting for this claim or another.
    pub fn is_asked_for(&self) -> bool {
        *self.claims.asking.lock() > 0 || byte_lock::is_held_elsewhere(self.claims.file.as_fd(), ASKING)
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
