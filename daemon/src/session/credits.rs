//! A stream's credits, which bound the memory and descriptors that its transfers hold in the daemon.

use gpuferry_proto::{Error, Priority};

use crate::base::Result;

/// The credits that are left for each priority.
pub struct Credits(pub [u32; 3]);

impl Credits {
    pub fn check(&self, priority: Priority, cost: u32) -> Result<()> {
        let exhausted = || format!("this stream's {priority} credits are exhausted; wait for a completion");
        if cost <= self.0[priority as usize] { Ok(()) } else { Err(Error::new(libc::EAGAIN, exhausted())) }
    }

    /// Takes credits that `check` has found to be there.
    pub fn take(&mut self, priority: Priority, cost: u32) {
        self.0[priority as usize] -= cost;
    }

    pub fn give_back(&mut self, priority: Priority, cost: u32) {
        self.0[priority as usize] += cost;
    }
}
