//! One connection to one daemon. It is never reconnected: the `daemons` layer replaces it with a new one.

mod connection;
mod copy_info;
mod socket;

pub(crate) use connection::Connection;
#[cfg(test)]
pub(crate) use connection::SideChannel;
pub(crate) use copy_info::OfferKey;
pub(crate) use socket::{connect, dial};
