//! Jobs: their totals in this daemon, and the limits, priorities and cancels that all the host's daemons share.
//!
//! Nothing announces a change. Sessions and I/O threads compare [`Jobs::version`] as they work, which costs one load.

mod account;
mod page;

use std::{
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Duration,
};

use account::Accounts;
pub use account::{Account, KnownAccounts};
use gpuferry_os::{host_time, process::uptime, text::printable};
use gpuferry_proto::{Error, steer_job_request::Action};
use page::Page;
use parking_lot::Mutex;

use crate::base::Result;
use crate::policy::{Actor, SteeredJob, change_rate, steer};

/// Work that waits looks for changes at least this often.
pub const RECHECK_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Jobs {
    pub accounts: Accounts,
    /// Where the page is or will be; `None` to keep it in memory.
    path: Option<PathBuf>,
    page: OnceLock<Page>,
    /// The list as it was last read, and its version.
    known: Mutex<(u64, Arc<[SteeredJob]>)>,
}

impl Jobs {
    /// A page that other daemons share is mapped now. One of this daemon's own is created at its first use.
    pub fn new(path: Option<PathBuf>, is_shared: bool) -> Self {
        let jobs = Self { path, ..Self::default() };
        if is_shared || jobs.path.as_ref().is_some_and(|path| path.exists()) {
            let _ = jobs.open_page().inspect_err(|error| tracing::warn!("{error}"));
        }
        jobs
    }

    fn open_page(&self) -> Result<&Page> {
        if let Some(page) = self.page.get() {
            return Ok(page);
        }
        let page = Page::open(self.path.as_deref()).map_err(|cause| {
            let place = self.path.as_ref().map_or("memory".into(), |path| printable(path).to_string());
            let mut error = Error::os(format!("cannot keep jobs' limits in {place}"), cause);
            error.message += "; remove that file, or set peer_directory to one that the daemon may write";
            error
        })?;
        Ok(self.page.get_or_init(|| page))
    }

    /// It changes whenever `steered` does, and is 0 while nothing has ever been set.
    pub fn version(&self) -> u64 {
        self.page.get().map_or(0, Page::version)
    }

    pub fn steered(&self) -> Arc<[SteeredJob]> {
        let mut known = self.known.lock();
        if let Some(page) = self.page.get().filter(|page| page.version() != known.0) {
            let (version, jobs) = page.read();
            *known = (version, jobs.into());
        }
        known.1.clone()
    }

    /// Removes what is set on the jobs that have long made no request. This blocks only if there are any.
    pub fn forget_expired(&self) {
        let has_expired = |page: &&Page| self.steered().iter().any(|job| page.has_expired(job, host_time()));
        self.page.get().filter(has_expired).map(|page| page.update(|_| Ok(SteeredJob::default())));
    }

    /// `job` is used if nothing is set on it yet. Returns the job as it is afterwards. This blocks.
    pub fn steer(&self, job: &SteeredJob, action: Action, actor: &Actor) -> Result<SteeredJob> {
        self.open_page()?.update(|all| steer(all, job, action, actor, uptime().as_nanos() as u64))
    }

    /// Keeps what is set on a job from expiring.
    pub fn note_request(&self, slot: u32) {
        self.page.get().inspect(|page| page.note_request(slot));
    }

    /// Takes bytes from a job's allowance, and returns the `host_time` at which they will have been earned.
    pub fn spend(&self, slot: u32, bytes: u64, bytes_per_second: u64, now: Duration) -> Duration {
        self.page.get().map_or(now, |page| page.spend(slot, bytes, bytes_per_second, now))
    }

    /// A job's slot and its bytes a second, if it has a limit.
    pub fn limit(&self, id: u64) -> Option<(u32, u64)> {
        self.steered().iter().find(|it| it.id == id).and_then(|it| Some((it.slot, it.limit()?)))
    }

    /// Charges a job for bytes that no drive's pipeline has charged, and waits until they are earned or its limit
    /// is lifted.
    pub async fn pace(&self, id: u64, bytes: u64) {
        let Some((slot, mut rate)) = self.limit(id) else { return };
        let mut earned = self.spend(slot, bytes, rate, host_time());
        while let Some(left) = earned.checked_sub(host_time()) {
            tokio::time::sleep(left.min(RECHECK_INTERVAL)).await;
            let Some((_, new)) = self.limit(id) else { return };
            (earned, rate) = (change_rate(earned, [rate, new], host_time()), new);
        }
    }
}
