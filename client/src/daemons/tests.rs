//! Runs the client's real tasks against daemons that exist only in memory, under seeded schedules of
//! errors, cancels, dropped futures and disconnects.

use std::{
    collections::{HashMap, HashSet},
    io,
    os::fd::BorrowedFd,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use tokio::{
    sync::mpsc,
    task::{JoinHandle, yield_now},
};
use tokio_util::sync::CancellationToken;

use super::{Daemons, Destination, Options, Target, retry, retry::MAX_ATTEMPTS};
use crate::model::{
    Buffer, Completion, Device, Error, FileKind, FileRef, OpenFile, Purpose, Result, Status, Transfer,
};
use crate::proto::{
    self, command::Kind, event, ferry_client::FerryClient, file::Source, register_buffer::Memory,
};
use crate::request::{buffers, handle};
use crate::run::{self, Shared, ring};
use crate::wire::{Connection, SideChannel};

const SEEDS: u64 = 400;
const STEPS: usize = 300;
/// The error that the daemons inject.
const FAULT: i32 = libc::ENOSPC;
const READ: Purpose =
    Purpose { write: None, as_handle: true, permissions: 0, umask: None, cached: true, replaces_name: false };

/// The ids of the descriptors that were passed, until a command claims them.
#[derive(Default)]
struct Passed(Mutex<HashSet<u64>>);

impl SideChannel for Passed {
    fn pass<'a>(&'a self, id: u64, _: &'a [BorrowedFd<'a>]) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async move {
            yield_now().await;
            self.0.lock().insert(id);
            Ok(())
        })
    }
}

/// A daemon's end of one connection.
struct Stream {
    connection: Arc<Connection>,
    commands: mpsc::UnboundedReceiver<proto::Command>,
    passed: Arc<Passed>,
    unanswered: Vec<(u64, Kind)>,
    cancelled: HashSet<u64>,
    /// The handles, buffers and rings that it holds for the client.
    held: HashMap<u64, &'static str>,
}

impl Stream {
    fn deliver(&self, id: u64, kind: event::Kind) {
        self.connection.deliver(proto::Event { id, kind: Some(kind) });
    }

    fn is_live(&self) -> bool {
        self.connection.why_lost().is_none()
    }

    fn runs(&self, job: usize) -> bool {
        self.unanswered.iter().any(|(_, kind)| matches!(kind, Kind::Transfer(it) if job_of(it) == job))
    }
}

/// All the daemons of one host. A stream stays here until its I/O has stopped.
#[derive(Default)]
struct Host {
    streams: Mutex<Vec<Stream>>,
    refuse_next: Mutex<bool>,
}

impl Host {
    async fn connect(self: Arc<Self>) -> Result<Arc<Connection>> {
        yield_now().await;
        if std::mem::take(&mut *self.refuse_next.lock()) {
            return Err(Error::new(libc::ECONNREFUSED, "not back yet"));
        }
        let limits = proto::Limits { credits: 32, segments: 16, ..Default::default() };
        let daemon = proto::Daemon { limits: Some(limits), ..Default::default() };
        let no_calls = tower::service_fn(|_| {
            std::future::ready(Err::<hyper_util::rt::TokioIo<tokio::io::DuplexStream>, _>("no calls"))
        });
        let calls =
            tonic::transport::Endpoint::from_static("http://localhost").connect_with_connector_lazy(no_calls);
        let ((sender, commands), passed) = (mpsc::unbounded_channel(), Arc::<Passed>::default());
        let connection = Connection::new(daemon, false, sender, FerryClient::new(calls), passed.clone());
        let (unanswered, cancelled, held) = Default::default();
        let stream = Stream { connection: connection.clone(), commands, passed, unanswered, cancelled, held };
        self.streams.lock().push(stream);
        Ok(connection)
    }
}

async fn client_of(host: &Arc<Host>, daemons: usize) -> Arc<Shared> {
    let options = Options { strict: false, reconnect: Duration::from_secs(60), ..Options::at("0") };
    let (host, first) = (host.clone(), host.clone().connect().await.unwrap());
    let connect = Box::new(move |_| Box::pin(host.clone().connect()) as _);
    let sockets = (0..daemons).map(|index| index.to_string().into()).collect();
    let daemons = Daemons::new(options, connect, None, sockets, first);
    // A search for a folder that no daemon serves connects to all of them.
    assert!(!daemons.any_serves("none").await);
    Arc::new(Shared::new(daemons, CancellationToken::new()))
}

/// A transfer. Its file offset is its index among the jobs.
struct Job {
    task: JoinHandle<Result<Completion>>,
    status: Arc<Status>,
    /// The caller has taken its memory back.
    is_returned: bool,
    /// A daemon's final answer: an errno, or 0.
    answer: Option<i32>,
}

fn job_of(transfer: &proto::Transfer) -> usize {
    transfer.segments[0].file_offset as usize
}

struct Simulation {
    rng: StdRng,
    host: Arc<Host>,
    shared: Arc<Shared>,
    handles: Arc<Mutex<Vec<Arc<OpenFile>>>>,
    buffer: Buffer,
    jobs: Vec<Job>,
    /// Opens and registrations, which may be dropped at any point.
    calls: Vec<JoinHandle<()>>,
    disconnects_left: u32,
}

impl Simulation {
    fn step(&mut self) {
        let handle = self.handles.lock().choose(&mut self.rng).cloned();
        let job = self.jobs.len().saturating_sub(self.rng.random_range(1..5));
        match self.rng.random_range(0..100) {
            0..12 => self.submit(handle),
            12..18 => self.open(),
            18..21 => self.register(),
            21..27 => self.jobs.get(job).into_iter().for_each(|job| job.status.cancel.cancel()),
            27..33 => {
                self.jobs.get_mut(job).into_iter().for_each(|it| it.is_returned = it.status.return_memory())
            }
            33..35 => self.calls.last().into_iter().for_each(JoinHandle::abort),
            35..37 => handle.into_iter().for_each(|handle| self.open_ring(handle)),
            37..40 => self.disconnect(),
            40..48 => self.stop_lost_io(),
            _ => self.answer(true),
        }
    }

    fn submit(&mut self, handle: Option<Arc<OpenFile>>) {
        let transfer = match handle.filter(|_| self.rng.random_bool(0.6)) {
            Some(handle) => Transfer::read(FileRef(FileKind::Handle(handle))),
            None => Transfer::write(FileRef::in_folder("data", "f")),
        };
        let buffer = if self.rng.random() { self.buffer.clone() } else { new_buffer() };
        let (transfer, status) =
            (transfer.segment(self.jobs.len() as u64, &buffer), Arc::<Status>::default());
        let task =
            self.shared.tasks.spawn(run::transfer::start(self.shared.clone(), transfer, status.clone()));
        self.jobs.push(Job { task, status, is_returned: false, answer: None });
    }

    fn open(&mut self) {
        let (shared, handles) = (self.shared.clone(), self.handles.clone());
        let daemon = self.rng.random_range(0..shared.daemons.count());
        self.calls.push(tokio::spawn(async move {
            let file = &FileRef::in_folder("data", "f").name().unwrap().clone().into();
            let open = |target| async move { handle::open(&target, file, READ, 0).await };
            match retry(&shared.daemons, Destination::Daemon(daemon), open).await {
                Ok(handle) => handles.lock().push(handle),
                Err(error) => assert_eq!(error.errno(), FAULT, "{error}"),
            }
        }));
    }

    fn register(&mut self) {
        let shared = self.shared.clone();
        self.calls.push(tokio::spawn(async move {
            let buffer = &new_buffer();
            let register =
                |target: Target| async move { buffers::register(&target.connection, buffer).await };
            if let Err(error) = retry(&shared.daemons, Destination::Daemon(0), register).await {
                assert_eq!(error.errno(), FAULT, "{error}");
            }
        }));
    }

    fn open_ring(&mut self, handle: Arc<OpenFile>) {
        let (client, file) = (handle.client, FileRef(FileKind::Handle(handle)));
        let read = Transfer::read(file).segment(0, &self.buffer);
        for _ in 0..8 {
            if let ring::Lookup::Opening(task) = ring::find(&read, client) {
                self.calls.push(self.shared.tasks.spawn(task.run(self.shared.clone())));
            }
        }
    }

    fn disconnect(&mut self) {
        let streams = self.host.streams.lock();
        if let Some(stream) =
            streams.choose(&mut self.rng).filter(|it| it.is_live() && self.disconnects_left > 0)
        {
            self.disconnects_left -= 1;
            stream.connection.mark_lost(Error::lost("it was killed"));
            // Each refusal costs a real pause, so they are rare.
            *self.host.refuse_next.lock() = self.rng.random_bool(0.03);
        }
    }

    fn stop_lost_io(&mut self) {
        let lost = Vec::from_iter(self.host.streams.lock().extract_if(.., |it| !it.is_live()));
        lost.iter().for_each(|stream| stream.connection.end());
    }

    /// Takes in the client's commands, and checks each against what has happened so far.
    fn receive(&mut self) {
        let mut streams = self.host.streams.lock();
        for index in 0..streams.len() {
            while let Ok(proto::Command { id, kind }) = streams[index].commands.try_recv() {
                let kind = kind.unwrap();
                if let Kind::Transfer(transfer) = &kind {
                    let job = job_of(transfer);
                    assert!(!streams.iter().any(|it| it.runs(job)), "transfer {job} runs twice at once");
                    assert_eq!(self.jobs[job].answer, None, "transfer {job} was repeated after its answer");
                    assert!(!self.jobs[job].is_returned, "transfer {job} was repeated with returned memory");
                }
                let Stream { held, passed, cancelled, unanswered, .. } = &mut streams[index];
                match &kind {
                    Kind::Transfer(transfer) => {
                        assert_eq!(held.get(&transfer.segments[0].buffer), Some(&"buffer"));
                        if let Some(Source::Handle(handle)) = transfer.file.as_ref().unwrap().source {
                            assert_eq!(held.get(&handle), Some(&"handle"));
                        }
                    }
                    Kind::RegisterBuffer(proto::RegisterBuffer { memory: Some(Memory::Host(memory)) }) => {
                        assert!(passed.0.lock().remove(&memory.descriptors));
                    }
                    Kind::ReleaseBuffer(release) => assert_eq!(held.remove(&release.buffer), Some("buffer")),
                    Kind::Close(close) => assert_eq!(held.remove(&close.handle), Some("handle")),
                    Kind::Ring(_) => _ = held.insert(id, "ring"),
                    Kind::Cancel(cancel) => {
                        cancelled.insert(cancel.transfer);
                        continue;
                    }
                    _ => {}
                }
                unanswered.push((id, kind));
            }
        }
        for index in (0..self.jobs.len()).filter(|&index| self.jobs[index].status.has_ended()) {
            assert!(
                !streams.iter().any(|it| it.runs(index)),
                "transfer {index} ended with its I/O in flight"
            );
        }
    }

    /// Has one daemon answer one command, in any order.
    fn answer(&mut self, with_faults: bool) {
        let mut streams = self.host.streams.lock();
        let due = Vec::from_iter(streams.iter().enumerate().filter(|(_, it)| it.is_live()).flat_map(
            |(index, it)| {
                let is_due =
                    |(id, kind): &(u64, Kind)| !matches!(kind, Kind::Ring(_)) || it.cancelled.contains(id);
                (0..it.unanswered.len())
                    .filter(move |&at| is_due(&it.unanswered[at]))
                    .map(move |at| (index, at))
            },
        ));
        let Some(&(index, at)) = due.choose(&mut self.rng) else { return };
        let (stream, roll) =
            (&mut streams[index], if with_faults { self.rng.random_range(0..100) } else { 99 });
        if let (id, Kind::Transfer(transfer)) = &stream.unanswered[at]
            && transfer.direction() == proto::Direction::Write
            && (10..50).contains(&roll)
        {
            return stream.deliver(*id, event::Kind::Progress(proto::Progress { bytes: 0, reusable: true }));
        }
        let (id, kind) = stream.unanswered.remove(at);
        let is_stopping = roll < 2 && self.disconnects_left > 0;
        let error = match roll {
            _ if is_stopping => {
                Some(proto::Error { daemon_stopping: true, ..proto::Error::new(libc::ESHUTDOWN, "") })
            }
            0..10 => Some(proto::Error::new(FAULT, "injected")),
            _ => stream.cancelled.contains(&id).then(|| proto::Error::new(libc::ECANCELED, "cancelled")),
        };
        match (&kind, &error) {
            (Kind::Open(_), None) => _ = stream.held.insert(id, "handle"),
            (Kind::RegisterBuffer(_), None) => _ = stream.held.insert(id, "buffer"),
            (Kind::Ring(_), _) => _ = stream.held.remove(&id),
            (Kind::Transfer(transfer), _) if !is_stopping => {
                self.jobs[job_of(transfer)].answer = Some(error.as_ref().map_or(0, |error| error.errno));
            }
            _ => {}
        }
        let answer = match kind {
            Kind::Transfer(_) | Kind::Ring(_) => {
                event::Kind::Completion(proto::Completion { error, ..Default::default() })
            }
            _ => event::Kind::Reply(proto::Reply { error, file: None }),
        };
        stream.deliver(id, answer);
        if is_stopping {
            self.disconnects_left -= 1;
            stream.connection.mark_lost(Error::lost("it stopped"));
        }
    }

    /// Serves without faults until a condition holds. The deadline only turns a hang into a failure.
    async fn settle(&mut self, what: &str, is_done: impl Fn(&Self) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !is_done(self) {
            assert!(Instant::now() < deadline, "{what} never finished");
            self.stop_lost_io();
            self.answer(false);
            yield_now().await;
            self.receive();
        }
    }
}

fn new_buffer() -> Buffer {
    Buffer::new(Device::Host, 1).unwrap()
}

async fn simulate(seed: u64) {
    let (mut rng, host) = (StdRng::seed_from_u64(seed), Arc::<Host>::default());
    let (shared, disconnects_left) =
        (client_of(&host, rng.random_range(1..=3)).await, rng.random_range(0..6));
    let (handles, jobs, calls) = Default::default();
    let mut sim =
        Simulation { rng, host, shared, handles, buffer: new_buffer(), jobs, calls, disconnects_left };
    for _ in 0..STEPS {
        sim.step();
        // Without a yield, the next step happens before any task has seen this one.
        for _ in 0..sim.rng.random_range(0..3) {
            yield_now().await;
            sim.receive();
        }
    }

    // Rings last until the client closes.
    sim.shared.closing.cancel();
    sim.settle("the work", |sim| {
        sim.shared.tasks.is_empty() && sim.calls.iter().all(JoinHandle::is_finished)
    })
    .await;
    for call in sim.calls.drain(..) {
        assert!(!call.await.is_err_and(|error| error.is_panic()));
    }
    for (index, job) in sim.jobs.iter_mut().enumerate() {
        let errno = (&mut job.task).await.unwrap().map_or_else(|error| error.errno(), |_| 0);
        let is_explained = match job.answer {
            Some(answer) => errno == answer,
            None if errno == libc::ECANCELED => job.status.cancel.is_cancelled(),
            None if errno == libc::ECONNRESET => job.is_returned,
            // Its buffer or its handle was refused.
            None => errno == FAULT,
        };
        assert!(is_explained, "transfer {index} ended with errno {errno} after the answer {:?}", job.answer);
    }

    // Some handles are closed, and the others are just dropped.
    for file in sim.handles.lock().drain(..).filter(|_| sim.rng.random()) {
        let shared = sim.shared.clone();
        sim.shared.tasks.spawn(async move {
            let close = |target| {
                let file = &file;
                async move { handle::close(&target, file, false).await }
            };
            retry(&shared.daemons, Destination::Daemon(file.daemon), close).await.unwrap();
        });
    }
    sim.buffer = new_buffer();
    let is_quiet =
        |stream: &Stream| stream.is_live() && stream.commands.is_empty() && stream.unanswered.is_empty();
    sim.settle("closing", |sim| sim.shared.tasks.is_empty() && sim.host.streams.lock().iter().all(is_quiet))
        .await;
    for stream in sim.host.streams.lock().iter() {
        assert!(stream.held.is_empty(), "the client leaked {:?}", stream.held);
        assert!(stream.passed.0.lock().is_empty(), "the client leaked passed descriptors");
    }
}

#[test]
fn all_work_finishes_and_nothing_is_leaked_or_wrongly_repeated() {
    for seed in 0..SEEDS {
        let runtime = || tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let result = std::panic::catch_unwind(|| runtime().block_on(simulate(seed)));
        assert!(result.is_ok(), "the schedule with seed {seed} failed");
    }
}

#[tokio::test]
async fn work_that_crashes_every_daemon_is_given_up() {
    let host = Arc::<Host>::default();
    let (shared, attempts) = (client_of(&host, 2).await, &Mutex::new(Vec::new()));
    let crash = |target: Target| async move {
        attempts.lock().push(target.link.index);
        target.connection.mark_lost(Error::lost("it crashed"));
        target.connection.end();
        Err::<(), _>(target.connection.failure())
    };
    let error = retry(&shared.daemons, Destination::Daemon(1), crash).await.unwrap_err();
    assert_eq!((error.errno(), &attempts.lock()[..]), (libc::ECONNRESET, &[1; MAX_ATTEMPTS][..]));
}
