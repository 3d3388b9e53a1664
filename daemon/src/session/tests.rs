//! Runs sessions in memory, over channels and socket pairs, on real drives in this process.
//!
//! A seed fixes the commands and the way in which the stream ends. The drives' threads add their own timing,
//! so every assertion holds for any interleaving.

use std::{
    collections::{HashMap, HashSet},
    fs,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use gpuferry_os::socket::PacketSocket;
use gpuferry_proto::{
    self as proto, AttachRequest, AttachResponse, Command, Descriptors, Direction, Priority, SideEvent,
    WriteMode, command::Kind, event, file::Source, register_buffer::Memory, side_event,
};
use prost::Message;
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use rustix::{
    fs::{FallocateFlags, MemfdFlags, SealFlags},
    net::{AddressFamily, SocketFlags, SocketType},
};
use tokio::{sync::mpsc, task::JoinHandle};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;

use super::{Query, SessionContext, SideSockets};
use crate::base::{Config, Events};
use crate::dispatch::{Dispatcher, Folders};
use crate::drive::Drives;
use crate::resource::{Caller, Gpus, Ledger};

const CREDITS: u32 = 64;
const BUFFER_BYTES: u64 = 64 << 10;
const PRIORITIES: [Priority; 3] = [Priority::Normal, Priority::Urgent, Priority::Bulk];

/// The layers below the session. They serve one directory as `data`, and as `slow` with a rate limit that
/// keeps transfers in flight until they are cancelled.
struct Host {
    config: Config,
    dispatcher: Arc<Dispatcher>,
    lifeline: OwnedFd,
    _directory: tempfile::TempDir,
}

impl Host {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("file"), vec![7; BUFFER_BYTES as usize]).unwrap();
        let settings = format!(
            "profile_directory = 'profiles'\nlimits.credits = {CREDITS}\nlimits.open_files_per_user = 4\n\
             folders.data.path = '.'\nfolders.slow = {{ path = '.', bytes_per_second = 1 }}"
        );
        fs::write(directory.path().join("config.toml"), settings).unwrap();
        let config = Config::load(&directory.path().join("config.toml")).unwrap();
        let (lifeline, write_end) = std::io::pipe().unwrap();
        let drives = Arc::new(Drives::new(&config, write_end.into(), None, Arc::default()));
        let folders = Folders::open(&config.folders, &drives).unwrap();
        let dispatcher = Arc::new(Dispatcher::new(&config, drives, folders, Arc::default()));
        Self { config, dispatcher, lifeline: lifeline.into(), _directory: directory }
    }

    fn context(&self) -> Arc<SessionContext> {
        Arc::new(SessionContext {
            description: proto::Daemon {
                limits: Some(self.config.limits.for_clients()),
                ..Default::default()
            },
            dispatcher: self.dispatcher.clone(),
            gpus: Gpus::new(proto::GpuContext::Never, |_| Ok(())),
            events: Events::new(None),
            ledger: Arc::new(Ledger::new(&self.config.limits)),
            jobs: self.dispatcher.drives.jobs.clone(),
            sessions: Default::default(),
            side_sockets: SideSockets::new(self.lifeline.try_clone().unwrap()),
            draining: Default::default(),
            stopped: Default::default(),
        })
    }
}

fn socket_pair() -> (PacketSocket, PacketSocket) {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let (a, b) = rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None).unwrap();
    (PacketSocket::new(a).unwrap(), PacketSocket::new(b).unwrap())
}

fn path(folder: &str, name: &str) -> Option<proto::File> {
    Some(proto::File {
        source: Some(Source::Path(proto::FolderPath { folder: folder.into(), path: name.into() })),
    })
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Ending {
    /// The client closes only its sending side.
    HalfClose,
    /// The client stops reading responses.
    Disconnect,
    TransportError,
    /// The client breaks the protocol with too many commands in one request.
    Violation,
    Drain,
    Stop,
}

const ENDINGS: [Ending; 6] = [
    Ending::HalfClose,
    Ending::Disconnect,
    Ending::TransportError,
    Ending::Violation,
    Ending::Drain,
    Ending::Stop,
];

/// The client's end of one session.
struct Peer {
    context: Arc<SessionContext>,
    session: JoinHandle<()>,
    requests: Option<mpsc::UnboundedSender<Result<AttachRequest, Status>>>,
    responses: mpsc::Receiver<Result<AttachResponse, Status>>,
    token: Vec<u8>,
    side: Option<PacketSocket>,
    last_id: u64,
    /// The commands that are still owed an answer, and whether that answer is a completion.
    unanswered: HashMap<u64, bool>,
    errnos: HashMap<u64, i32>,
    transfers_sent: u64,
    /// The ids of all commands of each kind, whether they succeeded or not, and however long ago.
    buffers: Vec<u64>,
    handles: Vec<u64>,
    cancellable: Vec<u64>,
}

impl Peer {
    async fn attach(context: Arc<SessionContext>) -> Self {
        let caller = Arc::new(Caller::of(socket_pair().0).unwrap());
        let ((requests, incoming), (outgoing, mut responses)) = (mpsc::unbounded_channel(), mpsc::channel(1));
        let session = tokio::spawn(super::run(
            context.clone(),
            caller,
            UnboundedReceiverStream::new(incoming),
            outgoing,
        ));
        let first = responses.recv().await.unwrap().unwrap().events.remove(0).kind;
        let Some(event::Kind::Welcome(proto::Welcome { token, .. })) = first else { panic!("{first:?}") };
        Self {
            context,
            session,
            requests: Some(requests),
            responses,
            token,
            side: None,
            last_id: 0,
            unanswered: HashMap::new(),
            errnos: HashMap::new(),
            transfers_sent: 0,
            buffers: vec![u64::MAX],
            handles: vec![u64::MAX],
            cancellable: vec![u64::MAX],
        }
    }

    /// Connects the side socket. The session has not run since the handshake when this returns.
    async fn join(&mut self) -> side_event::Kind {
        let (ours, theirs) = socket_pair();
        ours.try_send(&Descriptors { token: self.token.clone(), id: 0 }.encode_to_vec(), &[]).unwrap();
        self.context.side_sockets.handshake(theirs).await.unwrap();
        self.side = Some(ours);
        self.side_event().unwrap()
    }

    fn side_event(&self) -> Option<side_event::Kind> {
        SideEvent::decode(&self.side.as_ref()?.try_receive().ok()??.bytes[..]).unwrap().kind
    }

    fn send(&mut self, kinds: Vec<Option<Kind>>) -> Vec<u64> {
        let mut commands = Vec::new();
        for kind in kinds {
            self.last_id += 1;
            match kind {
                Some(Kind::RegisterBuffer(_)) => self.buffers.push(self.last_id),
                Some(Kind::Open(_)) => self.handles.push(self.last_id),
                Some(Kind::Transfer(_) | Kind::Ring(_)) => self.cancellable.push(self.last_id),
                _ => {}
            }
            self.transfers_sent += u64::from(matches!(kind, Some(Kind::Transfer(_))));
            if !matches!(kind, Some(Kind::Cancel(_) | Kind::WakeRing(_) | Kind::Labels(_))) {
                self.unanswered.insert(self.last_id, matches!(kind, Some(Kind::Transfer(_) | Kind::Ring(_))));
            }
            commands.push(Command { id: self.last_id, kind });
        }
        let ids = commands.iter().map(|command| command.id).collect();
        self.requests.as_ref().unwrap().send(Ok(AttachRequest { commands })).unwrap();
        ids
    }

    /// Reads one response. Returns false at the end of the stream.
    async fn receive(&mut self) -> bool {
        let Some(Ok(response)) = self.responses.recv().await else { return false };
        for proto::Event { id, kind } in response.events {
            let (is_completion, error) = match kind.unwrap() {
                event::Kind::Completion(completion) => (true, completion.error),
                event::Kind::Reply(reply) => (false, reply.error),
                event::Kind::Progress(_) => {
                    assert_eq!(
                        self.unanswered.get(&id),
                        Some(&true),
                        "progress of {id} after its completion"
                    );
                    continue;
                }
                _ => continue,
            };
            assert_eq!(self.unanswered.remove(&id), Some(is_completion), "a second or wrong answer to {id}");
            self.errnos.insert(id, error.map_or(0, |error| error.errno));
        }
        true
    }

    /// Waits for the answers to these commands, and returns their errnos.
    async fn answers(&mut self, ids: Vec<u64>) -> Vec<i32> {
        while ids.iter().any(|id| self.unanswered.contains_key(id)) {
            assert!(self.receive().await, "the stream ended early");
        }
        ids.iter().map(|id| self.errnos[id]).collect()
    }

    /// Waits until the session has started everything sent so far. An empty command is refused at once.
    async fn barrier(&mut self) {
        let ids = self.send(vec![None]);
        assert_eq!(self.answers(ids).await, [libc::EINVAL]);
    }

    fn cancel_all(&mut self) {
        let cancel = |&transfer| Some(Kind::Cancel(proto::Cancel { transfer }));
        self.send(self.cancellable.iter().map(cancel).collect());
    }

    /// Passes a memfd if the side socket is connected, and returns the command that registers it.
    fn register(&mut self, is_sealed: bool) -> Kind {
        let memfd =
            rustix::fs::memfd_create("buffer", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap();
        rustix::fs::fallocate(&memfd, FallocateFlags::empty(), 0, BUFFER_BYTES).unwrap();
        if is_sealed {
            rustix::fs::fcntl_add_seals(&memfd, SealFlags::SHRINK).unwrap();
        }
        self.last_id += 1;
        if let Some(side) = &self.side {
            let header = Descriptors { token: Vec::new(), id: self.last_id };
            side.try_send(&header.encode_to_vec(), &[memfd.as_fd()]).unwrap();
        }
        let memory = Memory::Host(proto::HostMemory { descriptors: self.last_id, length: BUFFER_BYTES });
        Kind::RegisterBuffer(proto::RegisterBuffer { memory: Some(memory) })
    }

    /// A command that may name something that failed, is not ready yet, or is already gone.
    fn random_command(&mut self, random: &mut StdRng) -> Kind {
        let mut recent = |ids: &[u64]| *ids[ids.len().saturating_sub(3)..].choose(random).unwrap();
        let (buffer, page) = (recent(&self.buffers), recent(&self.buffers));
        let (handle, transfer) = (recent(&self.handles), recent(&self.cancellable));
        let direction = [Direction::Read, Direction::Write].choose(random).copied().unwrap().into();
        let mode = [WriteMode::InPlace, WriteMode::InPlace, WriteMode::Sync, WriteMode::Atomic];
        let mode = mode.choose(random).copied().unwrap().into();
        let priority = PRIORITIES.choose(random).copied().unwrap().into();
        let paths =
            [("data", "file"), ("data", "file"), ("slow", "file"), ("data", "no/file"), ("nowhere", "file")];
        let file = paths.choose(random).and_then(|(folder, name)| path(folder, name));
        match random.random_range(0..20) {
            0..2 => self.register(random.random_bool(0.9)),
            2 => Kind::ReleaseBuffer(proto::ReleaseBuffer { buffer }),
            3..5 => Kind::Open(proto::Open { file, direction, mode, ..Default::default() }),
            5 => Kind::Flush(proto::Flush { handle }),
            6 => Kind::Close(proto::Close { handle, commit: random.random() }),
            7..9 => Kind::Cancel(proto::Cancel { transfer }),
            // The reads go into the second half of a buffer, so a page in the first half stays empty.
            9 => Kind::Ring(proto::Ring { page, handle, buffer, priority }),
            10 => Kind::WakeRing(transfer),
            choice => {
                let on_handle = Some(proto::File { source: Some(Source::Handle(handle)) });
                let length = *[1, 4096, 4096, BUFFER_BYTES / 2, BUFFER_BYTES].choose(random).unwrap();
                let buffer_offset = BUFFER_BYTES / 2;
                let segments = vec![proto::Segment { buffer, buffer_offset, length, ..Default::default() }];
                let file = if choice < 15 { on_handle } else { file };
                Kind::Transfer(proto::Transfer {
                    file,
                    direction,
                    mode,
                    priority,
                    segments,
                    ..Default::default()
                })
            }
        }
    }

    /// Checks that each priority has exactly its full credits, once nothing is in flight.
    async fn check_credits(&mut self) {
        self.cancel_all();
        self.answers(self.unanswered.keys().copied().collect()).await;
        let fitting = (CREDITS / proto::credit_cost(0, proto::Opening::FolderRead)) as usize;
        for priority in PRIORITIES {
            let read = proto::Transfer {
                file: path("data", "file"),
                priority: priority.into(),
                ..Default::default()
            };
            let ids = self.send(vec![Some(Kind::Transfer(read)); fitting + 1]);
            assert_eq!(self.answers(ids).await, [vec![0; fitting], vec![libc::EAGAIN]].concat());
        }
    }

    /// Ends the stream, and checks that the session answered everything, drained, and kept nothing.
    async fn end(mut self, ending: Ending) -> HashMap<u64, i32> {
        // These two endings wait for the work in flight, which the rate limit would make last for hours.
        if matches!(ending, Ending::HalfClose | Ending::Drain) {
            self.cancel_all();
        }
        let requests = self.requests.as_ref().unwrap();
        let too_many = || AttachRequest { commands: vec![Command::default(); proto::MOST_COMMANDS + 1] };
        match ending {
            Ending::HalfClose => self.requests = None,
            Ending::Disconnect => self.responses.close(),
            Ending::TransportError => requests.send(Err(Status::cancelled("reset"))).unwrap(),
            Ending::Violation => requests.send(Ok(too_many())).unwrap(),
            Ending::Drain => self.context.draining.cancel(),
            Ending::Stop => (self.context.draining.cancel(), self.context.stopped.cancel()).1,
        }
        while self.receive().await {}
        (&mut self.session).await.unwrap();

        assert!(
            ending == Ending::Disconnect || self.unanswered.is_empty(),
            "unanswered: {:?}",
            self.unanswered
        );
        let stats = self.context.stats();
        assert_eq!(stats.traffic.iter().map(|it| it.transfers).sum::<u64>(), self.transfers_sent);
        assert_eq!((stats.clients, stats.transfers_in_flight), (0, 0));
        assert_eq!(self.context.events.unfinished.load(Ordering::Relaxed), 0);
        assert_eq!(Arc::strong_count(&self.context.ledger), 1, "a charge, which holds the ledger, is left");
        assert!(self.context.sessions.0.lock().is_empty());
        if self.side.is_some() {
            assert_eq!(
                self.side_event(),
                Some(side_event::Kind::Drained(true)),
                "the client is left waiting"
            );
        }
        assert!(matches!(self.join().await, side_event::Kind::Refused(_)));
        self.errnos
    }
}

/// Returns the errno of every answer.
async fn run_schedule(context: Arc<SessionContext>, seed: u64) -> HashMap<u64, i32> {
    let random = &mut StdRng::seed_from_u64(seed);
    let mut peer = Peer::attach(context).await;
    let joins_early = random.random_bool(0.8);
    if joins_early {
        assert_eq!(peer.join().await, side_event::Kind::Joined(true));
    }
    for _ in 0..random.random_range(0..24) {
        let batch = (0..random.random_range(1..8)).map(|_| Some(peer.random_command(random))).collect();
        peer.send(batch);
        match random.random_range(0..16) {
            0..8 => peer.barrier().await,
            8 => peer.check_credits().await,
            9 => peer.context.sessions.announce_change(),
            10 => drop(peer.context.sessions.report(Query { limit: 4, ..Query::default() }).await),
            _ => {}
        }
    }
    let ending = *ENDINGS.choose(random).unwrap();
    // These endings overtake requests that the session has not read, and those would get no answer.
    if matches!(ending, Ending::Disconnect | Ending::Drain | Ending::Stop) {
        peer.barrier().await;
    }
    if !joins_early && random.random() {
        assert_eq!(peer.join().await, side_event::Kind::Joined(true));
    }
    peer.end(ending).await
}

/// Runs one case as a task, so that a panic or a hang is reported with the case's name.
async fn finish<T: Send + 'static>(name: String, case: impl Future<Output = T> + Send + 'static) -> T {
    match tokio::time::timeout(Duration::from_secs(60), tokio::spawn(case)).await {
        Ok(result) => result.unwrap_or_else(|_| panic!("{name} failed")),
        Err(_) => panic!("{name} hangs"),
    }
}

#[tokio::test]
async fn every_schedule_is_answered_once_and_drains() {
    let (host, mut seen) = (Host::new(), HashSet::new());
    for seed in 0..300 {
        seen.extend(finish(format!("seed {seed}"), run_schedule(host.context(), seed)).await.into_values());
    }
    // The schedules must keep reaching the paths that they are meant to cover.
    for errno in [0, libc::ECANCELED, libc::ESHUTDOWN, libc::EAGAIN, libc::EBADF, libc::EBUSY, libc::ENOENT] {
        assert!(seen.contains(&errno), "no command ended with errno {errno}");
    }
}

#[tokio::test]
async fn a_client_that_joins_as_its_session_ends_is_told_that_it_has_drained() {
    let host = Host::new();
    for ending in ENDINGS {
        let mut peer = Peer::attach(host.context()).await;
        assert_eq!(peer.join().await, side_event::Kind::Joined(true));
        finish(format!("{ending:?}"), peer.end(ending)).await;
    }
}

#[tokio::test]
async fn a_client_that_joins_while_its_session_is_ending_is_told_too() {
    let host = Host::new();
    let mut peer = Peer::attach(host.context()).await;
    // The first reply fills the channel, so the session stops serving and then waits to send its last status.
    peer.send(vec![None]);
    peer.requests.as_ref().unwrap().send(Err(Status::cancelled("reset"))).unwrap();
    while peer.context.stats().clients > 0 {
        tokio::task::yield_now().await;
    }
    assert_eq!(peer.join().await, side_event::Kind::Joined(true));
    while peer.receive().await {}
    (&mut peer.session).await.unwrap();
    assert_eq!(peer.side_event(), Some(side_event::Kind::Drained(true)));
}

#[tokio::test]
async fn a_session_outlives_a_handshake_that_fails() {
    let host = Host::new();
    let mut peer = Peer::attach(host.context()).await;
    let (ours, theirs) = socket_pair();
    ours.try_send(&Descriptors { token: peer.token.clone(), id: 0 }.encode_to_vec(), &[]).unwrap();
    drop(ours);
    peer.context.side_sockets.handshake(theirs).await.unwrap_err();
    let register = peer.register(true);
    let ids = peer.send(vec![Some(register)]);
    assert_eq!(peer.answers(ids).await, [libc::EINVAL]);
    peer.end(Ending::HalfClose).await;
}
