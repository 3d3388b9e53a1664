//! Choosing among a host's daemons: the one on the GPU's NUMA node, or for host memory on the drive's.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use gpuferry_gpu::{Gpu, Uuid};
use gpuferry_os::{socket::node_of, text::printable, topology::Topology};
use parking_lot::Mutex;

use super::Options;
use super::link::{ClientConfig, Connector, Link, Target};
use super::private::PrivateDaemon;
use crate::model::{Error, Result, fall_back};
use crate::proto;
use crate::wire::Connection;

/// A daemon that did not answer is not tried again for this long.
const BACKOFF: Duration = Duration::from_secs(1);

/// The daemons that a client may use.
pub(crate) struct Daemons {
    /// The daemon that the client found when it connected. Its index is 0.
    pub first: Arc<Link>,
    candidates: Vec<Arc<Candidate>>,
    rankings: Mutex<HashMap<Near, Arc<[usize]>>>,
}

/// A daemon that the client connects to on first use.
#[derive(Default)]
struct Candidate {
    socket: PathBuf,
    link: OnceLock<Arc<Link>>,
    connecting: tokio::sync::Mutex<()>,
    /// The time and error of the last attempt to connect, if it failed.
    failed: Mutex<Option<(Instant, Error)>>,
}

#[derive(PartialEq, Eq, Hash)]
enum Near {
    Gpu(Uuid),
    Filesystem(u64),
}

/// The daemons that may run some work.
pub(crate) enum Destination<'a> {
    /// Only the daemon with this index.
    Daemon(usize),
    /// The first daemon in the ranking that answers and, if a folder is named, serves it.
    Nearest { ranking: Arc<[usize]>, folder: Option<&'a str> },
}

pub(crate) fn gpu_node(gpu: Gpu) -> Option<u32> {
    Topology::of_host().pci_node(&gpu.pci_address().ok()?)
}

impl Daemons {
    /// `first` is a connection to the first of the sockets.
    pub(super) fn new(
        options: Options,
        connect: Connector,
        private: Option<PrivateDaemon>,
        sockets: Vec<PathBuf>,
        first: Arc<Connection>,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let client = Arc::new(ClientConfig { id, options, connect, private });
        let candidate = |socket| Arc::new(Candidate { socket, ..Default::default() });
        let candidates = Vec::from_iter(sockets.into_iter().map(candidate));
        let first = Arc::new(Link::new(client, 0, candidates[0].socket.clone(), first));
        candidates[0].link.get_or_init(|| first.clone());
        Self { first, candidates, rankings: Mutex::default() }
    }

    /// Closes every connection, and then stops a private daemon.
    pub async fn close(&self) {
        futures::future::join_all(self.links().map(async |link| link.current().close().await)).await;
        if let Some(private) = &self.first.client.private {
            private.stop().await;
        }
    }

    pub fn count(&self) -> usize {
        self.candidates.len()
    }

    pub fn sockets(&self) -> impl Iterator<Item = &PathBuf> {
        self.candidates.iter().map(|candidate| &candidate.socket)
    }

    /// The daemons that the client has connected to so far.
    pub fn links(&self) -> impl Iterator<Item = &Arc<Link>> {
        self.candidates.iter().filter_map(|candidate| candidate.link.get())
    }

    /// The daemon with this index, or the first daemon if the index comes from another client's handle.
    pub fn link(&self, index: usize) -> &Arc<Link> {
        self.candidates.get(index).and_then(|candidate| candidate.link.get()).unwrap_or(&self.first)
    }

    /// The description of a connected daemon that serves this folder, or else of the first daemon.
    pub fn description_for(&self, folder: Option<&str>) -> Arc<proto::Daemon> {
        let server = folder.and_then(|folder| self.links().find(|link| link.serves(folder)));
        server.unwrap_or(&self.first).current().daemon()
    }

    /// Whether any daemon serves this folder. It connects to more daemons until it finds one that does.
    pub async fn any_serves(&self, folder: &str) -> bool {
        if self.links().any(|link| link.serves(folder)) {
            return true;
        }
        for index in 1..self.count() {
            if self.connect(index).await.is_ok_and(|link| link.serves(folder)) {
                return true;
            }
        }
        false
    }

    /// The daemons' indexes by NUMA distance from a GPU, or without one from a filesystem's drives.
    pub fn rank(&self, gpu: Option<Gpu>, filesystem: u64) -> Arc<[usize]> {
        let rank = || {
            let host = Topology::of_host();
            let nodes = gpu.map_or_else(|| host.drive_nodes(filesystem), |gpu| Vec::from_iter(gpu_node(gpu)));
            let mut indexes = Vec::from_iter(0..self.count());
            indexes.sort_by_cached_key(|&index| {
                let daemon_node = node_of(&self.candidates[index].socket)?;
                nodes.iter().map(|&node| host.distance(node, daemon_node)).min()
            });
            indexes.into()
        };
        let near = gpu.map_or(Near::Filesystem(filesystem), |gpu| Near::Gpu(gpu.uuid()));
        self.rankings.lock().entry(near).or_insert_with(rank).clone()
    }

    /// The daemon for a GPU's buffers, or the first daemon for host memory.
    pub async fn for_memory(&self, gpu: Option<Gpu>) -> Result<Target> {
        if gpu.is_none() || self.count() == 1 {
            return Ok(Target::new(&self.first));
        }
        self.choose(&Destination::Nearest { ranking: self.rank(gpu, 0), folder: None }).await
    }

    /// Picks a daemon. If none answers, or if a strict client has lost the nearest, the target's connection
    /// is a lost one: the attempt then fails, and the retry waits for that daemon to restart.
    pub async fn choose(&self, destination: &Destination<'_>) -> Result<Target> {
        let (ranking, folder) = match destination {
            Destination::Daemon(index) => return Ok(Target::new(self.link(*index))),
            Destination::Nearest { ranking, folder } => (ranking, folder),
        };
        let serves = |link: &Link| folder.is_none_or(|folder| link.serves(folder));
        let known = |&index: &usize| self.candidates[index].link.get().filter(|link| serves(link));
        if let Some(link) = known(&ranking[0]).filter(|link| link.client.options.strict) {
            return Ok(Target::new(link));
        }
        let mut why: Option<String> = None;
        for &index in ranking.iter() {
            match self.connect(index).await {
                Ok(link) if serves(&link) => {
                    return why.map_or_else(|| Ok(Target::new(&link)), |why| self.fall_back_to(index, &why));
                }
                Ok(link) => {
                    why.get_or_insert(format!("{} does not serve the folder", printable(&link.socket)))
                }
                Err(error) => why.get_or_insert(error.to_string()),
            };
        }
        Ok(Target::new(ranking.iter().find_map(known).unwrap_or(&self.first)))
    }

    /// Falls back to a daemon that is not the nearest. Strict mode refuses.
    pub fn fall_back_to(&self, index: usize, why: &str) -> Result<Target> {
        let mut target = Target::new(self.link(index));
        let socket = printable(&target.link.socket);
        let remedy = "Check with `gpuferry doctor` that the nearest is running and serves the same folders";
        let message = format!("using the daemon at {socket} and not the nearest, since {why}. {remedy}");
        target.fallback = Some(fall_back(target.options().strict, "remote_daemon", message)?);
        Ok(target)
    }

    /// Once a daemon has failed to answer, it is tried again only in the background.
    async fn connect(&self, index: usize) -> Result<Arc<Link>> {
        let (candidate, client) = (self.candidates[index].clone(), &self.first.client);
        if let Some(link) = candidate.link.get().filter(|link| link.current().why_lost().is_none()) {
            *candidate.failed.lock() = None;
            return Ok(link.clone());
        }
        let Some((when, error)) = candidate.failed.lock().clone() else {
            return candidate.connect(index, client.clone()).await;
        };
        if when.elapsed() >= BACKOFF && candidate.connecting.try_lock().is_ok() {
            *candidate.failed.lock() = Some((Instant::now(), error.clone()));
            tokio::spawn(candidate.connect(index, client.clone()));
        }
        Err(error)
    }
}

impl Candidate {
    async fn connect(self: Arc<Self>, index: usize, client: Arc<ClientConfig>) -> Result<Arc<Link>> {
        let (asked, _alone) = (Instant::now(), self.connecting.lock().await);
        // Share the failure of an attempt that ended while this one waited for the lock.
        if let Some((_, error)) = self.failed.lock().clone().filter(|(when, _)| *when > asked) {
            return Err(error);
        }
        let result = match self.link.get() {
            Some(link) => link.try_reconnect().await.map(|()| link.clone()),
            None => (client.connect)(self.socket.clone()).await.map(|first| {
                let link = Link::new(client.clone(), index, self.socket.clone(), first);
                self.link.get_or_init(|| link.into()).clone()
            }),
        };
        *self.failed.lock() = result.as_ref().err().map(|error| (Instant::now(), error.clone()));
        result
    }
}
