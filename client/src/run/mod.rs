//! The ways to carry out a transfer: as one command, staged in pieces, or through a ring.

mod ordering;
pub(crate) mod ring;
mod shared;
mod staging;
pub(crate) mod transfer;

pub(crate) use shared::Shared;
