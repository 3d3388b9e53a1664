//! Listing a session's unfinished work.

use std::time::Instant;

use gpuferry_proto::{Stage, Unfinished};

use super::{
    messages::{Query, Report},
    state::{Session, Work},
};

impl Session {
    pub(super) fn report(&self, query: Query) -> Report {
        let now = Instant::now();
        let is_wanted = |work: &&Work| {
            query.newly_idle.is_none_or(|idle| {
                work.tracker.idle_ns(now) >= idle.as_nanos() as u64 && work.tracker.claim_log()
            })
        };
        let all = self.transfers.values().map(|transfer| &transfer.work).chain(self.file_work.values());
        let rings =
            self.rings.values().filter(|ring| ring.control.has_unfinished_reads()).map(|ring| &ring.work);
        let mut found: Vec<&Work> = all.chain(rings).filter(is_wanted).collect();
        found.sort_by_key(|work| work.tracker.received);

        let (mut report, folders) = (Report::default(), self.context.dispatcher.folders());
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
            *report.backlog.counts.entry((seen.drive.clone(), seen.stage(), work.priority)).or_default() += 1;
            report.backlog.longest_idle_ns = report.backlog.longest_idle_ns.max(seen.idle_ns);
            if report.oldest.len() < query.limit {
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
