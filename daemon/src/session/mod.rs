//! One client's Attach stream. A single task owns all of its state. Work that blocks or moves bytes runs on
//! other threads, and reports back with a message.
//!
//! `run` is that task. It passes each request to `commands`, which starts the work, and each message to
//! `state`, which answers the client.

mod check;
mod client;
mod commands;
mod context;
mod job;
mod messages;
mod outbox;
mod registry;
mod run;
mod side;
mod state;
mod tables;
#[cfg(test)]
mod tests;

pub use context::SessionContext;
pub use messages::Query;
pub use run::run;
pub use side::SideSockets;
