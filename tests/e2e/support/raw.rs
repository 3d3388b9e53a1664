//! A client made of nothing but the protocol, to send what the real one never would.

use std::{
    os::fd::{AsFd, BorrowedFd},
    path::Path,
};

use gpuferry_os::{
    mapping::Mapping,
    socket::{self, PacketSocket, SocketType},
};
use gpuferry_proto::{command::Kind, ferry_client::FerryClient, *};
use hyper_util::rt::TokioIo;
use prost::Message;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Streaming, transport::Channel};

pub async fn channel(path: &Path) -> Channel {
    let path = path.to_owned();
    let connect = tower::service_fn(move |_| {
        let path = path.clone();
        async move { tokio::net::UnixStream::connect(path).await.map(TokioIo::new) }
    });
    Channel::from_static("http://localhost").connect_with_connector(connect).await.unwrap()
}

/// Offers a token on the side socket.
pub async fn knock(path: &Path, token: Vec<u8>) -> (PacketSocket, side_event::Kind) {
    let side =
        PacketSocket::new(socket::connect(&socket::side_path(path), SocketType::SEQPACKET).unwrap()).unwrap();
    side.send(&Descriptors { token, id: 0 }.encode_to_vec(), &[]).await.unwrap();
    let answer = side.receive().await.unwrap().unwrap();
    (side, SideEvent::decode(&answer.bytes[..]).unwrap().kind.unwrap())
}

pub struct Raw {
    pub requests: mpsc::UnboundedSender<AttachRequest>,
    pub responses: Streaming<AttachResponse>,
    pub token: Vec<u8>,
    side: PacketSocket,
    last_id: u64,
}

impl Raw {
    pub async fn attach(path: &Path) -> Self {
        let (requests, queued) = mpsc::unbounded_channel();
        let mut responses = FerryClient::new(channel(path).await)
            .attach(UnboundedReceiverStream::new(queued))
            .await
            .unwrap()
            .into_inner();
        let Some(event::Kind::Welcome(welcome)) =
            responses.message().await.unwrap().unwrap().events.remove(0).kind
        else {
            panic!()
        };
        let (side, answer) = knock(path, welcome.token.clone()).await;
        assert_eq!(answer, side_event::Kind::Joined(true));
        Self { requests, responses, token: welcome.token, side, last_id: 0 }
    }

    pub async fn pass(&mut self, descriptors: &[BorrowedFd<'_>]) -> u64 {
        self.last_id += 1;
        self.side
            .send(&Descriptors { token: Vec::new(), id: self.last_id }.encode_to_vec(), descriptors)
            .await
            .unwrap();
        self.last_id
    }

    /// Sends one batch, and returns the last command's id.
    pub fn send(&mut self, kinds: impl IntoIterator<Item = Kind>) -> u64 {
        let number = |kind| {
            self.last_id += 1;
            Command { id: self.last_id, kind: Some(kind) }
        };
        let commands = kinds.into_iter().map(number).collect();
        self.requests.send(AttachRequest { commands }).unwrap();
        self.last_id
    }

    /// The next `count` replies and completions, each as its command's id and its error.
    pub async fn endings(&mut self, count: usize) -> Vec<(u64, Option<Error>)> {
        let mut endings = Vec::new();
        while endings.len() < count {
            for event in self.responses.message().await.unwrap().unwrap().events {
                match event.kind.unwrap() {
                    event::Kind::Reply(Reply { error, .. })
                    | event::Kind::Completion(Completion { error, .. }) => endings.push((event.id, error)),
                    _ => {}
                }
            }
        }
        assert_eq!(endings.len(), count);
        endings
    }

    /// Runs one command to its end, and returns its id.
    pub async fn ask(&mut self, kind: Kind) -> Result<u64, Error> {
        let id = self.send([kind]);
        let (ended, error) = self.endings(1).await.remove(0);
        assert_eq!(ended, id);
        error.map_or(Ok(id), Err)
    }

    pub async fn register(&mut self, memfd: impl AsFd, length: u64) -> Result<u64, Error> {
        let descriptors = self.pass(&[memfd.as_fd()]).await;
        let memory = register_buffer::Memory::Host(HostMemory { descriptors, length });
        self.ask(Kind::RegisterBuffer(RegisterBuffer { memory: Some(memory) })).await
    }

    pub async fn buffer(&mut self, len: usize) -> u64 {
        self.register(Mapping::shareable(len).unwrap().0, len as u64).await.unwrap()
    }
}

pub fn in_data(path: &str) -> Option<File> {
    Some(File { source: Some(file::Source::Path(FolderPath { folder: "data".into(), path: path.into() })) })
}

/// A read of the start of a file into the start of a buffer.
pub fn read(path: &str, buffer: u64, length: u64) -> Transfer {
    Transfer {
        file: in_data(path),
        segments: vec![Segment { buffer, length, ..Segment::default() }],
        ..Transfer::default()
    }
}
