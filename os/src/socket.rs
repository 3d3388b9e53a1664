//! Unix sockets: addresses, and packets that carry descriptors.

use std::{
    ffi::OsString,
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

pub use rustix::net::SocketType;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags,
};
use tokio::io::{Interest, unix::AsyncFd};

/// Where daemons listen unless told otherwise.
pub const RUN_DIRECTORY: &str = "/run/gpuferry";

/// The maximum number of descriptors in one packet.
pub const MAX_DESCRIPTORS: usize = 64;
const MAX_PACKET: usize = 512;

/// The path of the socket for passing descriptors that accompanies a gRPC socket.
pub fn side_path(socket: &Path) -> PathBuf {
    let mut path = OsString::from(socket);
    path.push(".fd");
    path.into()
}

/// The NUMA node that a socket such as `node1.sock` is named after.
pub fn node_of(socket: &Path) -> Option<u32> {
    socket.file_name()?.to_str()?.strip_prefix("node")?.strip_suffix(".sock")?.parse().ok()
}

/// The name of an abstract socket, which is written with a leading `@` and leaves no file behind.
pub fn abstract_name(path: &Path) -> Option<&[u8]> {
    path.as_os_str().as_bytes().strip_prefix(b"@")
}

/// Converts a path or an `@` name to a socket address.
pub fn address(path: &Path) -> io::Result<SocketAddrUnix> {
    let address = match abstract_name(path) {
        Some(name) => SocketAddrUnix::new_abstract_name(name),
        None => SocketAddrUnix::new(path),
    };
    address.map_err(|_| io::Error::other("a socket's path holds at most 104 bytes; choose a shorter one"))
}

/// A new non-blocking socket.
pub fn new(kind: SocketType) -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?)
}

/// Connects a non-blocking socket. A Unix socket's `connect` succeeds or fails immediately.
pub fn connect(path: &Path, kind: SocketType) -> io::Result<OwnedFd> {
    let socket = new(kind)?;
    net::connect(&socket, &address(path)?)?;
    Ok(socket)
}

/// Registers a descriptor with the current tokio runtime.
pub fn watch(descriptor: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the `AsyncFd` owns the descriptor, so it stays open for as long as it is registered.
    Ok(unsafe { AsyncFd::register(descriptor) }?)
}

/// The process at the other end of a connection, as it was when it connected.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct Peer {
    /// Its effective user.
    pub uid: u32,
    /// Its effective group.
    pub gid: u32,
    /// Its PID, or 0 if it is outside this PID namespace. rustix's `UCred` cannot represent 0.
    pub pid: u32,
}

impl Peer {
    /// Reads `SO_PEERCRED`.
    pub fn of(socket: impl AsFd) -> io::Result<Self> {
        let mut words = [0; 3];
        read_option(socket.as_fd(), libc::SO_PEERCRED, &mut words)?;
        let [pid, uid, gid] = words;
        Ok(Self { uid, gid, pid })
    }
}

/// The supplementary groups that the peer had when it connected.
pub fn peer_groups(socket: impl AsFd) -> io::Result<Vec<u32>> {
    let read = |room| {
        let mut groups = vec![0; room];
        read_option(socket.as_fd(), libc::SO_PEERGROUPS, &mut groups).map(|count| groups[..count].to_vec())
    };
    read(64).or_else(|_| read(65536))
}

/// Whether this kernel can be trusted to say who is at the other end of a connection. gVisor cannot: it
/// has no `SO_PEERGROUPS`, and its older releases answer `SO_PEERCRED` with the identity of whoever asks.
pub fn kernel_identifies_peers() -> io::Result<bool> {
    let (end, _other) = net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    Ok(peer_groups(end).is_ok())
}

/// Reads an option that is a list of 32-bit words, and returns how many there are.
fn read_option(socket: BorrowedFd<'_>, option: i32, words: &mut [u32]) -> io::Result<usize> {
    let mut len = size_of_val(words) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes to `words`, during the call.
    match unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, option, words.as_mut_ptr().cast(), &mut len)
    } {
        0 => Ok(len as usize / size_of::<u32>()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Sends a packet, which must not be empty, on a socket that no runtime watches.
pub fn send(socket: impl AsFd, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> rustix::io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
        return Err(rustix::io::Errno::TOOMANYREFS);
    }
    net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL).map(drop)
}

/// A received packet.
#[derive(Debug)]
pub struct Packet {
    /// Its data.
    pub bytes: Vec<u8>,
    /// The descriptors that arrived with it.
    pub descriptors: Vec<OwnedFd>,
    /// Whether descriptors were lost, because too many were sent or this process is at its descriptor limit.
    pub truncated: bool,
}

/// A connected `SOCK_SEQPACKET` socket. Unlike a stream, it keeps descriptors with their message.
#[derive(Debug)]
pub struct PacketSocket(AsyncFd<OwnedFd>);

impl AsFd for PacketSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl PacketSocket {
    /// Adopts a non-blocking socket. Needs a tokio runtime.
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        watch(socket).map(Self)
    }

    /// The process at the other end, as the kernel names it. See [`kernel_identifies_peers`].
    pub fn peer(&self) -> io::Result<Peer> {
        Peer::of(&self.0)
    }

    /// Sends a packet, which must not be empty, if there is room for it now.
    pub fn try_send(&self, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        Ok(send(&self.0, bytes, descriptors)?)
    }

    /// Sends a packet, which must not be empty.
    pub async fn send(&self, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.0.async_io(Interest::WRITABLE, |_| self.try_send(bytes, descriptors)).await
    }

    /// Takes a packet that has already arrived. `None` means that the peer has closed.
    pub fn try_receive(&self) -> io::Result<Option<Packet>> {
        self.try_receive_with(RecvFlags::empty())
    }

    fn try_receive_with(&self, flags: RecvFlags) -> io::Result<Option<Packet>> {
        let flags = flags | RecvFlags::CMSG_CLOEXEC;
        let mut bytes = vec![0; MAX_PACKET];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received = net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags)?;
        let mut descriptors = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                descriptors.extend(rights);
            }
        }
        bytes.truncate(received.bytes);
        let truncated = received.flags.contains(ReturnFlags::CTRUNC) || descriptors.len() > MAX_DESCRIPTORS;
        Ok((!bytes.is_empty() || !descriptors.is_empty()).then_some(Packet { bytes, descriptors, truncated }))
    }

    /// Waits for a packet, and has the kernel discard any descriptors that came with it.
    pub async fn receive_bytes(&self) -> io::Result<Option<Vec<u8>>> {
        self.receive_bytes_with(RecvFlags::empty()).await
    }

    /// Waits for a packet and copies its data, but leaves it in the socket.
    pub async fn peek_bytes(&self) -> io::Result<Option<Vec<u8>>> {
        self.receive_bytes_with(RecvFlags::PEEK).await
    }

    async fn receive_bytes_with(&self, flags: RecvFlags) -> io::Result<Option<Vec<u8>>> {
        let mut bytes = [0; MAX_PACKET];
        let receive = |socket: &OwnedFd| Ok(net::recv(socket, &mut bytes, flags)?.0);
        let len = self.0.async_io(Interest::READABLE, receive).await?;
        Ok((len > 0).then(|| bytes[..len].to_vec()))
    }

    /// Waits for a packet. `None` means that the peer has closed.
    pub async fn receive(&self) -> io::Result<Option<Packet>> {
        self.0.async_io(Interest::READABLE, |_| self.try_receive()).await
    }

    /// Waits for a packet and copies it with its descriptors, but leaves it in the socket.
    pub async fn peek(&self) -> io::Result<Option<Packet>> {
        self.0.async_io(Interest::READABLE, |_| self.try_receive_with(RecvFlags::PEEK)).await
    }
}
