//! One Attach stream and its side socket. Everything here runs on the client's own thread.

use std::{
    any::Any,
    collections::HashMap,
    os::fd::{BorrowedFd, OwnedFd},
    path::Path,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
    task::Poll,
    time::Instant,
};

use gpuferry_os::{
    fork::{Generation, keep_from_children},
    socket::{self, PacketSocket, SocketType},
    text::printable,
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use prost::Message;
use rustix::event::{PollFd, PollFlags, poll};
use tokio::sync::{Notify, Semaphore, SemaphorePermit, mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tonic::{
    Streaming,
    transport::{Channel, Endpoint},
};

use crate::{
    Error, Priority, Result, gpu,
    pending::Status,
    proto::{self, Command, command::Kind, event, ferry_client::FerryClient, side_event},
};

pub(crate) struct Connection {
    daemon: Mutex<Arc<proto::Daemon>>,
    /// Whether the daemon takes only files that we have opened.
    pub descriptors_only: bool,
    pub limits: proto::Limits,
    pub copies: gpu::Knowledge,
    /// Bounds the descriptors of GPU chunks that are open or on their way to the daemon.
    pub chunk_descriptors: Semaphore,
    calls: FerryClient<Channel>,
    side: PacketSocket,
    credits: [Semaphore; 3],
    next_id: AtomicU64,
    state: Mutex<State>,
    /// The stream has ended and the daemon no longer touches our memory.
    ended: CancellationToken,
    ended_at: OnceLock<Instant>,
    generation: Generation,
}

struct State {
    /// `None` once nothing more can be sent.
    commands: Option<mpsc::UnboundedSender<Command>>,
    waiters: HashMap<u64, Waiter>,
    failure: Option<Error>,
}

enum Waiter {
    Reply(oneshot::Sender<proto::Reply>),
    Transfer(oneshot::Sender<proto::Completion>, Option<Arc<Status>>),
    /// It ends as a transfer does, and its progress is a call to look at its page.
    Ring(oneshot::Sender<proto::Completion>, Arc<Notify>),
    /// Nobody waits, but this is kept until the reply.
    Keep(Box<dyn Any + Send>),
}

impl Connection {
    pub async fn open(path: &Path) -> Result<Arc<Self>> {
        let mut calls = dial(path).await?;
        let (commands, queued) = mpsc::unbounded_channel();
        let batch_bytes = Arc::new(AtomicUsize::new(0));
        let mut responses = calls.attach(batches(queued, batch_bytes.clone())).await?.into_inner();
        let first = responses.message().await?.and_then(|response| response.events.into_iter().next()?.kind);
        let Some(event::Kind::Welcome(proto::Welcome { token, daemon: Some(daemon), descriptors_only })) =
            first
        else {
            return Err(Error::new(
                libc::EPROTO,
                format!("{} is not a gpuferry daemon's socket", printable(path)),
            ));
        };
        let (side, lifeline) = join_side(&socket::side_path(path), token).await?;

        let label = |name| std::env::var(name).unwrap_or_default();
        let labels = proto::Labels { job: label("GPUFERRY_JOB"), rank: label("RANK") };
        let _ = commands.send(Command { id: 0, kind: Some(Kind::Labels(labels)) });
        let limits = daemon.limits.unwrap_or_default();
        // A batch stops growing here, so that even with the largest transfer it fits the daemon's limit.
        batch_bytes.store(limits.message_bytes as usize / 16, Ordering::Relaxed);
        let connection = Arc::new(Self {
            daemon: Arc::new(daemon).into(),
            descriptors_only,
            limits,
            copies: gpu::Knowledge::default(),
            chunk_descriptors: Semaphore::new(2 * socket::MAX_DESCRIPTORS),
            calls,
            side,
            credits: std::array::from_fn(|_| Semaphore::new(limits.credits as usize)),
            next_id: 1.into(),
            state: Mutex::new(State { commands: Some(commands), waiters: HashMap::new(), failure: None }),
            ended: CancellationToken::new(),
            ended_at: OnceLock::new(),
            generation: Generation::current(),
        });
        tokio::spawn(connection.clone().listen(responses, lifeline));
        Ok(connection)
    }

    /// Lets the daemon finish what it has, and waits until it has let go of everything.
    pub async fn close(&self) {
        self.state.lock().commands = None;
        self.ended.cancelled().await;
    }

    /// What the daemon has last said of itself.
    pub fn daemon(&self) -> Arc<proto::Daemon> {
        self.daemon.lock().clone()
    }

    pub fn is_lost(&self) -> bool {
        self.state.lock().failure.is_some()
    }

    /// For the calls besides Attach.
    pub fn calls(&self) -> Result<FerryClient<Channel>> {
        self.state.lock().failure.clone().map_or_else(|| Ok(self.calls.clone()), Err)
    }

    /// Waits until the stream has ended and its I/O has stopped, and returns when that was.
    pub async fn ended(&self) -> Instant {
        self.ended.cancelled().await;
        *self.ended_at.get_or_init(Instant::now)
    }

    async fn listen(self: Arc<Self>, mut responses: Streaming<proto::AttachResponse>, lifeline: OwnedFd) {
        let failure = loop {
            match responses.message().await {
                Ok(Some(response)) => response.events.into_iter().for_each(|event| self.deliver(event)),
                Ok(None) => break Error::lost("it closed the stream"),
                Err(status) => break Error::broken_stream(&status),
            }
        };
        drop(responses);
        self.state.lock().failure = Some(failure);
        self.state.lock().commands = None;
        self.credits.iter().for_each(Semaphore::close);
        self.wait_until_untouched(lifeline).await;
        self.ended_at.get_or_init(Instant::now);
        self.ended.cancel();
        let waiters = std::mem::take(&mut self.state.lock().waiters);
        drop(waiters);
    }

    /// A killed daemon's reads can land after its socket has closed. So no transfer fails until a
    /// living daemon has said that it is drained, or a dead one's pipe has closed.
    async fn wait_until_untouched(&self, lifeline: OwnedFd) {
        loop {
            match self.side.receive().await {
                Ok(Some(packet))
                    if matches!(side_event(&packet.bytes), Some(side_event::Kind::Drained(_))) =>
                {
                    return;
                }
                Ok(Some(_)) => {}
                // The daemon closed with packets unread. That is reported once, ahead of what it sent.
                Err(error) if error.kind() == std::io::ErrorKind::ConnectionReset => {}
                Ok(None) | Err(_) => break,
            }
        }
        // Only the hang-up counts: other clients share this pipe, and can change what a read does.
        let wait = move || while poll(&mut [PollFd::new(&lifeline, PollFlags::empty())], None) != Ok(1) {};
        let _ = tokio::task::spawn_blocking(wait).await;
    }

    fn deliver(&self, event: proto::Event) {
        if let Some(event::Kind::Changed(daemon)) = event.kind {
            return *self.daemon.lock() = daemon.into();
        }
        let mut state = self.state.lock();
        if let Some(event::Kind::Progress(progress)) = event.kind {
            let status = match state.waiters.get(&event.id) {
                Some(Waiter::Transfer(_, Some(status))) => status.clone(),
                Some(Waiter::Ring(_, news)) => return news.notify_one(),
                _ => return,
            };
            drop(state);
            return status.advance(progress.bytes, progress.reusable);
        }
        // An event of a kind that only a newer daemon knows ends nothing.
        let waiter = event.kind.as_ref().and_then(|_| state.waiters.remove(&event.id));
        drop(state);
        match (waiter, event.kind) {
            (Some(Waiter::Reply(sender)), Some(event::Kind::Reply(reply))) => drop(sender.send(reply)),
            (
                Some(Waiter::Transfer(sender, _) | Waiter::Ring(sender, _)),
                Some(event::Kind::Completion(completion)),
            ) => drop(sender.send(completion)),
            // A daemon from before rings refuses the command.
            (Some(Waiter::Ring(sender, _)), Some(event::Kind::Reply(proto::Reply { error, .. }))) => {
                drop(sender.send(proto::Completion { error, ..Default::default() }))
            }
            // Freeing memory can take long.
            (Some(Waiter::Keep(kept)), _) => drop(tokio::task::spawn_blocking(move || drop(kept))),
            _ => {}
        }
    }

    pub fn failure(&self) -> Error {
        self.state
            .lock()
            .failure
            .clone()
            .unwrap_or_else(|| Error::new(libc::ECONNRESET, "the client is closed"))
    }

    /// A waiter is kept until its answer, or until the connection has ended for good.
    fn send(&self, kind: Kind, waiter: Option<Waiter>) -> u64 {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let mut state = self.state.lock();
        if let Some(commands) = &state.commands {
            let _ = commands.send(Command { id, kind: Some(kind) });
        }
        if !self.ended.is_cancelled() {
            state.waiters.extend(waiter.map(|waiter| (id, waiter)));
        }
        id
    }

    /// Sends a command and waits for its reply. Returns the command's id too.
    pub async fn ask(&self, kind: Kind) -> Result<(u64, proto::Reply)> {
        let (sender, reply) = oneshot::channel();
        let id = self.send(kind, Some(Waiter::Reply(sender)));
        let mut reply = reply.await.map_err(|_| self.failure())?;
        reply.error.take().map_or(Ok((id, reply)), |error| Err(error.into()))
    }

    /// Sends a command whose reply does not matter, and keeps something until it comes. Any thread may call this.
    pub fn tell(&self, kind: Kind, keep: impl Any + Send) {
        // In a forked child, what is being dropped is still in use by the parent.
        if self.generation.is_inherited() {
            return std::mem::forget(keep);
        }
        self.send(kind, Some(Waiter::Keep(Box::new(keep))));
    }

    /// Sends descriptors ahead of the command that uses them, and returns the number to refer to them by.
    pub async fn pass(&self, descriptors: &[BorrowedFd<'_>]) -> Result<u64> {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        match self.side.send(&proto::Descriptors { token: Vec::new(), id }.encode_to_vec(), descriptors).await
        {
            Ok(()) => Ok(id),
            Err(error) if matches!(error.raw_os_error(), Some(libc::EPIPE | libc::ECONNRESET)) => {
                self.ended.cancelled().await;
                Err(self.failure())
            }
            Err(error) => Err(Error::os("cannot pass a descriptor to the daemon", error)),
        }
    }

    pub async fn credits(&self, priority: Priority, cost: u32) -> Result<SemaphorePermit<'_>> {
        self.credits[priority as usize].acquire_many(cost).await.map_err(|_| self.failure())
    }

    pub fn cancel(&self, id: u64) {
        self.send(Kind::Cancel(proto::Cancel { transfer: id }), None);
    }

    /// Returns the ring's id, and its end. After that, none of its reads touches memory again.
    pub fn open_ring(&self, ring: proto::Ring, news: Arc<Notify>) -> (u64, impl Future<Output = Result<()>>) {
        let (sender, completion) = oneshot::channel();
        let id = self.send(Kind::Ring(ring), Some(Waiter::Ring(sender, news)));
        (id, async {
            completion.await.map_err(|_| self.failure())?.error.map_or(Ok(()), |error| Err(error.into()))
        })
    }

    pub fn wake_ring(&self, id: u64) {
        self.send(Kind::WakeRing(id), None);
    }

    /// Runs a transfer whose credits the caller holds. When this returns, its memory is not touched again.
    pub async fn transfer(
        &self,
        transfer: proto::Transfer,
        progress: Option<Arc<Status>>,
        cancel: &CancellationToken,
    ) -> Result<proto::Completion> {
        let (sender, mut completion) = oneshot::channel();
        let id = self.send(Kind::Transfer(transfer), Some(Waiter::Transfer(sender, progress)));
        let completion = match cancel.run_until_cancelled(&mut completion).await {
            Some(completion) => completion,
            None => {
                self.cancel(id);
                completion.await
            }
        };
        completion.map_err(|_| self.failure())
    }
}

/// A new gRPC connection.
pub(crate) async fn dial(path: &Path) -> Result<FerryClient<Channel>> {
    let unreachable = |error| Error::os(format!("no daemon answers at {}", printable(path)), error);
    let stream = socket::connect(path, SocketType::STREAM)
        .inspect(|socket| keep_from_children(socket))
        .and_then(|socket| tokio::net::UnixStream::from_std(socket.into()));
    // The channel gets this one connection: another might reach a different daemon.
    let mut stream = Some(stream.map_err(unreachable)?);
    let connector = tower::service_fn(move |_| {
        std::future::ready(stream.take().map(TokioIo::new).ok_or("the connection has closed"))
    });
    let endpoint = Endpoint::from_static("http://localhost")
        .initial_connection_window_size(proto::CONNECTION_WINDOW)
        .initial_stream_window_size(proto::STREAM_WINDOW);
    let channel = endpoint.connect_with_connector(connector).await;
    Ok(FerryClient::new(channel.map_err(|error| unreachable(std::io::Error::other(error)))?))
}

/// Puts all the commands that are waiting into one request.
fn batches(
    mut queued: mpsc::UnboundedReceiver<Command>,
    most_bytes: Arc<AtomicUsize>,
) -> impl futures::Stream<Item = proto::AttachRequest> {
    futures::stream::poll_fn(move |context| {
        let Some(first) = std::task::ready!(queued.poll_recv(context)) else { return Poll::Ready(None) };
        let mut bytes = first.encoded_len();
        let mut commands = vec![first];
        while let Some(command) = (bytes < most_bytes.load(Ordering::Relaxed)
            && commands.len() < proto::MOST_COMMANDS)
            .then(|| queued.try_recv().ok())
            .flatten()
        {
            bytes += command.encoded_len() + 8;
            commands.push(command);
        }
        Poll::Ready(Some(proto::AttachRequest { commands }))
    })
}

fn side_event(bytes: &[u8]) -> Option<side_event::Kind> {
    proto::SideEvent::decode(bytes).ok()?.kind
}

/// Returns the side socket, and the pipe that closes when a dead daemon's I/O has stopped.
async fn join_side(path: &Path, token: Vec<u8>) -> Result<(PacketSocket, OwnedFd)> {
    let join = async {
        let side = PacketSocket::new(
            socket::connect(path, SocketType::SEQPACKET).inspect(|it| keep_from_children(it))?,
        )?;
        side.send(&proto::Descriptors { token, id: 0 }.encode_to_vec(), &[]).await?;
        let mut answer = side.receive().await?.ok_or(std::io::ErrorKind::ConnectionReset)?;
        match (side_event(&answer.bytes), answer.descriptors.pop()) {
            (Some(side_event::Kind::Joined(_)), Some(lifeline)) => Ok((side, lifeline)),
            (Some(side_event::Kind::Refused(why)), _) => Err(std::io::Error::other(why)),
            _ => {
                Err(std::io::Error::other("its answer is incomplete; this process may be out of descriptors"))
            }
        }
    };
    join.await.map_err(|error| {
        Error::os(format!("cannot join {} (a container needs both sockets)", printable(path)), error)
    })
}
