//! What the monitoring commands share: finding all daemons, and following each across restarts.

use std::{cell::RefCell, path::PathBuf, rc::Rc, time::Duration};

use anyhow::{Result, anyhow, bail};
use futures::{FutureExt, Stream, StreamExt, stream};
use gpuferry_client::{Client, Options, Watch, proto};
use gpuferry_os::{
    socket::RUN_DIRECTORY,
    text::{Printable, printable},
};
use indicatif::HumanBytes;

use crate::connect::Daemon;

const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// A stuck daemon must not freeze the view of the others.
const REPLY_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_BATCH: usize = 4096;

pub fn run<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

/// The daemon at one socket. It reconnects when the daemon restarts.
#[derive(Clone)]
pub struct Source {
    /// Its socket's name, such as "node0".
    pub name: Rc<str>,
    options: Options,
    client: Rc<RefCell<Option<Client>>>,
}

impl Source {
    /// The daemon at `--socket`, or all that answer on this host. It never starts a private daemon.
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
        failures.iter().for_each(warn_of_missing);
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

    /// Makes a request. Returns `None` if the daemon is down or does not reply in time.
    pub async fn query<T>(
        &self,
        request: impl AsyncFnOnce(Client) -> gpuferry_client::Result<T>,
    ) -> Option<T> {
        self.ask(Duration::ZERO, request).await.ok()
    }

    /// Makes a request that takes the daemon this long.
    pub async fn ask<T>(
        &self,
        takes: Duration,
        request: impl AsyncFnOnce(Client) -> gpuferry_client::Result<T>,
    ) -> Result<T> {
        let answer = async {
            let answer = request(self.client().await?).await;
            self.client.borrow_mut().take_if(|_| answer.is_err());
            Ok(answer?)
        };
        let late = || anyhow!("the daemon {} does not answer; see its log", self.name);
        tokio::time::timeout(takes + REPLY_TIMEOUT, answer).await.map_err(|_| late())?
    }

    /// An endless stream of batches of completions, starting now.
    pub async fn follow(
        self,
        mut request: proto::WatchRequest,
    ) -> Result<impl Stream<Item = Vec<proto::WatchResponse>>> {
        request.gather_ms = 10;
        let first = self.client().await?.watch_some(request.clone()).await?;
        let next_batch = async |(source, request, mut watch): (Self, proto::WatchRequest, Watch)| loop {
            if let Ok(Some(event)) = watch.next().await {
                let ready = std::iter::from_fn(|| watch.next().now_or_never()?.ok()?);
                let batch = std::iter::once(event).chain(ready).take(MAX_BATCH).collect();
                return Some((batch, (source, request, watch)));
            }
            watch = loop {
                tokio::time::sleep(RETRY_INTERVAL).await;
                let renewed = source.query(async |client| client.watch_some(request.clone()).await);
                if let Some(watch) = renewed.await {
                    break watch;
                }
            };
        };
        Ok(stream::unfold((self, request, first), next_batch))
    }
}

/// The batches of all the sources, each with its source's index.
pub async fn follow_all(
    sources: &[Source],
    request: &proto::WatchRequest,
) -> Result<impl Stream<Item = (usize, Vec<proto::WatchResponse>)> + Unpin + use<>> {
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

/// Formats a duration, in at most six characters for up to an hour.
pub fn short_time(nanoseconds: u64) -> String {
    let (value, unit) = match nanoseconds as f64 {
        time if time < 999_500.0 => (time / 1e3, "us"),
        time if time < 999_500_000.0 => (time / 1e6, "ms"),
        time => (time / 1e9, "s"),
    };
    if value < 9.95 && value > 0.0 { format!("{value:.1}{unit}") } else { format!("{value:.0}{unit}") }
}

/// Formats a number in at most five characters, with units that are `step` apart. Zero is a dash.
pub fn amount(value: f64, step: f64) -> String {
    let power = (1..5).take_while(|&power| value >= 999.5 * step.powi(power - 1)).count();
    let (scaled, unit) = (value / step.powi(power as i32), ["", "K", "M", "G", "T"][power]);
    if value == 0.0 {
        "-".into()
    } else {
        format!("{scaled:.*}{unit}", usize::from(scaled < 99.95 && power > 0))
    }
}

/// The name and nanoseconds of each stage of a transfer.
pub fn stages(time: &proto::Timing) -> [(&'static str, u64); 4] {
    [("queued", time.queued_ns), ("storage", time.storage_ns), ("copy", time.copy_ns), ("sync", time.sync_ns)]
}

/// A job as tables show it: by its label, after the name that its scheduler gives it.
pub fn job_title(job: &str, scheduled: Option<&proto::ScheduledJob>) -> String {
    match scheduled.map(|it| (it.scheduler(), it.name())).filter(|(_, name)| name != job) {
        // The first eight digits of a pod's UID are enough to find it.
        Some((proto::JobScheduler::Kubernetes, name)) => format!("{name:.12} {job}"),
        Some((_, name)) => format!("{name} {job}"),
        None => job.into(),
    }
}

/// A job's scheduler and id, or null.
pub fn scheduled_job_as_json(job: Option<&proto::ScheduledJob>) -> serde_json::Value {
    job.map(|it| serde_json::json!({"scheduler": it.scheduler().name(), "id": it.id})).into()
}

/// The column titles for [`unfinished_row`].
pub const UNFINISHED: [&str; 7] = ["AGE", "IDLE", "STAGE", "JOB", "DRIVE", "WHAT", "FILE"];

pub fn unfinished_row(it: &proto::Unfinished) -> [String; 7] {
    let what = match (it.bytes * 100).checked_div(it.length) {
        Some(percent) => format!("{} {} {percent}%", it.direction(), HumanBytes(it.length)),
        None => it.direction().to_string(),
    };
    let (age, idle) = (short_time(it.age_ns), short_time(it.idle_ns));
    let job = printable(&job_title(&it.job, it.scheduled_job.as_ref())).to_string();
    let drive = if it.drive.is_empty() { "-" } else { &it.drive };
    [age, idle, it.stage().to_string(), job, drive.into(), what, file(&it.folder, &it.path)]
}

/// Says that a report lacks one of the host's daemons.
pub fn warn_of_missing(error: &impl std::fmt::Display) {
    tracing::warn!("one daemon is left out: {error}; `gpuferry doctor` checks each");
}
