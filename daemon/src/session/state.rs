//! A session's tables, and the helpers that every command uses.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Weak},
};

use gpuferry_proto::{
    self as proto, Completion, Direction, Error, Event, Labels, Priority, WatchResponse, WriteMode, event,
};

use super::{context::SessionContext, messages::Sender, side::Side};
use crate::{
    base::{Result, Workers, invalid},
    dispatch::PlacedFile,
    drive::RingHandle,
    resource::{Buffer, Caller, Charge, Gpu, Label},
    transfer::Tracker,
};

pub struct Session {
    pub(super) context: Arc<SessionContext>,
    pub(super) caller: Arc<Caller>,
    /// Differs for every stream.
    pub(super) number: u64,
    pub(super) labels: Labels,
    pub(super) side: Side,
    /// For blocking calls that belong to no drive yet.
    pub(super) workers: Workers,
    pub(super) sender: Weak<Sender>,
    pub(super) outbox: VecDeque<Event>,
    /// Unfinished commands other than transfers.
    pub(super) pending: HashMap<u64, Pending>,
    /// Those of them that wait for a drive.
    pub(super) file_work: HashMap<u64, Work>,
    pub(super) buffers: HashMap<u64, Arc<Buffer>>,
    /// For each buffer being released, the command that asked.
    pub(super) releasing: HashMap<u64, u64>,
    pub(super) handles: HashMap<u64, Handle>,
    pub(super) transfers: HashMap<u64, InFlight>,
    pub(super) rings: HashMap<u64, OpenRing>,
    pub(super) credits_used: [u32; 3],
    /// The GPUs that this client has used, kept open for its next buffer.
    pub(super) gpus: Vec<Arc<Gpu>>,
}

/// What a session knows of a transfer, an open, a flush or a commit.
#[derive(Default)]
pub struct Work {
    pub tracker: Arc<Tracker>,
    pub direction: Direction,
    pub priority: Priority,
    pub label: Option<Arc<Label>>,
    /// The GPU's name, or `Some(None)` for host memory, once the buffers have been checked.
    pub device: Option<Option<Arc<str>>>,
    pub len: u64,
    /// It stands for all of a ring's unfinished reads.
    pub is_ring: bool,
}

impl Work {
    pub fn device(&self) -> &str {
        self.device.as_ref().map_or("", |gpu| gpu.as_deref().unwrap_or(proto::HOST))
    }
}

/// What the session keeps of a transfer until it completes.
#[derive(Default)]
pub struct InFlight {
    pub work: Work,
    pub credits: u32,
    /// For a file that is opened for it.
    pub descriptors: Option<Charge>,
    pub handle: Option<u64>,
}

impl InFlight {
    pub fn cancel(&self) {
        self.work.tracker.cancel();
    }
}

pub struct Handle {
    pub placed: PlacedFile,
    pub mode: WriteMode,
    /// Transfers and flushes that have not ended.
    pub in_use: usize,
    /// The first write that failed, which bars a commit.
    pub failed: Option<Error>,
    pub _charges: [Charge; 2],
}

/// What an unfinished command is.
pub enum Pending {
    Register,
    Open(WriteMode, [Charge; 2]),
    Flush { handle: u64 },
    Other,
}

pub struct OpenRing {
    pub work: Work,
    pub handle: u64,
    pub control: RingHandle,
}

impl Session {
    pub(super) fn job_name(&self) -> &str {
        if self.labels.job.is_empty() { &self.caller.job_name } else { &self.labels.job }
    }

    pub(super) fn sender(&self) -> Arc<Sender> {
        self.sender.upgrade().expect("commands are served only while `run` holds a sender")
    }

    pub(super) fn check_running(&self) -> Result<()> {
        if self.context.draining.is_cancelled() {
            return Err(stopping());
        }
        Ok(())
    }

    pub(super) fn emit(&mut self, id: u64, kind: event::Kind) {
        self.outbox.push_back(Event { id, kind: Some(kind) });
    }

    /// Counts a completion, and shows it to watchers.
    pub(super) fn record(&self, work: &Work, completion: &Completion) {
        self.context.events.record(
            self.caller.peer.uid,
            work.tracker.drive(),
            work.direction,
            completion,
            || {
                let label = work.label.clone().unwrap_or_default();
                WatchResponse {
                    folder: label.folder.clone(),
                    path: label.path.clone(),
                    device: work.device().into(),
                    job: self.job_name().into(),
                    direction: work.direction.into(),
                    priority: work.priority.into(),
                    pid: self.caller.peer.pid,
                    labels: Some(self.labels.clone()),
                    ..WatchResponse::default()
                }
            },
        );
    }
}

/// Reads an enum field. A value from a newer client must not be taken for the default.
pub fn known<T: TryFrom<i32>>(value: i32, what: &str) -> Result<T> {
    T::try_from(value).map_err(|_| invalid(format!("{what} {value} is unknown to this daemon; upgrade it")))
}

pub fn stopping() -> Error {
    Error {
        daemon_stopping: true,
        ..Error::new(libc::ESHUTDOWN, "the daemon is stopping; try again when it is back")
    }
}
