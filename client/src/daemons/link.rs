//! A client's link to one daemon, which replaces its connection each time the daemon restarts.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::future::BoxFuture;
use parking_lot::Mutex;

use super::{Options, private::PrivateDaemon};
use crate::model::{Error, Result, error};
use crate::proto;
use crate::wire::Connection;

const RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// Connects to the daemon at a socket.
pub(crate) type Connector = Box<dyn Fn(PathBuf) -> BoxFuture<'static, Result<Arc<Connection>>> + Send + Sync>;

/// What all the links of one client share.
pub(crate) struct ClientConfig {
    /// Unique among this process's clients.
    pub id: u64,
    pub options: Options,
    pub connect: Connector,
    /// The daemon that the client started for itself, if it found no other.
    pub private: Option<PrivateDaemon>,
}

pub(crate) struct Link {
    pub client: Arc<ClientConfig>,
    /// The daemon's index among the client's daemons.
    pub index: usize,
    pub socket: PathBuf,
    current: Mutex<Arc<Connection>>,
    /// Locked while reconnecting. It holds the last failure to reconnect, and its time.
    reconnecting: tokio::sync::Mutex<Option<(Instant, Error)>>,
}

/// The daemon and the connection that one attempt runs on.
#[derive(Clone)]
pub(crate) struct Target {
    pub link: Arc<Link>,
    pub connection: Arc<Connection>,
    /// Why this is not the nearest daemon, if it is not.
    pub fallback: Option<proto::Fallback>,
}

impl Target {
    pub fn new(link: &Arc<Link>) -> Self {
        Self { link: link.clone(), connection: link.current(), fallback: None }
    }

    pub fn options(&self) -> &Options {
        &self.link.client.options
    }
}

impl Link {
    pub fn new(client: Arc<ClientConfig>, index: usize, socket: PathBuf, first: Arc<Connection>) -> Self {
        Self { client, index, socket, current: first.into(), reconnecting: None.into() }
    }

    /// The latest connection, which may have been lost.
    pub fn current(&self) -> Arc<Connection> {
        self.current.lock().clone()
    }

    pub fn serves(&self, folder: &str) -> bool {
        self.current().daemon().folders.iter().any(|it| it.name == folder)
    }

    /// Tries once to replace a lost connection. Fails at once if another task is already reconnecting.
    pub async fn try_reconnect(&self) -> Result<()> {
        let lost = self.current();
        let Some(loss) = lost.why_lost() else { return Ok(()) };
        let Ok(_alone) = self.reconnecting.try_lock() else { return Err(loss) };
        lost.given_up().await;
        self.replace(&lost).await
    }

    /// Waits until a lost connection has been replaced. The timeout counts from when it was given up. After
    /// that, each call still tries once, so that a daemon that comes back late is found.
    pub async fn wait_for_restart(&self, lost: &Arc<Connection>) -> Result<()> {
        let timeout = self.client.options.reconnect;
        let deadline =
            lost.given_up().await.checked_add(timeout).map(|deadline| deadline.max(Instant::now()));
        let mut last_failure = self.reconnecting.lock().await;
        while Arc::ptr_eq(&self.current(), lost) {
            if let Some((when, error)) = &*last_failure
                && deadline.is_some_and(|deadline| *when > deadline)
            {
                let loss = lost.failure();
                return Err(error!(ECONNRESET, "{loss}, and it was not back within {timeout:?}: {error}"));
            }
            if let Err(error) = self.replace(lost).await {
                tokio::time::sleep(RETRY_INTERVAL).await;
                *last_failure = Some((Instant::now(), error));
            }
        }
        Ok(())
    }

    async fn replace(&self, lost: &Connection) -> Result<()> {
        if let Some(private) = &self.client.private {
            private.start(&self.client.options.daemon_command).await?;
        }
        *self.current.lock() = (self.client.connect)(self.socket.clone()).await?;
        tracing::warn!(
            "{}; connected again. If the restart was not planned, see the daemon's log",
            lost.failure()
        );
        Ok(())
    }
}
