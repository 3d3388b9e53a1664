//! The host or GPU that memory is on.

use std::{fmt, str::FromStr};

use gpuferry_gpu::{Gpu, Uuid};

use crate::{model::Result, proto};

/// Where memory is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Device {
    /// Host memory.
    Host,
    /// A GPU by this process's CUDA ordinal, after `CUDA_VISIBLE_DEVICES`.
    Gpu(u32),
    /// A GPU by its UUID.
    Uuid(Uuid),
}

impl Device {
    pub(crate) fn gpu(self) -> Result<Option<Gpu>> {
        Ok(match self {
            Self::Host => None,
            Self::Gpu(ordinal) => Some(Gpu::by_ordinal(ordinal)?),
            Self::Uuid(uuid) => Some(Gpu::by_uuid(uuid)?),
        })
    }
}

impl FromStr for Device {
    type Err = String;

    /// Takes `host` or `cpu`, `0` or `cuda:0`, or a UUID.
    fn from_str(text: &str) -> Result<Self, String> {
        match text.strip_prefix("cuda:").unwrap_or(text).parse() {
            Ok(ordinal) => Ok(Self::Gpu(ordinal)),
            Err(_) if matches!(text, proto::HOST | "cpu") => Ok(Self::Host),
            Err(_) => text.parse().map(Self::Uuid),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str(proto::HOST),
            Self::Gpu(ordinal) => ordinal.fmt(f),
            Self::Uuid(uuid) => uuid.fmt(f),
        }
    }
}
