//! What the commands that look at daemons share: finding them all, and following each through restarts.

use std::{cell::RefCell, path::PathBuf, rc::Rc, time::Duration};

use anyhow::{Result, bail};
use futures::{FutureExt, Stream, stream};
use gpuferry_client::{Client, Options, Watch, proto};
use gpuferry_os::{
    socket::RUN_DIRECTORY,
    text::{Printable, printable},
};
use indicatif::HumanBytes;
use tokio::signal::unix::{SignalKind, signal};

use crate::connect::Daemon;

const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// A daemon that is itself stuck must not freeze the view of the others.
const ANSWER_TIME: Duration = Duration::from_secs(2);
const MOST_IN_A_BATCH: usize = 4096;

pub fn run<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

/// Takes over the signals that stop a command from now on. The result resolves at the first of them.
pub fn interruption() -> Result<impl Future<Output = ()>> {
    let signals = crate::stop_signals().into_iter().map(|number| signal(SignalKind::from_raw(number)));
    let mut signals = signals.collect::<Result<Vec<_>, _>>()?;
    Ok(
        async move { drop(futures::future::select_all(signals.iter_mut().map(|it| Box::pin(it.recv()))).await) },
    )
}

/// One daemon, whichever process is at its socket.
#[derive(Clone)]
pub struct Source {
    /// Its socket's name, such as "node0".
    pub name: Rc<str>,
    options: Options,
    client: Rc<RefCell<Option<Client>>>,
}

impl Source {
    /// The named daemon, or all of the host's that answer. A private one would have nothing to show.
    pub async fn all(daemon: &Daemon) -> Result<Vec<Self>> {
        let (mut sources, mut failures) = (Vec::new(), Vec::new());
        for source in daemon.options()?.sockets().into_iter().map(Self::at) {
            match source.client().await {
                Ok(_) => sources.push(source),
                Err(error) => failures.push(error),
            }
        }
        if sources.is_empty() {
            failures.pop().map_or(Ok(()), Err)?;
            bail!(
                "no daemon is running under {RUN_DIRECTORY}; start one with `gpuferry serve`, or name its --socket"
            );
        }
        failures.iter().for_each(|error| tracing::warn!("{error}"));
        Ok(sources)
    }

    fn at(socket: PathBuf) -> Self {
        let name = printable(socket.file_stem().unwrap_or_default()).to_string().into();
        let mut options = Options::at(socket);
        options.reconnect = Duration::ZERO;
        Self { name, options, client: Rc::default() }
    }

    pub async fn client(&self) -> Result<Client> {
        let known = self.client.borrow().clone();
        let client = match known {
            Some(client) => client,
            None => Client::connect_with(self.options.clone()).await?,
        };
        Ok(self.client.borrow_mut().insert(client).clone())
    }

    /// `None` while the daemon is away.
    pub async fn ask<T>(
        &self,
        question: impl AsyncFnOnce(Client) -> gpuferry_client::Result<T>,
    ) -> Option<T> {
        let answer = async {
            let answer = question(self.client().await.ok()?).await.ok();
            self.client.borrow_mut().take_if(|_| answer.is_none());
            answer
        };
        tokio::time::timeout(ANSWER_TIME, answer).await.ok()?
    }

    /// Batches of completions, from now on and without end.
    pub async fn follow(
        self,
        mut request: proto::WatchRequest,
    ) -> Result<impl Stream<Item = Vec<proto::WatchResponse>>> {
        request.gather_ms = 10;
        let first = self.client().await?.watch_some(request.clone()).await?;
        Ok(stream::unfold(
            (self, request, first),
            async |(source, request, mut watch): (Self, proto::WatchRequest, Watch)| {
                loop {
                    if let Ok(Some(event)) = watch.next().await {
                        let ready = std::iter::from_fn(|| watch.next().now_or_never()?.ok()?);
                        let batch = std::iter::once(event).chain(ready).take(MOST_IN_A_BATCH).collect();
                        return Some((batch, (source, request, watch)));
                    }
                    watch = loop {
                        tokio::time::sleep(RETRY_INTERVAL).await;
                        if let Some(again) =
                            source.ask(async |client| client.watch_some(request.clone()).await).await
                        {
                            break again;
                        }
                    };
                }
            },
        ))
    }
}

/// The batches of all the sources, each with its source's index.
pub async fn follow_all(
    sources: &[Source],
    request: &proto::WatchRequest,
) -> Result<impl Stream<Item = (usize, Vec<proto::WatchResponse>)> + Unpin + use<>> {
    use futures::StreamExt;
    let mut streams = Vec::new();
    for (index, source) in sources.iter().enumerate() {
        streams
            .push(Box::pin(source.clone().follow(request.clone()).await?.map(move |batch| (index, batch))));
    }
    Ok(stream::select_all(streams))
}

pub fn file(folder: &str, path: &[u8]) -> String {
    Printable(&proto::file_name(folder, path)).to_string()
}

/// At most six characters, up to an hour.
pub fn short_time(nanoseconds: u64) -> String {
    let (value, unit) = match nanoseconds as f64 {
        time if time < 999_500.0 => (time / 1e3, "us"),
        time if time < 999_500_000.0 => (time / 1e6, "ms"),
        time => (time / 1e9, "s"),
    };
    if value < 9.95 && value > 0.0 { format!("{value:.1}{unit}") } else { format!("{value:.0}{unit}") }
}

pub const UNFINISHED: [&str; 7] = ["AGE", "IDLE", "STAGE", "JOB", "DRIVE", "WHAT", "FILE"];

pub fn unfinished_row(it: &proto::Unfinished) -> [String; 7] {
    let what = match (it.bytes * 100).checked_div(it.length) {
        Some(percent) => format!("{} {} {percent}%", it.direction(), HumanBytes(it.length)),
        None => it.direction().to_string(),
    };
    let (job, drive) =
        (printable(&it.job).to_string(), if it.drive.is_empty() { "-" } else { &it.drive }.into());
    [
        short_time(it.age_ns),
        short_time(it.idle_ns),
        it.stage().to_string(),
        job,
        drive,
        what,
        file(&it.folder, &it.path),
    ]
}
