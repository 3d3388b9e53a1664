//! A transfer resolved against one daemon: its file as that daemon knows it, and its registered buffers.

pub(crate) mod buffers;
mod choice;
pub(crate) mod copier;
pub(crate) mod file;
pub(crate) mod handle;
pub(crate) mod idle_handles;
mod import;
mod leases;
pub(crate) mod placement;
pub(crate) mod quota;
pub(crate) mod resume;
mod transfer;

pub use placement::Placement;
pub(crate) use transfer::{File, Request, Scope};
