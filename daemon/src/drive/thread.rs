//! A drive's I/O thread. It runs the pipeline: it passes in commands, ring reads, results and the time.
//!
//! It hands file I/O, GPU copies and allocations to others and does not wait for them. It copies and registers
//! memory itself, but only a bounded amount on each pass. It blocks only where the kernel makes the submission
//! of an I/O wait for the filesystem or the drive.

use std::{
    collections::VecDeque,
    ptr,
    sync::{Arc, atomic::Ordering, mpsc::Receiver},
    time::{Duration, Instant},
};

use gpuferry_os::host_time;

use super::executor::{Admitted, Executor, Origin};
use super::mailbox::Command;
use super::peers::Peers;
use super::pipeline::{Counters, Pipeline, PoolKey};
use super::ring::{Ring, State};
use crate::engine::{ChunkResult, NO_WAIT};
use crate::policy::Scheduler;
use crate::resource::{
    Jobs,
    jobs::{KnownAccounts, RECHECK_INTERVAL},
};
use crate::transfer::{Failure, Outcome, Transfer};

/// The host pool is freed after this long without work.
const POOL_IDLE: Duration = Duration::from_secs(5);

/// While rings are open, a pass handles only this many of the engine's results for each ring, so that new
/// reads reach the drive during a burst of results.
const RESULTS_PER_RING: usize = 4;

/// The thread polls every ring on each pass, so their number is capped. A further ring is ended at once,
/// and its client sends ordinary transfers instead.
const MAX_RINGS: usize = 128;

/// A pass stops copying host memory after this many bytes, so that the drive's queue does not run empty.
const COPY_BYTES_PER_PASS: u64 = 1 << 20;

/// While the thread only polls rings, it yields this often, since their clients may need its CPU.
const YIELD_INTERVAL: Duration = Duration::from_micros(20);

pub struct IoThread {
    pipeline: Pipeline<Executor>,
    inbox: Receiver<Command>,
    peers: Option<Peers>,
    jobs: Arc<Jobs>,
    accounts: KnownAccounts,
    /// The version of the steered jobs that the pipeline has.
    jobs_version: u64,
    /// Whether a transfer or an arena has arrived since the clock was read.
    has_new_work: bool,
    has_cancels: bool,
    is_stopping: bool,
    /// When the pipeline last had a transfer.
    last_busy: Duration,
}

impl IoThread {
    pub fn run(
        executor: Executor,
        inbox: Receiver<Command>,
        counters: Arc<Counters>,
        scheduler: Scheduler,
        peers: Option<Peers>,
    ) {
        // Preemption between the two clock reads makes a sample too early, so the latest is the most exact.
        let epoch = || Instant::now() - host_time();
        let jobs = executor.jobs.clone();
        let mut pipeline = Pipeline::new(executor, scheduler, counters, epoch().max(epoch()));
        let now = host_time();
        pipeline.now = now;
        let (jobs_version, has_new_work, has_cancels, is_stopping) = Default::default();
        let mut thread = Self {
            pipeline,
            inbox,
            peers,
            jobs,
            accounts: KnownAccounts::default(),
            jobs_version,
            has_new_work,
            has_cancels,
            is_stopping,
            last_busy: now,
        };
        let (mut results, mut last_yield) = (VecDeque::new(), Duration::ZERO);
        while !(thread.is_stopping && thread.pipeline.is_idle()) {
            let deadline = thread.start_work();
            let is_busy = thread.end_drained_rings() || !results.is_empty();
            let timeout = if is_busy { NO_WAIT } else { thread.prepare_to_sleep(deadline) };
            thread.submit_and_collect(timeout, &mut results, &mut last_yield);
        }
    }

    /// Takes in new work and starts what may start. Returns when the pipeline next needs to run.
    fn start_work(&mut self) -> Option<Duration> {
        while self.receive() {}
        let Executor { registry, engine, .. } = &mut self.pipeline.backend;
        registry.start_pass(&mut **engine);
        self.take_from_rings();
        if std::mem::take(&mut self.has_cancels) {
            self.pipeline.stop_cancelled();
        }
        self.copy_on_host();
        // The time in a stage must not include the time before the work arrived.
        if std::mem::take(&mut self.has_new_work) {
            self.pipeline.now = host_time();
        }
        let version = self.jobs.version();
        if std::mem::replace(&mut self.jobs_version, version) != version {
            self.pipeline.steer(&self.jobs.steered());
        }
        let deadline = self.pipeline.issue_chunks();
        self.peers.iter().for_each(|peers| peers.publish(&mut self.pipeline.scheduler));
        deadline
    }

    /// Returns how long the thread may sleep. If it may, other threads will wake it from now on.
    fn prepare_to_sleep(&mut self, deadline: Option<Duration>) -> Option<Duration> {
        let (executor, is_idle) = (&self.pipeline.backend, self.pipeline.is_idle());
        if !executor.host_copies.is_empty() || executor.registry.has_work() || (self.is_stopping && is_idle) {
            return NO_WAIT;
        }
        let timeout = if is_idle && executor.pools.contains_key(&PoolKey::Host) {
            Some((self.last_busy + POOL_IDLE).saturating_sub(self.pipeline.now))
        } else {
            deadline.map(|deadline| deadline.saturating_sub(self.pipeline.now).min(RECHECK_INTERVAL))
        };
        executor.results.wakeup.set_sleeping(true);
        if !executor.results.is_empty() || self.receive() { NO_WAIT } else { timeout }
    }

    /// Submits the queued I/O, waits for at most `timeout`, and passes the results to the pipeline.
    fn submit_and_collect(
        &mut self,
        timeout: Option<Duration>,
        results: &mut VecDeque<ChunkResult>,
        last_yield: &mut Duration,
    ) {
        let was_idle = self.pipeline.is_idle();
        let executor = &mut self.pipeline.backend;
        executor.engine.submit_and_wait(timeout, results);
        executor.results.wakeup.set_sleeping(false);
        let from_engine = results.len();
        results.extend(std::iter::from_fn(|| executor.results.pop()));
        let postponed = match executor.rings.len() {
            0 => 0,
            rings => from_engine.saturating_sub(RESULTS_PER_RING * rings),
        };
        let only_polls = results.is_empty() && timeout == NO_WAIT && executor.host_copies.is_empty();

        let now = host_time();
        self.pipeline.now = now;
        self.pipeline.sample_times(|id, times| self.accounts.add_times(&self.jobs.accounts, id, times));
        self.peers.iter_mut().for_each(|peers| peers.read(&mut self.pipeline.scheduler, now));
        if only_polls && now - *last_yield >= YIELD_INTERVAL {
            *last_yield = now;
            std::thread::yield_now();
        }
        for ChunkResult { tag, bytes, status, copies } in results.drain(..results.len() - postponed) {
            if copies.capacity() > 0 {
                self.pipeline.backend.spare_lists.push(copies);
            }
            self.pipeline.handle_result(tag, bytes, status);
        }
        if !was_idle {
            self.last_busy = now;
        } else if now - self.last_busy >= POOL_IDLE {
            self.remove_pool(PoolKey::Host);
        }
    }

    /// Handles one request from another thread. Returns whether there was one.
    fn receive(&mut self) -> bool {
        let (executor, now) = (&mut self.pipeline.backend, self.pipeline.now);
        let Ok(command) = self.inbox.try_recv() else { return executor.mailbox.take_poll_request() };
        match command {
            Command::Start(transfer, on_done) => self.admit(transfer, Origin::Submitted(on_done)),
            Command::StartRing(binding) if executor.rings.len() == MAX_RINGS => {
                Ring::new(*binding, now).end()
            }
            Command::StartRing(binding) => drop(executor.rings.insert(Ring::new(*binding, now))),
            Command::CheckCancelled => self.has_cancels = true,
            Command::AddArena(key, arena) => {
                self.has_new_work = true;
                executor.add_arena(key, arena).into_iter().for_each(|it| self.pipeline.add_arena(key, it))
            }
            Command::RemovePool(key) => self.remove_pool(key),
            Command::ForgetBuffer(serial) => executor.registry.forget(serial),
            Command::ForgetStream(stream) => executor
                .personalities
                .remove(&stream)
                .into_iter()
                .for_each(|id| executor.engine.unregister_caller(id)),
            Command::Ping(is_pending) => is_pending.store(false, Ordering::Relaxed),
            Command::Stop => self.is_stopping = true,
        }
        true
    }

    fn admit(&mut self, mut transfer: Box<Transfer>, origin: Origin) {
        self.has_new_work = true;
        match (self.pipeline.backend.prepare(&mut transfer), origin) {
            (Ok((personality, plan)), origin) => {
                self.pipeline.admit(Admitted { transfer, origin, personality }, plan)
            }
            (Err(_), Origin::Ring { key, tag }) => {
                self.pipeline.backend.rings[key].refuse(tag, self.pipeline.now)
            }
            (Err(error), Origin::Submitted(on_done)) => {
                on_done(transfer, Outcome { failure: Some(Failure::Error(error)), ..Outcome::default() })
            }
        }
    }

    fn take_from_rings(&mut self) {
        let (rings, now) = (&self.pipeline.backend.rings, self.pipeline.now);
        for key in 0..if rings.is_empty() { 0 } else { rings.capacity() } {
            while let Some((tag, transfer)) =
                self.pipeline.backend.rings.get_mut(key).and_then(|it| it.take(now))
            {
                self.pipeline.counters.took_from_ring();
                match transfer {
                    Some(transfer) => self.admit(transfer, Origin::Ring { key, tag }),
                    None => self.pipeline.backend.rings[key].refuse(tag, now),
                }
            }
        }
    }

    /// Ends the rings that have drained, and returns whether any other must still be polled.
    fn end_drained_rings(&mut self) -> bool {
        let (rings, now) = (&mut self.pipeline.backend.rings, self.pipeline.now);
        while let Some((key, _)) = rings.iter().find(|(_, ring)| ring.state() == State::Drained) {
            rings.remove(key).end();
        }
        rings.iter_mut().fold(false, |must_poll, (_, ring)| ring.must_poll(now) | must_poll)
    }

    fn copy_on_host(&mut self) {
        let (pipeline, mut count, mut copied) = (&mut self.pipeline, 0, 0);
        while let Some(&tag) =
            pipeline.backend.host_copies.get(count).filter(|_| copied < COPY_BYTES_PER_PASS)
        {
            for (to, from, len) in pipeline.copies(tag) {
                // SAFETY: one end is the chunk's slot, and the other is a checked range of a buffer that its
                // transfer keeps mapped. A client that writes there meanwhile corrupts only its own data.
                unsafe { ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, len as usize) };
                copied += len;
            }
            count += 1;
        }
        if count > 0 {
            pipeline.now = host_time();
            (0..count)
                .for_each(|index| pipeline.handle_result(pipeline.backend.host_copies[index], 0, Ok(())));
            pipeline.backend.host_copies.drain(..count);
        }
    }

    fn remove_pool(&mut self, key: PoolKey) {
        self.pipeline.remove_pool(key);
        self.pipeline.backend.remove_pool(key);
    }
}
