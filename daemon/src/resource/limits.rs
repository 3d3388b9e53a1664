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
    /// An estimate of the descriptors that handles and transfers hold open.
    Descriptors,
    Buffers,
    /// Host buffers, each of which is a mapping.
    Mappings,
    RegisteredBytes,
    OpenFiles,
}

/// Counts each resource by user. The total of all users is kept under `None`.
pub struct Ledger {
    limits: Limits,
    descriptors: u64,
    mappings: u64,
    held: Mutex<HashMap<(Resource, Option<u32>), u64>>,
}

/// An amount of a resource, which counts against its user until this is dropped.
pub struct Charge {
    ledger: Arc<Ledger>,
    resource: Resource,
    uid: u32,
    amount: u64,
}

impl Ledger {
    pub fn new(limits: &Limits) -> Self {
        // Clients get only half of the kernel's limit, since a process without free mappings cannot allocate.
        let text = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
        let mappings = text.trim().parse().unwrap_or(65530) / 2;
        Self { limits: limits.clone(), descriptors: descriptor_limit(), mappings, held: Mutex::default() }
    }

    pub fn charge(self: &Arc<Self>, uid: u32, resource: Resource, amount: u64) -> Result<Charge> {
        let (per_user, in_all) = self.limits_of(resource);
        let mut held = self.held.lock();
        for (holder, limit, who) in [(Some(uid), per_user, "a user"), (None, in_all, "all users together")] {
            if amount > limit - held.get(&(resource, holder)).unwrap_or(&0) {
                let (errno, what, setting) = resource.describe();
                let message =
                    format!("{who} may have at most {limit} {what}; release some, or raise {setting}");
                let needs_fewer_handles = matches!(resource, Resource::Descriptors | Resource::OpenFiles);
                return Err(Error { needs_fewer_handles, ..Error::new(errno, message) });
            }
        }
        for holder in [Some(uid), None] {
            *held.entry((resource, holder)).or_default() += amount;
        }
        Ok(Charge { ledger: self.clone(), resource, uid, amount })
    }

    /// The limit for one user, and the limit for all users together.
    fn limits_of(&self, resource: Resource) -> (u64, u64) {
        let connections = (self.limits.connections_per_user.into(), self.limits.connections.into());
        match resource {
            Resource::Connections => connections,
            Resource::Streams => (4 * connections.0, 4 * connections.1),
            Resource::Descriptors => (self.descriptors / 2, u64::MAX),
            Resource::Buffers => (self.limits.buffers_per_user.into(), u64::MAX),
            Resource::Mappings => (self.mappings / 2, self.mappings),
            Resource::RegisteredBytes => (self.limits.registered_bytes_per_user.0, u64::MAX),
            Resource::OpenFiles => (self.limits.open_files_per_user.into(), u64::MAX),
        }
    }
}

impl Resource {
    /// The errno for exceeding its limit, its name in the message, and the setting that raises the limit.
    fn describe(self) -> (i32, &'static str, &'static str) {
        match self {
            Self::Connections => (libc::EUSERS, "connections", "limits.connections or connections_per_user"),
            Self::Streams => (libc::EUSERS, "streams", "limits.connections_per_user"),
            Self::Descriptors => (libc::EMFILE, "descriptors in the daemon", "its ulimit -n"),
            Self::Buffers => (libc::EMFILE, "buffers", "limits.buffers_per_user"),
            Self::Mappings => (libc::EMFILE, "host buffers", "the sysctl vm.max_map_count"),
            Self::RegisteredBytes => (libc::EDQUOT, "registered bytes", "limits.registered_bytes_per_user"),
            Self::OpenFiles => (libc::EMFILE, "open handles", "limits.open_files_per_user"),
        }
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
