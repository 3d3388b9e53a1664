//! One client's Attach stream. A single task owns all of its state; work that blocks or moves bytes
//! runs elsewhere and reports back as an [`Answer`].

mod report;
mod resources;
mod rings;
mod transfers;

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use gpuferry_proto::{
    AttachRequest, AttachResponse, Command, Completion, Error, Event, Labels, MOST_COMMANDS, Progress, Reply,
    Welcome, command, event,
};
pub use report::{Query, Roster, log_stalls};
use report::{Report, Work};
use resources::Handle;
use rings::OpenRing;
use tokio::sync::{mpsc, oneshot};
use tonic::{Status, Streaming};
use transfers::{InFlight, Opens};

use crate::{
    Result,
    buffers::Buffer,
    drive::Message,
    files::File,
    gpus::{self, Gpu},
    identity::Caller,
    invalid,
    server::Daemon,
    side::Side,
    workers::Workers,
};

/// A client with this many unread events, or unfinished commands besides transfers, is not read from.
const MOST_BACKLOG: usize = 1 << 15;
/// Keeps a response well under gRPC's usual 4 MiB limit.
const RESPONSE_BYTES: usize = 1 << 20;

/// The result of work that ran elsewhere, with its command's id.
pub enum Answer {
    Progress(u64, Progress),
    Completion(u64, Completion),
    /// Reads that the ring with this id has done, and has told its client of.
    RingCompleted(u64, Vec<Completion>),
    Registered(u64, Result<Buffer>),
    /// The buffer with this id is no longer mapped or imported.
    Released(u64),
    Opened(u64, Result<Arc<File>>),
    Done(u64, Result<()>),
    /// Somebody asks what is unfinished.
    Report(Query, oneshot::Sender<Report>),
    /// The folders have been reloaded.
    Changed,
}

/// The way back to a session. Whatever holds the client's memory or files holds one of these, so when
/// the last is gone the session has drained.
#[derive(Clone)]
pub struct Answers(mpsc::UnboundedSender<Answer>);

impl Answers {
    pub fn send(&self, answer: Answer) {
        // The session outlives every sender, unless the daemon is exiting.
        let _ = self.0.send(answer);
    }
}

type Responses = mpsc::Sender<Result<AttachResponse, Status>>;

pub struct Session {
    daemon: Arc<Daemon>,
    caller: Arc<Caller>,
    /// Differs for every stream.
    number: u64,
    labels: Labels,
    side: Side,
    /// For blocking calls that belong to no drive yet.
    workers: Workers,
    answers: mpsc::WeakUnboundedSender<Answer>,
    outbox: std::collections::VecDeque<Event>,
    /// Unfinished commands other than transfers.
    pending: HashMap<u64, resources::Pending>,
    /// Those of them that wait for a drive.
    file_work: HashMap<u64, Work>,
    buffers: HashMap<u64, Arc<Buffer>>,
    /// For each buffer being released, the command that asked.
    releasing: HashMap<u64, u64>,
    handles: HashMap<u64, Handle>,
    transfers: HashMap<u64, InFlight>,
    rings: HashMap<u64, OpenRing>,
    credits_used: [u32; 3],
    /// The GPUs that this client has used, kept open for its next buffer.
    gpus: Vec<Arc<Gpu>>,
}

impl Session {
    pub async fn run(
        daemon: Arc<Daemon>,
        caller: Arc<Caller>,
        requests: Streaming<AttachRequest>,
        responses: Responses,
    ) {
        daemon.events.clients.fetch_add(1, Ordering::Relaxed);
        tracing::debug!(pid = caller.peer.pid, "a client attached");
        let (sender, mut answers) = mpsc::unbounded_channel();
        static NUMBERS: AtomicU64 = AtomicU64::new(0);
        let workers = Workers::new("ferry-client", 4);
        let mut session = Self {
            side: daemon.desk.expect(caller.peer, workers.clone()),
            daemon: daemon.clone(),
            caller: caller.clone(),
            number: NUMBERS.fetch_add(1, Ordering::Relaxed),
            labels: Labels::default(),
            workers,
            answers: sender.downgrade(),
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
        daemon.roster.join(session.number, caller.peer.uid, sender.downgrade());
        let opens_better = caller.outranks_daemon() && daemon.description.accepts_descriptors;
        let welcome = Welcome {
            token: session.side.token.into(),
            daemon: Some(daemon.describe()),
            descriptors_only: opens_better || !caller.may_open_paths(),
        };
        session.emit(0, event::Kind::Welcome(welcome));

        let ending = session.converse(requests, &responses, &mut answers).await;
        drop(sender);
        session.drain(&mut answers).await;
        daemon.roster.leave(session.number);
        if caller.differs_from_daemon() {
            daemon.drives.broadcast(|| Message::ForgetStream(session.number));
        }
        daemon.events.clients.fetch_sub(1, Ordering::Relaxed);
        tracing::debug!(pid = caller.peer.pid, "a client detached");

        let farewell = async {
            while !session.outbox.is_empty() && responses.send(Ok(session.next_response())).await.is_ok() {}
            if let Err(status) = ending {
                let _ = responses.send(Err(status)).await;
            }
        };
        let _ = tokio::time::timeout(Duration::from_secs(1), farewell).await;
        session.side.say_drained();
        let gpus = std::mem::take(&mut session.gpus);
        drop((session, responses));
        if !gpus.is_empty() {
            daemon.draining.run_until_cancelled(tokio::time::sleep(gpus::LINGER)).await;
        }
    }

    /// Serves commands until the client has gone or is done, or the daemon stops.
    async fn converse(
        &mut self,
        mut requests: Streaming<AttachRequest>,
        responses: &Responses,
        answers: &mut mpsc::UnboundedReceiver<Answer>,
    ) -> Result<(), Status> {
        let daemon = self.daemon.clone();
        let (draining, stopped, gone) =
            (daemon.draining.cancelled(), daemon.stopped.cancelled(), responses.closed());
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
            let has_room = self.outbox.len() + self.pending.len() < MOST_BACKLOG;
            tokio::select! {
                biased;
                permit = responses.reserve(), if !self.outbox.is_empty() => match permit {
                    Ok(permit) => permit.send(Ok(self.next_response())),
                    Err(_) => return Ok(()),
                },
                _ = answers.recv_many(&mut ready, 1024) => ready.drain(..).for_each(|answer| self.hear(answer)),
                request = requests.message(), if more_requests && has_room => match request? {
                    Some(request) => self.obey(request.commands)?,
                    None => {
                        more_requests = false;
                        self.rings.values().for_each(OpenRing::close);
                    }
                },
                () = self.side.read_ahead() => {}
                () = &mut gone => return Ok(()),
                () = &mut draining, if !is_draining => {
                    is_draining = true;
                    self.rings.values().for_each(OpenRing::close);
                }
                () = &mut stopped => return Err(Status::unavailable("the daemon stopped")),
            }
        }
    }

    /// Cancels every transfer, lets go of everything, and waits until that has taken effect.
    async fn drain(&mut self, answers: &mut mpsc::UnboundedReceiver<Answer>) {
        self.rings.values().for_each(OpenRing::cancel);
        if !self.transfers.is_empty() {
            self.transfers.values().for_each(InFlight::cancel);
            self.daemon.drives.broadcast(|| Message::Cancelled);
        }
        loop {
            self.buffers.clear();
            self.handles.clear();
            match answers.recv().await {
                Some(answer) => self.hear(answer),
                None => return,
            }
        }
    }

    fn obey(&mut self, commands: Vec<Command>) -> Result<(), Status> {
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
                    self.rings.get(&cancel.transfer).map(OpenRing::cancel);
                    has_cancels |= self.transfers.get(&cancel.transfer).map(InFlight::cancel).is_some()
                }
                Some(command::Kind::WakeRing(ring)) => drop(self.rings.get(&ring).map(OpenRing::wake)),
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
        opens.start(&self.daemon, &self.caller);
        if has_cancels {
            self.daemon.drives.broadcast(|| Message::Cancelled);
        }
        result
    }

    fn is_in_use(&self, id: u64) -> bool {
        self.transfers.contains_key(&id)
            || self.rings.contains_key(&id)
            || self.pending.contains_key(&id)
            || self.buffers.contains_key(&id)
            || self.releasing.contains_key(&id)
            || self.handles.contains_key(&id)
    }

    fn hear(&mut self, answer: Answer) {
        if let Answer::Progress(id, _) = &answer {
            self.rings.get(id).map(OpenRing::client_woken);
        }
        match answer {
            // A client that is behind needs no more than the news that its buffer is free.
            Answer::Progress(_, progress) if !progress.reusable && self.outbox.len() > 1024 => {}
            Answer::Progress(id, progress) => self.emit(id, event::Kind::Progress(progress)),
            Answer::Completion(id, completion) => self.completed(id, completion),
            Answer::RingCompleted(id, completions) => self.ring_completed(id, &completions),
            Answer::Registered(id, buffer) => self.registered(id, buffer),
            Answer::Released(buffer) => self.released(buffer),
            Answer::Opened(id, file) => self.opened(id, file),
            Answer::Done(id, result) => self.reply(id, result.map(|()| Reply::default())),
            Answer::Changed => self.emit(0, event::Kind::Changed(self.daemon.describe())),
            Answer::Report(query, asker) => drop(asker.send(self.report(query))),
        }
    }

    fn job_name(&self) -> &str {
        if self.labels.job.is_empty() { &self.caller.job_name } else { &self.labels.job }
    }

    fn answers(&self) -> Answers {
        Answers(self.answers.upgrade().expect("commands are served only while `run` holds a sender"))
    }

    fn check_running(&self) -> Result<()> {
        if self.daemon.draining.is_cancelled() {
            return Err(stopping());
        }
        Ok(())
    }

    fn emit(&mut self, id: u64, kind: event::Kind) {
        self.outbox.push_back(Event { id, kind: Some(kind) });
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

/// Reads an enum field. A value from a newer client must not be taken for the default.
fn known<T: TryFrom<i32>>(value: i32, what: &str) -> Result<T> {
    T::try_from(value).map_err(|_| invalid(format!("{what} {value} is unknown to this daemon; upgrade it")))
}

fn stopping() -> Error {
    Error {
        daemon_stopping: true,
        ..Error::new(libc::ESHUTDOWN, "the daemon is stopping; try again when it is back")
    }
}
