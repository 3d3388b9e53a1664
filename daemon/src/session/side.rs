//! The side socket, which carries the descriptors that gRPC cannot.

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
use tokio::sync::oneshot;

use crate::{
    base::{Deferred, Result, Workers, invalid},
    resource::peer_of,
};

/// Descriptors read ahead of their commands, with a packet counting as at least three. Past this they
/// wait in the socket, which blocks the sender.
const MAX_UNCLAIMED: usize = 768;

pub type Token = [u8; 32];

/// Matches connections on the side socket with the streams that wait for them.
pub struct SideSockets {
    waiting: Mutex<HashMap<Token, (Peer, oneshot::Sender<PacketSocket>)>>,
    /// The read end of the pipe that tells clients when a dead daemon's I/O has stopped.
    lifeline: OwnedFd,
}

fn packet(kind: Kind) -> Vec<u8> {
    SideEvent { kind: Some(kind) }.encode_to_vec()
}

impl SideSockets {
    pub fn new(lifeline: OwnedFd) -> Self {
        Self { waiting: Mutex::default(), lifeline }
    }

    pub fn register(self: &Arc<Self>, caller: Peer, workers: Workers) -> Side {
        let token = rand::random();
        let (sender, arrival) = oneshot::channel();
        self.waiting.lock().insert(token, (caller, sender));
        Side {
            sockets: self.clone(),
            token,
            arrival: Some(arrival),
            socket: None,
            open: true,
            unclaimed: HashMap::new(),
            workers,
        }
    }

    /// Reads a new connection's token, and hands the connection to the stream that the token belongs to.
    pub async fn handshake(&self, connection: PacketSocket) -> io::Result<()> {
        let Some(first) = connection.receive_bytes().await? else { return Ok(()) };
        let peer = peer_of(&connection)?;
        let token: Token =
            Descriptors::decode(&first[..]).ok().and_then(|it| it.token.try_into().ok()).unwrap_or_default();
        let mut waiting = self.waiting.lock();
        let is_theirs = waiting.get(&token).is_some_and(|(caller, _)| *caller == peer);
        match is_theirs.then(|| waiting.remove(&token)).flatten() {
            // Under the lock, which a stream takes before it looks for its connection.
            Some((_, stream)) => {
                connection.try_send(&packet(Kind::Joined(true)), &[self.lifeline.as_fd()])?;
                let _ = stream.send(connection);
                Ok(())
            }
            None => connection.try_send(
                &packet(Kind::Refused("the token belongs to no waiting stream of this process".into())),
                &[],
            ),
        }
    }
}

/// One stream's end of the side socket.
pub struct Side {
    sockets: Arc<SideSockets>,
    pub token: Token,
    arrival: Option<oneshot::Receiver<PacketSocket>>,
    socket: Option<PacketSocket>,
    open: bool,
    /// Each with whether some of its descriptors were lost.
    unclaimed: HashMap<u64, (Deferred<Vec<OwnedFd>>, bool)>,
    /// Closing a client's descriptor can block, on its FUSE server for one.
    workers: Workers,
}

impl Side {
    /// Reads one packet ahead, so that a client can send a large batch's descriptors before the batch.
    /// Never returns if there is nothing to do.
    pub async fn read_ahead(&mut self) {
        if let Some(arrival) = &mut self.arrival {
            self.socket = arrival.await.ok();
            self.arrival = None;
        } else if let Some(socket) =
            self.socket.as_ref().filter(|_| self.open && self.unclaimed_count() < MAX_UNCLAIMED)
        {
            let received = socket.receive().await;
            self.keep(received);
        } else {
            std::future::pending().await
        }
    }

    fn unclaimed_count(&self) -> usize {
        self.unclaimed.values().map(|(descriptors, _)| descriptors.len().max(3)).sum()
    }

    fn keep(&mut self, received: io::Result<Option<Packet>>) -> bool {
        match received {
            Ok(Some(packet)) => {
                let kept = (self.workers.defer(packet.descriptors), packet.truncated);
                // A packet that is garbled or repeats a number ends this socket's use.
                let id = Descriptors::decode(&packet.bytes[..]).map(|header| header.id);
                self.open = id.is_ok_and(|id| self.unclaimed.insert(id, kept).is_none());
                return self.open;
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => self.open = false,
        }
        false
    }

    /// The descriptors that a command refers to. They were sent before it, so they are here or in the
    /// socket, and no round trip is needed.
    pub fn claim(&mut self, id: u64) -> Result<Deferred<Vec<OwnedFd>>> {
        if let Some(arrival) = &mut self.arrival {
            let _handshake_is_over = self.sockets.waiting.lock();
            self.socket = arrival.try_recv().ok();
            self.arrival.take_if(|_| self.socket.is_some());
        }
        while self.open
            && !self.unclaimed.contains_key(&id)
            && self.unclaimed_count() <= MAX_UNCLAIMED
            && self.socket.as_ref().map(PacketSocket::try_receive).is_some_and(|received| self.keep(received))
        {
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

    /// Tells the client that none of its memory is touched any more.
    pub fn send_drained(&self) {
        if let Some(socket) = &self.socket {
            let _ = socket.try_send(&packet(Kind::Drained(true)), &[]);
        }
    }
}

impl Drop for Side {
    fn drop(&mut self) {
        self.sockets.waiting.lock().remove(&self.token);
    }
}
