//! The settings that limit what clients may hold.

use gpuferry_proto as proto;
use serde::Deserialize;

use super::values::Size;

/// The `[limits]` table.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Limits {
    pub connections: u32,
    pub connections_per_user: u32,
    pub buffers_per_user: u32,
    pub(crate) registered_bytes_per_user: Size,
    pub open_files_per_user: u32,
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
        let per_user = [self.connections_per_user, self.buffers_per_user, self.open_files_per_user];
        if per_user.contains(&0) || self.connections == 0 || self.segments == 0 {
            Err("a limit of 0 would refuse everything; leave it out for the default".into())
        } else if !(64..=1 << 24).contains(&self.credits) {
            Err("limits.credits must be from 64 to 16777216".into())
        } else if !(64 << 10..=1 << 30).contains(&self.message_bytes.0) {
            Err("limits.message_bytes must be from 64K to 1G".into())
        } else {
            Ok(())
        }
    }

    /// The limits that clients are told. `segments` is lowered until the largest transfer fits both in the
    /// credits and in a message of which the client has already filled a sixteenth.
    pub fn for_clients(&self) -> proto::Limits {
        const LARGEST_SEGMENT: u32 = 48;
        let message_bytes = self.message_bytes.0 as u32;
        // Under a low descriptor limit, fewer credits make clients wait instead of failing with EMFILE.
        let credits = u64::from(self.credits).min(descriptor_limit().max(64)) as u32;
        let segments = self
            .segments
            .min((credits - 16) * 64)
            .min((message_bytes - message_bytes / 16 - 8192) / LARGEST_SEGMENT);
        let (buffers, handles) = (self.buffers_per_user, self.open_files_per_user);
        proto::Limits { credits, segments, buffers, handles, message_bytes }
    }
}

pub fn descriptor_limit() -> u64 {
    rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX)
}
