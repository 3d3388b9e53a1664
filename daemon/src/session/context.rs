//! The parts of the daemon that all sessions share.

use std::sync::Arc;

use gpuferry_proto::{self as proto, Error};
use tokio_util::sync::CancellationToken;

use super::{registry::SessionRegistry, side::SideSockets};
use crate::base::{Events, Result};
use crate::dispatch::Dispatcher;
use crate::resource::{Gpus, Jobs, Ledger};

pub struct SessionContext {
    /// What clients are told about the daemon, except for its folders, which a reload can change.
    pub description: proto::Daemon,
    pub dispatcher: Arc<Dispatcher>,
    pub gpus: Gpus,
    pub events: Events,
    pub ledger: Arc<Ledger>,
    pub jobs: Arc<Jobs>,
    pub sessions: SessionRegistry,
    pub side_sockets: SideSockets,
    /// Cancelled when shutdown begins. Sessions then refuse new work.
    pub draining: CancellationToken,
    /// Cancelled when the time for draining is over. Sessions then cancel their work in flight.
    pub stopped: CancellationToken,
}

impl SessionContext {
    pub fn describe(&self) -> proto::Daemon {
        let folders = self.dispatcher.folders().iter().map(|folder| folder.description.clone()).collect();
        proto::Daemon { folders, ..self.description.clone() }
    }

    pub fn stats(&self) -> proto::StatsResponse {
        let drives = self.dispatcher.drives.all().iter().map(|drive| drive.stats()).collect();
        let (clients, cache) = (self.sessions.0.lock().len() as u64, Some(self.dispatcher.shared.stats()));
        proto::StatsResponse { clients, drives, cache, ..self.events.stats() }
    }

    pub fn check_running(&self) -> Result<()> {
        if self.draining.is_cancelled() { Err(stopping()) } else { Ok(()) }
    }
}

pub fn stopping() -> Error {
    let error = Error::new(libc::ESHUTDOWN, "the daemon is stopping; try again when it is back");
    Error { daemon_stopping: true, ..error }
}
