//! A transfer resolved against one daemon: its file as that daemon knows it, and its registered buffers.

pub(crate) mod buffers;
mod choice;
pub(crate) mod copier;
pub(crate) mod file;
pub(crate) mod handle;
mod import;
pub(crate) mod placement;
pub(crate) mod quota;
mod transfer;

pub use placement::Placement;
pub(crate) use transfer::{File, Request, Scope};
