//! The state of one Attach stream: it sends commands, and matches the daemon's events to their waiters.
//! It reads no socket itself, so tests can drive it in memory.

use std::{
    any::Any,
    collections::HashMap,
    io,
    os::fd::BorrowedFd,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use futures::future::BoxFuture;
use gpuferry_os::{fork::Generation, socket::MAX_DESCRIPTORS};
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, SemaphorePermit, mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tonic::transport::Channel;

use super::copy_info::CopyInfo;
use crate::model::{Completion, Error, Lease, Release, Resource, Result, Status, error};
use crate::proto::{self, Command, Priority, command::Kind, event, ferry_client::FerryClient};

/// A lost daemon's I/O gets this long to stop before other work moves on. A stuck mount can hold it forever.
const STOP_TIME: Duration = Duration::from_secs(1);

/// Carries the descriptors that gRPC cannot.
pub(crate) trait SideChannel: Send + Sync {
    fn pass<'a>(&'a self, id: u64, descriptors: &'a [BorrowedFd<'a>]) -> BoxFuture<'a, io::Result<()>>;
}

pub(crate) struct Connection {
    daemon: Mutex<Arc<proto::Daemon>>,
    /// Notified when `daemon` has changed.
    changed: Notify,
    /// Whether the daemon accepts only files that this process has opened.
    pub descriptors_only: bool,
    pub limits: proto::Limits,
    pub copy_info: CopyInfo,
    /// Bounds the descriptors of GPU chunks that are open or on their way to the daemon.
    pub chunk_descriptors: Semaphore,
    calls: FerryClient<Channel>,
    side: Arc<dyn SideChannel>,
    /// One pool of credits for each priority.
    credits: [Semaphore; 3],
    next_id: AtomicU64,
    state: Mutex<State>,
    /// Cancelled on reaching `Phase::Lost`.
    lost: CancellationToken,
    lost_at: OnceLock<Instant>,
    /// Cancelled on reaching `Phase::Ended`.
    ended: CancellationToken,
    ended_at: OnceLock<Instant>,
    generation: Generation,
}

struct State {
    phase: Phase,
    /// By command id. Each stays until its answer arrives or the connection has ended.
    waiters: HashMap<u64, Waiter>,
}

enum Phase {
    Open(mpsc::UnboundedSender<Command>),
    /// The client has closed its half of the stream, and the daemon is finishing its work.
    Closing,
    /// The stream is gone, but the daemon's I/O may still touch the client's memory.
    Lost(Error),
    /// The daemon's I/O has stopped too.
    Ended(Error),
}

enum Waiter {
    Reply(oneshot::Sender<Result<proto::Reply>>),
    /// A successful reply becomes a lease, which frees the resource if the receiver has been dropped.
    Create(oneshot::Sender<Result<(Lease, proto::Reply)>>, Resource),
    Transfer(oneshot::Sender<proto::Completion>, Option<Arc<Status>>),
    /// A ring ends with a completion. Its progress events mean that its page has new results.
    Ring(oneshot::Sender<proto::Completion>, Arc<Notify>),
    /// Nobody waits, but this memory must live until the reply.
    Retain(Arc<dyn Any + Send + Sync>),
}

impl Connection {
    /// The transport sends what arrives in `commands`, and calls `deliver`, then `mark_lost`, then `end`.
    pub fn new(
        daemon: proto::Daemon,
        descriptors_only: bool,
        commands: mpsc::UnboundedSender<Command>,
        calls: FerryClient<Channel>,
        side: Arc<dyn SideChannel>,
    ) -> Arc<Self> {
        let limits = daemon.limits.unwrap_or_default();
        Arc::new(Self {
            daemon: Arc::new(daemon).into(),
            changed: Notify::new(),
            descriptors_only,
            limits,
            copy_info: CopyInfo::default(),
            chunk_descriptors: Semaphore::new(2 * MAX_DESCRIPTORS),
            calls,
            side,
            credits: std::array::from_fn(|_| Semaphore::new(limits.credits as usize)),
            next_id: 1.into(),
            state: Mutex::new(State { phase: Phase::Open(commands), waiters: HashMap::new() }),
            lost: CancellationToken::new(),
            lost_at: OnceLock::new(),
            ended: CancellationToken::new(),
            ended_at: OnceLock::new(),
            generation: Generation::current(),
        })
    }

    /// The daemon's latest description of itself.
    pub fn daemon(&self) -> Arc<proto::Daemon> {
        self.daemon.lock().clone()
    }

    /// Why the stream was lost, if it has been.
    pub fn why_lost(&self) -> Option<Error> {
        match &self.state.lock().phase {
            Phase::Open(_) | Phase::Closing => None,
            Phase::Lost(error) | Phase::Ended(error) => Some(error.clone()),
        }
    }

    /// The error for a command that will get no answer.
    pub fn failure(&self) -> Error {
        self.why_lost().unwrap_or_else(|| error!(ECONNRESET, "the client is closed"))
    }

    /// The gRPC client for the calls other than Attach.
    pub fn calls(&self) -> Result<FerryClient<Channel>> {
        self.why_lost().map_or_else(|| Ok(self.calls.clone()), Err)
    }

    pub async fn credits(&self, priority: Priority, cost: u32) -> Result<SemaphorePermit<'_>> {
        self.credits[priority as usize].acquire_many(cost).await.map_err(|_| self.failure())
    }

    /// Whether a folder that passes the test has a mount that has not answered the daemon yet.
    pub fn awaits_folder(&self, is_wanted: impl Fn(&proto::Folder) -> bool) -> bool {
        let is_awaited =
            |folder: &&proto::Folder| folder.unavailable.as_ref().is_some_and(|it| it.errno == libc::EAGAIN);
        self.daemon.lock().folders.iter().filter(is_awaited).any(is_wanted)
    }

    /// Waits until those folders have answered, as I/O on their mounts would. Fails if the stream is lost first.
    pub async fn wait_for_folder(&self, is_wanted: impl Fn(&proto::Folder) -> bool) -> Result<()> {
        loop {
            let changed = self.changed.notified();
            if !self.awaits_folder(&is_wanted) {
                return Ok(());
            }
            self.lost.run_until_cancelled(changed).await.ok_or_else(|| self.failure())?;
        }
    }

    /// Runs a transfer whose credits the caller holds. Once this returns, the daemon no longer touches the
    /// transfer's memory, so the future must not be dropped earlier.
    pub async fn transfer(
        &self,
        transfer: proto::Transfer,
        progress: Option<Arc<Status>>,
        cancel: &CancellationToken,
    ) -> Result<Completion> {
        let (sender, mut completion) = oneshot::channel();
        let id = self.send(Kind::Transfer(transfer), Some(Waiter::Transfer(sender, progress)));
        let completion = match cancel.run_until_cancelled(&mut completion).await {
            Some(completion) => completion,
            None => {
                self.send(Kind::Cancel(proto::Cancel { transfer: id }), None);
                completion.await
            }
        };
        let mut completion = completion.map_err(|_| self.failure())?;
        match completion.error.take() {
            Some(error) => Err(Error::from(error).with_completion(completion.into())),
            None => Ok(completion.into()),
        }
    }

    /// Sends a command that creates nothing on the daemon, and waits for its reply.
    pub async fn request(&self, kind: Kind) -> Result<()> {
        let (sender, reply) = oneshot::channel();
        self.send(kind, Some(Waiter::Reply(sender)));
        reply.await.map_err(|_| self.failure())?.map(drop)
    }

    /// Sends a command that opens a file or registers a buffer, and waits for its reply. If this future is
    /// dropped, the resource is freed as soon as the daemon has created it.
    pub async fn create(&self, kind: Kind, resource: Resource) -> Result<(Lease, proto::Reply)> {
        let (sender, reply) = oneshot::channel();
        self.send(kind, Some(Waiter::Create(sender, resource)));
        reply.await.map_err(|_| self.failure())?
    }

    /// Opens a ring, which closes when its lease is dropped. The future resolves when the ring has ended and
    /// none of its reads touches memory any more.
    pub fn open_ring(
        self: &Arc<Self>,
        ring: proto::Ring,
        has_results: Arc<Notify>,
    ) -> (Lease, impl Future<Output = Result<()>>) {
        let (sender, completion) = oneshot::channel();
        let id = self.send(Kind::Ring(ring), Some(Waiter::Ring(sender, has_results)));
        (Lease::new(self, id, Resource::Ring), async {
            completion.await.map_err(|_| self.failure())?.error.map_or(Ok(()), |error| Err(error.into()))
        })
    }

    pub fn wake_ring(&self, id: u64) {
        self.send(Kind::WakeRing(id), None);
    }

    /// Sends descriptors, and returns the id by which a command refers to them. The daemon holds them until
    /// that command arrives, so the caller must send it before awaiting anything else.
    pub async fn pass(&self, descriptors: &[BorrowedFd<'_>]) -> Result<u64> {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let passed = self.lost.run_until_cancelled(self.side.pass(id, descriptors)).await;
        match passed.ok_or_else(|| self.failure())? {
            Ok(()) => Ok(id),
            Err(error) if matches!(error.raw_os_error(), Some(libc::EPIPE | libc::ECONNRESET)) => {
                self.lost.cancelled().await;
                Err(self.failure())
            }
            Err(error) => Err(Error::os("cannot pass a descriptor to the daemon", error)),
        }
    }

    /// Queues a command for `socket::batches`. Its answer comes back through `deliver`.
    fn send(&self, kind: Kind, waiter: Option<Waiter>) -> u64 {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let mut state = self.state.lock();
        match &state.phase {
            Phase::Open(commands) => drop(commands.send(Command { id, kind: Some(kind) })),
            Phase::Closing => {}
            Phase::Lost(_) if matches!(waiter, Some(Waiter::Retain(_))) => {}
            // The daemon never sees this command, so it fails at once.
            Phase::Lost(_) | Phase::Ended(_) => return id,
        }
        state.waiters.extend(waiter.map(|waiter| (id, waiter)));
        id
    }

    /// Hands an event from the daemon to its waiter.
    pub fn deliver(self: &Arc<Self>, event: proto::Event) {
        // An event of a kind that only a newer daemon knows is ignored.
        let proto::Event { id, kind: Some(kind) } = event else { return };
        if let event::Kind::Changed(daemon) = kind {
            *self.daemon.lock() = daemon.into();
            return self.changed.notify_waiters();
        }
        let mut state = self.state.lock();
        if let event::Kind::Progress(progress) = kind {
            let status = match state.waiters.get(&id) {
                Some(Waiter::Transfer(_, Some(status))) => status.clone(),
                Some(Waiter::Ring(_, has_results)) => return has_results.notify_one(),
                _ => return,
            };
            drop(state);
            return status.advance(progress.bytes, progress.reusable);
        }
        let Some(waiter) = state.waiters.remove(&id) else { return };
        drop(state);
        let checked =
            |mut reply: proto::Reply| reply.error.take().map_or(Ok(reply), |error| Err(error.into()));
        match (waiter, kind) {
            (Waiter::Reply(sender), event::Kind::Reply(reply)) => drop(sender.send(checked(reply))),
            (Waiter::Create(sender, resource), event::Kind::Reply(reply)) => {
                drop(sender.send(checked(reply).map(|reply| (Lease::new(self, id, resource), reply))))
            }
            (Waiter::Transfer(sender, _) | Waiter::Ring(sender, _), event::Kind::Completion(completion)) => {
                drop(sender.send(completion))
            }
            // A daemon that is too old for rings refuses the command with a reply.
            (Waiter::Ring(sender, _), event::Kind::Reply(proto::Reply { error, .. })) => {
                drop(sender.send(proto::Completion { error, ..Default::default() }))
            }
            // Freeing memory can be slow, so a pool thread does it.
            (Waiter::Retain(memory), _) => drop(tokio::task::spawn_blocking(move || drop(memory))),
            _ => {}
        }
    }

    /// Records that the stream is gone. Commands in flight go on waiting until `end`.
    pub fn mark_lost(&self, error: Error) {
        self.state.lock().phase = Phase::Lost(error);
        self.credits.iter().for_each(Semaphore::close);
        self.lost_at.get_or_init(Instant::now);
        self.lost.cancel();
    }

    /// Whether a caller waits for a command's answer.
    pub fn has_waiting_work(&self) -> bool {
        self.state.lock().waiters.values().any(|waiter| match waiter {
            Waiter::Retain(_) => false,
            Waiter::Ring(sender, _) => !sender.is_closed(),
            _ => true,
        })
    }

    /// Records that the daemon's I/O has stopped, and fails every command in flight.
    pub fn end(&self) {
        self.ended_at.get_or_init(Instant::now);
        let ended = State { phase: Phase::Ended(self.failure()), waiters: HashMap::new() };
        // The old waiters are dropped after the lock is released, since that can free memory.
        let _old = std::mem::replace(&mut *self.state.lock(), ended);
        self.ended.cancel();
    }

    /// Waits until the stream is lost, and its I/O has stopped or seems stuck, and returns when that was. Work
    /// that has no command in flight here may then go to another daemon.
    pub async fn given_up(&self) -> Instant {
        self.lost.cancelled().await;
        let deadline = *self.lost_at.get_or_init(Instant::now) + STOP_TIME;
        let _ = tokio::time::timeout_at(deadline.into(), self.ended.cancelled()).await;
        self.ended_at.get().copied().unwrap_or(deadline)
    }

    /// Lets the daemon finish its work, and waits until it has freed everything. If its I/O is stuck, this waits
    /// only for this client's own commands.
    pub async fn close(&self) {
        if let phase @ Phase::Open(_) = &mut self.state.lock().phase {
            *phase = Phase::Closing;
        }
        self.given_up().await;
        if self.has_waiting_work() {
            self.ended.cancelled().await;
        }
    }
}

impl Release for Connection {
    fn release(&self, id: u64, resource: Resource) {
        // In a forked child, the parent is still using the resource.
        if self.generation.is_inherited() {
            return std::mem::forget(resource);
        }
        match resource {
            Resource::Handle => self.send(Kind::Close(proto::Close { handle: id, commit: false }), None),
            Resource::Buffer(memory) => self
                .send(Kind::ReleaseBuffer(proto::ReleaseBuffer { buffer: id }), Some(Waiter::Retain(memory))),
            Resource::Ring => self.send(Kind::Cancel(proto::Cancel { transfer: id }), None),
        };
    }
}
