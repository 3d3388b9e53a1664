//! The client, and the thread that carries its connection.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    thread,
};

use futures::{StreamExt, stream::SelectAll};
use gpuferry_gpu::Context;
use gpuferry_os::fork::Generation;
use parking_lot::RwLock;
use tokio::{runtime, sync::oneshot, task::JoinHandle};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::Streaming;

use crate::{
    Buffer, Completion, Control, Device, Error, FileRef, Handle, Open, Options, Pending, Result, Transfer,
    connection, gpu,
    link::Core,
    pending::{Runner, Status},
    placement::{Daemons, Placement},
    proto, registration,
    ring::{Found, Rings},
    submit,
};

/// Threads for opening files, copying staged memory and waiting for GPUs.
const BLOCKING_THREADS: usize = 32;

/// A connection to a daemon. Clones share it, and threads may.
///
/// On a host with a daemon for each NUMA node, each transfer goes to the nearest: see [`place`](Self::place).
/// What describes "the daemon" then means the first that the client found.
///
/// Dropping the last clone, [`Pending`] and [`Handle`] blocks until every transfer has ended and a
/// private daemon has stopped. In a forked child it fails every call: connect again there.
#[derive(Clone)]
pub struct Client(Arc<Owner>);

struct Owner {
    daemons: Arc<Daemons>,
    runtime: runtime::Handle,
    tasks: TaskTracker,
    closing: CancellationToken,
    closed: CancellationToken,
    /// Held while work is handed to the thread, so that none arrives once it has begun to close.
    is_open: RwLock<bool>,
    thread: Option<thread::JoinHandle<()>>,
    generation: Generation,
}

impl Client {
    /// Connects as the environment says: see [`Options`].
    pub async fn connect() -> Result<Self> {
        Self::connect_with(Options::default()).await
    }

    /// Connects with these options.
    pub async fn connect_with(options: Options) -> Result<Self> {
        let failed = |error| Error::os("cannot start the client's thread", error);
        let (tasks, closing) = (TaskTracker::new(), CancellationToken::new());
        let (report, connected) = oneshot::channel();
        let life = live(options, tasks.clone(), closing.clone(), report);
        let mut builder = runtime::Builder::new_current_thread();
        let runtime = builder
            .enable_all()
            .max_blocking_threads(BLOCKING_THREADS)
            .thread_name("gpuferry-copy")
            .build()
            .map_err(failed)?;
        let (handle, closed) = (runtime.handle().clone(), CancellationToken::new());
        let until_closed = closed.clone().drop_guard();
        let thread = thread::Builder::new()
            .name("gpuferry-client".into())
            .spawn(move || {
                runtime.block_on(life);
                drop((runtime, until_closed));
            })
            .map_err(failed)?;
        // If this future is dropped, the thread must not wait for a client that will never exist.
        let abandoned = closing.drop_guard();
        let daemons = connected.await.map_err(|_| Error::new(libc::EIO, "the client's thread ended"))??;
        Ok(Self(Arc::new(Owner {
            daemons,
            runtime: handle,
            tasks,
            closing: abandoned.disarm(),
            closed,
            is_open: true.into(),
            thread: Some(thread),
            generation: Generation::current(),
        })))
    }

    /// The version, folders and limits of the daemon last connected to.
    pub fn daemon(&self) -> Arc<proto::Daemon> {
        self.0.daemons.first.current().connection.daemon()
    }

    /// The daemon's socket.
    pub fn socket(&self) -> &Path {
        &self.0.daemons.first.socket
    }

    /// Whether this client started a daemon of its own.
    pub fn is_private(&self) -> bool {
        self.0.daemons.first.is_private
    }

    /// Starts a transfer, without blocking. Transfers submitted close together reach the daemon as
    /// one batch; those beyond the daemon's credits wait here.
    pub fn submit(&self, mut transfer: Transfer) -> Pending {
        let (status, Owner { daemons, tasks, closing, .. }) = (Arc::new(Status::default()), &*self.0);
        let found = if self.is_closed() {
            Found::Nothing
        } else {
            Rings::find(&transfer, Arc::as_ptr(daemons) as usize)
        };
        match found {
            Found::Ring(ring) => match ring.submit(transfer, &status) {
                Ok((place, result)) => {
                    return Pending {
                        runner: Runner::Ring(place, result),
                        control: Control(status, Some(ring)),
                        _client: self.clone(),
                    };
                }
                Err(back) => transfer = back,
            },
            Found::Opening(keeper) => {
                drop(self.start(|| keeper.run(daemons.clone(), tasks.clone(), closing.clone())))
            }
            Found::Nothing => {}
        }
        let task = self.start(|| submit::begin(daemons.clone(), transfer, status.clone()));
        if task.is_none() {
            status.end(&Err(Error::closed()));
        }
        Pending {
            runner: task.map_or(Runner::Nobody, Runner::Task),
            control: Control(status, None),
            _client: self.clone(),
        }
    }

    /// Waits for every transfer, ends the connection and stops a private daemon, whatever clones
    /// there are. Later calls fail.
    pub async fn disconnect(&self) {
        if !self.0.generation.is_inherited() {
            *self.0.is_open.write() = false;
            self.0.closing.cancel();
            self.0.closed.cancelled().await;
        }
    }

    /// Whether it takes no more work.
    pub fn is_closed(&self) -> bool {
        self.0.generation.is_inherited() || !*self.0.is_open.read()
    }

    /// Submits a transfer and waits for it.
    pub async fn run(&self, transfer: Transfer) -> Result<Completion> {
        self.submit(transfer).await
    }

    /// Opens a file for many transfers, which saves opening it for each.
    pub async fn open(&self, open: Open) -> Result<Handle> {
        let daemons = self.0.daemons.clone();
        let work = async move {
            let gpu = if daemons.has_choice() { open.device.gpu()? } else { None };
            let send = |core, _| open.clone().send(core);
            daemons.attempt((&open.file, gpu), &CancellationToken::new(), |_| Ok(()), send).await
        };
        Ok(Handle { open: self.spawn(work).await??.0, client: self.clone() })
    }

    /// The daemon that a transfer between this file and memory would go to now, and where each of them is.
    pub async fn place(&self, file: &FileRef, device: Device) -> Result<Placement> {
        let (daemons, file) = (self.0.daemons.clone(), file.clone());
        self.spawn(async move { daemons.place(&file, device.gpu()?).await }).await?
    }

    /// Registers a buffer now, so that its first transfer need not. Returns whether the daemon can
    /// reach it; if not, the client will stage its bytes.
    pub async fn register(&self, buffer: &Buffer) -> Result<bool> {
        buffer.set_long_lived(true);
        if buffer.storage().gpu_place().is_some_and(|place| place.allocation.may_expose_neighbours()) {
            return Ok(false);
        }
        let (daemons, buffer) = (self.0.daemons.clone(), buffer.clone());
        let work = async move {
            let (link, buffer) =
                (daemons.for_memory(buffer.storage().gpu().map(Context::gpu)).await?, &buffer);
            link.persist(|core| async move { registration::reach(&core.connection, buffer).await }).await
        };
        let reach = self.spawn(work).await??;
        Ok(matches!(reach, registration::Reach::Registered(_)))
    }

    /// Waits until the daemon has let go of a buffer, and no transfer uses it.
    /// The buffer can be used again. Dropping a buffer does the same without waiting.
    pub async fn release(&self, buffer: &Buffer) -> Result<()> {
        let (daemons, buffer) = (self.0.daemons.clone(), buffer.clone());
        let release = async move {
            // Any earlier connection had ended before the current one was made.
            let is_ours =
                |known| daemons.links().any(|link| Arc::as_ptr(&link.current().connection) == known);
            buffer.registrations().release(is_ours).await
        };
        self.spawn(release).await
    }

    /// Whether a large read of this file into this GPU might go by `gds`. That is false once the daemon
    /// has found that it cannot, or has failed to import this client's memory.
    pub async fn gds_is_possible(&self, file: &FileRef, device: Device) -> Result<bool> {
        let (daemons, file) = (self.0.daemons.clone(), file.clone());
        let ask = async move {
            let Some(device) = device.gpu()? else { return Ok(false) };
            let core = daemons.for_memory(Some(device)).await?.current();
            let filesystem = file.filesystem(&daemons.description_for(&file)).await?;
            Ok(gpu::gds_is_possible(&core, device.uuid(), filesystem).await)
        };
        self.spawn(ask).await?
    }

    /// The default device of the folder that holds a file, if there is one. This looks at the filesystem.
    pub fn default_device(&self, file: &FileRef) -> Result<Option<Device>> {
        file.default_device(&self.0.daemons.description_for(file))
    }

    /// The path at which this process sees a file, also one named `FOLDER:path`. This looks at the filesystem.
    pub fn local_path(&self, file: &FileRef) -> Result<PathBuf> {
        file.local_path(&self.0.daemons.description_for(file))
    }

    /// The last component of a file's path, also of one named `FOLDER:path`.
    pub fn file_name(&self, file: &FileRef) -> Option<std::ffi::OsString> {
        file.file_name(&self.0.daemons.description_for(file))
    }

    /// The daemon's GPUs, and which routes it can run.
    pub async fn describe(&self) -> Result<proto::DescribeResponse> {
        self.persist(|core| async move {
            Ok(core.connection.calls()?.describe(proto::DescribeRequest {}).await?.into_inner())
        })
        .await
    }

    /// The daemon's counters.
    pub async fn stats(&self) -> Result<proto::StatsResponse> {
        self.persist(|core| async move {
            Ok(core.connection.calls()?.stats(proto::StatsRequest {}).await?.into_inner())
        })
        .await
    }

    /// Has the daemon store and use tuned settings for the drive behind a filesystem, which goes by
    /// its `st_dev`. The daemon must have a folder or have opened a file there.
    pub async fn save_profile(
        &self,
        filesystem: u64,
        profile: proto::Profile,
    ) -> Result<proto::SaveProfileResponse> {
        self.save(proto::SaveProfileRequest { filesystem, profile: Some(profile), copy_costs: None }).await
    }

    /// The same for the costs by which [`Copier::Auto`](crate::Copier::Auto) chooses.
    pub async fn save_copy_costs(
        &self,
        filesystem: u64,
        costs: proto::CopyCosts,
    ) -> Result<proto::SaveProfileResponse> {
        self.save(proto::SaveProfileRequest { filesystem, profile: None, copy_costs: Some(costs) }).await
    }

    async fn save(&self, request: proto::SaveProfileRequest) -> Result<proto::SaveProfileResponse> {
        let save = move |core: Arc<Core>| async move {
            let mut saved = core.connection.calls()?.save_profile(request).await?.into_inner();
            saved.error.take().map_or(Ok(saved), |error| Err(error.into()))
        };
        let mut saved = self.persist(save).await;
        for seat in Vec::from_iter(self.0.daemons.links().skip(1).map(|link| link.current().seat)) {
            saved = saved.or(self.persist_at(seat, save).await);
        }
        saved
    }

    /// Every completion of this user from now on; for root and operators, everyone's. It ends with the daemons.
    pub async fn watch(&self) -> Result<Watch> {
        self.watch_some(proto::WatchRequest::default()).await
    }

    /// The oldest unfinished work of this user; for root and operators, of everyone.
    pub async fn in_flight(&self) -> Result<proto::InFlightResponse> {
        self.persist(|core| async move {
            Ok(core.connection.calls()?.in_flight(proto::InFlightRequest::default()).await?.into_inner())
        })
        .await
    }

    /// [`watch`](Self::watch), for the completions that pass a request's filters.
    pub async fn watch_some(&self, request: proto::WatchRequest) -> Result<Watch> {
        // On a connection of its own, so that leaving it unread cannot stall transfers.
        let sockets = Vec::from_iter(self.0.daemons.sockets().cloned());
        let watch = async move {
            let (mut events, mut failure) = (SelectAll::new(), None);
            for socket in sockets {
                let watch =
                    async { Result::<_>::Ok(connection::dial(&socket).await?.watch(request.clone()).await?) };
                match watch.await {
                    Ok(stream) => events.push(stream.into_inner()),
                    Err(error) => failure = failure.or(Some(error)),
                }
            }
            failure.filter(|_| events.is_empty()).map_or(Ok(events), Err)
        };
        Ok(Watch { events: self.spawn(watch).await??, _client: self.clone() })
    }

    async fn persist<T: Send + 'static, F: Future<Output = Result<T>> + Send>(
        &self,
        work: impl Fn(Arc<Core>) -> F + Send + Sync + 'static,
    ) -> Result<T> {
        self.persist_at(0, work).await
    }

    /// Runs work for one daemon on the client's thread, and again if that is lost under it.
    pub(crate) async fn persist_at<T: Send + 'static, F: Future<Output = Result<T>> + Send>(
        &self,
        seat: usize,
        work: impl Fn(Arc<Core>) -> F + Send + Sync + 'static,
    ) -> Result<T> {
        let link = self.0.daemons.link_at(seat).clone();
        self.spawn(async move { link.persist(work).await }).await?
    }

    async fn spawn<T: Send + 'static>(&self, task: impl Future<Output = T> + Send + 'static) -> Result<T> {
        Ok(self.start(|| task).ok_or_else(Error::closed)?.await?)
    }

    fn start<F: Future<Output: Send> + Send + 'static>(
        &self,
        task: impl FnOnce() -> F,
    ) -> Option<JoinHandle<F::Output>> {
        let is_open = (!self.0.generation.is_inherited()).then(|| self.0.is_open.read())?;
        is_open.then(|| self.0.tasks.spawn_on(task(), &self.0.runtime))
    }
}

/// The client's thread, from connecting to closing.
async fn live(
    options: Options,
    tasks: TaskTracker,
    closing: CancellationToken,
    report: oneshot::Sender<Result<Arc<Daemons>>>,
) {
    let daemons = match Daemons::open(options).await {
        Ok(daemons) => Arc::new(daemons),
        Err(error) => return drop(report.send(Err(error))),
    };
    let _ = report.send(Ok(daemons.clone()));
    closing.cancelled().await;
    tasks.close();
    tasks.wait().await;
    futures::future::join_all(daemons.links().map(|link| link.close())).await;
}

impl Drop for Owner {
    fn drop(&mut self) {
        // The thread and the private daemon are the parent's.
        if self.generation.is_inherited() {
            return std::mem::forget((self.thread.take(), self.daemons.clone(), self.runtime.clone()));
        }
        self.closing.cancel();
        // A buffer's owner may hold a client, and be dropped on one of that client's own threads.
        let is_own_thread =
            runtime::Handle::try_current().is_ok_and(|current| current.id() == self.runtime.id());
        self.thread.take().filter(|_| !is_own_thread).map(thread::JoinHandle::join);
    }
}

/// A stream of completions.
pub struct Watch {
    events: SelectAll<Streaming<proto::WatchResponse>>,
    _client: Client,
}

impl Watch {
    /// The next completion, or `None` when the daemon has stopped.
    pub async fn next(&mut self) -> Result<Option<proto::WatchResponse>> {
        Ok(self.events.next().await.transpose()?)
    }
}
