//! Waits for another daemon's fetch, of whose end this daemon cannot be notified.

use std::time::{Duration, Instant};

use super::context::Context;

/// A read gives up once no other daemon has shown for this long that it is fetching. For as long again, others give up
/// at once. The fetch itself may take much longer, behind many others on a slow source.
const TIMEOUT: Duration = Duration::from_secs(5);
/// The daemon that is fetching may be a third one.
const MAX_WAIT: Duration = Duration::from_secs(60);
/// The other daemon's fetch may have a lower priority.
const MAX_URGENT_WAIT: Duration = Duration::from_millis(100);

pub struct Polling<'a> {
    context: &'a Context,
    max_wait: Duration,
    /// The time of the first pause.
    started: Option<Instant>,
}

impl<'a> Polling<'a> {
    pub fn new(context: &'a Context, is_urgent: bool) -> Self {
        Self { context, max_wait: if is_urgent { MAX_URGENT_WAIT } else { MAX_WAIT }, started: None }
    }

    /// Sleeps until it is time to look again, and returns false if it is time to give up. The longer the wait has
    /// been, the less a little more matters.
    pub async fn pause(&mut self) -> bool {
        let waited = self.started.get_or_insert_with(Instant::now).elapsed();
        tokio::time::sleep((waited / 8).min(Duration::from_millis(20))).await;
        let mut timed_out = self.context.peer_timed_out.lock();
        let is_doubted = waited >= TIMEOUT || timed_out.is_some_and(|when| when.elapsed() < TIMEOUT);
        if is_doubted && !self.context.is_peer_fetching(TIMEOUT) {
            if waited >= TIMEOUT {
                *timed_out = Some(Instant::now());
            }
            return false;
        }
        waited < self.max_wait
    }
}
