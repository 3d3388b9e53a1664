//! Waits for another daemon's fetch, of whose end this daemon cannot be notified.

use std::time::{Duration, Instant};

use super::context::Context;

/// A daemon that has been fetching a block for this long may have been stopped. For as long again, no read waits.
const TIMEOUT: Duration = Duration::from_secs(10);
/// The other daemon's fetch may have a lower priority.
const URGENT_TIMEOUT: Duration = Duration::from_millis(100);

pub struct Polling<'a> {
    context: &'a Context,
    started: Instant,
    is_urgent: bool,
}

impl<'a> Polling<'a> {
    pub fn start(context: &'a Context, is_urgent: bool) -> Self {
        Self { context, started: Instant::now(), is_urgent }
    }

    /// Sleeps until it is time to look again, and returns false if it is time to give up. The longer the wait has
    /// been, the less a little more matters.
    pub async fn pause(&self) -> bool {
        let (waited, timed_out) = (self.started.elapsed(), &self.context.peer_timed_out);
        tokio::time::sleep((waited / 8).min(Duration::from_millis(20))).await;
        let mut timed_out = timed_out.lock();
        timed_out.take_if(|when| when.elapsed() >= TIMEOUT);
        if waited >= TIMEOUT {
            timed_out.get_or_insert_with(Instant::now);
        }
        timed_out.is_none() && !(self.is_urgent && waited >= URGENT_TIMEOUT)
    }
}
