//! What other threads and tasks send to a session.

use std::time::Duration;

use gpuferry_proto::{Process, Unfinished};
use tokio::sync::{mpsc, oneshot};

use super::tables::Handle;
use crate::base::{Backlog, Result};
use crate::resource::Buffer;
use crate::transfer::{Listener, Update};

/// The result of work that ran elsewhere, with its command's id, or a request from the server.
pub enum Message {
    /// From a transfer or a ring.
    Update(u64, Update),
    Registered(u64, Buffer),
    /// The buffer with this id is no longer mapped or imported.
    Released(u64),
    Opened(u64, Handle),
    /// A flush or a close has finished, or a registration or an open has failed.
    Done(u64, Result<()>),
    /// The server asks for the session's unfinished work.
    Report(Query, oneshot::Sender<Report>),
    /// The server asks what the client adds to its job.
    DescribeClient(oneshot::Sender<ClientReport>),
    FoldersChanged,
}

/// The sending end of a session's channel. Everything that can touch the client's memory holds a reference
/// to it, so the channel closes exactly when the session has drained.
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

#[derive(Clone, Copy, Default)]
pub struct Query {
    /// The user whose work is wanted, or `None` for all users.
    pub uid: Option<u32>,
    /// How many operations to list, oldest first.
    pub limit: usize,
    /// If set, only operations that have been idle for this long match, each once for every stall.
    pub newly_idle: Option<Duration>,
}

#[derive(Default)]
pub struct Report {
    pub oldest: Vec<Unfinished>,
    /// A summary of all the operations that matched, listed or not.
    pub backlog: Backlog,
}

pub struct ClientReport {
    /// The id of its job.
    pub job: u64,
    pub uid: u32,
    pub label: String,
    pub process: Process,
    pub has_worked: bool,
    pub unfinished: u64,
    pub unfinished_bytes: u64,
}
