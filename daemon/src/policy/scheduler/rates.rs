//! Folders' rate limits.
//!
//! A folder's allowance goes to whoever the scheduler would serve first. But every eighth chunk
//! goes to whoever has waited too long for it, whatever their priority or share.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

/// A priority that has waited this long is asked first, and a queue is next for its folder's allowance.
pub const MAX_WAIT: Duration = Duration::from_millis(250);

/// How much unused allowance a folder saves up, and the most that one chunk spends.
const BURST: Duration = Duration::from_millis(50);

/// A folder's rate limit.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct RateLimit {
    /// The same for a folder across reloads.
    pub folder: u64,
    pub bytes_per_second: u64,
}

/// A place in the line for a folder's allowance: since when, and a number to break ties.
type Ticket = (Duration, u64);

/// A connection's ready transfers of one priority under one limit, by arrival number.
#[derive(Default)]
pub struct Queue {
    pub limit: Option<RateLimit>,
    pub ready: BTreeMap<u64, usize>,
    ticket: Option<Ticket>,
}

impl Queue {
    pub fn new(limit: Option<RateLimit>) -> Self {
        Self { limit, ..Self::default() }
    }

    pub fn max_bytes(&self) -> u64 {
        self.limit.map_or(u64::MAX, |limit| (limit.bytes_per_second as f64 * BURST.as_secs_f64()) as u64)
    }
}

#[derive(Default)]
struct Allowance {
    /// When the folder may next issue.
    paid_until: Duration,
    line: BTreeSet<Ticket>,
    chunks: u64,
}

/// Whether a queue may issue now. Those that may are in the order to take them.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Turn {
    Overdue,
    Allowed,
}

#[derive(Default)]
pub struct Rates {
    folders: HashMap<u64, Allowance>,
    tickets: u64,
}

impl Rates {
    /// Charges what a queue has just issued, if anything, and keeps its place in the line true.
    pub fn update(&mut self, queue: &mut Queue, issued: u64, now: Duration) {
        let Some(limit) = queue.limit else { return };
        let allowance = self.folders.entry(limit.folder).or_default();
        if issued > 0 {
            allowance.chunks += 1;
            let cost = Duration::from_secs_f64(issued as f64 / limit.bytes_per_second as f64);
            allowance.paid_until = allowance.paid_until.max(now.saturating_sub(BURST)) + cost;
        }
        if let Some(ticket) = queue.ticket.take_if(|_| issued > 0 || queue.ready.is_empty()) {
            allowance.line.remove(&ticket);
        }
        if queue.ticket.is_none() && !queue.ready.is_empty() {
            self.tickets += 1;
            allowance.line.insert(*queue.ticket.insert((now, self.tickets)));
        }
    }

    pub fn turn(&self, queue: &Queue, now: Duration) -> Option<Turn> {
        let Some(allowance) = queue.limit.and_then(|limit| self.folders.get(&limit.folder)) else {
            return Some(Turn::Allowed);
        };
        match allowance.line.first().filter(|(since, _)| now.saturating_sub(*since) >= MAX_WAIT) {
            _ if allowance.paid_until > now => None,
            Some(&first) if allowance.chunks.is_multiple_of(8) => {
                (queue.ticket == Some(first)).then_some(Turn::Overdue)
            }
            _ => Some(Turn::Allowed),
        }
    }

    /// When a folder that somebody waits for next has allowance.
    pub fn next_allowance(&self, now: Duration) -> Option<Duration> {
        self.folders
            .values()
            .filter(|it| !it.line.is_empty() && it.paid_until > now)
            .map(|it| it.paid_until)
            .min()
    }
}
