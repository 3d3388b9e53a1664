//! The side socket, which carries the descriptors that gRPC cannot.
//!
//! A client that has been sent `Joined` does not reuse its memory until it is sent `Drained` or the daemon
//! dies. So every connection that joins must get `Drained`, however late in the session it arrives.

use std::{
    collections::HashMap,
    io,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use gpuferry_os::socket::{Packet, PacketSocket, Peer};
use gpuferry_proto::{Descriptors, Error, SideEvent, side_event::Kind};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::oneshot::{self, error::TryRecvError};

use crate::base::{Deferred, Result, Workers, invalid};
use crate::resource::peer_of;

/// How many descriptors may be read ahead of their commands, with a packet counting as at least three.
/// Further packets stay in the socket, which blocks the sender.
const MAX_UNCLAIMED: usize = 768;

type Token = [u8; 32];

/// The sessions that no connection has joined yet. The handshake holds this lock from before it sends `Joined`
/// until it has handed the connection over, so a session that takes the lock sees either both or neither.
type Waiting = Arc<Mutex<HashMap<Token, (Peer, oneshot::Sender<PacketSocket>)>>>;

/// Matches connections on the side socket with their sessions.
pub struct SideSockets {
    waiting: Waiting,
    /// The read end of the pipe that tells clients when a dead daemon's I/O has stopped.
    lifeline: OwnedFd,
}

fn packet(kind: Kind) -> Vec<u8> {
    SideEvent { kind: Some(kind) }.encode_to_vec()
}

impl SideSockets {
    pub fn new(lifeline: OwnedFd) -> Self {
        Self { waiting: Arc::default(), lifeline }
    }

    pub(super) fn register(&self, caller: Peer) -> Side {
        let (token, (sender, arrival)) = (rand::random(), oneshot::channel());
        self.waiting.lock().insert(token, (caller, sender));
        let (waiting, workers) = (self.waiting.clone(), Workers::new("ferry-client", 4));
        Side { waiting, token, link: Link::Awaited(arrival), unclaimed: HashMap::new(), workers }
    }

    /// Reads a new connection's token, and hands the connection to the session that the token belongs to.
    pub async fn handshake(&self, connection: PacketSocket) -> io::Result<()> {
        let Some(first) = connection.receive_bytes().await? else { return Ok(()) };
        let peer = peer_of(&connection)?;
        let token: Token =
            Descriptors::decode(&first[..]).ok().and_then(|it| it.token.try_into().ok()).unwrap_or_default();
        let mut waiting = self.waiting.lock();
        let is_theirs = waiting.get(&token).is_some_and(|(caller, to)| *caller == peer && !to.is_closed());
        let Some((_, session)) = is_theirs.then(|| waiting.remove(&token)).flatten() else {
            let why = "the token belongs to no waiting stream of this process";
            return connection.try_send(&packet(Kind::Refused(why.into())), &[]);
        };
        connection.try_send(&packet(Kind::Joined(true)), &[self.lifeline.as_fd()])?;
        let _ = session.send(connection);
        Ok(())
    }
}

/// One session's end of the side socket.
pub struct Side {
    waiting: Waiting,
    pub token: Token,
    link: Link,
    /// Descriptors that no command has used yet, by their packet's id, and whether the packet was truncated.
    unclaimed: HashMap<u64, (Deferred<Vec<OwnedFd>>, bool)>,
    /// For blocking calls on this client's descriptors. Even a close can block, for example on a FUSE server.
    pub workers: Workers,
}

enum Link {
    Awaited(oneshot::Receiver<PacketSocket>),
    /// After an error or a bad packet the socket is no longer read, but it is kept for `Drained`.
    Joined {
        socket: PacketSocket,
        readable: bool,
    },
    /// The client closed the connection during the handshake.
    Failed,
}

impl Side {
    /// Reads one packet ahead, so that a client can send a large batch's descriptors before the batch.
    /// Never returns if there is nothing to do.
    pub async fn read_ahead(&mut self) {
        let has_room = self.unclaimed_count() < MAX_UNCLAIMED;
        match &mut self.link {
            Link::Awaited(arrival) => {
                self.link =
                    arrival.await.map_or(Link::Failed, |socket| Link::Joined { socket, readable: true })
            }
            Link::Joined { socket, readable: true } if has_room => {
                let received = socket.receive().await;
                self.keep(received);
            }
            _ => std::future::pending().await,
        }
    }

    /// Takes the connection if its client has been sent `Joined`, without waiting for one.
    fn take_arrival(&mut self) {
        let Link::Awaited(arrival) = &mut self.link else { return };
        let _no_handshake_is_running = self.waiting.lock();
        match arrival.try_recv() {
            Ok(socket) => self.link = Link::Joined { socket, readable: true },
            Err(TryRecvError::Closed) => self.link = Link::Failed,
            Err(TryRecvError::Empty) => {}
        }
    }

    fn unclaimed_count(&self) -> usize {
        self.unclaimed.values().map(|(descriptors, _)| descriptors.len().max(3)).sum()
    }

    /// Stores a packet's descriptors. A packet that is malformed or repeats an id ends the reading.
    fn keep(&mut self, received: io::Result<Option<Packet>>) {
        let is_valid = received.ok().flatten().is_some_and(|packet| {
            let kept = (self.workers.defer(packet.descriptors), packet.truncated);
            Descriptors::decode(&packet.bytes[..])
                .is_ok_and(|it| self.unclaimed.insert(it.id, kept).is_none())
        });
        if let Link::Joined { readable, .. } = &mut self.link {
            *readable = is_valid;
        }
    }

    /// Takes the descriptors that a command refers to. They were sent before the command, so they have
    /// either been read ahead or are in the socket.
    pub fn claim(&mut self, id: u64) -> Result<Deferred<Vec<OwnedFd>>> {
        self.take_arrival();
        while let Link::Joined { socket, readable: true } = &self.link
            && !self.unclaimed.contains_key(&id)
            && self.unclaimed_count() <= MAX_UNCLAIMED
        {
            match socket.try_receive() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                received => self.keep(received),
            }
        }
        match self.unclaimed.remove(&id) {
            Some((_, true)) => Err(Error::new(
                libc::EMFILE,
                "passed descriptors were lost: send at most 64 at once, or raise the daemon's limit (ulimit -n, LimitNOFILE)",
            )),
            Some((descriptors, false)) => Ok(descriptors),
            None => Err(invalid(format!(
                "descriptors {id} have not arrived; send them on the side socket before the command"
            ))),
        }
    }

    /// Tells the client that the daemon no longer touches its memory. The token is withdrawn first, so a
    /// connection has either joined by then and is told, or is refused.
    pub fn send_drained(mut self) {
        self.waiting.lock().remove(&self.token);
        self.take_arrival();
        if let Link::Joined { socket, .. } = &self.link {
            let _ = socket.try_send(&packet(Kind::Drained(true)), &[]);
        }
    }
}
