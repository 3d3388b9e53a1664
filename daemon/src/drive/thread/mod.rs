//! A drive's I/O thread: its loop, the transfers that it holds, and whose chunk goes next. It never blocks.

mod stages;

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use gpuferry_os::host_time;
use gpuferry_proto::Error;
use slab::Slab;

use super::{
    active::{Active, Origin},
    counters::Counters,
    mailbox::{Command, Inbox, Mailbox},
    peers::Peers,
    pool::{Pool, PoolKey, Slot},
    registry::Registry,
    ring::Ring,
};
use crate::{
    base::{Result, Workers},
    engine::{Engine, ResultQueue, Wait},
    policy::{Chunk, Next, Scheduler},
    transfer::{DataPath, Failure, Outcome, Transfer, cancelled},
};

/// The host pool is freed after this long without work.
const POOL_IDLE: Duration = Duration::from_secs(5);

/// A turn gives up after this many transfers have found their pool full, so that thousands of waiting
/// ones cost no more than a few.
const MISSES_PER_TURN: u32 = 16;

/// With rings, a burst of results is taken a few at a time, so that the drive has its next reads meanwhile.
const RESULTS_PER_RING: usize = 4;

/// Each costs every turn a look. Further ones are ended at once, and their clients send transfers.
const MAX_RINGS: usize = 128;

const YIELD_INTERVAL: Duration = Duration::from_micros(20);

/// A chunk in flight. Its transfer stays, and keeps the file and the client's memory, until it is gone.
struct Flight {
    transfer: usize,
    chunk: Chunk,
    slot: Option<Slot>,
    /// Whether its next result ends a GPU copy, and not file I/O.
    is_copying: bool,
    /// Bytes of its I/O done so far.
    moved: u64,
    failure: Option<Failure>,
}

pub struct IoThread {
    engine: Box<dyn Engine>,
    results: ResultQueue,
    mailbox: Mailbox,
    counters: Arc<Counters>,
    scheduler: Scheduler,
    peers: Option<Peers>,
    /// The scheduler's clock, which is read once a turn.
    now: Duration,
    last_yield: Duration,
    /// When a rate limit lets more through.
    alarm: Option<Duration>,
    /// The engine's numbers for streams' credentials.
    personalities: HashMap<u64, u16>,
    transfers: Slab<Active>,
    rings: Slab<Ring>,
    arrivals: u64,
    flights: Slab<Flight>,
    pools: HashMap<PoolKey, Pool>,
    registry: Registry,
    host_copies: VecDeque<usize>,
    spare_lists: Vec<Vec<(u64, u64, u64)>>,
    allocator: Workers,
    has_cancels: bool,
    stopping: bool,
}

impl IoThread {
    pub fn new(
        engine: Box<dyn Engine>,
        results: ResultQueue,
        mailbox: Mailbox,
        counters: Arc<Counters>,
        queue_time: Duration,
        peers: Option<Peers>,
    ) -> Self {
        Self {
            engine,
            results,
            mailbox,
            counters,
            scheduler: Scheduler::new(queue_time),
            peers,
            now: host_time(),
            last_yield: Duration::ZERO,
            alarm: None,
            personalities: HashMap::new(),
            transfers: Slab::new(),
            rings: Slab::new(),
            arrivals: 0,
            flights: Slab::new(),
            pools: HashMap::new(),
            registry: Registry::default(),
            host_copies: VecDeque::new(),
            spare_lists: Vec::new(),
            allocator: Workers::new("ferry-alloc", 1),
            has_cancels: false,
            stopping: false,
        }
    }

    pub fn run(mut self, inbox: Inbox) {
        let mut results = VecDeque::new();
        while !(self.stopping && self.transfers.is_empty()) {
            while self.receive(&inbox) {}
            self.take_from_rings();
            self.stop_cancelled();
            self.copy_on_host();
            self.issue_chunks();
            self.peers.iter().for_each(|peers| peers.publish(&mut self.scheduler));
            self.counters.show_pools(self.pools.values());

            let mut wait =
                if self.tend_rings() || !results.is_empty() { Wait::No } else { self.how_long_to_wait() };
            if wait != Wait::No {
                self.results.wakeup.set_sleeping(true);
                if self.receive(&inbox) {
                    wait = Wait::No;
                }
            }
            let idle_since = (wait != Wait::No && self.transfers.is_empty()).then_some(self.now);
            self.engine.turn(wait, &mut results);
            self.results.wakeup.set_sleeping(false);
            self.now = host_time();
            self.peers.iter_mut().for_each(|peers| peers.read(&mut self.scheduler, self.now));
            // A thread that only watches rings must not keep their clients from its CPU.
            if results.is_empty()
                && wait == Wait::No
                && self.host_copies.is_empty()
                && self.now - self.last_yield >= YIELD_INTERVAL
            {
                self.last_yield = self.now;
                std::thread::yield_now();
            }
            let count = if self.rings.is_empty() { usize::MAX } else { RESULTS_PER_RING * self.rings.len() };
            results.drain(..count.min(results.len())).for_each(|result| self.handle_result(result));
            if idle_since.is_some_and(|since| self.now - since >= POOL_IDLE) {
                self.close_pool(PoolKey::Host);
            }
        }
    }

    fn how_long_to_wait(&self) -> Wait {
        if !self.host_copies.is_empty() || (self.stopping && self.transfers.is_empty()) {
            Wait::No
        } else if self.transfers.is_empty() && self.pools.contains_key(&PoolKey::Host) {
            Wait::AtMost(POOL_IDLE)
        } else {
            self.alarm.map_or(Wait::Forever, |alarm| Wait::AtMost(alarm.saturating_sub(self.now)))
        }
    }

    /// Handles one result or command from another thread. Returns whether there was one.
    fn receive(&mut self, inbox: &Inbox) -> bool {
        match self.results.pop() {
            Some(result) => self.handle_result(result),
            None => return inbox.take().map(|command| self.handle_command(command)).is_some(),
        }
        true
    }

    fn handle_command(&mut self, command: Command) {
        match command {
            Command::Start(transfer, on_done) => self.admit(transfer, Origin::Submitted(on_done)),
            Command::StartRing(binding) if self.rings.len() == MAX_RINGS => {
                Ring::new(*binding, self.now).end()
            }
            Command::StartRing(binding) => drop(self.rings.insert(Ring::new(*binding, self.now))),
            Command::PollRings => {}
            Command::CheckCancelled => self.has_cancels = true,
            Command::AddArena(key, arena) => {
                let Some(pool) = self.pools.get_mut(&key) else { return };
                if let Err(error) = pool.grown(arena, &mut *self.engine) {
                    std::mem::take(&mut pool.waiters)
                        .into_iter()
                        .for_each(|waiter| self.starve(waiter, key, &error));
                }
                self.wake_waiters(key);
            }
            Command::ForgetBuffer(serial) => self.registry.forget(serial, &mut *self.engine),
            Command::ForgetGpu(gpu) => {
                [PoolKey::Pinned(gpu), PoolKey::Device(gpu)].into_iter().for_each(|key| self.close_pool(key))
            }
            Command::ForgetStream(stream) => {
                self.personalities.remove(&stream).into_iter().for_each(|it| self.engine.forget_caller(it))
            }
            Command::Ping(is_asked) => is_asked.store(false, Ordering::Relaxed),
            Command::Stop => self.stopping = true,
        }
    }

    fn take_from_rings(&mut self) {
        for key in 0..if self.rings.is_empty() { 0 } else { self.rings.capacity() } {
            while let Some((tag, transfer)) = self.rings.get_mut(key).and_then(|ring| ring.take(self.now)) {
                self.counters.took_from_ring();
                match transfer {
                    Some(transfer) => self.admit(transfer, Origin::Ring { key, tag }),
                    None => self.rings[key].refuse(tag, self.now),
                }
            }
        }
    }

    /// Ends the rings that are over, and returns whether any other must be watched.
    fn tend_rings(&mut self) -> bool {
        while let Some((key, _)) = self.rings.iter().find(|(_, ring)| ring.is_over()) {
            self.rings.remove(key).end();
        }
        self.rings.iter_mut().fold(false, |is_busy, (_, ring)| ring.is_busy(self.now) | is_busy)
    }

    fn admit(&mut self, mut transfer: Box<Transfer>, origin: Origin) {
        for buffer in transfer.buffers.iter().filter(|buffer| buffer.gpu.is_none()) {
            // The client's copy uses bounce buffers, and an unregistered one of the daemon's is no fallback either.
            let failure = self.registry.admit(buffer, &mut *self.engine, &self.mailbox);
            if let Some(why) = failure.filter(|_| !transfer.is_copied_by_client) {
                transfer.notes.fall_back("unregistered", why);
            }
        }
        let personality = match transfer.may_start().and_then(|()| self.personality(&transfer)) {
            Ok(personality) => personality,
            Err(error) => match origin {
                Origin::Ring { key, tag } => return self.rings[key].refuse(tag, self.now),
                Origin::Submitted(on_done) => {
                    return on_done(
                        transfer,
                        Outcome { failure: Some(Failure::Error(error)), ..Outcome::default() },
                    );
                }
            },
        };
        self.arrivals += 1;
        let key = self.transfers.insert(Active::new(transfer, self.arrivals, origin, personality));
        self.review(key);
    }

    fn personality(&mut self, transfer: &Transfer) -> Result<Option<u16>> {
        let (caller, stream) = (&transfer.file.caller, transfer.owner.connection);
        if caller.differs_from_daemon() && !self.personalities.contains_key(&stream) {
            self.personalities
                .extend(self.engine.learn_caller(caller)?.map(|personality| (stream, personality)));
        }
        Ok(self.personalities.get(&stream).copied())
    }

    /// Concludes a transfer that is over, and otherwise tells the scheduler where it stands.
    fn review(&mut self, key: usize) {
        let active = &self.transfers[key];
        if active.has_more() {
            return self.scheduler.ready(&active.transfer.owner, active.arrival, key, self.now);
        }
        self.scheduler.withdraw(&active.transfer.owner, active.arrival, self.now);
        if active.is_over() {
            match self.transfers.remove(key).into_outcome() {
                (Origin::Submitted(on_done), transfer, outcome) => on_done(transfer, outcome),
                (Origin::Ring { key, tag }, transfer, outcome) => {
                    let completion = || transfer.into_completion(&outcome, None, drop).1;
                    self.rings[key].answer(tag, outcome.failure.is_none().then(completion), self.now)
                }
            }
        }
    }

    fn stop_cancelled(&mut self) {
        if std::mem::take(&mut self.has_cancels) {
            let keys: Vec<usize> = self
                .transfers
                .iter()
                .filter(|(_, it)| it.transfer.ticket.is_cancelled())
                .map(|(key, _)| key)
                .collect();
            for key in keys {
                self.transfers[key].stop(cancelled());
                self.review(key);
            }
        }
    }

    /// Fails a waiter of a pool that could get no memory. Its key may belong to another transfer by now.
    fn starve(&mut self, waiter: usize, pool: PoolKey, error: &Error) {
        let Some(active) = self.transfers.get_mut(waiter) else { return };
        if active
            .next_chunk(u64::MAX, self.scheduler.window())
            .is_some_and(|chunk| pool_for(&active.transfer, &chunk) == Some(pool))
        {
            active.stop(error.clone());
        }
        self.review(waiter);
    }

    fn wake_waiters(&mut self, pool: PoolKey) {
        for key in self.pools.get_mut(&pool).into_iter().flat_map(|pool| pool.waiters.drain(..)) {
            if let Some(active) = self.transfers.get(key).filter(|active| active.has_more()) {
                self.scheduler.ready(&active.transfer.owner, active.arrival, key, self.now);
            }
        }
    }

    fn close_pool(&mut self, key: PoolKey) {
        if let Some(pool) = self.pools.remove(&key) {
            pool.close(&mut *self.engine);
        }
    }

    fn issue_chunks(&mut self) {
        let mut misses = 0;
        while misses < MISSES_PER_TURN {
            let (key, max_bytes) = match self.scheduler.next(self.now) {
                Next::Chunk { key, max_bytes } => (key, max_bytes),
                Next::Wait(alarm) => return self.alarm = alarm,
            };
            let active = &mut self.transfers[key];
            let Some(chunk) = active.next_chunk(max_bytes, self.scheduler.window()) else {
                self.scheduler.withdraw(&active.transfer.owner, active.arrival, self.now);
                continue;
            };
            let mut slot = None;
            if let Some(kind) = pool_for(&active.transfer, &chunk) {
                let gpu = active.transfer.data_path.copier().map(|copier| &copier.gpu);
                let pool = self.pools.entry(kind).or_insert_with(|| {
                    if let Some(gpu) = gpu {
                        gpu.on_release.add(self.mailbox.sender_of(Command::ForgetGpu(gpu.serial)));
                    }
                    Pool::new(kind)
                });
                slot = pool.take(chunk.len);
                if slot.is_none() {
                    let mailbox = self.mailbox.clone();
                    let deliver = move |arena| mailbox.send(Command::AddArena(kind, arena));
                    pool.grow(self.scheduler.window(), gpu.cloned(), &self.allocator, deliver);
                    pool.waiters.push(key);
                    self.scheduler.withdraw(&active.transfer.owner, active.arrival, self.now);
                    misses += 1;
                    continue;
                }
            }
            active.issued(&chunk);
            self.counters.issued(chunk.len);
            self.scheduler.issued(&active.transfer.owner, chunk.len, self.now);
            if !active.has_more() {
                self.scheduler.withdraw(&active.transfer.owner, active.arrival, self.now);
            }
            let copy_first = active.transfer.rules.write && slot.is_some();
            let tag = self.flights.insert(Flight {
                transfer: key,
                chunk,
                slot,
                is_copying: false,
                moved: 0,
                failure: None,
            });
            match slot {
                Some(slot) if copy_first => self.begin_copy(tag, slot),
                _ => self.begin_storage(tag),
            }
        }
        // Others may be waiting behind those that missed, whose pools may never free a slot.
        self.alarm = Some(self.now + Duration::from_millis(1));
    }
}

/// The pool that a chunk's slot comes from, unless it is in place. cuFile takes only direct I/O, so
/// the partial pages of a `gds` write are staged.
fn pool_for(transfer: &Transfer, chunk: &Chunk) -> Option<PoolKey> {
    chunk.in_place.is_none().then(|| match &transfer.data_path {
        DataPath::Host => PoolKey::Host,
        DataPath::Gds(copier, _) if chunk.direct => PoolKey::Device(copier.gpu.serial),
        DataPath::Gds(copier, _) | DataPath::Staged(copier) => PoolKey::Pinned(copier.gpu.serial),
    })
}
