//! The ways in which one timed loop moves its bytes.

use std::{
    collections::VecDeque,
    ops::Range,
    os::unix::fs::FileExt,
    slice,
    sync::atomic::Ordering,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::{StreamExt, executor::block_on, stream::FuturesUnordered};
use gpuferry_client::{Buffer, Direction, Open, Pending, Slice, Transfer, WriteMode, blocking::Client};

use super::{
    files::File,
    plan::{Engine, Pass},
    stats::Tally,
    worker::DISMISSED,
};

/// One transfer. A range lies in the buffer as it does in the file.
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
    pub fn run(&self, engine: Engine) -> Result<Tally> {
        match engine {
            Engine::Handle | Engine::Basic => block_on(self.through_daemon()),
            Engine::FastIo => self.double_buffered(),
            Engine::Buffered => self.baseline(false),
            Engine::Direct => self.baseline(true),
        }
    }

    /// The first of the steps, and the others while there is time.
    fn while_wanted<'s>(&self, steps: &'s [Step]) -> impl Iterator<Item = &'s Step> {
        let has_time =
            || !DISMISSED.load(Ordering::Relaxed) && self.deadline.is_none_or(|it| Instant::now() < it);
        steps.iter().take(1).chain(steps.iter().skip(1).take_while(move |_| has_time())).fuse()
    }

    async fn through_daemon(&self) -> Result<Tally> {
        let Pass { settings, route, copy, mode, .. } = self.pass;
        let file = self.file.reference();
        let submit = |step: &Step| {
            let (direction, submitted) = (step.direction, Instant::now());
            let mut transfer = Transfer::new(direction, &file)
                .segments([step.segment(self.buffer)])
                .route(route)
                .copy(copy)
                .mode(mode);
            transfer = match self.pass.by_block {
                true => transfer.tuning(super::Settings { io_parallel: 1, ..settings }.into()),
                false => transfer.tuning(settings.into()),
            };
            let pending = self.client.submit(transfer);
            async move { (direction, pending.await, submitted.elapsed()) }
        };
        let depth = (settings.queue_depth * settings.io_parallel) as usize;
        let (mut steps, mut in_flight, mut tally) =
            (self.while_wanted(self.steps), FuturesUnordered::new(), Tally::default());
        loop {
            if in_flight.is_empty() || !settings.sequential_requests {
                let room = depth - in_flight.len();
                in_flight.extend(steps.by_ref().take(room).map(submit));
            }
            let Some((direction, result, latency)) = in_flight.next().await else { return Ok(tally) };
            tally.completed(direction, &result?, latency);
        }
    }

    /// Copies into one half while the other is being written, as DeepSpeed's FastPersist does.
    fn double_buffered(&self) -> Result<Tally> {
        let file = self.client.open(Open::write(self.file.reference(), self.pass.mode))?;
        let (mut tally, mut in_flight) = (Tally::default(), VecDeque::new());
        let finish = |tally: &mut Tally, (pending, since): (Pending, Instant)| {
            pending.wait().map(|done| tally.completed(Direction::Write, &done, since.elapsed()))
        };
        for (start, half) in (0..self.buffer.len()).step_by(self.host[0].len()).zip(self.host.iter().cycle())
        {
            if let Some(earlier) = (in_flight.len() == 2).then(|| in_flight.pop_front()).flatten() {
                finish(&mut tally, earlier)?;
            }
            let (len, started) = (half.len().min(self.buffer.len() - start), Instant::now());
            self.buffer.copy_to(start, &mut half.bytes_mut()?[..len])?;
            tally.stages[2] += started.elapsed();
            let write = Transfer::write(&file).segment(start as u64, half.slice(0, len));
            in_flight
                .push_back((self.client.submit(write.tuning(self.pass.settings.into())), Instant::now()));
        }
        in_flight.into_iter().try_for_each(|rest| finish(&mut tally, rest))?;
        let started = Instant::now();
        self.client.commit(file)?;
        tally.stages[3] += started.elapsed();
        Ok(tally)
    }

    /// Plain calls in this process, with GPU memory copied whole before and after.
    fn baseline(&self, direct: bool) -> Result<Tally> {
        let (file, mut tally) = (self.file.open(direct)?, Tally::default());
        tally.name("none", "", if direct { "direct" } else { "buffered" }, "");
        let (memory, bounces) = (self.host.first().unwrap_or(self.buffer), !self.host.is_empty());
        let mut bytes = memory.bytes_mut()?;
        if bounces && self.pass.writes() {
            timed(&mut tally.stages[2], || self.buffer.copy_to(0, &mut bytes))?;
        }
        let start = bytes.as_mut_ptr() as usize;
        // Each block of a loop by blocks is durable by itself, as through the daemon.
        let (sync_each, sync_last) = match self.pass.mode == WriteMode::Sync && self.pass.writes() {
            true => (self.pass.by_block, !self.pass.by_block),
            false => (false, false),
        };
        let share = |steps| -> Result<Tally> {
            let mut tally = Tally::default();
            for step in self.while_wanted(steps) {
                // SAFETY: `bytes` borrows the buffer until the threads have ended, and the steps'
                // ranges lie inside it and apart.
                let block = unsafe {
                    slice::from_raw_parts_mut((start + step.range.start as usize) as *mut u8, step.len())
                };
                let started = Instant::now();
                timed(&mut tally.stages[1], || match step.direction {
                    Direction::Read => file.read_exact_at(block, step.range.start),
                    Direction::Write => file.write_all_at(block, step.range.start),
                })
                .with_context(|| format!("cannot {} the test file", step.direction))?;
                if sync_each && step.direction == Direction::Write {
                    timed(&mut tally.stages[3], || file.sync_all())?;
                }
                tally.count(step.direction, step.len() as u64, started.elapsed());
            }
            Ok(tally)
        };
        let shares = self.steps.chunks(self.steps.len().div_ceil(self.pass.settings.io_parallel as usize));
        thread::scope(|scope| {
            let threads: Vec<_> =
                shares.map(|steps| thread::Builder::new().spawn_scoped(scope, || share(steps))).collect();
            threads.into_iter().try_for_each(|thread| {
                thread?.join().ok().context("a thread failed")?.map(|it| tally.add(&it))
            })
        })?;
        if sync_last {
            timed(&mut tally.stages[3], || file.sync_all())?;
        }
        if bounces && self.pass.reads() {
            timed(&mut tally.stages[2], || self.buffer.copy_from(0, &bytes))?;
        }
        Ok(tally)
    }
}

fn timed<T>(total: &mut Duration, work: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let result = work();
    *total += started.elapsed();
    result
}
