//! What other threads and tasks send to a session.

use std::time::Duration;

use gpuferry_proto::Unfinished;
use tokio::sync::{mpsc, oneshot};

use crate::{
    base::{Backlog, Result},
    dispatch::PlacedFile,
    resource::Buffer,
    transfer::{Listener, Update},
};

/// The result of work that ran elsewhere, with its command's id, or a request from the server.
pub enum Message {
    /// From a transfer or a ring.
    Update(u64, Update),
    Registered(u64, Result<Buffer>),
    /// The buffer with this id is no longer mapped or imported.
    Released(u64),
    Opened(u64, Result<PlacedFile>),
    Done(u64, Result<()>),
    /// Somebody asks what is unfinished.
    Report(Query, oneshot::Sender<Report>),
    /// The folders have been reloaded.
    Changed,
}

/// The way back to a session. Whatever holds the client's memory or files holds a reference to this, so when
/// the last is gone the channel closes and the session has drained.
pub struct Sender(pub mpsc::UnboundedSender<Message>);

impl Sender {
    pub fn send(&self, message: Message) {
        // The session outlives every sender, unless the daemon is exiting.
        let _ = self.0.send(message);
    }
}

impl Listener for Sender {
    fn update(&self, id: u64, update: Update) {
        self.send(Message::Update(id, update));
    }
}

#[derive(Clone, Copy)]
pub struct Query {
    /// Whose work; `None` for everyone's.
    pub uid: Option<u32>,
    /// How many to list: the oldest.
    pub limit: usize,
    /// If set, only work that has been idle for this long and has not been reported so.
    pub newly_idle: Option<Duration>,
}

#[derive(Default)]
pub struct Report {
    pub oldest: Vec<Unfinished>,
    /// All the work that matched the query.
    pub backlog: Backlog,
}
