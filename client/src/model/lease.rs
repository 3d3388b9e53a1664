//! Ownership of the handles, buffers and rings that a daemon holds for this client.

use std::{
    any::Any,
    sync::{Arc, Weak},
};

pub(crate) enum Resource {
    Handle,
    /// The value keeps the memory alive until the daemon has confirmed that it is unregistered.
    Buffer(Arc<dyn Any + Send + Sync>),
    Ring,
}

/// The connection that a lease came from.
pub(crate) trait Release: Send + Sync + 'static {
    /// Queues the command that frees a resource, without waiting. Any thread may call this.
    fn release(&self, id: u64, resource: Resource);
}

/// Owns one resource on a daemon, and frees it when dropped. A connection hands out resources only in this
/// form, so a future that is dropped at any point leaks none.
pub(crate) struct Lease {
    /// The daemon's id for the resource.
    pub id: u64,
    connection: Weak<dyn Release>,
    resource: Option<Resource>,
}

impl Lease {
    pub fn new(connection: &Arc<impl Release>, id: u64, resource: Resource) -> Self {
        Self { id, connection: Arc::downgrade(connection) as _, resource: Some(resource) }
    }

    pub fn is_on(&self, connection: &Arc<impl Release>) -> bool {
        self.resource.is_some() && std::ptr::addr_eq(self.connection.as_ptr(), Arc::as_ptr(connection))
    }

    /// Frees the resource now. The lease is then on no connection.
    pub fn release(&mut self) {
        if let Some((connection, resource)) = self.connection.upgrade().zip(self.resource.take()) {
            connection.release(self.id, resource);
        }
    }

    /// Gives up ownership, for a caller that frees the resource itself.
    pub fn into_id(mut self) -> u64 {
        self.resource = None;
        self.id
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.release();
    }
}
