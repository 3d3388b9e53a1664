//! The engines that move the bytes of one timed loop.

use std::{
    collections::VecDeque,
    ops::Range,
    os::unix::fs::FileExt,
    slice,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::{StreamExt, executor::block_on, stream::FuturesUnordered};
use gpuferry_client::{
    Buffer, Direction, Open, Pending, Sharing, Slice, Transfer, WriteMode, blocking::Client,
};

use super::files::File;
use super::plan::{Engine, Pass, Settings};
use super::stats::{COPY, STORAGE, SYNC, Stats};

/// Set when the coordinator closes the worker's input, to end the current loop early.
pub static STOP_REQUESTED: AtomicBool = AtomicBool::new(false);

/// One transfer. Its range has the same offsets in the buffer as in the file.
pub struct Step {
    pub direction: Direction,
    pub range: Range<u64>,
}

impl Step {
    fn len(&self) -> usize {
        (self.range.end - self.range.start) as usize
    }

    pub fn segment(&self, buffer: &Buffer) -> (u64, Slice) {
        (self.range.start, buffer.slice(self.range.start as usize, self.len()))
    }
}

pub struct Job<'a> {
    pub client: &'a Client,
    pub file: &'a File,
    pub buffer: &'a Buffer,
    /// Host memory for the engines that copy through it themselves.
    pub host: &'a [Buffer],
    pub pass: Pass,
    pub steps: &'a [Step],
    pub deadline: Option<Instant>,
}

impl Job<'_> {
    pub fn run(&self, engine: Engine) -> Result<Stats> {
        match engine {
            Engine::Handle | Engine::Basic => block_on(self.through_daemon()),
            Engine::FastIo => self.double_buffered(),
            Engine::Buffered => self.baseline(false),
            Engine::Direct => self.baseline(true),
        }
    }

    /// Yields the first step always, and the others until the deadline passes or a stop is requested.
    fn until_stopped<'s>(&self, steps: &'s [Step]) -> impl Iterator<Item = &'s Step> {
        let has_time =
            || !STOP_REQUESTED.load(Ordering::Relaxed) && self.deadline.is_none_or(|it| Instant::now() < it);
        steps.iter().take(1).chain(steps.iter().skip(1).take_while(move |_| has_time())).fuse()
    }

    async fn through_daemon(&self) -> Result<Stats> {
        let Pass { settings, route, copy, mode, .. } = self.pass;
        let file = self.file.reference();
        let tuning = if self.pass.by_block { Settings { io_parallel: 1, ..settings } } else { settings };
        let submit = |step: &Step| {
            let (direction, submitted) = (step.direction, Instant::now());
            let transfer =
                Transfer::new(direction, &file).sharing(Sharing::Never).segments([step.segment(self.buffer)]);
            let pending =
                self.client.submit(transfer.route(route).copy(copy).mode(mode).tuning(tuning.into()));
            async move { (direction, pending.await, submitted.elapsed()) }
        };
        let depth = (settings.queue_depth * settings.io_parallel) as usize;
        let (mut steps, mut in_flight, mut stats) =
            (self.until_stopped(self.steps), FuturesUnordered::new(), Stats::default());
        loop {
            if in_flight.is_empty() || !settings.sequential_requests {
                let room = depth - in_flight.len();
                in_flight.extend(steps.by_ref().take(room).map(submit));
            }
            let Some((direction, result, latency)) = in_flight.next().await else { return Ok(stats) };
            stats.completed(direction, &result?, latency);
        }
    }

    /// Copies into one half while the other is being written, as DeepSpeed's FastPersist does.
    fn double_buffered(&self) -> Result<Stats> {
        let file = self.client.open(Open::write(self.file.reference(), self.pass.mode))?;
        let (mut stats, mut in_flight) = (Stats::default(), VecDeque::new());
        let finish = |stats: &mut Stats, (pending, since): (Pending, Instant)| {
            pending.wait().map(|done| stats.completed(Direction::Write, &done, since.elapsed()))
        };
        for (start, half) in (0..self.buffer.len()).step_by(self.host[0].len()).zip(self.host.iter().cycle())
        {
            if let Some(earlier) = (in_flight.len() == 2).then(|| in_flight.pop_front()).flatten() {
                finish(&mut stats, earlier)?;
            }
            let (len, started) = (half.len().min(self.buffer.len() - start), Instant::now());
            self.buffer.copy_to(start, &mut half.bytes_mut()?[..len])?;
            stats.stages[COPY] += started.elapsed();
            let write = Transfer::write(&file).segment(start as u64, half.slice(0, len));
            in_flight
                .push_back((self.client.submit(write.tuning(self.pass.settings.into())), Instant::now()));
        }
        in_flight.into_iter().try_for_each(|rest| finish(&mut stats, rest))?;
        timed(&mut stats.stages[SYNC], || self.client.commit(file))?;
        Ok(stats)
    }

    /// Calls `pread` and `pwrite` in this process. GPU memory is copied whole, before writes and after reads.
    fn baseline(&self, direct: bool) -> Result<Stats> {
        let (file, mut stats) = (self.file.open(direct)?, Stats::default());
        stats.add_labels("none", "", if direct { "direct" } else { "buffered" }, "");
        let (memory, bounces) = (self.host.first().unwrap_or(self.buffer), !self.host.is_empty());
        let mut bytes = memory.bytes_mut()?;
        if bounces && self.pass.writes() {
            timed(&mut stats.stages[COPY], || self.buffer.copy_to(0, &mut bytes))?;
        }
        let start = bytes.as_mut_ptr() as usize;
        // When each block is a transfer, each is synced separately, as the daemon would do.
        let syncs = self.pass.mode == WriteMode::Sync && self.pass.writes();
        let (sync_each, sync_last) = (syncs && self.pass.by_block, syncs && !self.pass.by_block);
        let share = |steps| -> Result<Stats> {
            let mut stats = Stats::default();
            for step in self.until_stopped(steps) {
                // SAFETY: `bytes` borrows the buffer until the threads have ended, and the steps' ranges are
                // inside it and disjoint.
                let block = unsafe {
                    slice::from_raw_parts_mut((start + step.range.start as usize) as *mut u8, step.len())
                };
                let started = Instant::now();
                timed(&mut stats.stages[STORAGE], || match step.direction {
                    Direction::Read => file.read_exact_at(block, step.range.start),
                    Direction::Write => file.write_all_at(block, step.range.start),
                })
                .with_context(|| format!("cannot {} the test file", step.direction))?;
                if sync_each && step.direction == Direction::Write {
                    timed(&mut stats.stages[SYNC], || file.sync_all())?;
                }
                stats.count(step.direction, step.len() as u64, started.elapsed());
            }
            Ok(stats)
        };
        let shares = self.steps.chunks(self.steps.len().div_ceil(self.pass.settings.io_parallel as usize));
        thread::scope(|scope| {
            let threads: Vec<_> =
                shares.map(|steps| thread::Builder::new().spawn_scoped(scope, || share(steps))).collect();
            threads.into_iter().try_for_each(|thread| {
                thread?.join().ok().context("a thread failed")?.map(|it| stats.add(&it))
            })
        })?;
        if sync_last {
            timed(&mut stats.stages[SYNC], || file.sync_all())?;
        }
        if bounces && self.pass.reads() {
            timed(&mut stats.stages[COPY], || self.buffer.copy_from(0, &bytes))?;
        }
        Ok(stats)
    }
}

fn timed<T>(total: &mut Duration, work: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let result = work();
    *total += started.elapsed();
    result
}
