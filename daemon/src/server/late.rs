//! Refuses the commands that arrive after the daemon has stopped serving.
//!
//! A session whose work is stuck in a mount stays open, but reads no more. Its client could not tell an unread
//! command from a stuck one, and would wait for the mount instead of turning to the next daemon.

use std::{
    convert::Infallible,
    pin::Pin,
    task::{Context, Poll},
};

use gpuferry_proto::{AttachRequest, AttachResponse, Command, Completion, Event, Reply, command, event};
use parking_lot::Mutex;
use tokio::sync::mpsc::WeakSender;
use tokio_stream::{Stream, StreamExt};
use tonic::{Status, Streaming};

use crate::session::SessionContext;

/// A stream's requests, which its session and [`refuse`] both read, on one task.
pub struct Requests(Mutex<Streaming<AttachRequest>>);

impl Requests {
    pub fn new(stream: Streaming<AttachRequest>) -> Self {
        Self(stream.into())
    }
}

impl Stream for &Requests {
    type Item = Result<AttachRequest, Status>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        Pin::new(&mut *self.0.lock()).poll_next(cx)
    }
}

/// The sender is weak so that the stream still ends when its session ends it.
pub async fn refuse(
    context: &SessionContext,
    mut requests: &Requests,
    responses: WeakSender<Result<AttachResponse, Status>>,
) -> Infallible {
    use command::Kind::{Close, Flush, Open, RegisterBuffer, Ring, Transfer};

    context.stopped.cancelled().await;
    let refusal = |Command { id, kind }| {
        let error = context.check_running().err();
        let kind = match kind? {
            Transfer(_) | Ring(_) => event::Kind::Completion(Completion { error, ..Default::default() }),
            Open(_) | RegisterBuffer(_) | Flush(_) | Close(_) => {
                event::Kind::Reply(Reply { error, ..Default::default() })
            }
            // An answer to ReleaseBuffer would tell the client that its memory is free.
            _ => return None,
        };
        Some(Event { id, kind: Some(kind) })
    };
    while let Some(Ok(request)) = requests.next().await
        && let Some(responses) = responses.upgrade()
    {
        let events = request.commands.into_iter().filter_map(refusal).collect();
        let _ = responses.send(Ok(AttachResponse { events })).await;
    }
    std::future::pending().await
}
