//! The thread that holds the listening sockets.
//!
//! A killed daemon keeps all its descriptors for as long as one of its threads is stuck in a mount. Its
//! addresses would stay taken, and its clients would see no hang-up. So the listeners belong to a thread that has
//! its own table of descriptors and touches no file, and that passes each connection on. A kill ends that thread
//! at once, and nothing short of the process's end does, so two live daemons never share an address.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use gpuferry_os::{
    own_table,
    socket::{self, PacketSocket, SocketType},
};
use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
    net::{AddressFamily, SocketFlags},
};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Asks the thread for one connection at a time, so that the others wait in the socket's backlog. The answer is an
/// errno, or 0 with the connection. Dropping this closes the listening socket.
pub struct Listener {
    channel: PacketSocket,
    has_asked: bool,
}

impl Listener {
    /// Returns a non-blocking connection.
    pub async fn accept(&mut self) -> io::Result<OwnedFd> {
        if !self.has_asked {
            self.channel.try_send(b"?", &[])?;
            self.has_asked = true;
        }
        // A peek leaves the connection waiting if this process has no room for its descriptor.
        let mut answer = self.channel.peek().await?.ok_or(Errno::PIPE)?;
        if answer.truncated {
            return Err(Errno::MFILE.into());
        }
        self.channel.receive_bytes().await?;
        self.has_asked = false;
        answer.descriptors.pop().ok_or_else(|| io::Error::from_raw_os_error(answer.bytes[0].into()))
    }
}

/// Starts the thread, which takes over the non-blocking `sockets`. Also returns the read end of a pipe that
/// closes when the thread ends.
pub fn start(sockets: Vec<OwnedFd>) -> io::Result<(Vec<Listener>, OwnedFd)> {
    let (alive, alive_write) = io::pipe()?;
    let (mut listeners, mut moved) = (Vec::new(), vec![alive_write.into()]);
    for socket in sockets {
        let (ours, theirs) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
        listeners.push(Listener { channel: PacketSocket::new(ours)?, has_asked: false });
        moved.extend([socket, theirs]);
    }
    // SAFETY: `run` uses only the descriptors that it is given, and those that it accepts.
    unsafe { own_table::spawn("ferry-listen", moved, run) }?;
    Ok((listeners, alive.into()))
}

/// The thread's end of a [`Listener`].
struct Held {
    socket: OwnedFd,
    channel: OwnedFd,
    is_asked: bool,
}

fn run(moved: Vec<OwnedFd>) {
    let mut moved = moved.into_iter();
    let _alive = moved.next();
    let next = || Some(Held { socket: moved.next()?, channel: moved.next()?, is_asked: false });
    let mut all = Vec::from_iter(std::iter::from_fn(next));
    loop {
        let sockets = all.iter().filter(|held| held.is_asked).map(|held| &held.socket);
        let watched = all.iter().map(|held| &held.channel).chain(sockets);
        let _ = poll(&mut Vec::from_iter(watched.map(|it| PollFd::new(it, PollFlags::IN))), None);
        all.retain_mut(Held::advance);
    }
}

impl Held {
    /// Does what is possible without waiting. Returns false once the [`Listener`] has been dropped.
    fn advance(&mut self) -> bool {
        match rustix::io::read(&self.channel, &mut [0]) {
            Ok(1) => self.is_asked = true,
            Err(Errno::AGAIN) => {}
            _ => return false,
        }
        let pass_on = |connection: OwnedFd| socket::send(&self.channel, &[0], &[connection.as_fd()]);
        let accept = || rustix::net::accept_with(&self.socket, FLAGS).and_then(pass_on);
        match self.is_asked.then(accept) {
            None | Some(Err(Errno::AGAIN)) => return true,
            Some(Err(errno)) => _ = socket::send(&self.channel, &[errno.raw_os_error() as u8], &[]),
            Some(Ok(())) => {}
        }
        self.is_asked = false;
        true
    }
}
