//! The thread that runs a client's connections and tasks.

use std::{sync::Arc, thread};

use gpuferry_os::fork::Generation;
use parking_lot::RwLock;
use tokio::{runtime, sync::oneshot, task::JoinHandle};
use tokio_util::sync::CancellationToken;

use crate::daemons::{self, Options};
use crate::model::{Error, Result, error};
use crate::run::Shared;

/// The size of the pool that opens files, copies staged memory and waits for GPUs.
const BLOCKING_THREADS: usize = 32;

/// Dropping this waits for every task, closes the connections, and joins the thread.
pub(super) struct ClientThread {
    pub shared: Arc<Shared>,
    runtime: runtime::Handle,
    /// Read-locked while a task is spawned, so that none arrives after the thread has begun to close.
    accepts_tasks: RwLock<bool>,
    exited: CancellationToken,
    thread: Option<thread::JoinHandle<()>>,
    pub generation: Generation,
}

impl ClientThread {
    pub async fn start(options: Options) -> Result<Arc<Self>> {
        let failed = |error| Error::os("cannot start the client's thread", error);
        let runtime = runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(BLOCKING_THREADS)
            .thread_name("gpuferry-copy")
            .build()
            .map_err(failed)?;
        let (closing, exited) = (CancellationToken::new(), CancellationToken::new());
        let (report, connected) = oneshot::channel();
        let (handle, on_exit) = (runtime.handle().clone(), exited.clone().drop_guard());
        let main = main(options, closing.clone(), report);
        let thread = thread::Builder::new()
            .name("gpuferry-client".into())
            .spawn(move || {
                runtime.block_on(main);
                drop((runtime, on_exit));
            })
            .map_err(failed)?;
        // If this future is dropped, the thread must close instead of waiting for a client that never exists.
        let close_if_dropped = closing.drop_guard();
        let shared = connected.await.map_err(|_| error!(EIO, "the client's thread ended"))??;
        close_if_dropped.disarm();
        let (thread, generation) = (Some(thread), Generation::current());
        Ok(Arc::new(Self { shared, runtime: handle, accepts_tasks: true.into(), exited, thread, generation }))
    }

    pub fn is_closed(&self) -> bool {
        self.generation.is_inherited() || !*self.accepts_tasks.read()
    }

    pub async fn close(&self) {
        if !self.generation.is_inherited() {
            *self.accepts_tasks.write() = false;
            self.shared.closing.cancel();
            self.exited.cancelled().await;
        }
    }

    /// Creates a task and spawns it, unless the client is closed.
    pub fn spawn<F: Future<Output: Send> + Send + 'static>(
        &self,
        task: impl FnOnce(Arc<Shared>) -> F,
    ) -> Option<JoinHandle<F::Output>> {
        let accepts_tasks = (!self.generation.is_inherited()).then(|| self.accepts_tasks.read())?;
        accepts_tasks.then(|| self.shared.tasks.spawn_on(task(self.shared.clone()), &self.runtime))
    }

    /// Spawns a task and waits for it. The task runs to its end even if this future is dropped.
    pub async fn run<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        task: impl FnOnce(Arc<Shared>) -> F,
    ) -> Result<T> {
        self.spawn(task).ok_or_else(Error::closed)?.await?
    }
}

async fn main(options: Options, closing: CancellationToken, report: oneshot::Sender<Result<Arc<Shared>>>) {
    let shared = match daemons::discover(options).await {
        Ok(daemons) => Arc::new(Shared::new(daemons, closing)),
        Err(error) => return drop(report.send(Err(error))),
    };
    let _ = report.send(Ok(shared.clone()));
    shared.closing.cancelled().await;
    shared.tasks.close();
    shared.tasks.wait().await;
    shared.daemons.close().await;
}

impl Drop for ClientThread {
    fn drop(&mut self) {
        // In a forked child, the thread and the private daemon belong to the parent.
        if self.generation.is_inherited() {
            return std::mem::forget((self.thread.take(), self.shared.clone(), self.runtime.clone()));
        }
        self.shared.closing.cancel();
        // A buffer's owner may hold a client and be dropped on that client's own threads, which cannot join it.
        let is_own_thread =
            runtime::Handle::try_current().is_ok_and(|current| current.id() == self.runtime.id());
        self.thread.take().filter(|_| !is_own_thread).map(thread::JoinHandle::join);
    }
}
