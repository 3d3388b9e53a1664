//! Pure decisions, which do no I/O: a client's job, a transfer's route, its chunks, which chunk goes next,
//! who may steer a job, which reads are shared, and what the cache evicts.

pub mod eviction;
mod job;
mod joins;
mod parts;
pub mod pieces;
mod plan;
mod readers;
pub mod route;
mod scheduler;
mod steering;
mod version;

pub use job::Job;
pub use joins::Joins;
pub use parts::{Parts, Window};
pub use plan::{
    Alignment, BLOCK, Chunk, Extent, LARGEST_OFFSET, Rules, SLOT, network_block, put_file_end_last,
};
pub use readers::{Readers, Running};
pub use route::Notes;
pub use scheduler::{
    Demand, LIFETIME, MAX_CHUNKS, MAX_IN_FLIGHT, Next, Owner, RateLimit, Scheduler, change_rate,
    max_chunk_at, spend,
};
pub use steering::{Actor, MAX_STEERED, SteeredJob, steer};
pub use version::{Sightings, Version, time_to_write};
