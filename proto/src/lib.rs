//! The `gpuferry.v1` protocol: generated types, and the rules that client and daemon share.

use std::{fmt, io};

#[allow(clippy::large_enum_variant)]
mod generated {
    tonic::include_proto!("gpuferry.v1");
}
mod job;
mod request;
pub mod ring;
pub use generated::*;
pub use job::format_job_id;
pub use request::{AttachRequest, MOST_COMMANDS};

/// The encoded `FileDescriptorSet`, for gRPC reflection.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");

/// The device name of host memory.
pub const HOST: &str = "host";

/// The reason reported for an aligned host transfer of which some parts used a bounce buffer.
pub const BOUNCED_EDGES: &str = "edges and small ranges went through a bounce buffer";

/// The `auto` route takes `gds` when a transfer's ranges are this long on average. Each cuFile call
/// occupies a thread, where the staged route keeps io_uring's whole queue in flight.
pub const GDS_RANGE: u64 = 256 << 10;

/// The HTTP/2 window of a stream.
pub const STREAM_WINDOW: u32 = 1 << 20;

/// The HTTP/2 window of a connection. The `h2` crate counts each small unread frame as 256 bytes
/// against half of this, and closes the connection when that is spent. So this must cover a stream's
/// window full of the smallest messages.
pub const CONNECTION_WINDOW: u32 = 64 << 20;

/// What the daemon must open for a transfer. Each value is its cost in credits.
#[derive(Debug, Clone, Copy)]
pub enum Opening {
    /// The transfer is on a handle.
    Nothing = 1,
    /// A path in a folder, to read without the page cache.
    FolderRead = 4,
    /// A path that needs several descriptors, or descriptors that the client passed.
    Other = 16,
}

/// The credits that a transfer holds while in flight. They account for the daemon's memory (per segment) and
/// descriptors (for a file that is opened for this transfer alone).
pub fn credit_cost(segments: usize, opening: Opening) -> u32 {
    let for_segments = u32::try_from(segments / 64).unwrap_or(u32::MAX);
    for_segments.saturating_add(opening as u32)
}

/// Whether a folder may have this name. A path is read as `FOLDER:path` only if its prefix passes this test.
pub fn is_folder_name(name: &str) -> bool {
    let allowed = |c: char| c.is_alphanumeric() || matches!(c, '_' | '-' | '.');
    name.len() <= 64
        && name.starts_with(|c: char| c.is_alphanumeric() || c == '_')
        && name.chars().all(allowed)
}

/// A file's name as users write it: `FOLDER:path`, or only the path if the client passed a descriptor.
pub fn file_name(folder: &str, path: &[u8]) -> Vec<u8> {
    [folder.as_bytes(), if folder.is_empty() { b"" } else { b":" }, path].concat()
}

impl Completion {
    /// Who copied to or from the GPU; `None` for host memory.
    pub fn copier(&self) -> Option<Copier> {
        match self.copied_by() {
            // Older daemons do not set this field, and report only the route.
            Copier::Auto => matches!(self.route(), Route::Staged | Route::Gds).then_some(Copier::Daemon),
            copier => Some(copier),
        }
    }
}

impl CacheStats {
    /// The bytes that shared reads and the cache have spared the sources.
    pub fn bytes_saved(&self) -> u64 {
        self.hit_bytes + self.bytes_shared
    }
}

impl ScheduledJob {
    /// Its name in reports: `job_ID` or the SLUID as in Slurm's cgroups, or `pod-UID`.
    pub fn name(&self) -> String {
        match self.scheduler() {
            JobScheduler::Slurm if !self.id.starts_with('s') => format!("job_{}", self.id),
            JobScheduler::Kubernetes => format!("pod-{}", self.id),
            _ => self.id.clone(),
        }
    }
}

impl WatchRequest {
    /// Whether an event passes this request's filters.
    pub fn matches(&self, event: &WatchResponse) -> bool {
        let total = event.completion.as_ref().and_then(|it| it.timing).map_or(0, |it| it.total_ns);
        let is_scheduled_as_wanted = event.scheduled_job.as_ref().is_some_and(|it| it.id == self.job);
        let job = if is_scheduled_as_wanted { &self.job } else { &event.job };
        let filters = [(&self.folder, &event.folder), (&self.device, &event.device), (&self.job, job)];
        total >= self.least_total_ns
            && filters.iter().all(|(wanted, found)| wanted.is_empty() || wanted == found)
    }
}

impl Tuning {
    /// The largest block size.
    pub const LARGEST_BLOCK: u32 = 64 << 20;
    /// The largest queue depth.
    pub const DEEPEST_QUEUE: u32 = 256;
    /// The largest parallelism.
    pub const MOST_PARTS: u32 = 64;

    /// Fails, with the allowed ranges, if a setting is out of bounds.
    pub fn check(&self) -> Result<(), String> {
        let is_valid = self.block_size.is_multiple_of(4096)
            && self.block_size <= Self::LARGEST_BLOCK
            && self.queue_depth <= Self::DEEPEST_QUEUE
            && self.parallelism <= Self::MOST_PARTS;
        is_valid.then_some(()).ok_or_else(|| {
            format!(
                "the block size must be a multiple of 4 KiB up to 64 MiB, the queue depth at most {}, and the parallelism at most {}",
                Self::DEEPEST_QUEUE,
                Self::MOST_PARTS
            )
        })
    }

    /// Fills the unset settings from `other`.
    pub fn or(self, other: Self) -> Self {
        let or = |own, other| if own == 0 { other } else { own };
        Self {
            block_size: or(self.block_size, other.block_size),
            queue_depth: or(self.queue_depth, other.queue_depth),
            parallelism: or(self.parallelism, other.parallelism),
            single_submit: self.single_submit.or(other.single_submit),
            sequential_requests: self.sequential_requests.or(other.sequential_requests),
        }
    }
}

impl FileState {
    /// What tells this file from any other: its filesystem, inode and creation time.
    pub fn identity(&self) -> (u64, u64, u64) {
        (self.filesystem, self.inode, self.birth_unix_ns)
    }
}

impl From<conditional_file::Source> for file::Source {
    fn from(source: conditional_file::Source) -> Self {
        match source {
            conditional_file::Source::Path(path) => Self::Path(path),
            conditional_file::Source::Passed(passed) => Self::Passed(passed),
        }
    }
}

const ESTALE: i32 = 116;

impl Error {
    /// An error with a Linux error number.
    pub fn new(errno: i32, message: impl Into<String>) -> Self {
        Self { errno, message: message.into(), ..Self::default() }
    }

    /// The error for a read past the end of a file.
    pub fn past_end(file: impl fmt::Display, needed: u64, size: u64) -> Self {
        const ENODATA: i32 = 61;
        let message = format!(
            "cannot read past the end of {file}: the read needs {needed} bytes and the file has {size}"
        );
        Self { file_size: Some(size), ..Self::new(ENODATA, message) }
    }

    /// The error for a write that would be repeated on another file than the one on which it began.
    pub fn not_the_same_file(file: impl fmt::Display) -> Self {
        let message =
            format!("the daemon restarted, and {file} is another file by now, or none; open it again");
        Self::new(ESTALE, message)
    }

    /// The error for an atomic write that the next daemon cannot resume.
    pub fn atomic_write_lost(file: impl fmt::Display) -> Self {
        Self::new(
            ESTALE,
            format!("the daemon restarted, and {file} lost its unfinished atomic write; write it again"),
        )
    }

    /// A failed system call, as "`doing`: cause".
    pub fn os(doing: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        const EINVAL: i32 = 22;
        let cause = cause.into();
        Self::new(cause.raw_os_error().unwrap_or(EINVAL), format!("{doing}: {cause}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Gives an enum the lower-case names that users read.
macro_rules! names {
    ($type:ident { $($variant:ident => $name:literal),* }) => {
        impl $type {
            /// The name that users read and type.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }

        impl std::str::FromStr for $type {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                match text {
                    $($name => Ok(Self::$variant),)*
                    _ => Err(format!("expected one of {}", [$($name),*].join(", "))),
                }
            }
        }
    };
}

names!(JobScheduler { None => "none", Slurm => "slurm", Kubernetes => "kubernetes" });
names!(FilesystemKind { Other => "other", Local => "local", Network => "network" });
names!(Route { Auto => "auto", Host => "host", Staged => "staged", Gds => "gds" });
names!(Copier { Auto => "auto", Daemon => "daemon", Client => "client" });
names!(GpuContext { Start => "start", FirstUse => "first_use", Never => "never" });
names!(Engine { Unspecified => "none", IoUring => "io_uring", Threads => "threads", Cufile => "cufile" });
names!(Sharing { Auto => "auto", Expected => "expected", Never => "never" });
names!(Direction { Read => "read", Write => "write" });
names!(WriteMode { InPlace => "in_place", Sync => "sync", Atomic => "atomic" });
names!(Priority { Urgent => "urgent", Normal => "normal", Bulk => "bulk" });
names!(PriorityCap { Normal => "normal", Bulk => "bulk", None => "none" });
names!(Stage { Opening => "opening", Queued => "queued", Storage => "storage", Copy => "copy", Sync => "sync" });
names!(Availability { Untried => "untried", Usable => "usable", Unusable => "unusable" });

#[cfg(test)]
mod tests {
    #[test]
    fn the_cpp_form_differs_only_in_the_name_of_errno() {
        fn code(source: &str) -> Vec<&str> {
            source.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with("//")).collect()
        }
        let expected = include_str!("../gpuferry/v1/ferry.proto").replace("int32 errno =", "int32 errno_ =");
        let actual = include_str!("../cpp/gpuferry/v1/ferry.proto");
        assert!(code(actual) == code(&expected), "the C++ form is out of date; run proto/cpp/regenerate");
    }

    #[test]
    fn every_field_value_and_call_has_a_comment() {
        let source = include_str!("../gpuferry/v1/ferry.proto");
        let lines: Vec<&str> = source.lines().map(str::trim).collect();
        let declarations: Vec<_> = lines
            .windows(2)
            .filter(|pair| !pair[1].starts_with("//"))
            .filter(|pair| pair[1].contains(" = ") || pair[1].contains('{') || pair[1].starts_with("rpc"))
            .collect();
        assert!(declarations.len() > 100);
        for pair in declarations {
            assert!(pair[0].starts_with("//"), "no comment on `{}`", pair[1]);
        }
    }
}
