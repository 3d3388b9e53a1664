//! Accepts connections, identifies their callers, and enforces the limits on connections.

use std::{
    convert::Infallible,
    io,
    os::fd::{AsFd, OwnedFd},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use gpuferry_os::socket::PacketSocket;
use gpuferry_proto::{Join, SideEvent, side_event};
use prost::Message;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::UnixStream,
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time::{Sleep, sleep, timeout},
};
use tonic::{Status, transport::server::Connected};

use super::listeners::Listener;
use crate::resource::{Caller, Charge, Ledger, Resource, identity};
use crate::session::SessionContext;

/// A refused connection stays open this long, so that its first request can be answered with the reason.
const REFUSAL_TIME: Duration = Duration::from_secs(2);
/// While this many refused connections are open, further ones are closed without a reason.
const MAX_REFUSALS: usize = 64;
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);

/// Attached to each request: its caller, or the status to return if the connection was refused.
pub type Admission = Result<Arc<Caller>, Status>;

pub struct Connection {
    stream: UnixStream,
    admission: Admission,
    /// The charge for an admitted connection, or the deadline and the permit of a refused one.
    held: Result<Charge, (Pin<Box<Sleep>>, OwnedSemaphorePermit)>,
}

pub async fn accept(
    mut listener: Listener,
    ledger: &Arc<Ledger>,
    own_user_only: bool,
    to: &mpsc::Sender<io::Result<Connection>>,
) -> Infallible {
    let refusals = Arc::new(Semaphore::new(MAX_REFUSALS));
    loop {
        let accepted = listener.accept().await.and_then(|socket| UnixStream::from_std(socket.into()));
        let accepted = accepted.and_then(|stream| Ok((Caller::of(&stream)?, stream)));
        let Some((caller, stream)) = or_pause(accepted).await else { continue };
        let admitted = if own_user_only && !caller.is_own_user() {
            Err(Status::permission_denied("this is another user's private daemon"))
        } else if !identity::identifies_callers() && !caller.is_own_user() {
            Err(Status::permission_denied(
                "this daemon's kernel cannot identify callers, so it serves only its own user; start your own",
            ))
        } else {
            charge(ledger, &caller, Resource::Connections)
        };
        let (admission, held) = match admitted {
            Ok(charge) => (Ok(Arc::new(caller)), Ok(charge)),
            Err(status) => {
                let Ok(permit) = refusals.clone().try_acquire_owned() else { continue };
                (Err(status), Err((Box::pin(sleep(REFUSAL_TIME)), permit)))
            }
        };
        let _ = to.send(Ok(Connection { stream, admission, held })).await;
    }
}

pub fn charge(ledger: &Arc<Ledger>, caller: &Caller, resource: Resource) -> Result<Charge, Status> {
    ledger.charge(caller.peer.uid, resource, 1).map_err(|error| Status::resource_exhausted(error.message))
}

/// Accepts connections on the side socket. `alive` is the pipe that closes as soon as the daemon dies.
pub async fn accept_side(
    mut listener: Listener,
    alive: OwnedFd,
    context: &Arc<SessionContext>,
) -> Infallible {
    let alive = Arc::new(alive);
    loop {
        let accepted = listener.accept().await.and_then(PacketSocket::new);
        let Some(connection) = or_pause(accepted).await else { continue };
        let Ok(peer) = identity::peer_of(&connection) else { continue };
        let Ok(charge) = context.ledger.charge(peer.uid, Resource::Streams, 1) else { continue };
        let (context, alive) = (context.clone(), alive.clone());
        let handshake = async move {
            let first = connection.peek_bytes().await?.unwrap_or_default();
            if Join::decode(&first[..]).is_ok_and(|join| join.wants_alive) {
                let event = SideEvent { kind: Some(side_event::Kind::Alive(true)) };
                connection.try_send(&event.encode_to_vec(), &[alive.as_fd()])?;
            }
            context.side_sockets.handshake(connection).await
        };
        tokio::spawn(async move {
            let _ = timeout(HANDSHAKE_DEADLINE, handshake).await;
            drop(charge);
        });
    }
}

/// Pauses after a failure. A process that is out of descriptors would otherwise spin on `accept`.
async fn or_pause<T>(accepted: io::Result<T>) -> Option<T> {
    if let Err(error) = &accepted {
        let remedy = match error.raw_os_error() {
            Some(libc::EMFILE | libc::ETOOMANYREFS) => "raise the daemon's limit (ulimit -n, LimitNOFILE)",
            Some(libc::ENFILE) => "raise the sysctl fs.file-max",
            _ => "if this goes on, check the host's free memory and the kernel's log",
        };
        tracing::warn!("cannot accept a connection: {error}; {remedy}");
        sleep(Duration::from_millis(200)).await;
    }
    accepted.ok()
}

impl Connected for Connection {
    type ConnectInfo = Admission;

    fn connect_info(&self) -> Admission {
        self.admission.clone()
    }
}

impl Connection {
    /// The stream, unless a refused connection's time is up.
    fn stream(&mut self, cx: &mut Context<'_>) -> io::Result<Pin<&mut UnixStream>> {
        if let Err((deadline, _)) = &mut self.held
            && deadline.as_mut().poll(cx).is_ready()
        {
            return Err(io::ErrorKind::TimedOut.into());
        }
        Ok(Pin::new(&mut self.stream))
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        to: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.stream(cx)?.poll_read(cx, to)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.stream(cx)?.poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream(cx)?.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream(cx)?.poll_shutdown(cx)
    }
}
