//! The events that a session has not yet sent to its client.

use std::collections::VecDeque;

use gpuferry_proto::{AttachResponse, Event, FileState, Reply, event::Kind};

use crate::base::Result;

/// Keeps a response well under gRPC's usual 4 MiB limit.
const RESPONSE_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Outbox(VecDeque<Event>);

impl Outbox {
    pub fn queued(&self) -> usize {
        self.0.len()
    }

    pub fn push(&mut self, id: u64, kind: Kind) {
        self.0.push_back(Event { id, kind: Some(kind) });
    }

    pub fn reply(&mut self, id: u64, result: Result<Option<FileState>>) {
        let file = result.as_ref().ok().copied().flatten();
        self.push(id, Kind::Reply(Reply { error: result.err(), file }));
    }

    /// Removes the oldest events, as many as fit in one response.
    pub fn next_response(&mut self) -> AttachResponse {
        let mut bytes = 0;
        let fits = |event: &&Event| {
            let has_room = bytes < RESPONSE_BYTES;
            bytes += prost::Message::encoded_len(*event);
            has_room
        };
        let count = self.0.iter().take_while(fits).count();
        AttachResponse { events: self.0.drain(..count).collect() }
    }
}
