//! The ledger that counts what each user holds, and enforces the limits.

use std::{collections::HashMap, fs, sync::Arc};

use gpuferry_proto::Error;
use parking_lot::Mutex;

use crate::base::{Limits, Result, descriptor_limit};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Resource {
    Connections,
    /// Attach and Watch streams, and side sockets that have yet to join one.
    Streams,
    /// An estimate for open files, of handles and of transfers.
    Descriptors,
    Buffers,
    /// Host buffers, each of which is a mapping.
    Mappings,
    RegisteredBytes,
    OpenFiles,
}

/// Counts by user, and for everyone under `None`.
pub struct Ledger {
    limits: Limits,
    descriptors: u64,
    mappings: u64,
    held: Mutex<HashMap<(Resource, Option<u32>), u64>>,
}

/// Something held, until this is dropped.
pub struct Charge {
    ledger: Arc<Ledger>,
    resource: Resource,
    uid: u32,
    amount: u64,
}

impl Ledger {
    pub fn new(limits: &Limits) -> Self {
        // A process that is out of mappings cannot even allocate.
        let kernel =
            fs::read_to_string("/proc/sys/vm/max_map_count").ok().and_then(|text| text.trim().parse().ok());
        Self {
            limits: limits.clone(),
            descriptors: descriptor_limit(),
            mappings: kernel.unwrap_or(65530) / 2,
            held: Mutex::default(),
        }
    }

    pub fn charge(self: &Arc<Self>, uid: u32, resource: Resource, amount: u64) -> Result<Charge> {
        let limits = &self.limits;
        let (per_user, in_all, errno, what, setting) = match resource {
            Resource::Connections => (
                limits.connections_per_user.into(),
                limits.connections.into(),
                libc::EUSERS,
                "connections",
                "limits.connections or connections_per_user",
            ),
            Resource::Streams => (
                4 * u64::from(limits.connections_per_user),
                4 * u64::from(limits.connections),
                libc::EUSERS,
                "streams",
                "limits.connections_per_user",
            ),
            Resource::Descriptors => {
                (self.descriptors / 2, u64::MAX, libc::EMFILE, "descriptors in the daemon", "its ulimit -n")
            }
            Resource::Buffers => {
                (limits.buffers_per_user.into(), u64::MAX, libc::EMFILE, "buffers", "limits.buffers_per_user")
            }
            Resource::Mappings => (
                self.mappings / 2,
                self.mappings,
                libc::EMFILE,
                "host buffers",
                "the sysctl vm.max_map_count",
            ),
            Resource::RegisteredBytes => (
                limits.registered_bytes_per_user.0,
                u64::MAX,
                libc::EDQUOT,
                "registered bytes",
                "limits.registered_bytes_per_user",
            ),
            Resource::OpenFiles => (
                limits.open_files_per_user.into(),
                u64::MAX,
                libc::EMFILE,
                "open handles",
                "limits.open_files_per_user",
            ),
        };
        let mut held = self.held.lock();
        for (holder, limit, who) in [(Some(uid), per_user, "a user"), (None, in_all, "all users together")] {
            if held
                .get(&(resource, holder))
                .unwrap_or(&0)
                .checked_add(amount)
                .is_none_or(|total| total > limit)
            {
                return Err(Error::new(
                    errno,
                    format!("{who} may have at most {limit} {what}; give some back, or raise {setting}"),
                ));
            }
        }
        [Some(uid), None]
            .into_iter()
            .for_each(|holder| *held.entry((resource, holder)).or_default() += amount);
        Ok(Charge { ledger: self.clone(), resource, uid, amount })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let mut held = self.ledger.held.lock();
        for key in [(self.resource, Some(self.uid)), (self.resource, None)] {
            match held.get_mut(&key) {
                Some(total) if *total > self.amount => *total -= self.amount,
                _ => drop(held.remove(&key)),
            }
        }
    }
}
