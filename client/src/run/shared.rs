//! What all of a client's transfers share. It outlasts any one connection.

use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{ordering::Gpus, staging::Pools};
use crate::{
    daemons::Daemons,
    request::{file::LastDirectory, idle_handles::ReadHandles, quota::Quotas},
};

pub(crate) struct Shared {
    pub daemons: Daemons,
    /// The tasks that must end before the client closes its connections.
    pub tasks: TaskTracker,
    /// Cancelled when the client starts to close.
    pub closing: CancellationToken,
    pub read_handles: ReadHandles,
    pub(super) quotas: Quotas,
    pub(super) last_directory: LastDirectory,
    pub(super) pools: Pools,
    pub(super) gpus: Gpus,
}

impl Shared {
    pub fn new(daemons: Daemons, closing: CancellationToken) -> Self {
        let (tasks, read_handles, quotas, last_directory, pools, gpus) = Default::default();
        Self { daemons, tasks, closing, read_handles, quotas, last_directory, pools, gpus }
    }
}
