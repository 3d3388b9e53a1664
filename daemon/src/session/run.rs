//! A session's task: it serves the stream's commands, sends the responses, and drains at the end.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use gpuferry_proto::{
    AttachRequest, AttachResponse, Command, Event, Labels, MOST_COMMANDS, Reply, Welcome, command, event,
};
use tokio::sync::mpsc;
use tonic::{Status, Streaming};

use super::{
    context::SessionContext,
    messages::{Message, Sender},
    state::{InFlight, Session},
};
use crate::{
    base::{Workers, invalid},
    dispatch::Opens,
    drive::RingHandle,
    resource::{Caller, gpus},
    transfer::Update,
};

/// A client with this many unread events, or unfinished commands besides transfers, is not read from.
const MAX_BACKLOG: usize = 1 << 15;
/// Keeps a response well under gRPC's usual 4 MiB limit.
const RESPONSE_BYTES: usize = 1 << 20;

type Responses = mpsc::Sender<Result<AttachResponse, Status>>;

impl Session {
    pub async fn run(
        context: Arc<SessionContext>,
        caller: Arc<Caller>,
        requests: Streaming<AttachRequest>,
        responses: Responses,
    ) {
        context.events.clients.fetch_add(1, Ordering::Relaxed);
        tracing::debug!(pid = caller.peer.pid, "a client attached");
        let (sender, mut messages) = mpsc::unbounded_channel();
        let sender = Arc::new(Sender(sender));
        static NUMBERS: AtomicU64 = AtomicU64::new(0);
        let workers = Workers::new("ferry-client", 4);
        let mut session = Self {
            side: context.side_sockets.register(caller.peer, workers.clone()),
            context: context.clone(),
            caller: caller.clone(),
            number: NUMBERS.fetch_add(1, Ordering::Relaxed),
            labels: Labels::default(),
            workers,
            sender: Arc::downgrade(&sender),
            outbox: Default::default(),
            pending: HashMap::new(),
            file_work: HashMap::new(),
            buffers: HashMap::new(),
            releasing: HashMap::new(),
            handles: HashMap::new(),
            transfers: HashMap::new(),
            rings: HashMap::new(),
            credits_used: [0; 3],
            gpus: Vec::new(),
        };
        // Before the welcome is made, so that no reload falls between them.
        context.sessions.insert(session.number, caller.peer.uid, Arc::downgrade(&sender));
        let opens_better = caller.outranks_daemon() && context.description.accepts_descriptors;
        let welcome = Welcome {
            token: session.side.token.into(),
            daemon: Some(context.describe()),
            descriptors_only: opens_better || !caller.may_open_paths(),
        };
        session.emit(0, event::Kind::Welcome(welcome));

        let ending = session.serve(requests, &responses, &mut messages).await;
        drop(sender);
        session.drain(&mut messages).await;
        context.sessions.remove(session.number);
        if caller.differs_from_daemon() {
            context.dispatcher.drives.forget_stream(session.number);
        }
        context.events.clients.fetch_sub(1, Ordering::Relaxed);
        tracing::debug!(pid = caller.peer.pid, "a client detached");

        let flush = async {
            while !session.outbox.is_empty() && responses.send(Ok(session.next_response())).await.is_ok() {}
            if let Err(status) = ending {
                let _ = responses.send(Err(status)).await;
            }
        };
        let _ = tokio::time::timeout(Duration::from_secs(1), flush).await;
        session.side.send_drained();
        let gpus = std::mem::take(&mut session.gpus);
        drop((session, responses));
        if !gpus.is_empty() {
            context.draining.run_until_cancelled(tokio::time::sleep(gpus::LINGER)).await;
        }
    }

    /// Serves commands until the client has gone or is done, or the daemon stops.
    async fn serve(
        &mut self,
        mut requests: Streaming<AttachRequest>,
        responses: &Responses,
        messages: &mut mpsc::UnboundedReceiver<Message>,
    ) -> Result<(), Status> {
        let context = self.context.clone();
        let (draining, stopped, gone) =
            (context.draining.cancelled(), context.stopped.cancelled(), responses.closed());
        tokio::pin!(draining, stopped, gone);
        let (mut more_requests, mut is_draining) = (true, false);
        let mut ready = Vec::new();
        loop {
            if self.transfers.is_empty()
                && self.rings.is_empty()
                && self.pending.is_empty()
                && self.outbox.is_empty()
                && (is_draining || !more_requests)
            {
                return if is_draining { Err(Status::unavailable("the daemon is stopping")) } else { Ok(()) };
            }
            let has_room = self.outbox.len() + self.pending.len() < MAX_BACKLOG;
            tokio::select! {
                biased;
                permit = responses.reserve(), if !self.outbox.is_empty() => match permit {
                    Ok(permit) => permit.send(Ok(self.next_response())),
                    Err(_) => return Ok(()),
                },
                _ = messages.recv_many(&mut ready, 1024) => ready.drain(..).for_each(|message| self.handle_message(message)),
                request = requests.message(), if more_requests && has_room => match request? {
                    Some(request) => self.handle_commands(request.commands)?,
                    None => {
                        more_requests = false;
                        self.rings.values().for_each(|ring| ring.control.close());
                    }
                },
                () = self.side.read_ahead() => {}
                () = &mut gone => return Ok(()),
                () = &mut draining, if !is_draining => {
                    is_draining = true;
                    self.rings.values().for_each(|ring| ring.control.close());
                }
                () = &mut stopped => return Err(Status::unavailable("the daemon stopped")),
            }
        }
    }

    /// Cancels every transfer, lets go of everything, and waits until that has taken effect.
    async fn drain(&mut self, messages: &mut mpsc::UnboundedReceiver<Message>) {
        self.rings.values().for_each(|ring| ring.control.cancel());
        if !self.transfers.is_empty() {
            self.transfers.values().for_each(InFlight::cancel);
            self.context.dispatcher.drives.notify_cancelled();
        }
        loop {
            self.buffers.clear();
            self.handles.clear();
            match messages.recv().await {
                Some(message) => self.handle_message(message),
                None => return,
            }
        }
    }

    fn handle_commands(&mut self, commands: Vec<Command>) -> Result<(), Status> {
        if commands.len() > MOST_COMMANDS {
            return Err(Status::invalid_argument(format!(
                "a request may have at most {MOST_COMMANDS} commands; split it"
            )));
        }
        let mut opens = Opens::default();
        let mut has_cancels = false;
        let result = commands.into_iter().try_for_each(|Command { id, kind }| {
            match kind {
                Some(command::Kind::Labels(Labels { job, rank })) => {
                    let cut = |label: String| label.chars().take(128).collect();
                    self.labels = Labels { job: cut(job), rank: cut(rank) };
                }
                Some(command::Kind::Cancel(cancel)) => {
                    self.ring(cancel.transfer).map(RingHandle::cancel);
                    has_cancels |= self.transfers.get(&cancel.transfer).map(InFlight::cancel).is_some()
                }
                Some(command::Kind::WakeRing(ring)) => drop(self.ring(ring).map(RingHandle::wake)),
                _ if self.is_in_use(id) => {
                    return Err(Status::invalid_argument(format!(
                        "the id {id} is in use; give each command a new one"
                    )));
                }
                Some(command::Kind::Transfer(transfer)) => self.transfer(id, transfer, &mut opens),
                Some(command::Kind::Ring(ring)) => self.open_ring(id, ring),
                Some(command::Kind::RegisterBuffer(register)) => {
                    self.begin(id, |it| it.register(id, register))
                }
                Some(command::Kind::ReleaseBuffer(release)) => {
                    self.begin(id, |it| it.release(id, release.buffer))
                }
                Some(command::Kind::Open(open)) => self.begin(id, |it| it.open(id, open)),
                Some(command::Kind::Flush(flush)) => self.begin(id, |it| it.flush(id, flush.handle)),
                Some(command::Kind::Close(close)) => self.begin(id, |it| it.close(id, close)),
                None => self.reply(id, Err(invalid("the command is empty, or newer than this daemon"))),
            }
            Ok(())
        });
        opens.start(&self.context.dispatcher, &self.caller);
        if has_cancels {
            self.context.dispatcher.drives.notify_cancelled();
        }
        result
    }

    fn ring(&self, id: u64) -> Option<&RingHandle> {
        self.rings.get(&id).map(|ring| &ring.control)
    }

    fn is_in_use(&self, id: u64) -> bool {
        self.transfers.contains_key(&id)
            || self.rings.contains_key(&id)
            || self.pending.contains_key(&id)
            || self.buffers.contains_key(&id)
            || self.releasing.contains_key(&id)
            || self.handles.contains_key(&id)
    }

    fn handle_update(&mut self, id: u64, update: Update) {
        match update {
            Update::Progress(progress) => {
                self.ring(id).map(RingHandle::client_woken);
                // A client that is behind only needs to learn that its buffer is free.
                if progress.reusable || self.outbox.len() <= 1024 {
                    self.emit(id, event::Kind::Progress(progress));
                }
            }
            Update::Completion(completion) => self.completed(id, completion),
            Update::RingReads(completions) => self.ring_completed(id, &completions),
        }
    }

    fn handle_message(&mut self, message: Message) {
        match message {
            Message::Update(id, update) => self.handle_update(id, update),
            Message::Registered(id, buffer) => self.registered(id, buffer),
            Message::Released(buffer) => self.released(buffer),
            Message::Opened(id, file) => self.opened(id, file),
            Message::Done(id, result) => self.reply(id, result.map(|()| Reply::default())),
            Message::Changed => self.emit(0, event::Kind::Changed(self.context.describe())),
            Message::Report(query, asker) => drop(asker.send(self.report(query))),
        }
    }

    fn next_response(&mut self) -> AttachResponse {
        let mut bytes = 0;
        let fits = |event: &&Event| {
            let has_room = bytes < RESPONSE_BYTES;
            bytes += prost::Message::encoded_len(*event);
            has_room
        };
        let count = self.outbox.iter().take_while(fits).count();
        AttachResponse { events: self.outbox.drain(..count).collect() }
    }
}
