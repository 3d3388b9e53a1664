//! One progress bar for a whole copy, and its counts.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use anyhow::Result;
use indicatif::{HumanBytes, ProgressBar, ProgressState, ProgressStyle};

use crate::print;

/// The time left counts each file as this many bytes more, since a small file takes far longer than its bytes do.
const BYTES_PER_FILE: u64 = 256 << 10;

#[derive(Default)]
pub struct Counts {
    /// Those that have been found, and those that are done.
    pub files: [AtomicU64; 2],
    bytes: [AtomicU64; 2],
    pub skipped: AtomicU64,
    pub failures: AtomicU64,
}

pub struct Progress {
    /// It is drawn only on a terminal.
    bar: ProgressBar,
    pub counts: std::sync::Arc<Counts>,
    /// How often each byte is gone through: twice when copies are verified.
    passes: u64,
}

impl Progress {
    pub fn new(passes: u64) -> Result<Self> {
        let counts = std::sync::Arc::<Counts>::default();
        let shown = counts.clone();
        let totals = move |state: &ProgressState, to: &mut dyn std::fmt::Write| {
            let [found, done] = shown.files.each_ref().map(|it| it.load(Relaxed));
            let [all, moved] = shown.bytes.each_ref().map(|it| it.load(Relaxed));
            let rate = HumanBytes((moved as f64 / passes as f64 / state.elapsed().as_secs_f64()) as u64);
            let _ = write!(
                to,
                "{done}/{found} files, {}/{}, {rate}/s",
                HumanBytes(moved / passes),
                HumanBytes(all)
            );
        };
        let style =
            ProgressStyle::with_template("{wide_bar} {totals}, {eta} left")?.with_key("totals", totals);
        let bar = ProgressBar::new(0).with_style(style);
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(200));
        }
        Ok(Self { bar, counts, passes })
    }

    pub fn add_file(&self, size: u64) {
        self.counts.files[0].fetch_add(1, Relaxed);
        self.counts.bytes[0].fetch_add(size, Relaxed);
        self.bar.inc_length(size.saturating_mul(self.passes).saturating_add(BYTES_PER_FILE));
    }

    pub fn add_skipped(&self) {
        self.counts.skipped.fetch_add(1, Relaxed);
    }

    pub fn advance(&self, bytes: u64) {
        self.counts.bytes[1].fetch_add(bytes, Relaxed);
        self.bar.inc(bytes);
    }

    pub fn finish_file(&self) {
        self.counts.files[1].fetch_add(1, Relaxed);
        self.bar.inc(BYTES_PER_FILE);
    }

    /// Prints and counts a failure.
    pub fn report<T>(&self, result: Result<T>) -> Option<T> {
        let report = |error: &_| {
            self.counts.failures.fetch_add(1, Relaxed);
            self.bar.suspend(|| print::error(error));
        };
        result.inspect_err(report).ok()
    }

    pub fn hide(&self) {
        self.bar.finish_and_clear();
    }
}
