//! Asking every session for its unfinished work, and logging what has stalled.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use gpuferry_os::text::{Printable, printable};
use gpuferry_proto::{self as proto, Direction, Priority, Stage, Unfinished};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::{Answer, Answers, Session};
use crate::{files::Label, server::Daemon, tracker::Tracker};

/// A stall is logged for this many at a time. They are usually all behind one drive.
const MOST_LOGGED: usize = 8;

/// What a session knows of a transfer, an open, a flush or a commit.
#[derive(Default)]
pub struct Work {
    pub tracker: Arc<Tracker>,
    pub direction: Direction,
    pub priority: Priority,
    pub label: Option<Arc<Label>>,
    /// The GPU's name, or `Some(None)` for host memory, once the buffers have been checked.
    pub device: Option<Option<Arc<str>>>,
    pub len: u64,
    /// It stands for all of a ring's unfinished reads.
    pub is_ring: bool,
}

impl Work {
    pub fn device(&self) -> &str {
        self.device.as_ref().map_or("", |gpu| gpu.as_deref().unwrap_or(proto::HOST))
    }
}

#[derive(Clone, Copy)]
pub struct Query {
    /// Whose work; `None` for everyone's.
    pub uid: Option<u32>,
    /// How many to list: the oldest.
    pub most: usize,
    /// If set, only work that has been idle for this long and has not been reported so.
    pub newly_idle: Option<Duration>,
}

#[derive(Default)]
pub struct Report {
    pub oldest: Vec<Unfinished>,
    /// Of all that matched, by drive, stage and priority.
    pub counts: BTreeMap<(String, Stage, Priority), u64>,
    pub longest_idle_ns: u64,
}

/// The sessions, each with its user.
#[derive(Default)]
pub struct Roster(Mutex<HashMap<u64, (u32, mpsc::WeakUnboundedSender<Answer>)>>);

impl Roster {
    pub fn join(&self, number: u64, uid: u32, answers: mpsc::WeakUnboundedSender<Answer>) {
        self.0.lock().insert(number, (uid, answers));
    }

    pub fn leave(&self, number: u64) {
        self.0.lock().remove(&number);
    }

    pub fn announce_change(&self) {
        let sessions = self.0.lock();
        sessions.values().filter_map(|(_, it)| it.upgrade()).for_each(|it| Answers(it).send(Answer::Changed));
    }

    pub async fn ask(&self, query: Query) -> Report {
        let is_wanted = |(uid, _): &&(u32, _)| query.uid.is_none_or(|own| own == *uid);
        let sessions: Vec<_> =
            self.0.lock().values().filter(is_wanted).map(|(_, answers)| answers.clone()).collect();
        let mut all = Report::default();
        for session in sessions {
            let (Some(session), (sender, answer)) = (session.upgrade(), oneshot::channel()) else { continue };
            Answers(session).send(Answer::Report(query, sender));
            let Ok(report) = answer.await else { continue };
            all.oldest.extend(report.oldest);
            if all.oldest.len() > 2 * query.most {
                keep_oldest(&mut all.oldest, query.most);
            }
            report.counts.into_iter().for_each(|(key, count)| *all.counts.entry(key).or_default() += count);
            all.longest_idle_ns = all.longest_idle_ns.max(report.longest_idle_ns);
        }
        keep_oldest(&mut all.oldest, query.most);
        all
    }
}

fn keep_oldest(list: &mut Vec<Unfinished>, most: usize) {
    list.sort_by_key(|it| std::cmp::Reverse(it.age_ns));
    list.truncate(most);
}

impl Session {
    pub(super) fn report(&self, query: Query) -> Report {
        let now = Instant::now();
        let is_wanted = |work: &&Work| {
            query.newly_idle.is_none_or(|idle| {
                work.tracker.idle_ns(now) >= idle.as_nanos() as u64 && work.tracker.claim_log()
            })
        };
        let all = self.transfers.values().map(|transfer| &transfer.work).chain(self.file_work.values());
        let rings = self.rings.values().filter(|ring| ring.has_unfinished_reads()).map(|ring| &ring.work);
        let mut found: Vec<&Work> = all.chain(rings).filter(is_wanted).collect();
        found.sort_by_key(|work| work.tracker.received);

        let (mut report, folders) = (Report::default(), self.daemon.folders());
        for work in found {
            let mut seen = work.tracker.describe(now);
            if work.is_ring {
                seen = Unfinished { stage: Stage::Storage.into(), bytes: 0, age_ns: seen.idle_ns, ..seen };
            }
            // A file that is not open yet is most likely on its folder's drive.
            if let Some(folder) = work
                .label
                .as_ref()
                .filter(|_| seen.drive.is_empty())
                .and_then(|it| folders.get(&it.folder).ok())
            {
                seen.drive = folder.drive.name.to_string();
            }
            *report.counts.entry((seen.drive.clone(), seen.stage(), work.priority)).or_default() += 1;
            report.longest_idle_ns = report.longest_idle_ns.max(seen.idle_ns);
            if report.oldest.len() < query.most {
                let label = work.label.clone().unwrap_or_default();
                report.oldest.push(Unfinished {
                    job: self.job_name().into(),
                    uid: self.caller.peer.uid,
                    pid: self.caller.peer.pid,
                    folder: label.folder.clone(),
                    path: label.path.clone(),
                    device: work.device().into(),
                    direction: work.direction.into(),
                    priority: work.priority.into(),
                    length: work.len,
                    ..seen
                });
            }
        }
        report
    }
}

/// Logs work that has been idle for `patience`. While there is no work, this sleeps without a timer.
pub async fn log_stalls(daemon: Arc<Daemon>, patience: Duration) {
    loop {
        daemon.events.has_work.notified().await;
        loop {
            tokio::time::sleep(patience / 8).await;
            if daemon.events.unfinished.load(Ordering::Relaxed) == 0 {
                break;
            }
            let report =
                daemon.roster.ask(Query { uid: None, most: MOST_LOGGED, newly_idle: Some(patience) }).await;
            for it in &report.oldest {
                tracing::warn!(
                    job = ?printable(&it.job).to_string(),
                    pid = it.pid,
                    file = ?Printable(&proto::file_name(&it.folder, &it.path)).to_string(),
                    drive = it.drive,
                    stage = %it.stage(),
                    "a {} has made no progress for {} s",
                    it.direction(),
                    it.idle_ns / 1_000_000_000
                );
            }
            if let more @ 1.. = report.counts.values().sum::<u64>() - report.oldest.len() as u64 {
                tracing::warn!("{more} more have stalled; `gpuferry status --inflight` lists them");
            }
        }
    }
}
