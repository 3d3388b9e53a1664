//! A session's task. It serves the stream, then drains: it cancels what is left and waits until nothing can
//! touch the client's memory. Only then does it tell the client so.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use futures::{Stream, StreamExt};
use gpuferry_proto::{AttachRequest, AttachResponse, Welcome, event};
use tokio::sync::mpsc;
use tonic::Status;

use super::client::Client;
use super::commands;
use super::context::SessionContext;
use super::messages::{Message, Sender};
use super::side::Side;
use super::state::State;
use super::tables::BufferState;
use crate::resource::{Caller, gpus, jobs::RECHECK_INTERVAL};

/// The session stops reading requests while it has this many unsent events and unanswered commands.
const MAX_BACKLOG: usize = 1 << 15;

type Responses = mpsc::Sender<Result<AttachResponse, Status>>;

/// In every phase but the first, the session ends once it has answered every command.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Serving,
    RequestsEnded,
    DaemonStopping,
}

pub async fn run(
    context: Arc<SessionContext>,
    caller: Arc<Caller>,
    requests: impl Stream<Item = Result<AttachRequest, Status>> + Unpin,
    responses: Responses,
) {
    static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);
    let number = NEXT_NUMBER.fetch_add(1, Ordering::Relaxed);
    let mut side = context.side_sockets.register(caller.peer);
    let mut state = State::new(Client::new(context.clone(), caller.clone(), number, &side.workers));
    let (sender, mut messages) = mpsc::unbounded_channel();
    let sender = Arc::new(Sender(sender));
    tracing::debug!(pid = caller.peer.pid, "a client attached");
    // The session is listed before the folders are described, so that it misses no reload.
    context.sessions.0.lock().insert(number, (caller.peer.uid, Arc::downgrade(&sender)));
    let has_more_rights = caller.outranks_daemon() && context.description.accepts_descriptors;
    let descriptors_only = has_more_rights || !caller.may_open_paths();
    let welcome = Welcome { token: side.token.into(), daemon: Some(context.describe()), descriptors_only };
    state.outbox.push(0, event::Kind::Welcome(welcome));

    let ending = serve(&mut state, &mut side, sender, &mut messages, requests, &responses).await;
    drain(&mut state, messages).await;
    context.sessions.0.lock().remove(&number);
    context.dispatcher.shared.forget_stream(number);
    if caller.differs_from_daemon() {
        context.dispatcher.drives.forget_stream(number);
    }
    tracing::debug!(pid = caller.peer.pid, "a client detached");

    let flush = async {
        while state.outbox.queued() > 0 && responses.send(Ok(state.outbox.next_response())).await.is_ok() {}
        if let Err(status) = ending {
            let _ = responses.send(Err(status)).await;
        }
    };
    let _ = tokio::time::timeout(Duration::from_secs(1), flush).await;
    side.send_drained();
    drop(responses);
    if !state.gpus.is_empty() {
        context.draining.run_until_cancelled(tokio::time::sleep(gpus::LINGER)).await;
    }
}

/// Serves commands until the client has gone or is done, or the daemon stops.
async fn serve(
    state: &mut State,
    side: &mut Side,
    sender: Arc<Sender>,
    messages: &mut mpsc::UnboundedReceiver<Message>,
    requests: impl Stream<Item = Result<AttachRequest, Status>> + Unpin,
    responses: &Responses,
) -> Result<(), Status> {
    let context = state.client.context.clone();
    let (draining, stopped, gone) =
        (context.draining.cancelled(), context.stopped.cancelled(), responses.closed());
    tokio::pin!(draining, stopped, gone);
    // A ring never ends by itself, so leaving the first phase closes them all.
    let enter = |phase, state: &State| {
        state.close_rings();
        phase
    };
    let (mut phase, mut requests, mut ready) = (Phase::Serving, requests.fuse(), Vec::new());
    let mut recheck = tokio::time::interval(RECHECK_INTERVAL);
    recheck.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    while phase == Phase::Serving || !state.tables.operations().is_empty() || state.outbox.queued() > 0 {
        let has_room = state.outbox.queued() + state.tables.replies_owed() < MAX_BACKLOG;
        tokio::select! {
            biased;
            // Another daemon may have been asked to cancel the job.
            _ = recheck.tick(), if !state.tables.operations().is_empty() => state.follow_job(),
            permit = responses.reserve(), if state.outbox.queued() > 0 => match permit {
                Ok(permit) => permit.send(Ok(state.outbox.next_response())),
                Err(_) => return Ok(()),
            },
            _ = messages.recv_many(&mut ready, 1024) => ready.drain(..).for_each(|it| state.handle_message(it)),
            request = requests.next(), if has_room && !requests.is_done() => match request {
                Some(request) => commands::start(state, side, &sender, request?.commands)?,
                None => phase = enter(phase.max(Phase::RequestsEnded), state),
            },
            () = side.read_ahead() => {}
            () = &mut gone => return Ok(()),
            () = &mut draining, if phase < Phase::DaemonStopping => phase = enter(Phase::DaemonStopping, state),
            () = &mut stopped => return Err(Status::unavailable("the daemon stopped")),
        }
    }
    if phase == Phase::DaemonStopping { Err(Status::unavailable("the daemon is stopping")) } else { Ok(()) }
}

/// Cancels every operation, drops every buffer and handle, and waits until the last `Sender` is gone.
async fn drain(state: &mut State, mut messages: mpsc::UnboundedReceiver<Message>) {
    state.cancel_all();
    // A release that is under way keeps its entry, so that it is still answered.
    state.tables.buffers.retain(|_, buffer| matches!(buffer, BufferState::Releasing(_)));
    if state.client.context.draining.is_cancelled() {
        state.tables.handles.values().for_each(|handle| handle.opened.file.leave_for_next_daemon());
    }
    state.tables.handles.clear();
    while let Some(message) = messages.recv().await {
        // A registration or an open that finishes now is answered, and its result is dropped at once.
        let created =
            if let Message::Registered(id, _) | Message::Opened(id, _) = message { Some(id) } else { None };
        state.handle_message(message);
        if let Some(id) = created {
            state.tables.buffers.remove(&id);
            state.tables.handles.remove(&id);
        }
    }
}
