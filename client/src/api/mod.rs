//! What callers hold: the client, its pending transfers and its open files.

pub mod blocking;
mod client;
mod handle;
mod pending;
mod thread;

pub use client::{Client, Watch};
pub use handle::{Handle, Open};
pub use pending::{Control, Pending};
