//! The counters of each Slurm job and Kubernetes pod, which end some time after the job does.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use gpuferry_proto::{Direction, JobScheduler, ScheduledJob};
use parking_lot::Mutex;

/// Jobs beyond this many share the id "others".
const MAX_JOBS: usize = 256;
/// A job without clients is reported for this long, so that a scrape sees its last transfers.
const LINGER: Duration = Duration::from_secs(300);

/// A job's transfers and bytes, for reads and for writes. Each of its sessions holds them.
#[derive(Default)]
pub struct JobCounters([[AtomicU64; 2]; 2]);

impl JobCounters {
    pub fn record(&self, direction: Direction, bytes: u64) {
        let [transfers, total] = &self.0[direction as usize];
        transfers.fetch_add(1, Ordering::Relaxed);
        total.fetch_add(bytes, Ordering::Relaxed);
    }

    /// The transfers and the bytes.
    pub fn totals(&self, direction: Direction) -> [u64; 2] {
        self.0[direction as usize].each_ref().map(|it| it.load(Ordering::Relaxed))
    }
}

struct Entry {
    counters: Arc<JobCounters>,
    /// When it was first found to have no client.
    unused_since: Option<Instant>,
}

type Key = (JobScheduler, String);

#[derive(Default)]
pub struct Jobs(Mutex<BTreeMap<Key, Entry>>);

fn forget_ended(jobs: &mut BTreeMap<Key, Entry>, now: Instant) {
    jobs.retain(|_, job| {
        Arc::strong_count(&job.counters) > 1 || now - *job.unused_since.get_or_insert(now) < LINGER
    });
}

impl Jobs {
    pub fn counters(&self, job: &ScheduledJob, now: Instant) -> Arc<JobCounters> {
        let (mut jobs, mut key) = (self.0.lock(), (job.scheduler(), job.id.clone()));
        forget_ended(&mut jobs, now);
        if jobs.len() >= MAX_JOBS && !jobs.contains_key(&key) {
            key.1 = "others".into();
        }
        let entry = jobs.entry(key).or_insert_with(|| Entry { counters: Arc::default(), unused_since: None });
        entry.unused_since = None;
        entry.counters.clone()
    }

    pub fn for_each(&self, now: Instant, mut each: impl FnMut(JobScheduler, &str, &JobCounters)) {
        let mut jobs = self.0.lock();
        forget_ended(&mut jobs, now);
        jobs.iter().for_each(|((scheduler, id), job)| each(*scheduler, id, &job.counters));
    }
}

#[test]
fn jobs_are_bounded_in_number_and_end_some_time_after_their_clients() {
    let (jobs, start) = (Jobs::default(), Instant::now());
    let job = |id: usize| ScheduledJob { scheduler: JobScheduler::Slurm.into(), id: id.to_string() };
    let bytes_at = |now| {
        let mut found = BTreeMap::new();
        jobs.for_each(now, |_, id, it| _ = found.insert(id.to_owned(), it.totals(Direction::Read)[1]));
        found
    };
    let _running = jobs.counters(&job(0), start);
    (0..MAX_JOBS + 3).for_each(|id| jobs.counters(&job(id), start).record(Direction::Read, 10));
    let all = bytes_at(start);
    assert_eq!((all.len(), all["7"], all["others"]), (MAX_JOBS + 1, 10, 30));

    jobs.counters(&job(7), start + LINGER / 2).record(Direction::Read, 5);
    assert_eq!(bytes_at(start + LINGER), [("0".into(), 10), ("7".into(), 15)].into());
    assert_eq!(bytes_at(start + 2 * LINGER), [("0".into(), 10)].into());
}
