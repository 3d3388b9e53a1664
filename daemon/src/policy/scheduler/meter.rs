//! Measures a drive's speed, which turns its queue time into bytes.

use std::time::Duration;

use super::floor::Floor;
use super::shares::{Scale, footprint};

/// The bounds of the short queue, however slow or fast the drive seems.
const MIN_SHORT: u64 = 2 << 20;
const MAX_SHORT: u64 = 64 << 20;

/// The window while a drive's rate is low or not known yet. A network filesystem needs more, or its latency would
/// keep the measured rate low, and so keep the window from growing.
pub const MIN_WINDOW: u64 = 32 << 20;
pub const MIN_NETWORK_WINDOW: u64 = 128 << 20;

/// The rate is sampled each time that the drive has been busy for this long.
const SAMPLE: Duration = Duration::from_millis(20);

/// A slow server finishes a whole window of chunks almost at once, so its rate shows only over seconds.
const HISTORY: Duration = Duration::from_secs(4);
/// A server that limits its clients lets a burst through at first, so fewer bytes than this show no rate.
const MIN_MEASURED: u64 = 128 << 20;
/// A drive counts as shared with another daemon for this long after it has moved bytes for one.
const PEER_MEMORY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Meter {
    queue_time: Duration,
    min_window: u64,
    short: u64,
    floor: Floor,
    /// `Scale::floor`, which every chunk needs and only a sample changes.
    floor_bytes: u64,
    /// In bytes a second while the drive is busy; 0 while it has moved too little to tell.
    pub rate: u64,
    /// The bytes and the busy time behind `rate`.
    history: (u64, Duration),
    chunks: u32,
    last_event: Duration,
    busy: Duration,
    moved: u64,
    last_for_peer: Option<Duration>,
}

impl Meter {
    pub fn new(queue_time: Duration, min_window: u64) -> Self {
        let mut meter = Self { queue_time, min_window, short: MIN_SHORT, ..Self::default() };
        meter.update_floor();
        meter
    }

    pub fn scale(&self) -> Scale {
        Scale {
            short: self.short,
            queue_time: self.queue_time,
            min_window: self.min_window,
            floor: self.floor_bytes,
        }
    }

    /// Starts to measure the drive's full speed anew.
    pub fn reset_floor(&mut self) {
        self.floor = Floor::default();
        self.update_floor();
    }

    fn update_floor(&mut self) {
        // A drive needs about four queue times in flight for its full speed. A slow one's short queue is longer already.
        let highest = ((4.0 * self.rate as f64 * self.queue_time.as_secs_f64()) as u64)
            .clamp(2 * self.short, 4 * self.short);
        // Several daemons measure too roughly to lower so high a floor again.
        let highest = if self.last_for_peer.is_some_and(|it| self.last_event < it + PEER_MEMORY) {
            2 * self.short
        } else {
            highest
        };
        self.floor_bytes = (highest as f64 * self.floor.level()) as u64;
    }

    /// The bytes that the drive moves in eight queue times, which covers a chunk's I/O and its copy.
    pub fn window(&self) -> u64 {
        (8 * self.short).clamp(self.min_window, self.scale().deep())
    }

    pub fn issued(&mut self, now: Duration) {
        self.add_busy_time(now);
        self.chunks += 1;
    }

    /// If the short queue is too small to saturate the drive, it drains within the queue time, and so grows.
    pub fn finished(&mut self, bytes: u64, now: Duration) {
        self.add_busy_time(now);
        self.chunks -= 1;
        self.moved += footprint(bytes);
        if self.busy >= SAMPLE {
            let sample = (self.moved as f64 * self.queue_time.div_duration_f64(self.busy)) as u64;
            self.floor.add_sample(sample as f64);
            self.short = ((3 * self.short + sample.min(2 * MAX_SHORT)) / 4).clamp(MIN_SHORT, MAX_SHORT);
            let (moved, busy) = (self.history.0 + self.moved, self.history.1 + self.busy);
            self.rate = if moved < MIN_MEASURED { 0 } else { (moved as f64 / busy.as_secs_f64()) as u64 };
            self.history = if busy < HISTORY { (moved, busy) } else { (moved / 2, busy / 2) };
            (self.busy, self.moved) = (Duration::ZERO, 0);
            self.update_floor();
        }
    }

    /// Counts bytes that the drive has moved for another daemon.
    pub fn moved_for_peer(&mut self, bytes: u64) {
        self.moved += if self.chunks > 0 { bytes } else { 0 };
        if bytes > 0 {
            self.last_for_peer = Some(self.last_event);
            self.update_floor();
        }
    }

    fn add_busy_time(&mut self, now: Duration) {
        if self.chunks > 0 {
            self.busy += now.saturating_sub(self.last_event);
        }
        self.last_event = now;
    }
}

/// The window that a meter arrives at, when the drive serves all of it at once with this latency.
#[cfg(test)]
fn settled_window(bytes_per_second: f64, latency: Duration) -> u64 {
    const CHUNK: u64 = 2 << 20;
    let (mut meter, mut now) = (Meter::new(Duration::from_millis(1), MIN_WINDOW), Duration::ZERO);
    while now < Duration::from_secs(2) {
        let chunks = meter.window() / CHUNK;
        (0..chunks).for_each(|_| meter.issued(now));
        now += latency.max(Duration::from_secs_f64((chunks * CHUNK) as f64 / bytes_per_second));
        (0..chunks).for_each(|_| meter.finished(CHUNK, now));
    }
    meter.window()
}

#[test]
fn the_window_grows_until_it_feeds_an_array() {
    let latency = Duration::from_millis(3);
    assert_eq!(settled_window(2e9, latency), MIN_WINDOW);
    assert!((50 << 20..60 << 20).contains(&settled_window(7e9, latency)));
    // At this latency, the smallest window would hold eight such drives to 11 GB/s.
    assert!(settled_window(56e9, latency) as f64 / latency.as_secs_f64() >= 56e9);
}

#[test]
fn a_slow_drive_never_seems_fast_when_its_chunks_finish_in_bursts() {
    let (mut meter, mut now) = (Meter::new(Duration::from_millis(20), MIN_NETWORK_WINDOW), Duration::ZERO);
    for _ in 0..20 {
        (0..32).for_each(|_| meter.issued(now));
        now += Duration::from_millis(1248);
        for _ in 0..32 {
            now += Duration::from_millis(1);
            meter.finished(4_000_000, now);
            assert!(meter.rate < 170_000_000, "{}", meter.rate);
        }
    }
    assert!(meter.rate > 70_000_000, "{}", meter.rate);
}

#[test]
fn a_first_burst_shows_no_rate_and_a_lasting_one_does() {
    let (mut meter, mut now) = (Meter::new(Duration::from_millis(20), MIN_NETWORK_WINDOW), Duration::ZERO);
    let rates = [32 << 20; 4].map(|bytes| {
        meter.issued(now);
        now += Duration::from_secs(1) / 32;
        meter.finished(bytes, now);
        meter.rate
    });
    assert_eq!(rates, [0, 0, 0, 1 << 30]);
}
