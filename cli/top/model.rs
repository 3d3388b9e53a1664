//! Turns completions and polls into the rows of one update. It does no I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use gpuferry_client::{Route, Uuid, proto};
use gpuferry_os::text::printable;
use hdrhistogram::Histogram;

use super::jobs::JobTotals;
use crate::observe::{job_title, stages};

/// A row stays on screen for this many updates after its last activity.
const LINGER: u32 = 5;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Job,
    Drive,
    Memory,
}

pub struct Poll {
    pub daemon: String,
    /// `None` if the daemon did not answer.
    pub answers: Option<(proto::StatsResponse, proto::InFlightResponse)>,
    pub jobs: Vec<proto::Job>,
}

#[derive(Default, Clone)]
pub struct Row {
    pub name: String,
    /// Bytes per second read, and written.
    pub rates: [f64; 2],
    pub transfers_per_second: f64,
    pub unfinished: u64,
    /// The median and the 99th percentile, in nanoseconds.
    pub latency: Option<[u64; 2]>,
    /// The stage that took the most time, and its share.
    pub slowest: Option<(&'static str, f64)>,
    pub routes: BTreeSet<Route>,
    pub errors: u64,
    pub fallbacks: BTreeMap<String, u64>,
    /// For a drive, the bounce memory in use and allocated.
    pub pool: Option<[u64; 2]>,
    /// For a drive with a block device, the bytes per second that did not come from a daemon.
    pub outside: Option<f64>,
    /// For a job, what the daemons have last said of it.
    pub job: Option<proto::Job>,
    pub user: String,
}

impl Row {
    /// The fractions of a job's time that went to its share, the drive and the copy.
    pub fn time_split(&self) -> Option<[f64; 3]> {
        self.job.as_ref()?.recent_times?.fractions()
    }
}

#[derive(Default)]
pub struct Screen {
    /// Each daemon's name, and whether it answered.
    pub daemons: Vec<(String, bool)>,
    pub tables: BTreeMap<Kind, Vec<Row>>,
    pub unfinished: Vec<proto::Unfinished>,
    pub unfinished_count: u64,
    pub missed: u64,
    /// `None` unless a daemon has a cache or has shared a read.
    pub cache: Option<Cache>,
}

/// What shared reads and the cache have done, over all daemons.
#[derive(Default)]
pub struct Cache {
    /// Bytes per second that were hits, shared, filled and evicted.
    pub rates: [f64; 4],
    /// The bytes that the sources have been spared since the daemons started.
    pub saved: u64,
    /// By path, since the daemons share them.
    pub directories: BTreeMap<Vec<u8>, proto::CacheDirectory>,
}

#[derive(Default)]
struct Group {
    row: Row,
    /// Bytes read and written by completed transfers, minus what earlier updates have already shown.
    bytes: [i64; 2],
    /// Bytes moved so far by unfinished transfers, so that a long transfer shows a rate while it runs.
    in_flight: [i64; 2],
    /// For a drive, the daemon's own counters, which include every user's bytes.
    exact: Option<[i64; 2]>,
    /// For a drive, the bytes that the kernel has counted.
    by_kernel: Option<u64>,
    transfers: u64,
    latencies: Option<Histogram<u64>>,
    stages: [(&'static str, u64); 4],
    idle_updates: u32,
}

pub struct Model {
    gpus: Vec<Option<Uuid>>,
    /// By name, or for a job by its id if its daemon gives one.
    groups: BTreeMap<(Kind, String), Group>,
    /// For each daemon and drive, the bytes read, written and counted by the kernel at the last update.
    drives: BTreeMap<(String, String), [u64; 3]>,
    jobs: JobTotals,
    users: BTreeMap<u32, String>,
    /// Each daemon's totals behind `Cache::rates` at the last update.
    caches: BTreeMap<String, [u64; 4]>,
    updated: Option<Instant>,
    missed: u64,
}

impl Model {
    /// `gpus` are in the order of nvidia-smi.
    pub fn new(gpus: Vec<Option<Uuid>>) -> Self {
        Self {
            gpus,
            groups: BTreeMap::new(),
            drives: BTreeMap::new(),
            jobs: JobTotals::default(),
            users: BTreeMap::new(),
            caches: BTreeMap::new(),
            updated: None,
            missed: 0,
        }
    }

    fn each_group(&mut self, [id, job, drive, device]: [&str; 4], mut change: impl FnMut(&mut Group)) {
        let index = device.parse().ok().and_then(|uuid| self.gpus.iter().position(|it| *it == Some(uuid)));
        let memory = index.map_or_else(|| device.into(), |index| format!("GPU {index}"));
        for (kind, name) in [(Kind::Job, job.into()), (Kind::Drive, drive.into()), (Kind::Memory, memory)] {
            if !String::is_empty(&name) {
                let key = if kind == Kind::Job && !id.is_empty() { id.into() } else { name.clone() };
                let group = self.groups.entry((kind, key)).or_default();
                group.row.name = name;
                change(group);
            }
        }
    }

    pub fn count(&mut self, event: &proto::WatchResponse) {
        let Some(done) = &event.completion else { return };
        let time = done.timing.unwrap_or_default();
        self.missed += event.missed;
        let job = job_title(&event.job, event.scheduled_job.as_ref());
        self.each_group([&event.job_id, &job, &event.drive, &event.device], |group| {
            group.bytes[event.direction() as usize] += done.bytes as i64;
            group.transfers += 1;
            let new = || Histogram::new(2).expect("two digits are allowed");
            let _ = group.latencies.get_or_insert_with(new).record(time.total_ns);
            for (total, (name, time)) in group.stages.iter_mut().zip(stages(&time)) {
                *total = (name, total.1 + time);
            }
            group.row.routes.insert(done.route());
            group.row.errors += u64::from(done.error.is_some());
            for fallback in &done.fallbacks {
                *group.row.fallbacks.entry(fallback.kind.clone()).or_default() += 1;
            }
        });
    }

    fn add_cache(&mut self, daemon: &str, stats: proto::CacheStats, seconds: f64, screen: &mut Screen) {
        let totals = [stats.hit_bytes, stats.bytes_shared, stats.fill_bytes, stats.evicted_bytes];
        let before = self.caches.insert(daemon.into(), totals).unwrap_or(totals);
        if stats.directories.is_empty() && stats.bytes_shared == 0 {
            return;
        }
        let cache = screen.cache.get_or_insert_default();
        (0..4).for_each(|index| {
            cache.rates[index] += totals[index].saturating_sub(before[index]) as f64 / seconds
        });
        cache.saved += stats.bytes_saved();
        for directory in stats.directories {
            let known = cache.directories.entry(directory.path.clone()).or_default();
            if known.problem.is_empty() {
                *known = directory;
            }
        }
    }

    /// A client that has never used a file, such as `watch`, gets no row.
    fn add_job(&mut self, job: proto::Job) {
        if job.bytes() + job.unfinished > 0 || job.controls.is_some() {
            let row = &mut self.groups.entry((Kind::Job, job.id.clone())).or_default().row;
            row.name = job_title(&job.label, job.scheduled_job.as_ref());
            let name = || printable(&gpuferry_os::process::user_name(job.uid)).to_string();
            (row.user, row.job) = (self.users.entry(job.uid).or_insert_with(name).clone(), Some(job));
        }
    }

    pub fn advance(&mut self, polls: Vec<Poll>, now: Instant) -> Screen {
        let mut screen = Screen { missed: std::mem::take(&mut self.missed), ..Screen::default() };
        // The first update has nothing to compare with.
        let seconds = self.updated.replace(now).map_or(f64::INFINITY, |then| (now - then).as_secs_f64());
        let mut all_jobs = Vec::new();
        for Poll { daemon, answers, mut jobs } in polls {
            screen.daemons.push((daemon.clone(), answers.is_some()));
            let Some((stats, in_flight)) = answers else { continue };
            self.jobs.measure(&daemon, &mut jobs, now);
            all_jobs.extend(jobs);
            for it in &in_flight.oldest {
                let job = job_title(&it.job, it.scheduled_job.as_ref());
                self.each_group([&it.job_id, &job, &it.drive, &it.device], |group| {
                    group.row.unfinished += 1;
                    group.row.routes.insert(it.route());
                    group.in_flight[it.direction() as usize] += it.bytes as i64;
                });
            }
            stats.cache.into_iter().for_each(|cache| self.add_cache(&daemon, cache, seconds, &mut screen));
            for drive in stats.drives {
                let by_kernel = drive.kernel_bytes_read.zip(drive.kernel_bytes_written).map(|it| it.0 + it.1);
                let totals = [drive.bytes_read, drive.bytes_written, by_kernel.unwrap_or(0)];
                let before =
                    self.drives.insert((daemon.clone(), drive.name.clone()), totals).unwrap_or(totals);
                let group = self.groups.entry((Kind::Drive, drive.name.clone())).or_default();
                group.row.name = drive.name;
                // Every daemon reads the same counters of the kernel's.
                group.by_kernel = group.by_kernel.or(by_kernel.map(|total| total.saturating_sub(before[2])));
                let (exact, pool) =
                    (group.exact.get_or_insert_default(), group.row.pool.get_or_insert_default());
                (0..2).for_each(|side| exact[side] += totals[side].saturating_sub(before[side]) as i64);
                drive.pools.iter().for_each(|it| *pool = [pool[0] + it.bytes_used, pool[1] + it.bytes]);
            }
            screen.unfinished.extend(in_flight.oldest);
            screen.unfinished_count += in_flight.count;
        }
        screen.unfinished.sort_by_key(|it| std::cmp::Reverse(it.age_ns));
        crate::steering::merge(all_jobs).into_iter().for_each(|job| self.add_job(job));

        self.groups.retain(|(kind, _), group| {
            screen.tables.entry(*kind).or_default().push(group.close(seconds));
            group.idle_updates < LINGER
        });
        screen
    }
}

impl Group {
    /// Returns the row for the interval that has just ended, and resets the group for the next.
    fn close(&mut self, seconds: f64) -> Row {
        let Self { row, bytes, in_flight, exact, by_kernel, transfers, latencies, stages, idle_updates } =
            std::mem::take(self);
        self.row.name.clone_from(&row.name);
        let moved = [0, 1].map(|side| bytes[side] + in_flight[side]);
        let is_active = transfers > 0 || row.unfinished > 0 || exact.is_some() || row.job.is_some();
        self.idle_updates = if is_active { 0 } else { idle_updates + 1 };
        // Bytes that were shown while in flight are deducted from their completion, which can be an update late.
        if transfers > 0 || row.unfinished > 0 || idle_updates == 0 {
            self.bytes = [0, 1].map(|side| moved[side].min(0) - in_flight[side]);
        }
        let (slowest, time) = stages.into_iter().max_by_key(|it| it.1).unwrap_or_default();
        let rates = exact.unwrap_or(moved).map(|bytes| bytes.max(0) as f64 / seconds);
        let of_job =
            |job: &proto::Job| [job.read_bytes_per_second, job.write_bytes_per_second].map(|it| it as f64);
        let own = rates[0] + rates[1];
        // The two counters are not read at the same instant, which a busy drive turns into a small difference.
        let beyond_own =
            |bytes| Some(bytes as f64 / seconds - own).filter(|&rate| rate > own / 50.0).unwrap_or(0.0);
        Row {
            name: printable(&row.name).to_string(),
            rates: row.job.as_ref().map_or(rates, of_job),
            unfinished: row.job.as_ref().map_or(row.unfinished, |job| job.unfinished),
            outside: by_kernel.map(beyond_own),
            transfers_per_second: transfers as f64 / seconds,
            latency: latencies.map(|it| [it.value_at_quantile(0.5), it.value_at_quantile(0.99)]),
            slowest: (time > 0)
                .then(|| (slowest, time as f64 / stages.iter().map(|it| it.1).sum::<u64>() as f64)),
            ..row
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn two_daemons_add_up_and_the_kernels_counters_count_once() {
        let (mut model, start) = (Model::new(Vec::new()), Instant::now());
        let mut screen_at = |second: u64| {
            let poll = |daemon: &str| {
                let drives = vec![proto::DriveStats {
                    name: "nvme0n1".into(),
                    bytes_read: 100 * second,
                    kernel_bytes_read: Some(5000 + 200 * second),
                    kernel_bytes_written: Some(70 * second),
                    ..Default::default()
                }];
                let times = Some(proto::JobTimes { share_ns: 3 * second, drive_ns: 90 + second, copy_ns: 0 });
                let jobs = vec![proto::Job {
                    id: "1".into(),
                    bytes_read: 100 * second,
                    times,
                    ..Default::default()
                }];
                let stats = proto::StatsResponse { drives, ..Default::default() };
                Poll { daemon: daemon.into(), answers: Some((stats, Default::default())), jobs }
            };
            model.advance(vec![poll("node0"), poll("node1")], start + Duration::from_secs(second))
        };
        let [_, screen] = [1, 3].map(&mut screen_at);
        let (job, drive) = (&screen.tables[&Kind::Job][0], &screen.tables[&Kind::Drive][0]);
        assert_eq!((drive.rates, drive.outside), ([200.0, 0.0], Some(70.0)));
        assert_eq!((job.rates, job.time_split()), ([200.0, 0.0], Some([0.75, 0.25, 0.0])));
    }

    #[test]
    fn a_long_transfer_shows_at_its_rate_while_it_runs_and_is_counted_once() {
        let (mut model, start) = (Model::new(Vec::new()), Instant::now());
        let mut rate_at = |second, in_flight: Option<u64>, completed: Option<u64>| {
            let completion = completed.map(|bytes| proto::Completion { bytes, ..Default::default() });
            model.count(&proto::WatchResponse { job: "j".into(), completion, ..Default::default() });
            let oldest = Vec::from_iter(in_flight.map(|bytes| proto::Unfinished {
                job: "j".into(),
                bytes,
                ..Default::default()
            }));
            let answers = Some((Default::default(), proto::InFlightResponse { oldest, count: 1 }));
            let screen = model.advance(
                vec![Poll { daemon: "d".into(), answers, jobs: Vec::new() }],
                start + Duration::from_secs(second),
            );
            screen.tables[&Kind::Job][0].rates[0]
        };
        let rates = [rate_at(0, Some(500), None), rate_at(1, Some(600), None), rate_at(3, Some(800), None)];
        assert_eq!(rates, [0.0, 100.0, 100.0]);
        assert_eq!(
            [rate_at(4, None, None), rate_at(5, Some(30), Some(850)), rate_at(6, None, Some(40))],
            [0.0, 80.0, 10.0]
        );
    }
}
