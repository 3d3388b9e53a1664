//! Folders' rate limits.
//!
//! A folder's allowance goes to the queue that the scheduler would serve first. To prevent starvation, every
//! eighth chunk goes to a queue that has waited too long, whatever its priority or share.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

/// After waiting this long, a priority goes ahead of higher ones, and a rate-limited queue is overdue.
pub const MAX_WAIT: Duration = Duration::from_millis(250);

/// A folder or a job saves up at most this much unused allowance, and one chunk spends at most this much.
const BURST: Duration = Duration::from_millis(50);

/// Given the time up to which an allowance is spent, returns that time after spending more bytes.
pub fn spend(spent_until: Duration, bytes: u64, bytes_per_second: u64, now: Duration) -> Duration {
    spent_until.max(now.saturating_sub(BURST))
        + Duration::from_secs_f64(bytes as f64 / bytes_per_second as f64)
}

/// Returns the time up to which an allowance is spent after a change of its rate. The bytes that are owed stay owed.
pub fn change_rate(spent_until: Duration, [old, new]: [u64; 2], now: Duration) -> Duration {
    let owed = |time: Duration| Duration::try_from_secs_f64(time.as_secs_f64() * old as f64 / new as f64);
    spent_until.checked_sub(now).map_or(spent_until, |time| now.saturating_add(owed(time).unwrap_or(time)))
}

pub fn burst_bytes(bytes_per_second: u64) -> u64 {
    (bytes_per_second as f64 * BURST.as_secs_f64()) as u64
}

/// A folder's rate limit.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct RateLimit {
    /// The folder's id, which stays the same across reloads.
    pub folder: u64,
    pub bytes_per_second: u64,
}

/// A queue's place among those that wait for a folder: when it began to wait, and a number to break ties.
type Place = (Duration, u64);

/// A connection's ready transfers of one priority under one limit, by arrival number.
#[derive(Default)]
pub struct Queue {
    pub limit: Option<RateLimit>,
    pub ready: BTreeMap<u64, usize>,
    place: Option<Place>,
}

impl Queue {
    pub fn new(limit: Option<RateLimit>) -> Self {
        Self { limit, ..Self::default() }
    }

    pub fn max_bytes(&self) -> u64 {
        self.limit.map_or(u64::MAX, |limit| burst_bytes(limit.bytes_per_second))
    }
}

#[derive(Default)]
struct Allowance {
    /// When the folder may next issue.
    next_issue: Duration,
    waiting: BTreeSet<Place>,
    chunks: u64,
}

/// Why a queue may issue now. Overdue queues sort first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Turn {
    Overdue,
    Allowed,
}

#[derive(Default)]
pub struct Rates {
    folders: HashMap<u64, Allowance>,
    next_place: u64,
}

impl Rates {
    /// Charges the folder for the bytes that a queue has just issued, and updates the queue's place.
    pub fn update(&mut self, queue: &mut Queue, issued: u64, now: Duration) {
        let Some(limit) = queue.limit else { return };
        let allowance = self.folders.entry(limit.folder).or_default();
        if issued > 0 {
            allowance.chunks += 1;
            allowance.next_issue = spend(allowance.next_issue, issued, limit.bytes_per_second, now);
        }
        if let Some(place) = queue.place.take_if(|_| issued > 0 || queue.ready.is_empty()) {
            allowance.waiting.remove(&place);
        }
        if queue.place.is_none() && !queue.ready.is_empty() {
            self.next_place += 1;
            allowance.waiting.insert(*queue.place.insert((now, self.next_place)));
        }
    }

    pub fn turn(&self, queue: &Queue, now: Duration) -> Option<Turn> {
        let Some(allowance) = queue.limit.and_then(|limit| self.folders.get(&limit.folder)) else {
            return Some(Turn::Allowed);
        };
        match allowance.waiting.first().filter(|(since, _)| now.saturating_sub(*since) >= MAX_WAIT) {
            _ if allowance.next_issue > now => None,
            Some(&first) if allowance.chunks.is_multiple_of(8) => {
                (queue.place == Some(first)).then_some(Turn::Overdue)
            }
            _ => Some(Turn::Allowed),
        }
    }

    /// The earliest time at which a folder with waiting queues may issue again.
    pub fn next_allowance(&self, now: Duration) -> Option<Duration> {
        let wanted = self.folders.values().filter(|folder| !folder.waiting.is_empty());
        wanted.map(|folder| folder.next_issue).filter(|&time| time > now).min()
    }
}
