//! The parts of the daemon that sessions use.

use std::sync::Arc;

use gpuferry_proto as proto;
use tokio_util::sync::CancellationToken;

use super::{registry::SessionRegistry, side::SideSockets};
use crate::{
    base::Events,
    dispatch::Dispatcher,
    resource::{Gpus, Ledger},
};

pub struct SessionContext {
    /// Without the folders, which can change.
    pub description: proto::Daemon,
    pub dispatcher: Arc<Dispatcher>,
    pub gpus: Arc<Gpus>,
    pub events: Arc<Events>,
    pub ledger: Arc<Ledger>,
    pub sessions: Arc<SessionRegistry>,
    pub side_sockets: Arc<SideSockets>,
    /// No new work is taken.
    pub draining: CancellationToken,
    /// Work in flight is cancelled too.
    pub stopped: CancellationToken,
}

impl SessionContext {
    pub fn describe(&self) -> proto::Daemon {
        let folders = self.dispatcher.folders().iter().map(|folder| folder.description.clone()).collect();
        proto::Daemon { folders, ..self.description.clone() }
    }
}
