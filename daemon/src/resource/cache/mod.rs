//! The read-through cache's files on one drive. `docs/cache.md` describes their format.
//!
//! The filesystem is the index: a block is a file, its name says what it holds, and its mtime says how it has been
//! used. So a daemon keeps nothing in memory for each block, and reads nothing when it starts.

mod claims;
mod format;
mod space;
mod store;
mod usage;

pub use claims::{Claim, Claimed};
pub use format::{BlockName, Key, Trailer};
pub use space::Room;
pub use store::{Store, private_directory};
