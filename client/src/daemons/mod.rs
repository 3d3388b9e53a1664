//! A client's daemons: finding them, choosing the nearest, and retrying work after one restarts.

mod discover;
mod link;
mod options;
mod placement;
mod private;
mod retry;
#[cfg(test)]
mod tests;

pub(crate) use discover::discover;
pub(crate) use link::Target;
pub use options::Options;
pub(crate) use placement::{Daemons, Destination, gpu_node};
pub(crate) use retry::{Attempts, retry};
