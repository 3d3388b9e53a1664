//! Opens a transfer's file, chooses its route and drive, and finishes its write mode afterwards.
//!
//! A transfer goes down through `opens` (unless its file is a handle), `dispatcher` and `router` to its
//! drive, and comes back up through `finish`. `shared` turns a read that is shared or cached into several transfers.

mod dispatcher;
mod file;
mod finish;
mod folders;
mod gds_trial;
mod opens;
mod router;
mod shared;

pub use dispatcher::Dispatcher;
pub use file::FileOnDrive;
pub use folders::Folders;
pub use opens::{Location, Opens};
