//! The `async` client. Its methods hand their work to the client's thread.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream::SelectAll};
use gpuferry_gpu::Context;
use tonic::{Streaming, transport::Channel};

use super::{Control, Handle, Open, Pending, pending::Runner, thread::ClientThread};
use crate::daemons::{Daemons, Destination, Options, Target, retry};
use crate::model::{Buffer, Completion, Device, Error, FileRef, Name, Result, Status, Transfer};
use crate::proto::{self, ferry_client::FerryClient, steer_job_request::Action as JobAction};
use crate::request::{
    Placement,
    buffers::{self, Access},
    copier, file, handle, placement, resume,
};
use crate::run::{
    self,
    ring::{self, Lookup},
};
use crate::wire;

/// A connection to a daemon. Clones share it, and any thread may use it.
///
/// On a host with a daemon for each NUMA node, each transfer goes to the nearest: see [`place`](Self::place).
/// Methods that describe "the daemon" then mean the first one that the client found.
///
/// Dropping the last clone, [`Pending`] and [`Handle`] blocks until every transfer has ended and a private
/// daemon has stopped. In a forked child every call fails, so connect again there.
#[derive(Clone)]
pub struct Client(Arc<ClientThread>);

impl Client {
    /// Connects as the environment says: see [`Options`].
    pub async fn connect() -> Result<Self> {
        Self::connect_with(Options::default()).await
    }

    /// Connects with these options.
    pub async fn connect_with(options: Options) -> Result<Self> {
        ClientThread::start(options).await.map(Self)
    }

    /// The version, folders and limits of the daemon last connected to.
    pub fn daemon(&self) -> Arc<proto::Daemon> {
        self.daemons().first.current().daemon()
    }

    /// The daemon's socket.
    pub fn socket(&self) -> &Path {
        &self.daemons().first.socket
    }

    /// Whether this client started a daemon of its own.
    pub fn is_private(&self) -> bool {
        self.daemons().first.client.private.is_some()
    }

    /// Starts a transfer, without blocking. Transfers submitted close together reach the daemon as
    /// one batch; those beyond the daemon's credits wait here.
    pub fn submit(&self, mut transfer: Transfer) -> Pending {
        let (status, thread) = (Arc::new(Status::default()), self.0.clone());
        let client = self.daemons().first.client.id;
        // Only small reads on a handle can find a ring. Every other transfer becomes a task.
        match if self.is_closed() { Lookup::None } else { ring::find(&transfer, client) } {
            Lookup::Found(ring) => match ring.submit(transfer, &status) {
                Ok((read, result)) => {
                    let control = Control { status, ring: Some(ring) };
                    return Pending { runner: Runner::Ring(read, result), control, thread };
                }
                Err(refused) => transfer = refused,
            },
            Lookup::Opening(task) => drop(thread.spawn(|shared| task.run(shared))),
            Lookup::None => {}
        }
        let task = thread.spawn(|shared| run::transfer::start(shared, transfer, status.clone()));
        if task.is_none() {
            status.end(&Err(Error::closed()));
        }
        let runner = task.map_or(Runner::NotStarted, Runner::Task);
        Pending { runner, control: Control { status, ring: None }, thread }
    }

    /// Waits for every transfer, ends the connection and stops a private daemon, even if other clones exist.
    /// Later calls fail.
    pub async fn disconnect(&self) {
        self.0.close().await;
    }

    /// Whether the client has been disconnected, or was inherited across a fork.
    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// Submits a transfer and waits for it.
    pub async fn run(&self, transfer: Transfer) -> Result<Completion> {
        self.submit(transfer).await
    }

    /// Opens a file for many transfers, which saves opening it for each.
    pub async fn open(&self, open: Open) -> Result<Handle> {
        let task = self.0.run(|shared| async move {
            let (daemons, open) = (&shared.daemons, &open);
            let gpu = if daemons.count() > 1 { open.device.gpu()? } else { None };
            let is_a_handle = || Error::invalid("a handle is open already; use it as it is");
            let file = &open.file.name().ok_or_else(is_a_handle)?.clone().into();
            let read_handles = &shared.read_handles;
            let call = |target| async move {
                let mut waits = 0;
                let opened = loop {
                    match handle::open(&target, file, open.purpose(), open.expected_size).await {
                        Err(error) if read_handles.make_room(&target, &error, &mut waits).await => {}
                        result => break result?,
                    }
                };
                read_handles.add(&opened);
                resume::prepare(&target, &opened).await.map(|()| opened)
            };
            retry(daemons, placement::destination(daemons, &open.file, gpu).await?, call).await
        });
        Ok(Handle { file: task.await?, thread: self.0.clone() })
    }

    /// The daemon that a transfer between this file and device would go to now, and the NUMA node of each.
    pub async fn place(&self, file: &FileRef, device: Device) -> Result<Placement> {
        let file = file.clone();
        self.0
            .run(|shared| async move { placement::describe(&shared.daemons, &file, device.gpu()?).await })
            .await
    }

    /// Registers a buffer now, so that its first transfer need not. Returns whether the daemon can
    /// reach it; if not, the client will stage its bytes.
    pub async fn register(&self, buffer: &Buffer) -> Result<bool> {
        buffer.set_long_lived(true);
        if buffer.storage().gpu_memory().is_some_and(|memory| memory.allocation.may_expose_neighbours()) {
            return Ok(false);
        }
        let buffer = buffer.clone();
        let task = self.0.run(|shared| async move {
            let (daemons, buffer) = (&shared.daemons, &buffer);
            let index = daemons.for_memory(buffer.storage().gpu().map(Context::gpu)).await?.link.index;
            let call = |target: Target| async move { buffers::register(&target.connection, buffer).await };
            retry(daemons, Destination::Daemon(index), call).await
        });
        Ok(matches!(task.await?, Access::Registered(_)))
    }

    /// Waits until no transfer uses a buffer and the daemon has unregistered it. The buffer can be used
    /// again. Dropping a buffer does the same without waiting.
    pub async fn release(&self, buffer: &Buffer) -> Result<()> {
        let buffer = buffer.clone();
        let task = self.0.run(|shared| async move {
            // A lost daemon cannot answer. Its registration keeps the memory allocated until that daemon has gone.
            let is_ours =
                |known| shared.daemons.links().any(|link| Arc::as_ptr(&link.current()).cast() == known);
            buffer.registrations().release(is_ours).await;
            Ok(())
        });
        task.await
    }

    /// Whether a large read of this file into this GPU might go by `gds`. That is false once the daemon
    /// has found that it cannot, or has failed to import this client's memory.
    pub async fn gds_is_possible(&self, file: &FileRef, device: Device) -> Result<bool> {
        let file = file.clone();
        let task = self.0.run(|shared| async move {
            let Some(gpu) = device.gpu()? else { return Ok(false) };
            let target = shared.daemons.for_memory(Some(gpu)).await?;
            let filesystem = file::filesystem(&file, &shared.daemons.description_for(file.folder())).await?;
            Ok(copier::gds_is_possible(&target, gpu.uuid(), filesystem).await)
        });
        task.await
    }

    /// The default device of the folder that holds a file, if there is one. This looks at the filesystem.
    pub fn default_device(&self, file: &FileRef) -> Result<Option<Device>> {
        file.name().map_or(Ok(None), |name| file::default_device(name, &self.daemon_for(name)))
    }

    /// Whether a file is named `FOLDER:path`, with a folder that a daemon serves.
    pub fn is_in_named_folder(&self, file: &FileRef) -> bool {
        file.folder().is_some_and(|folder| self.daemons().links().any(|link| link.serves(folder)))
    }

    /// Whether a file is named `FOLDER:path`, with a folder that its daemon serves as read-only.
    pub fn is_in_read_only_folder(&self, file: &FileRef) -> bool {
        let is_it = |folder: &proto::Folder| folder.read_only && Some(&*folder.name) == file.folder();
        file.name().is_some_and(|name| self.daemon_for(name).folders.iter().any(is_it))
    }

    /// The path at which this process sees a file, also one named `FOLDER:path`. This looks at the filesystem.
    pub fn local_path(&self, file: &FileRef) -> Result<PathBuf> {
        let name = file.name().ok_or_else(Error::no_path)?;
        file::local_path(name, &self.daemon_for(name))
    }

    /// The last component of a file's path, also of one named `FOLDER:path`.
    pub fn file_name(&self, file: &FileRef) -> Option<OsString> {
        file.name().and_then(|name| file::file_name(name, &self.daemon_for(name)))
    }

    /// The daemon's GPUs, and which routes it can run.
    pub async fn describe(&self) -> Result<proto::DescribeResponse> {
        self.query(|mut calls| async move { calls.describe(proto::DescribeRequest {}).await }).await
    }

    /// The daemon's counters.
    pub async fn stats(&self) -> Result<proto::StatsResponse> {
        self.query(|mut calls| async move { calls.stats(proto::StatsRequest {}).await }).await
    }

    /// Has the daemon store and use tuned settings for the drive behind a filesystem, which is identified by
    /// its `st_dev`. The daemon must have a folder on that filesystem, or have opened a file there.
    pub async fn save_profile(
        &self,
        filesystem: u64,
        profile: proto::Profile,
    ) -> Result<proto::SaveProfileResponse> {
        self.save(proto::SaveProfileRequest { filesystem, profile: Some(profile), copy_costs: None }).await
    }

    /// Like [`save_profile`](Self::save_profile), for the costs by which
    /// [`Copier::Auto`](crate::Copier::Auto) chooses.
    pub async fn save_copy_costs(
        &self,
        filesystem: u64,
        costs: proto::CopyCosts,
    ) -> Result<proto::SaveProfileResponse> {
        self.save(proto::SaveProfileRequest { filesystem, profile: None, copy_costs: Some(costs) }).await
    }

    async fn save(&self, request: proto::SaveProfileRequest) -> Result<proto::SaveProfileResponse> {
        let task = self.0.run(move |shared| async move {
            let save = |target: Target| async move {
                let mut saved = target.connection.calls()?.save_profile(request).await?.into_inner();
                saved.error.take().map_or(Ok(saved), |error| Err(error.into()))
            };
            let mut saved = retry(&shared.daemons, Destination::Daemon(0), save).await;
            for index in Vec::from_iter(shared.daemons.links().skip(1).map(|link| link.index)) {
                saved = saved.or(retry(&shared.daemons, Destination::Daemon(index), save).await);
            }
            saved
        });
        task.await
    }

    /// The files in the read-through cache. With `verify`, every block is read, and removed if it is bad. For root,
    /// operators and the daemon's own user.
    pub async fn list_cache(&self, verify: bool) -> Result<proto::ListCacheResponse> {
        let list = move |target: Target| async move {
            let (request, mut all) =
                (proto::ListCacheRequest { verify }, proto::ListCacheResponse::default());
            let mut batches = target.connection.calls()?.list_cache(request).await?.into_inner();
            while let Some(batch) = batches.message().await? {
                all.files.extend(batch.files);
                all.bad_blocks += batch.bad_blocks;
            }
            Ok(all)
        };
        self.0
            .run(move |shared| async move { retry(&shared.daemons, Destination::Daemon(0), list).await })
            .await
    }

    /// Removes the files at or beneath these paths from the read-through cache. The paths are the daemon's, as
    /// [`list_cache`](Self::list_cache) gives them.
    pub async fn drop_from_cache(&self, paths: &[PathBuf]) -> Result<proto::DropCacheResponse> {
        let paths = paths.iter().map(|path| path.as_os_str().as_encoded_bytes().into()).collect();
        let task = self.0.run(|shared| async move {
            let request = &proto::DropCacheRequest { paths };
            let drop = |target: Target| async move {
                Ok(target.connection.calls()?.drop_cache(request.clone()).await?.into_inner())
            };
            retry(&shared.daemons, Destination::Daemon(0), drop).await
        });
        task.await
    }

    /// The jobs of this user in the daemon; for root and operators, everyone's. Their rates are measured over
    /// `measure`, unless that is zero.
    pub async fn jobs(&self, measure: Duration) -> Result<Vec<proto::Job>> {
        let request =
            proto::ListJobsRequest { measure_ms: measure.as_millis().try_into().unwrap_or(u32::MAX) };
        Ok(self.query(move |mut calls| async move { calls.list_jobs(request).await }).await?.jobs)
    }

    /// Limits, demotes or cancels a job that [`jobs`](Self::jobs) lists, and returns what is set on it then.
    pub async fn steer_job(&self, id: &str, action: JobAction) -> Result<proto::JobControls> {
        let request = proto::SteerJobRequest { id: id.into(), action: Some(action) };
        let steer = move |mut calls: FerryClient<Channel>| {
            let request = request.clone();
            async move { calls.steer_job(request).await }
        };
        let proto::SteerJobResponse { error, controls } = self.query(steer).await?;
        error.map_or(Ok(controls.unwrap_or_default()), |error| Err(error.into()))
    }

    /// Every completion of this user from now on; for root and operators, everyone's. It ends with the daemons.
    pub async fn watch(&self) -> Result<Watch> {
        self.watch_some(proto::WatchRequest::default()).await
    }

    /// The oldest unfinished work of this user; for root and operators, of everyone.
    pub async fn in_flight(&self) -> Result<proto::InFlightResponse> {
        self.query(|mut calls| async move { calls.in_flight(proto::InFlightRequest::default()).await }).await
    }

    /// [`watch`](Self::watch), for the completions that pass a request's filters.
    pub async fn watch_some(&self, request: proto::WatchRequest) -> Result<Watch> {
        // Each stream gets its own connection, so that leaving it unread cannot stall transfers.
        let task = self.0.run(|shared| async move {
            let (mut events, mut failure) = (SelectAll::new(), None);
            for socket in shared.daemons.sockets() {
                let watch =
                    async { Result::<_>::Ok(wire::dial(socket).await?.watch(request.clone()).await?) };
                match watch.await {
                    Ok(stream) => events.push(stream.into_inner()),
                    Err(error) => failure = failure.or(Some(error)),
                }
            }
            failure.filter(|_| events.is_empty()).map_or(Ok(events), Err)
        });
        Ok(Watch { events: task.await?, _thread: self.0.clone() })
    }

    /// Makes a gRPC call to the first daemon.
    async fn query<T, F, C>(&self, call: C) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = tonic::Result<tonic::Response<T>>> + Send + 'static,
        C: Fn(FerryClient<Channel>) -> F + Send + Sync + 'static,
    {
        let task = self.0.run(|shared| async move {
            let call = &call;
            let call = move |to: Target| async move { Ok(call(to.connection.calls()?).await?.into_inner()) };
            retry(&shared.daemons, Destination::Daemon(0), call).await
        });
        task.await
    }

    fn daemons(&self) -> &Daemons {
        &self.0.shared.daemons
    }

    fn daemon_for(&self, name: &Name) -> Arc<proto::Daemon> {
        self.daemons().description_for(name.folder())
    }
}

/// A stream of completions.
pub struct Watch {
    events: SelectAll<Streaming<proto::WatchResponse>>,
    _thread: Arc<ClientThread>,
}

impl Watch {
    /// The next completion, or `None` when the daemon has stopped.
    pub async fn next(&mut self) -> Result<Option<proto::WatchResponse>> {
        Ok(self.events.next().await.transpose()?)
    }
}
