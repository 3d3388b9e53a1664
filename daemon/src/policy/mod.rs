//! Pure decisions, which do no I/O: a transfer's route, its chunks, and which chunk goes next.

mod parts;
mod plan;
pub mod route;
mod scheduler;

pub use parts::{Parts, Window};
pub use plan::{Alignment, Chunk, Extent, LARGEST_OFFSET, Rules, SLOT, put_file_end_last};
pub use route::Notes;
pub use scheduler::{Demand, LIFETIME, MAX_CHUNKS, MAX_IN_FLIGHT, Next, Owner, RateLimit, Scheduler};
