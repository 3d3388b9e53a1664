//! Passes an exported allocation's descriptor to an importer that cannot open it through `/proc`.
//!
//! The exporter listens on an abstract Unix socket, which leaves no file behind.

use std::{
    fs::File,
    io::{self, Read, Write},
    mem,
    os::{
        fd::{AsRawFd, FromRawFd},
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    sync::LazyLock,
    thread,
    time::Duration,
};

use crate::memory::{self, Kind};

const TIMEOUT: Option<Duration> = Some(Duration::from_secs(5));

/// A control message that carries one descriptor.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    descriptor: i32,
}

/// Calls `transfer` with a message of one byte and one descriptor. Returns the descriptor that the
/// message holds afterwards, if the byte was transferred.
fn with_message(descriptor: i32, transfer: impl Fn(&mut libc::msghdr) -> isize) -> Option<i32> {
    // SAFETY: both are C structures, for which zeros are valid.
    let (mut rights, mut message): (Rights, libc::msghdr) = unsafe { mem::zeroed() };
    (rights.header.cmsg_level, rights.header.cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
    rights.header.cmsg_len = (mem::offset_of!(Rights, descriptor) + size_of::<i32>()) as _;
    rights.descriptor = descriptor;
    let mut byte = 0u8;
    let mut data = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    (message.msg_iov, message.msg_iovlen) = (&raw mut data, 1);
    (message.msg_control, message.msg_controllen) = ((&raw mut rights).cast(), size_of::<Rights>() as _);
    loop {
        match transfer(&mut message) {
            -1 if io::Error::last_os_error().kind() == io::ErrorKind::Interrupted => {}
            count => return (count == 1 && rights.descriptor >= 0).then_some(rights.descriptor),
        }
    }
}

/// Every user can list the names of sockets, so a request must also give the secret from the handle.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Server {
    name: u64,
    secret: u64,
}

impl Server {
    fn address(self) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(format!("cuda-double-{:016x}", self.name))
    }

    fn answer(self, mut peer: UnixStream) -> io::Result<()> {
        let mut request = [[0; 8]; 2];
        peer.set_read_timeout(TIMEOUT)?;
        peer.read_exact(request.as_flattened_mut())?;
        let [secret, inode] = request.map(u64::from_ne_bytes);
        for allocation in memory::matching(|it| secret == self.secret && it.backing.inode == inode) {
            if let Kind::Plain(file) = &allocation.kind {
                // SAFETY: the message's pointers are valid during the call.
                with_message(file.as_raw_fd(), |message| unsafe {
                    libc::sendmsg(peer.as_raw_fd(), message, libc::MSG_NOSIGNAL)
                });
            }
        }
        Ok(())
    }
}

/// This process's server, which starts on the first call. Where it cannot listen, only `/proc` works.
pub fn server() -> Server {
    static SERVER: LazyLock<Server> = LazyLock::new(|| {
        let server = Server { name: rand::random(), secret: rand::random() };
        if let Ok(listener) = server.address().and_then(|address| UnixListener::bind_addr(&address)) {
            let serve = thread::Builder::new().name("cuda-double".into()).spawn(move || {
                for peer in listener.incoming() {
                    match peer {
                        Ok(peer) => drop(server.answer(peer)),
                        Err(_) => thread::sleep(Duration::from_millis(10)),
                    }
                }
            });
            serve.expect("the double needs a thread to pass memory to other users");
        }
        server
    });
    *SERVER
}

pub fn fetch(server: Server, inode: u64) -> Option<File> {
    let mut socket = UnixStream::connect_addr(&server.address().ok()?).ok()?;
    socket.set_read_timeout(TIMEOUT).ok()?;
    socket.write_all([server.secret, inode].map(u64::to_ne_bytes).as_flattened()).ok()?;
    // SAFETY: the message's pointers are valid during the call.
    let received = with_message(-1, |message| unsafe {
        libc::recvmsg(socket.as_raw_fd(), message, libc::MSG_CMSG_CLOEXEC)
    });
    // SAFETY: a descriptor that was just received has no other owner.
    received.map(|descriptor| unsafe { File::from_raw_fd(descriptor) })
}
