//! A client's link to its daemon, which outlasts any one connection.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::{
    Copier, Error, Options, Result,
    connection::Connection,
    discover::{self, Found},
    gpu::Gpus,
    lanes::Lanes,
    private::PrivateDaemon,
    staging,
};

const RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// Work that has outlived this many daemons may be what ends them.
const MOST_ATTEMPTS: usize = 20;

/// What one attempt at some work needs: one connection, and what the client keeps across them.
#[derive(Clone)]
pub(crate) struct Core {
    /// Which of the client's daemons this is.
    pub seat: usize,
    pub connection: Arc<Connection>,
    pub strict: bool,
    pub copy: Copier,
    pub staging: staging::Pools,
    pub gpus: Arc<Gpus>,
    pub lanes: Arc<Lanes>,
}

pub(crate) struct Link {
    pub socket: PathBuf,
    pub is_private: bool,
    options: Options,
    current: Mutex<Arc<Core>>,
    /// Held while reconnecting.
    repair: tokio::sync::Mutex<Repair>,
}

struct Repair {
    private: Option<PrivateDaemon>,
    /// The last try that failed, with when it ended.
    failed: Option<(Instant, Error)>,
}

impl Link {
    pub async fn open(options: Options) -> Result<Self> {
        let Found { connection, socket, private } = discover::find(&options).await?;
        let core = Core {
            seat: 0,
            connection,
            strict: options.strict,
            copy: options.copy,
            staging: staging::Pools::default(),
            gpus: Arc::default(),
            lanes: Arc::default(),
        };
        let (is_private, repair) = (private.is_some(), Repair { private, failed: None }.into());
        Ok(Self { socket, is_private, options, current: Mutex::new(Arc::new(core)), repair })
    }

    /// A link of the same client to another daemon.
    pub async fn sibling(&self, seat: usize, socket: PathBuf) -> Result<Self> {
        let core =
            Core { seat, connection: discover::connect(&socket).await?, ..Core::clone(&self.current()) };
        let (options, repair) = (self.options.clone(), Repair { private: None, failed: None }.into());
        Ok(Self { socket, is_private: false, options, current: Mutex::new(Arc::new(core)), repair })
    }

    pub fn serves(&self, folder: &str) -> bool {
        self.current().connection.daemon().folders.iter().any(|it| it.name == folder)
    }

    pub fn waits_for_daemon(&self) -> bool {
        !self.options.reconnect.is_zero()
    }

    /// Tries once to replace a connection that has been lost, unless somebody is at it already.
    pub async fn revive(&self) -> Result<()> {
        let lost = self.current();
        if !lost.connection.is_lost() {
            return Ok(());
        }
        let Ok(mut repair) = self.repair.try_lock() else { return Err(lost.connection.failure()) };
        // A dead daemon's I/O can be stuck in a drive for good.
        let ended = tokio::time::timeout(Duration::from_secs(1), lost.connection.ended()).await;
        ended.map_err(|_| lost.connection.failure())?;
        self.reconnect(&mut repair, &lost).await
    }

    /// The latest connection, which may have been lost.
    pub fn current(&self) -> Arc<Core> {
        self.current.lock().clone()
    }

    pub async fn close(&self) {
        self.current().connection.close().await;
        let private = self.repair.lock().await.private.take();
        // On another thread, so that this one can still answer the daemon's goodbye.
        let _ = tokio::task::spawn_blocking(move || drop(private)).await;
    }

    /// Runs `work`, and again on the next daemon each time that one is lost under it. When `work`
    /// returns, nothing that it started may still be running. `may_repeat` can forbid another try.
    pub async fn attempt<T, F: Future<Output = Result<T>>>(
        &self,
        cancel: &CancellationToken,
        may_repeat: impl Fn(&Error) -> Result<()>,
        work: impl Fn(Arc<Core>) -> F,
    ) -> Result<T> {
        let mut core = self.current();
        for _ in 1..MOST_ATTEMPTS {
            match work(core.clone()).await {
                Err(error) if error.is_loss && self.waits_for_daemon() => may_repeat(&error)?,
                result => return result,
            }
            core = cancel
                .run_until_cancelled(Box::pin(self.successor(&core)))
                .await
                .ok_or_else(Error::cancelled)??;
        }
        work(core).await
    }

    /// [`attempt`](Self::attempt) for work that can always be repeated and is never cancelled.
    pub async fn persist<T, F: Future<Output = Result<T>>>(
        &self,
        work: impl Fn(Arc<Core>) -> F,
    ) -> Result<T> {
        self.attempt(&CancellationToken::new(), |_| Ok(()), work).await
    }

    /// The connection after one that was lost. The deadline counts from when that one's I/O had
    /// stopped; past it, each call tries once more, so that a daemon that comes back late is found.
    async fn successor(&self, lost: &Arc<Core>) -> Result<Arc<Core>> {
        let deadline = lost.connection.ended().await.checked_add(self.options.reconnect);
        let asked = Instant::now();
        let mut repair = self.repair.lock().await;
        loop {
            let current = self.current();
            if !Arc::ptr_eq(&current, lost) {
                return Ok(current);
            }
            if let Some((_, error)) = repair
                .failed
                .as_ref()
                .filter(|(when, _)| deadline.is_some_and(|deadline| *when > deadline.max(asked)))
            {
                let (cause, patience) = (lost.connection.failure(), self.options.reconnect);
                return Err(Error::new(
                    libc::ECONNRESET,
                    format!("{cause}, and it was not back within {patience:?}: {error}"),
                ));
            }
            if let Err(error) = self.reconnect(&mut repair, lost).await {
                tokio::time::sleep(RETRY_INTERVAL).await;
                repair.failed = Some((Instant::now(), error));
            }
        }
    }

    async fn reconnect(&self, repair: &mut Repair, lost: &Core) -> Result<()> {
        if self.is_private {
            let (old, command, socket) =
                (repair.private.take(), self.options.daemon_command.clone(), self.socket.clone());
            let restart = move || {
                drop(old);
                PrivateDaemon::start(&command, socket)
            };
            repair.private = Some(tokio::task::spawn_blocking(restart).await??);
        }
        let connection = discover::connect(&self.socket).await?;
        tracing::warn!("{}; connected again", lost.connection.failure());
        *self.current.lock() = Arc::new(Core { connection, ..lost.clone() });
        Ok(())
    }
}
