//! What clients may hold, and the ledger that counts it for each user.

use std::{collections::HashMap, fs, sync::Arc};

use gpuferry_proto::{self as proto, Error};
use parking_lot::Mutex;
use serde::Deserialize;

use crate::{Result, config::Size};

/// The `[limits]` table.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Limits {
    connections: u32,
    connections_per_user: u32,
    buffers_per_user: u32,
    registered_bytes_per_user: Size,
    open_files_per_user: u32,
    credits: u32,
    segments: u32,
    message_bytes: Size,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 4096,
            connections_per_user: 1024,
            buffers_per_user: 65536,
            registered_bytes_per_user: Size(16 << 40),
            open_files_per_user: 16384,
            credits: 8192,
            segments: 1 << 18,
            message_bytes: Size(16 << 20),
        }
    }
}

impl Limits {
    pub fn check(&self) -> Result<(), String> {
        let counts = [
            self.connections,
            self.connections_per_user,
            self.buffers_per_user,
            self.open_files_per_user,
            self.segments,
        ];
        if counts.contains(&0) {
            Err("a limit of 0 would refuse everything; leave it out for the default".into())
        } else if !(64..=1 << 24).contains(&self.credits) {
            Err("limits.credits must be from 64 to 16777216".into())
        } else if !(64 << 10..=1 << 30).contains(&self.message_bytes.0) {
            Err("limits.message_bytes must be from 64K to 1G".into())
        } else {
            Ok(())
        }
    }

    /// The limits as clients are told them. The largest transfer must fit the credits, and a message
    /// that a client has already filled to a sixteenth.
    pub fn for_clients(&self) -> proto::Limits {
        const LARGEST_SEGMENT: u32 = 48;
        let message_bytes = self.message_bytes.0 as u32;
        // With few descriptors, clients had better wait than be refused.
        let credits = u64::from(self.credits).min(most_descriptors().max(64)) as u32;
        let segments = self
            .segments
            .min((credits - 16) * 64)
            .min((message_bytes - message_bytes / 16 - 8192) / LARGEST_SEGMENT);
        proto::Limits {
            credits,
            segments,
            buffers: self.buffers_per_user,
            handles: self.open_files_per_user,
            message_bytes,
        }
    }
}

fn most_descriptors() -> u64 {
    rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX)
}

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
            descriptors: most_descriptors(),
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
