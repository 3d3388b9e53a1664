//! A benchmark's plan, parts of which the coordinator sends to its workers.

use std::{ffi::OsString, fmt, str::FromStr, time::Duration};

use gpuferry_client::{Copier, Device, Route, WriteMode, proto::Tuning};
use gpuferry_os::size;
use serde::{Deserialize, Serialize};

#[derive(Clone)]
pub struct Plan {
    pub mappings: Vec<Mapping>,
    pub setup: Setup,
    pub pass: Pass,
    pub loops: u32,
    pub warmup_loops: u32,
    pub include_warmup: bool,
    pub time_limit: Option<Duration>,
    /// Warnings about flags that were adjusted or have no effect.
    pub notes: Vec<String>,
}

impl Plan {
    /// Whether one set of workers, with its buffers and files, can run both plans.
    pub fn shares_processes(&self, other: &Self) -> bool {
        self.setup == other.setup && self.pass.mode == other.pass.mode
    }
}

/// One process's directory and memory.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Mapping {
    pub folder: OsString,
    /// A file beneath the folder that is read in place of a test file.
    pub file: Option<OsString>,
    #[serde(with = "by_name")]
    pub device: Device,
}

/// The settings that are fixed for a worker's lifetime.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    pub engine: Engine,
    pub io_size: u64,
    pub fast_io_size: u64,
    /// The number of files that the loops cycle through.
    pub files: u32,
    pub validate: bool,
    /// Whether each loop starts with its file out of the page cache.
    pub flush: bool,
}

impl Setup {
    pub fn can_read(&self) -> bool {
        self.engine != Engine::FastIo
    }
}

/// How one loop moves the buffer.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Pass {
    pub read_percent: u32,
    pub random: bool,
    /// Whether each block is a transfer. Otherwise the whole buffer is one.
    pub by_block: bool,
    pub settings: Settings,
    #[serde(with = "by_name")]
    pub route: Route,
    #[serde(with = "by_name")]
    pub copy: Copier,
    #[serde(with = "by_name")]
    pub mode: WriteMode,
}

impl Pass {
    pub fn reads(&self) -> bool {
        self.read_percent > 0
    }

    pub fn writes(&self) -> bool {
        self.read_percent < 100
    }
}

/// The five settings that ds_nvme_tune sweeps.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Settings {
    pub block_size: u32,
    pub queue_depth: u32,
    pub io_parallel: u32,
    pub single_submit: bool,
    pub sequential_requests: bool,
}

impl Settings {
    /// Sets the block size, depth and parallelism. A value that ds_io accepts but the daemon does not is
    /// clamped, and a note says so.
    pub fn within_bounds(self, [block, depth, parallel]: [u64; 3], notes: &mut Vec<String>) -> Self {
        let mut bound = |flag, asked: u64, unit, max: u32| {
            let used = asked.next_multiple_of(unit).min(max.into());
            if used != asked {
                notes.push(format!(
                    "--{flag} {asked} is outside the daemon's bounds, so it is taken as {used}; ask for that instead"
                ));
            }
            used as u32
        };
        Self {
            block_size: bound("block_size", block, 4096, Tuning::LARGEST_BLOCK),
            queue_depth: bound("queue_depth", depth, 1, Tuning::DEEPEST_QUEUE),
            io_parallel: bound("io_parallel", parallel, 1, Tuning::MOST_PARTS),
            ..self
        }
    }
}

impl From<Settings> for Tuning {
    fn from(it: Settings) -> Self {
        Self {
            block_size: it.block_size,
            queue_depth: it.queue_depth,
            parallelism: it.io_parallel,
            single_submit: Some(it.single_submit),
            sequential_requests: Some(it.sequential_requests),
        }
    }
}

impl From<Tuning> for Settings {
    fn from(it: Tuning) -> Self {
        Self {
            block_size: it.block_size,
            queue_depth: it.queue_depth,
            io_parallel: it.parallelism,
            single_submit: it.single_submit(),
            sequential_requests: it.sequential_requests(),
        }
    }
}

impl fmt::Display for Settings {
    /// Formats the settings as flags of `bench`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (block, depth, parallel) =
            (size::format(self.block_size.into()), self.queue_depth, self.io_parallel);
        write!(f, "--block_size {block} --queue_depth {depth} --io_parallel {parallel}")?;
        f.write_str(if self.single_submit { " --single_submit" } else { "" })?;
        f.write_str(if self.sequential_requests { " --sequential_requests" } else { "" })
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Engine {
    /// The daemon, on a file that it keeps open.
    Handle,
    /// The daemon, by path.
    Basic,
    /// The daemon, fed from ordinary memory through a double buffer.
    FastIo,
    /// `pread` and `pwrite` through the page cache.
    Buffered,
    /// `pread` and `pwrite` with `O_DIRECT`.
    Direct,
}

impl Engine {
    pub fn is_baseline(self) -> bool {
        matches!(self, Self::Buffered | Self::Direct)
    }
}

impl FromStr for Engine {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "aio_handle" => Ok(Self::Handle),
            "aio_basic" => Ok(Self::Basic),
            "torch_fastio" => Ok(Self::FastIo),
            "torch_io" | "buffered" => Ok(Self::Buffered),
            "direct" => Ok(Self::Direct),
            "io_uring" | "threads" => {
                Err("that is the daemon's choice; give it to `gpuferry serve --engine`".into())
            }
            _ => {
                Err("expected one of aio_handle, aio_basic, torch_fastio, torch_io, buffered, direct".into())
            }
        }
    }
}

/// Serializes a value as the text that users type for it.
mod by_name {
    use super::*;

    pub fn serialize<S: serde::Serializer>(value: &impl fmt::Display, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(value)
    }

    pub fn deserialize<'a, D: serde::Deserializer<'a>, T: FromStr<Err = String>>(
        from: D,
    ) -> Result<T, D::Error> {
        String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
    }
}
