//! What every layer uses: configuration, errors, thread pools, queues and events.

mod awaited;
mod cache_counters;
mod config;
mod error;
mod events;
mod job_metrics;
mod metrics;
mod profiles;
mod queue;
mod wakeup;
pub mod workers;

pub use awaited::Awaited;
pub use cache_counters::{CacheCounters, Counter};
pub use config::{
    CacheConfig, Config, Device, EngineChoice, FolderConfig, Limits, QueueTimes, descriptor_limit,
    parse_gpu_context,
};
pub use error::{FATAL_GPU_ERROR, Result, StartError, gpu_error, invalid};
pub use events::Events;
pub use job_metrics::JobCounters;
pub use metrics::{Backlog, Metrics};
pub use profiles::{DriveProfile, Profiles};
pub use queue::CallPool;
pub use wakeup::Wakeup;
pub use workers::{Deferred, Workers};
