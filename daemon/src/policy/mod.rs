//! Pure decisions, which do no I/O: a client's job, a transfer's route, its chunks, and which chunk goes next.

mod job;
mod parts;
mod plan;
pub mod route;
mod scheduler;

pub use job::Job;
pub use parts::{Parts, Window};
pub use plan::{Alignment, Chunk, Extent, LARGEST_OFFSET, Rules, SLOT, network_block, put_file_end_last};
pub use route::Notes;
pub use scheduler::{Demand, LIFETIME, MAX_CHUNKS, MAX_IN_FLIGHT, Next, Owner, RateLimit, Scheduler};
