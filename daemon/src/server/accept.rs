//! Accepting connections: who is calling, and whether there is room for them.

use std::{
    convert::Infallible,
    io,
    os::fd::OwnedFd,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use gpuferry_os::socket::{self, PacketSocket};
use rustix::net::SocketFlags;
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf},
    net::{UnixListener, UnixStream},
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time::{Sleep, sleep},
};
use tonic::{Status, transport::server::Connected};

use crate::{
    resource::{Caller, Charge, Ledger, Resource, identity},
    session::SideSockets,
};

/// A refused connection stays this long, to be told why. Past so many of those, more are just closed.
const REFUSAL_TIME: Duration = Duration::from_secs(2);
const MAX_REFUSALS: usize = 64;
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);

/// Comes with each request: its caller, or the answer for a connection that was refused.
pub type Admission = Result<Arc<Caller>, Status>;

pub struct Connection {
    stream: UnixStream,
    admission: Admission,
    place: Place,
}

enum Place {
    Admitted { _charge: Charge },
    Refused { until: Pin<Box<Sleep>>, _permit: OwnedSemaphorePermit },
}

/// Never returns.
pub async fn accept(
    listener: &UnixListener,
    ledger: &Arc<Ledger>,
    own_user_only: bool,
    to: &mpsc::Sender<io::Result<Connection>>,
) {
    let refusals = Arc::new(Semaphore::new(MAX_REFUSALS));
    loop {
        let (caller, stream) =
            match listener.accept().await.and_then(|(stream, _)| Ok((Caller::of(&stream)?, stream))) {
                Ok(accepted) => accepted,
                Err(error) => {
                    pause_after_failure(&error).await;
                    continue;
                }
            };
        let charge = if own_user_only && !caller.is_own_user() {
            Err(Status::permission_denied("this is another user's private daemon"))
        } else if !identity::identifies_callers() && !caller.is_own_user() {
            Err(Status::permission_denied(
                "this daemon's kernel cannot identify callers, so it serves only its own user; start your own",
            ))
        } else {
            ledger
                .charge(caller.peer.uid, Resource::Connections, 1)
                .map_err(|error| Status::resource_exhausted(error.message))
        };
        let (admission, place) = match charge {
            Ok(_charge) => (Ok(Arc::new(caller)), Place::Admitted { _charge }),
            Err(status) => {
                let Ok(_permit) = refusals.clone().try_acquire_owned() else { continue };
                (Err(status), Place::Refused { until: Box::pin(sleep(REFUSAL_TIME)), _permit })
            }
        };
        let _ = to.send(Ok(Connection { stream, admission, place })).await;
    }
}

/// Accepts connections on the side socket. Returns only if it cannot start.
pub async fn accept_side(
    listener: OwnedFd,
    ledger: &Arc<Ledger>,
    sockets: &Arc<SideSockets>,
) -> io::Result<Infallible> {
    let listener = socket::watch(listener)?;
    loop {
        let accept = |listener: &OwnedFd| {
            Ok(rustix::net::accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?)
        };
        match listener.async_io(Interest::READABLE, accept).await.and_then(PacketSocket::new) {
            Ok(connection) => {
                let charge = identity::peer_of(&connection)
                    .ok()
                    .and_then(|peer| ledger.charge(peer.uid, Resource::Streams, 1).ok());
                let (Some(charge), sockets) = (charge, sockets.clone()) else { continue };
                tokio::spawn(async move {
                    let _ = tokio::time::timeout(HANDSHAKE_DEADLINE, sockets.handshake(connection)).await;
                    drop(charge);
                });
            }
            Err(error) => pause_after_failure(&error).await,
        }
    }
}

/// Out of descriptors, an accept fails at once for as long as that lasts.
async fn pause_after_failure(error: &io::Error) {
    tracing::warn!("cannot accept a connection: {error}");
    sleep(Duration::from_millis(200)).await;
}

impl Connected for Connection {
    type ConnectInfo = Admission;

    fn connect_info(&self) -> Admission {
        self.admission.clone()
    }
}

impl Connection {
    /// The stream, unless a refused connection's time is up.
    fn stream(&mut self, context: &mut Context<'_>) -> io::Result<Pin<&mut UnixStream>> {
        if let Place::Refused { until, .. } = &mut self.place
            && until.as_mut().poll(context).is_ready()
        {
            return Err(io::ErrorKind::TimedOut.into());
        }
        Ok(Pin::new(&mut self.stream))
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_read(context, into)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream(context)?.poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_shutdown(context)
    }
}
