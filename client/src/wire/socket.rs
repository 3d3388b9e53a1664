//! The transport of a connection: the gRPC socket, and the side socket that carries descriptors.

use std::{
    io,
    os::fd::{BorrowedFd, OwnedFd},
    path::{Path, PathBuf},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    task::Poll,
    time::Duration,
};

use futures::future::BoxFuture;
use gpuferry_os::{
    fork::keep_from_children,
    socket::{self, PacketSocket, SocketType},
    text::printable,
};
use hyper_util::rt::TokioIo;
use prost::Message;
use rustix::net::Shutdown;
use tokio::{io::unix::AsyncFd, sync::mpsc};
use tonic::{
    Streaming,
    transport::{Channel, Endpoint},
};

use super::connection::{Connection, SideChannel};
use crate::model::{Error, Result, error};
use crate::proto::{self, Command, command::Kind, event, ferry_client::FerryClient, side_event};

const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
/// If a lost daemon's I/O goes on for this long, the client says what its transfers wait for.
const WARNING_DELAY: Duration = Duration::from_secs(10);

pub(crate) async fn connect(socket: PathBuf) -> Result<Arc<Connection>> {
    let Ok(result) = tokio::time::timeout(CONNECT_DEADLINE, attach(&socket)).await else {
        let socket = printable(&socket);
        return Err(error!(
            ETIMEDOUT,
            "the daemon at {socket} did not answer within {CONNECT_DEADLINE:?}; see its log"
        ));
    };
    let remedy = "start one there with `gpuferry serve`, or name another socket";
    result.map_err(|error| match error.errno() {
        errno @ (libc::ENOENT | libc::ECONNREFUSED) => Error::new(errno, format!("{error}; {remedy}")),
        _ => error,
    })
}

async fn attach(path: &Path) -> Result<Arc<Connection>> {
    let stream = connect_stream(path)?;
    let duplicate = stream.try_clone().map_err(|error| no_answer(path, error))?;
    keep_from_children(&duplicate);
    let mut calls = start_grpc(path, stream).await?;
    let (commands, queued) = mpsc::unbounded_channel();
    let batch_bytes = Arc::new(AtomicUsize::new(0));
    let mut responses = calls.attach(batches(queued, batch_bytes.clone())).await?.into_inner();
    let first = responses.message().await?.and_then(|response| response.events.into_iter().next()?.kind);
    let Some(event::Kind::Welcome(proto::Welcome { token, daemon: Some(daemon), descriptors_only })) = first
    else {
        return Err(error!(EPROTO, "{} is not a gpuferry daemon's socket", printable(path)));
    };
    let (side, pipes) = join_side(&socket::side_path(path), token).await?;

    let label = |name| std::env::var(name).unwrap_or_default();
    let labels = proto::Labels { job: label("GPUFERRY_JOB"), rank: label("RANK") };
    let _ = commands.send(Command { id: 0, kind: Some(Kind::Labels(labels)) });
    // A batch stops growing at this size, so that it fits the daemon's limit even with the largest transfer.
    batch_bytes.store(daemon.limits.unwrap_or_default().message_bytes as usize / 16, Ordering::Relaxed);
    let side = Arc::new(side);
    let connection = Connection::new(daemon, descriptors_only, commands, calls, side.clone());
    tokio::spawn(receive(connection.clone(), responses, duplicate, side, pipes));
    Ok(connection)
}

/// The read ends of the pipes that close when the daemon dies.
struct Pipes {
    /// Closes at once. An older daemon has none.
    alive: Option<AsyncFd<OwnedFd>>,
    /// Closes when the dead daemon's I/O has stopped.
    lifeline: AsyncFd<OwnedFd>,
}

/// The task that delivers the daemon's events, and ends the connection when they stop. `stream` is a duplicate
/// of the gRPC socket.
async fn receive(
    connection: Arc<Connection>,
    mut responses: Streaming<proto::AttachResponse>,
    stream: OwnedFd,
    side: Arc<PacketSocket>,
    Pipes { alive, lifeline }: Pipes,
) {
    // A stuck mount can keep a dead daemon's end of the socket open. What it has sent can still be read.
    let shut_down_at_death = tokio::spawn(async move {
        let Some(alive) = alive else { return };
        hang_up_of(&alive).await;
        let _ = rustix::net::shutdown(stream, Shutdown::Both);
    });
    let failure = loop {
        match responses.message().await {
            Ok(Some(response)) => response.events.into_iter().for_each(|event| connection.deliver(event)),
            Ok(None) => break Error::lost("it closed the stream"),
            Err(status) => break Error::broken_stream(&status),
        }
    };
    drop(responses);
    shut_down_at_death.abort();
    connection.mark_lost(failure);
    let mut stopped = pin!(wait_until_io_stops(&side, &lifeline));
    if tokio::time::timeout(WARNING_DELAY, &mut stopped).await.is_err() {
        if connection.has_waiting_work() {
            tracing::warn!(
                "{}, and its I/O has not stopped, so the transfers that it had must wait; check for a stuck mount or drive",
                connection.failure()
            );
        }
        stopped.await;
    }
    connection.end();
}

/// A killed daemon's reads can still land in our memory after its socket has closed. So this waits until a
/// live daemon reports that it has drained, or until a dead daemon's lifeline pipe closes.
async fn wait_until_io_stops(side: &PacketSocket, lifeline: &AsyncFd<OwnedFd>) {
    loop {
        match side.receive().await {
            Ok(Some(packet)) if matches!(side_event(&packet.bytes), Some(side_event::Kind::Drained(_))) => {
                return;
            }
            Ok(Some(_)) => {}
            // The daemon closed with packets unread. That is reported once, ahead of the packets it sent.
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => {}
            Ok(None) | Err(_) => break,
        }
    }
    hang_up_of(lifeline).await;
}

/// This never reads: other clients share the pipe, and could change what a read returns.
async fn hang_up_of(pipe: &AsyncFd<OwnedFd>) {
    loop {
        match pipe.readable().await {
            Ok(guard) if guard.ready().is_read_closed() => return,
            Ok(mut guard) => guard.clear_ready(),
            // The runtime is shutting down, which says nothing about the daemon.
            Err(_) => std::future::pending().await,
        }
    }
}

impl SideChannel for PacketSocket {
    fn pass<'a>(&'a self, id: u64, descriptors: &'a [BorrowedFd<'a>]) -> BoxFuture<'a, io::Result<()>> {
        let header = proto::Descriptors { token: Vec::new(), id }.encode_to_vec();
        Box::pin(async move { self.send(&header, descriptors).await })
    }
}

/// Opens a gRPC connection with no Attach stream.
pub(crate) async fn dial(path: &Path) -> Result<FerryClient<Channel>> {
    start_grpc(path, connect_stream(path)?).await
}

fn no_answer(path: &Path, error: io::Error) -> Error {
    Error::os(format!("no daemon answers at {}", printable(path)), error)
}

fn connect_stream(path: &Path) -> Result<OwnedFd> {
    let stream = socket::connect(path, SocketType::STREAM).map_err(|error| no_answer(path, error))?;
    keep_from_children(&stream);
    Ok(stream)
}

async fn start_grpc(path: &Path, stream: OwnedFd) -> Result<FerryClient<Channel>> {
    let unreachable = |error| no_answer(path, error);
    let stream = tokio::net::UnixStream::from_std(stream.into());
    // The channel must not reconnect by itself, since it might reach a different daemon.
    let mut stream = Some(stream.map_err(unreachable)?);
    let connector = tower::service_fn(move |_| {
        std::future::ready(stream.take().map(TokioIo::new).ok_or("the connection has closed"))
    });
    let endpoint = Endpoint::from_static("http://localhost")
        .initial_connection_window_size(proto::CONNECTION_WINDOW)
        .initial_stream_window_size(proto::STREAM_WINDOW);
    let channel = endpoint.connect_with_connector(connector).await;
    Ok(FerryClient::new(channel.map_err(|error| unreachable(io::Error::other(error)))?))
}

/// Packs the commands that are queued into as few requests as the daemon's limits allow.
fn batches(
    mut queued: mpsc::UnboundedReceiver<Command>,
    max_bytes: Arc<AtomicUsize>,
) -> impl futures::Stream<Item = proto::AttachRequest> {
    futures::stream::poll_fn(move |context| {
        let Some(first) = std::task::ready!(queued.poll_recv(context)) else { return Poll::Ready(None) };
        let mut bytes = first.encoded_len();
        let mut commands = vec![first];
        while bytes < max_bytes.load(Ordering::Relaxed) && commands.len() < proto::MOST_COMMANDS {
            let Ok(command) = queued.try_recv() else { break };
            bytes += command.encoded_len() + 8;
            commands.push(command);
        }
        Poll::Ready(Some(proto::AttachRequest { commands }))
    })
}

fn side_event(bytes: &[u8]) -> Option<side_event::Kind> {
    proto::SideEvent::decode(bytes).ok()?.kind
}

async fn join_side(path: &Path, token: Vec<u8>) -> Result<(PacketSocket, Pipes)> {
    let join = async {
        let side = socket::connect(path, SocketType::SEQPACKET)?;
        keep_from_children(&side);
        let side = PacketSocket::new(side)?;
        side.send(&proto::Join { token, wants_alive: true }.encode_to_vec(), &[]).await?;
        let mut alive = None;
        loop {
            let mut answer = side.receive().await?.ok_or(io::ErrorKind::ConnectionReset)?;
            match (side_event(&answer.bytes), answer.descriptors.pop().map(socket::watch).transpose()?) {
                (Some(side_event::Kind::Alive(_)), pipe) => alive = pipe,
                (Some(side_event::Kind::Joined(_)), Some(lifeline)) => {
                    break Ok((side, Pipes { alive, lifeline }));
                }
                (Some(side_event::Kind::Refused(why)), _) => break Err(io::Error::other(why)),
                _ => {
                    break Err(io::Error::other(
                        "its answer is incomplete; this process may be out of descriptors",
                    ));
                }
            }
        }
    };
    join.await.map_err(|error| {
        Error::os(format!("cannot join {} (a container needs both sockets)", printable(path)), error)
    })
}
