//! Choosing among a host's daemons: the one on the GPU's NUMA node, or for host memory on the drive's.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use gpuferry_gpu::{Gpu, Uuid};
use gpuferry_os::{socket::node_of, text::printable, topology::Topology};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::{
    Completion, Error, FileRef, Options, Result,
    completion::fall_back,
    file::Name,
    link::{Core, Link},
    proto,
};

/// A daemon that did not answer is left alone for this long.
const PAUSE: Duration = Duration::from_secs(1);

/// The daemon for some file and memory, and the NUMA nodes of all three.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Placement {
    /// The daemon's socket.
    pub socket: PathBuf,
    /// The node that the daemon is bound to, if any.
    pub daemon_node: Option<u32>,
    /// Those of the drives behind the file: several for an array, and none where sysfs does not say.
    pub drive_nodes: Vec<u32>,
    /// The GPU's, where there is one and sysfs says.
    pub gpu_node: Option<u32>,
    /// Why this is not the nearest daemon; empty if it is.
    pub reason: String,
}

/// A daemon, connected to on first use.
struct Seat {
    socket: PathBuf,
    link: OnceLock<Arc<Link>>,
    connecting: tokio::sync::Mutex<()>,
    /// The last try, unless it succeeded.
    failed: Mutex<Option<(Instant, Error)>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Near {
    Gpu(Uuid),
    Filesystem(u64),
}

/// The daemons that a client may use. The first is the one that it found when it connected.
pub(crate) struct Daemons {
    pub first: Arc<Link>,
    seats: Vec<Arc<Seat>>,
    /// Indexes of `seats`, nearest first.
    rankings: Mutex<HashMap<Near, Arc<[usize]>>>,
}

pub(crate) struct Choice {
    link: Arc<Link>,
    /// The file as that daemon knows it.
    file: FileRef,
    /// Why it is not the nearest.
    detour: Option<proto::Fallback>,
}

impl Choice {
    pub fn explain(&self, completion: &mut Completion) {
        if let Some(detour) = &self.detour {
            let separator = if completion.reason.is_empty() { "" } else { "; " };
            completion.reason.extend([separator, &detour.message]);
            completion.fallbacks.push(detour.clone());
        }
    }
}

fn gpu_node(gpu: Gpu) -> Option<u32> {
    Topology::of_host().pci_node(&gpu.pci_address().ok()?)
}

impl Daemons {
    pub async fn open(options: Options) -> Result<Self> {
        let sockets = options.sockets();
        let first = Arc::new(Link::open(options).await?);
        let seat = |socket, link| Arc::new(Seat { socket, link, connecting: ().into(), failed: None.into() });
        let mut seats = vec![seat(first.socket.clone(), OnceLock::from(first.clone()))];
        if sockets.contains(&first.socket) && node_of(&first.socket).is_some() {
            let others = sockets.into_iter().filter(|it| *it != first.socket && node_of(it).is_some());
            seats.extend(others.map(|socket| seat(socket, OnceLock::new())));
        }
        Ok(Self { first, seats, rankings: Mutex::default() })
    }

    pub fn has_choice(&self) -> bool {
        self.seats.len() > 1
    }

    /// Those that have been connected to.
    pub fn links(&self) -> impl Iterator<Item = &Arc<Link>> {
        self.seats.iter().filter_map(|seat| seat.link.get())
    }

    /// What the daemon that serves a file's folder says of itself, of those connected to.
    pub fn description_for(&self, file: &FileRef) -> Arc<proto::Daemon> {
        let owner = file.folder_name().and_then(|folder| self.links().find(|link| link.serves(folder)));
        owner.unwrap_or(&self.first).current().connection.daemon()
    }

    pub fn sockets(&self) -> impl Iterator<Item = &PathBuf> {
        self.seats.iter().map(|seat| &seat.socket)
    }

    /// The daemon that a handle was opened on.
    pub fn link_at(&self, seat: usize) -> &Arc<Link> {
        self.seats.get(seat).and_then(|seat| seat.link.get()).unwrap_or(&self.first)
    }

    /// Runs `work` on the nearest daemon that answers, and again if that is lost under it, as
    /// [`Link::attempt`] does. Only when none answers does it wait for one to come back.
    pub async fn attempt<T, F: Future<Output = Result<T>>>(
        &self,
        (file, gpu): (&FileRef, Option<Gpu>),
        cancel: &CancellationToken,
        may_repeat: impl Fn(&Error) -> Result<()>,
        work: impl Fn(Arc<Core>, FileRef) -> F,
    ) -> Result<(T, Choice)> {
        let choose =
            async || cancel.run_until_cancelled(self.choose(file, gpu)).await.ok_or_else(Error::cancelled)?;
        let mut choice = choose().await?;
        for _ in 1..self.seats.len() {
            let core = choice.link.current();
            match work(core.clone(), choice.file.clone()).await {
                Err(error) if error.is_loss && choice.link.waits_for_daemon() => may_repeat(&error)?,
                result => return Ok((result?, choice)),
            }
            cancel.run_until_cancelled(core.connection.ended()).await.ok_or_else(Error::cancelled)?;
            choice = choose().await?;
        }
        let done = choice.link.attempt(cancel, may_repeat, |core| work(core, choice.file.clone())).await?;
        Ok((done, choice))
    }

    /// The daemon for a GPU's buffers, or else the first.
    pub async fn for_memory(&self, gpu: Option<Gpu>) -> Result<Arc<Link>> {
        match gpu.filter(|_| self.has_choice()) {
            Some(gpu) => Ok(self.nearest(&self.rank(Some(gpu), 0), None).await?.0),
            None => Ok(self.first.clone()),
        }
    }

    pub async fn place(&self, file: &FileRef, gpu: Option<Gpu>) -> Result<Placement> {
        let Choice { link, detour, .. } = self.choose(file, gpu).await?;
        let daemon = link.current().connection.daemon();
        Ok(Placement {
            socket: link.socket.clone(),
            daemon_node: daemon.numa_node,
            drive_nodes: Topology::of_host().drive_nodes(file.filesystem(&daemon).await?),
            gpu_node: gpu.and_then(gpu_node),
            reason: detour.map(|it| it.message).unwrap_or_default(),
        })
    }

    async fn choose(&self, file: &FileRef, gpu: Option<Gpu>) -> Result<Choice> {
        let stay = |link: &Arc<Link>, detour| Choice { link: link.clone(), file: file.clone(), detour };
        if !self.has_choice() {
            return Ok(stay(&self.first, None));
        }
        let Name::Handle(handle) = &file.0 else {
            let (folder, owner) = self.owner_of(file.folder_name()).await.unzip();
            let daemon = owner.as_ref().unwrap_or(&self.first).current().connection.daemon();
            let filesystem = if gpu.is_some() { 0 } else { file.filesystem(&daemon).await? };
            let (link, detour) = self.nearest(&self.rank(gpu, filesystem), folder).await?;
            return Ok(stay(&link, detour));
        };

        let own = self.link_at(handle.seat);
        if gpu.is_none() && handle.mode.is_some() {
            return Ok(stay(own, None));
        }
        let (link, detour) = self.nearest(&self.rank(gpu, handle.state.filesystem), None).await?;
        if Arc::ptr_eq(&link, own) {
            return Ok(stay(own, detour));
        }
        match handle.twin(&link.current()).await {
            Ok(twin) => Ok(Choice { link, file: FileRef(Name::Handle(twin)), detour }),
            Err(why) => Ok(stay(own, Some(self.detour(own, &why.to_string())?))),
        }
    }

    /// The folder, and a daemon that serves it, if there is one.
    async fn owner_of<'a>(&self, folder: Option<&'a str>) -> Option<(&'a str, Arc<Link>)> {
        let folder = folder?;
        if let Some(link) = self.links().find(|link| link.serves(folder)) {
            return Some((folder, link.clone()));
        }
        for seat in 1..self.seats.len() {
            if let Some(link) = self.connect(seat).await.ok().filter(|link| link.serves(folder)) {
                return Some((folder, link));
            }
        }
        None
    }

    fn rank(&self, gpu: Option<Gpu>, filesystem: u64) -> Arc<[usize]> {
        let rank = || {
            let host = Topology::of_host();
            let nodes = gpu.map_or_else(|| host.drive_nodes(filesystem), |gpu| Vec::from_iter(gpu_node(gpu)));
            let mut seats = Vec::from_iter(0..self.seats.len());
            seats.sort_by_cached_key(|&seat| {
                let seat = node_of(&self.seats[seat].socket)?;
                nodes.iter().map(|&node| host.distance(node, seat)).min()
            });
            seats.into()
        };
        let near = gpu.map_or(Near::Filesystem(filesystem), |gpu| Near::Gpu(gpu.uuid()));
        self.rankings.lock().entry(near).or_insert_with(rank).clone()
    }

    /// The first of the ranking that answers and has the folder. A strict client waits for a nearest
    /// daemon that it has lost, and so does any when none answers.
    async fn nearest(
        &self,
        ranking: &[usize],
        folder: Option<&str>,
    ) -> Result<(Arc<Link>, Option<proto::Fallback>)> {
        let serves = |link: &Link| folder.is_none_or(|folder| link.serves(folder));
        let known = |&seat: &usize| self.seats[seat].link.get().filter(|link| serves(link));
        if let Some(link) = known(&ranking[0]).filter(|link| link.current().strict) {
            return Ok((link.clone(), None));
        }
        let mut why: Option<String> = None;
        for &seat in ranking {
            match self.connect(seat).await {
                Ok(link) if serves(&link) => {
                    let detour = why.map(|why| self.detour(&link, &why)).transpose()?;
                    return Ok((link, detour));
                }
                Ok(link) => {
                    why.get_or_insert(format!("{} does not serve the folder", printable(&link.socket)))
                }
                Err(error) => why.get_or_insert(error.to_string()),
            };
        }
        Ok((ranking.iter().find_map(known).unwrap_or(&self.first).clone(), None))
    }

    fn detour(&self, link: &Link, why: &str) -> Result<proto::Fallback> {
        let kind = "remote_daemon";
        let message =
            format!("using the daemon at {} and not the nearest, since {why}", printable(&link.socket));
        fall_back(link.current().strict, kind, &message)?;
        Ok(proto::Fallback { kind: kind.into(), message })
    }

    /// Once a daemon has failed to answer, it is tried again only in the background.
    async fn connect(&self, index: usize) -> Result<Arc<Link>> {
        let seat = self.seats[index].clone();
        if let Some(link) = seat.link.get().filter(|link| !link.current().connection.is_lost()) {
            *seat.failed.lock() = None;
            return Ok(link.clone());
        }
        let Some((when, error)) = seat.failed.lock().clone() else {
            return seat.connect(index, self.first.clone()).await;
        };
        if when.elapsed() >= PAUSE && seat.connecting.try_lock().is_ok() {
            *seat.failed.lock() = Some((Instant::now(), error.clone()));
            tokio::spawn(seat.connect(index, self.first.clone()));
        }
        Err(error)
    }
}

impl Seat {
    async fn connect(self: Arc<Self>, index: usize, first: Arc<Link>) -> Result<Arc<Link>> {
        let (asked, _alone) = (Instant::now(), self.connecting.lock().await);
        if let Some((_, error)) = self.failed.lock().clone().filter(|(when, _)| *when > asked) {
            return Err(error);
        }
        let result = match self.link.get() {
            Some(link) => link.revive().await.map(|()| link.clone()),
            None => (first.sibling(index, self.socket.clone()).await)
                .map(|link| self.link.get_or_init(|| link.into()).clone()),
        };
        *self.failed.lock() = result.as_ref().err().map(|error| (Instant::now(), error.clone()));
        result
    }
}
