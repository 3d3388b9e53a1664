//! Each job's totals in this daemon.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use gpuferry_proto::{self as proto, Direction, JobTimes, ScheduledJob};
use parking_lot::Mutex;

use crate::resource::Caller;

/// A job keeps its totals for this long after its last client, since a script's commands come one by one.
const LINGER: Duration = Duration::from_secs(60);
/// Beyond this many jobs, none lingers.
const MAX_LINGERING: usize = 1024;

pub struct Account {
    pub id: u64,
    /// As in `Job::key`.
    pub key: u64,
    /// The user and the label of its first client.
    pub uid: u32,
    pub label: String,
    scheduled: Option<ScheduledJob>,
    /// Read and written.
    bytes: [AtomicU64; 2],
    /// The nanoseconds of `JobTimes`: share, drive and copy.
    times: [AtomicU64; 3],
}

impl Account {
    pub fn add_bytes(&self, direction: Direction, bytes: u64) {
        self.bytes[direction as usize].fetch_add(bytes, Relaxed);
    }

    pub fn add_times(&self, JobTimes { share_ns, drive_ns, copy_ns }: JobTimes) {
        for (total, time) in self.times.iter().zip([share_ns, drive_ns, copy_ns]) {
            total.fetch_add(time, Relaxed);
        }
    }

    /// Leaves what only the job's sessions know for the caller to fill in.
    pub fn describe(&self) -> proto::Job {
        let [bytes_read, bytes_written] = self.bytes.each_ref().map(|it| it.load(Relaxed));
        let [share_ns, drive_ns, copy_ns] = self.times.each_ref().map(|it| it.load(Relaxed));
        proto::Job {
            id: proto::format_job_id(self.id),
            uid: self.uid,
            label: self.label.clone(),
            scheduled_job: self.scheduled.clone(),
            bytes_read,
            bytes_written,
            times: Some(JobTimes { share_ns, drive_ns, copy_ns }),
            ..proto::Job::default()
        }
    }
}

struct Entry {
    account: Arc<Account>,
    clients: usize,
    last_left: Instant,
}

#[derive(Default)]
pub struct Accounts(Mutex<HashMap<u64, Entry>>);

impl Accounts {
    /// Adds a client to a job. Each call needs one of `leave`.
    pub fn join(&self, id: u64, caller: &Caller, label: &str) -> Arc<Account> {
        let mut all = self.0.lock();
        all.retain(|_, entry| entry.clients > 0 || entry.last_left.elapsed() < LINGER);
        let entry = all.entry(id).or_insert_with(|| {
            let (job, uid, (bytes, times)) = (&caller.job, caller.peer.uid, Default::default());
            let (key, scheduled) = (job.key, job.scheduled.clone());
            let account = Account { id, key, uid, label: label.into(), scheduled, bytes, times };
            Entry { account: account.into(), clients: 0, last_left: Instant::now() }
        });
        entry.clients += 1;
        entry.account.clone()
    }

    /// `has_worked` says whether the client has used a file. One that has not, such as `top`, leaves no trace.
    pub fn leave(&self, id: u64, has_worked: bool) {
        let mut all = self.0.lock();
        let is_crowded = all.len() > MAX_LINGERING;
        let Some(entry) = all.get_mut(&id) else { return };
        entry.clients -= 1;
        if has_worked {
            entry.last_left = Instant::now();
        }
        let is_empty = entry.account.bytes.iter().all(|bytes| bytes.load(Relaxed) == 0);
        if entry.clients == 0 && (is_empty || is_crowded) {
            all.remove(&id);
        }
    }

    /// Each job, and the time since a client that had worked last left it.
    pub fn all(&self) -> Vec<(Arc<Account>, Duration)> {
        self.0.lock().values().map(|entry| (entry.account.clone(), entry.last_left.elapsed())).collect()
    }
}

/// The accounts that one I/O thread has used. With these it takes the lock, which all drives share, once for each job.
#[derive(Default)]
pub struct KnownAccounts(HashMap<u64, Weak<Account>>);

impl KnownAccounts {
    pub fn add_times(&mut self, accounts: &Accounts, id: u64, times: JobTimes) {
        let account = self.0.get(&id).and_then(Weak::upgrade).or_else(|| {
            let account = accounts.0.lock().get(&id)?.account.clone();
            self.0.retain(|_, known| known.strong_count() > 0);
            self.0.insert(id, Arc::downgrade(&account));
            Some(account)
        });
        account.inspect(|account| account.add_times(times));
    }
}
