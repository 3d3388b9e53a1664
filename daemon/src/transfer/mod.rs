//! What a transfer is, how far it has come, and how it ended.

mod outcome;
mod spec;
mod ticket;
mod tracker;

pub use outcome::{Failure, Outcome, cancelled};
pub use spec::{DataPath, Request, Transfer};
pub use ticket::{Listener, Ticket, Update};
pub use tracker::Tracker;
