//! One client's Attach stream. A single task owns all of its state; work that blocks or moves bytes
//! runs elsewhere and reports back with a message.
//!
//! `run` is that task. It passes each command to `transfers`, `resources` or `rings`, which act on `state`.

mod context;
mod messages;
mod registry;
mod report;
mod resources;
mod rings;
mod run;
mod side;
mod state;
mod transfers;

pub use context::SessionContext;
pub use messages::Query;
pub use registry::SessionRegistry;
pub use side::SideSockets;
pub use state::Session;
