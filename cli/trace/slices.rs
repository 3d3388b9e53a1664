//! Writes transfers as slices. Each job and rank is a process, with enough lanes for its concurrent
//! transfers.

use std::{
    collections::{BTreeSet, HashMap},
    sync::LazyLock,
};

use gpuferry_client::{Direction, proto};
use gpuferry_os::text::printable;
use serde::Serialize;

use super::chrome::{Events, Text, Track};
use super::time::Time;
use crate::observe::file;

/// The first process id for jobs. Lower ones are for the counters of daemons and GPUs.
pub const FIRST_PID: u64 = 10_000;

static STAGES: LazyLock<[Text; 4]> =
    LazyLock::new(|| ["queued", "storage", "copy", "sync"].map(|name| Text::new(name, None::<&()>)));

#[derive(Default)]
struct Process {
    pid: u64,
    /// The end time of each lane's last slice, and the lane's number.
    lanes: BTreeSet<(Time, u64)>,
    /// The lanes that have a second thread, for copies.
    copying: BTreeSet<u64>,
}

pub struct Slices {
    host: String,
    processes: HashMap<(String, String), Process>,
}

#[derive(Serialize)]
struct Details<'a> {
    bytes: u64,
    drive: &'a str,
    device: &'a str,
    route: &'a str,
    priority: &'a str,
    client_pid: u32,
    #[serde(skip_serializing_if = "str::is_empty")]
    reason: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a str>,
}

fn text_of(event: &proto::WatchResponse, done: &proto::Completion) -> Text {
    let details = Details {
        bytes: done.bytes,
        drive: &event.drive,
        device: &event.device,
        route: done.route().name(),
        priority: event.priority().name(),
        client_pid: event.pid,
        reason: &done.reason,
        error: done.error.as_ref().map(|it| &*it.message),
    };
    let failed = if done.error.is_some() { " (failed)" } else { "" };
    Text::new(
        &[event.direction().name(), " ", &file(&event.folder, &event.path), failed].concat(),
        Some(&details),
    )
}

impl Slices {
    pub fn new(host: String) -> Self {
        Self { host, processes: HashMap::new() }
    }

    fn process(&mut self, events: &mut Events, job: &str, rank: &str) -> &mut Process {
        let pid = FIRST_PID + self.processes.len() as u64;
        self.processes.entry((job.into(), rank.into())).or_insert_with(|| {
            let rank = if rank.is_empty() { String::new() } else { format!(" rank {}", printable(rank)) };
            events.name_process(pid, &format!("gpuferry {}: {}{rank}", self.host, printable(job)));
            Process { pid, ..Process::default() }
        })
    }

    pub fn completed<'a>(&mut self, events: &mut Events, event: &'a proto::WatchResponse) {
        let process = self.process(events, &event.job, event.labels.as_ref().map_or("", |it| &it.rank));
        // The reads of one ring mostly differ only in their times, so their text is made once.
        let mut last: Option<(&proto::Completion, Text)> = None;
        for done in event.completion.iter().chain(&event.more) {
            let shown = |it: &'a proto::Completion| (it.bytes, it.route, &it.reason, &it.error);
            last.take_if(|(earlier, _)| shown(earlier) != shown(done));
            let (_, text) = last.get_or_insert_with(|| (done, text_of(event, done)));
            process.completed(events, event.direction(), text, done);
        }
    }

    /// Adds a transfer that is still in flight at `now`, so that a stall shows in the trace.
    pub fn unfinished(&mut self, events: &mut Events, it: &proto::Unfinished, now: Time) {
        let start = now - it.age_ns as Time;
        let track = self.process(events, &it.job, "").place(events, start, it.age_ns);
        let details = Details {
            bytes: it.bytes,
            drive: &it.drive,
            device: &it.device,
            route: it.route().name(),
            priority: it.priority().name(),
            client_pid: it.pid,
            reason: "",
            error: None,
        };
        let name = format!("{} {} (unfinished: {})", it.direction(), file(&it.folder, &it.path), it.stage());
        events.slice(track, &Text::new(&name, Some(&details)), start, it.age_ns);
    }
}

impl Process {
    /// Finds a track that is free from `start` on. Slices arrive roughly in order of their end times, so the
    /// lane that was freed last leaves the smallest gap.
    fn place(&mut self, events: &mut Events, start: Time, length: u64) -> Track {
        let free = self.lanes.range(..(start, 0)).next_back().copied();
        let lane = free.map_or(self.lanes.len() as u64, |(_, lane)| lane);
        let track = Track { pid: self.pid, tid: 2 * lane + 1 };
        match free {
            Some(free) => drop(self.lanes.remove(&free)),
            None => events.name_thread(track, &format!("lane {lane}")),
        }
        self.lanes.insert((start + length as Time, lane));
        track
    }

    fn completed(
        &mut self,
        events: &mut Events,
        direction: Direction,
        text: &Text,
        done: &proto::Completion,
    ) {
        let Some(time) = done.timing else { return };
        let start = time.start_unix_ns as Time;
        let track = self.place(events, start, time.total_ns);
        events.slice(track, text, start, time.total_ns);

        // The daemon reports only each stage's total time. So draw the first of storage and copy right after
        // the queueing, and the second right before the sync.
        let queued = time.queued_ns.min(time.total_ns);
        let moved = time.total_ns.saturating_sub(time.sync_ns).max(queued);
        let span = |length: u64, is_first| {
            let length = length.min(moved - queued);
            (if is_first { queued } else { moved - length }, length)
        };
        let copies_first = direction == Direction::Write && time.copy_ns > 0;
        // Copies get their own track, since they overlap storage without nesting in it.
        let beside = Track { tid: track.tid + 1, ..track };
        if time.copy_ns > 0 && self.copying.insert(track.tid) {
            events.name_thread(beside, &format!("lane {} copies", track.tid / 2));
        }
        let [queued_text, storage, copy, sync] = &*STAGES;
        let stages = [
            (track, queued_text, (0, queued)),
            (track, storage, span(time.storage_ns, !copies_first)),
            (beside, copy, span(time.copy_ns, copies_first)),
            (track, sync, (moved, time.total_ns - moved)),
        ];
        for (track, name, (offset, length)) in stages.into_iter().filter(|(_, _, span)| span.1 > 0) {
            events.slice(track, name, start + offset as Time, length);
        }
    }
}
