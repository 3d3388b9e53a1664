//! Opens a transfer's file, chooses its route and drive, and finishes its write mode afterwards.
//!
//! A transfer goes down through `opens` (unless its file is a handle) and `dispatcher` to its drive, and
//! comes back up through `finish`.

mod dispatcher;
mod file;
mod finish;
mod folders;
mod gds_trial;
mod opens;

pub use dispatcher::Dispatcher;
pub use file::FileOnDrive;
pub use folders::Folders;
pub use opens::{Location, Opens};
