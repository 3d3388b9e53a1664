//! Waits for another daemon's fetch, of whose end this daemon cannot be notified.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// If no awaited block has come for this long, the other daemon may have been stopped. For as long again, no read
/// waits. One block may well take longer, behind many others on a slow source.
const TIMEOUT: Duration = Duration::from_secs(10);
/// The blocks that keep coming may be from a third daemon.
const MAX_WAIT: Duration = Duration::from_secs(60);
/// The other daemon's fetch may have a lower priority.
const MAX_URGENT_WAIT: Duration = Duration::from_millis(100);

/// How the waits of all this daemon's reads have gone lately.
#[derive(Default)]
pub struct Waits {
    last_success: Option<Instant>,
    timed_out: Option<Instant>,
}

pub struct Polling<'a> {
    waits: &'a Mutex<Waits>,
    max_wait: Duration,
    /// Set from the first pause until it gives up.
    started: Option<Instant>,
}

impl<'a> Polling<'a> {
    pub fn new(waits: &'a Mutex<Waits>, is_urgent: bool) -> Self {
        Self { waits, max_wait: if is_urgent { MAX_URGENT_WAIT } else { MAX_WAIT }, started: None }
    }

    /// Sleeps until it is time to look again, and returns false if it is time to give up. The longer the wait has
    /// been, the less a little more matters.
    pub async fn pause(&mut self) -> bool {
        let started = *self.started.get_or_insert_with(Instant::now);
        tokio::time::sleep((started.elapsed() / 8).min(Duration::from_millis(20))).await;
        let mut waits = self.waits.lock();
        waits.timed_out.take_if(|when| when.elapsed() >= TIMEOUT);
        if waits.last_success.map_or(started, |last| last.max(started)).elapsed() >= TIMEOUT {
            waits.timed_out.get_or_insert_with(Instant::now);
        }
        self.started.take_if(|_| waits.timed_out.is_some() || started.elapsed() >= self.max_wait).is_none()
    }
}

impl Drop for Polling<'_> {
    fn drop(&mut self) {
        if self.started.is_some() {
            self.waits.lock().last_success = Some(Instant::now());
        }
    }
}

#[test]
fn a_wait_goes_on_while_other_blocks_come_and_a_timeout_ends_every_wait() {
    let (waits, long_ago) = (Mutex::default(), Instant::now().checked_sub(TIMEOUT));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let pause = |is_urgent, started| {
        let mut polling = Polling::new(&waits, is_urgent);
        polling.started = started;
        runtime.block_on(polling.pause())
    };
    assert_eq!([pause(false, None), pause(false, long_ago), pause(true, long_ago)], [true, true, false]);
    waits.lock().last_success = long_ago;
    assert_eq!([pause(false, long_ago), pause(false, None)], [false, false]);
}
