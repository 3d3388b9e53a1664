//! One ring's reads. The caller's threads write them to the shared page and poll it for their results.

use std::{
    sync::{Arc, OnceLock},
    task::Waker,
    thread,
    time::{Duration, Instant},
};

use gpuferry_os::fork::Generation;
use parking_lot::Mutex;
use slab::Slab;
use tokio::sync::{Notify, oneshot};
use tokio_util::{sync::CancellationToken, task::task_tracker::TaskTrackerToken};

use crate::model::{Buffer, Completion, Device, Result, Status, Transfer, Use};
use crate::proto::{
    self, Engine, Route,
    ring::{Page, SLOTS, SPIN},
};
use crate::wire::Connection;

/// A drive answers a deep queue in bursts, so a waiter spins this much longer for each read in flight.
const SPIN_PER_READ: Duration = Duration::from_micros(15);
/// A spinning waiter yields to other threads this often.
const YIELD_INTERVAL: Duration = Duration::from_micros(20);

pub(crate) struct Ring {
    pub(super) page: Buffer,
    pub(super) state: Mutex<State>,
    /// The connection and the ring's id there, once it has left `Phase::Opening`.
    pub(super) remote: OnceLock<(Arc<Connection>, u64)>,
    /// Tells the ring's task that there are results to reap, or reads to send again.
    pub(super) wake_task: Arc<Notify>,
    /// Closes the ring at once. A ring cannot cancel one read, so cancelling any read triggers this.
    pub abort: CancellationToken,
    /// A forked child shares the parent's page, and must not touch it.
    pub generation: Generation,
}

/// A ring's life. It only moves down this list, and may skip steps.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    /// Its task is registering its memory with the daemon.
    Opening,
    /// The only phase that accepts new reads.
    Open,
    /// It closes when the reads in flight have their results.
    Draining,
    /// The daemon has been told to stop, or has stopped. Reads that get no result are sent again.
    Closed,
}

pub(super) struct State {
    pub phase: Phase,
    /// The reads in flight, by tag.
    pub reads: Slab<Read>,
    /// Reads that the daemon declined, for the task to send as ordinary transfers.
    pub declined: Vec<Read>,
    /// How many reads were written to the page, how many results were reaped, and how many were successes.
    written: u64,
    pub reaped: u64,
    pub succeeded: u64,
    /// The waiter of any read with a number below this may be asleep.
    pub parked_below: u64,
    /// The number of the read whose waiter polls the page on behalf of all waiters.
    poller: Option<u64>,
    /// When a read was last submitted or reaped.
    pub last_activity: Instant,
    last_poll: Instant,
    last_yield: Instant,
}

/// A read in flight. It keeps its memory and its handle alive until it has a result or the ring has ended.
pub(super) struct Read {
    pub number: u64,
    pub transfer: Transfer,
    pub status: Arc<Status>,
    pub result: oneshot::Sender<Result<Completion>>,
    pub in_use: [TaskTrackerToken; 2],
    /// Set while its waiter sleeps and relies on the poller.
    waiter: Option<Waker>,
}

/// Identifies a read in its ring. Tags are reused, and numbers are not.
#[derive(Clone, Copy)]
pub(crate) struct ReadId {
    tag: usize,
    number: u64,
}

impl State {
    /// If this read's waiter was the poller, makes another waiter the poller and returns its waker.
    fn hand_over_polling(&mut self, number: u64) -> Option<Waker> {
        self.poller.take_if(|poller| *poller == number)?;
        let waiting = self.reads.iter_mut().map(|(_, read)| read).filter(|read| read.waiter.is_some());
        let newest = waiting.max_by_key(|read| read.number)?;
        self.poller = Some(newest.number);
        newest.waiter.take()
    }
}

impl Ring {
    pub(super) fn new() -> Result<Arc<Self>> {
        let now = Instant::now();
        let state = State {
            phase: Phase::Opening,
            reads: Slab::new(),
            declined: Vec::new(),
            written: 0,
            reaped: 0,
            succeeded: 0,
            parked_below: 0,
            poller: None,
            last_activity: now,
            last_poll: now,
            last_yield: now,
        };
        Ok(Arc::new(Self {
            page: Buffer::new(Device::Host, size_of::<Page>())?,
            state: state.into(),
            remote: OnceLock::new(),
            wake_task: Arc::default(),
            abort: CancellationToken::new(),
            generation: Generation::current(),
        }))
    }

    pub(super) fn page(&self) -> &Page {
        // SAFETY: the buffer is page-aligned shared memory of a `Page`'s size, and `self` owns it.
        unsafe { Page::at(self.page.address()) }
    }

    /// Starts a read that this ring was found for. Returns the transfer if the ring cannot take it now.
    #[expect(clippy::result_large_err)]
    pub fn submit(
        &self,
        transfer: Transfer,
        status: &Arc<Status>,
    ) -> Result<(ReadId, oneshot::Receiver<Result<Completion>>), Transfer> {
        let (Some(handle), [(file_offset, slice)]) = (transfer.file.handle(), &transfer.segments[..]) else {
            return Err(transfer);
        };
        let mut state = self.state.lock();
        let has_room = state.phase == Phase::Open && state.written - state.reaped < SLOTS;
        let Some(Ok(claim)) = has_room.then(|| slice.buffer.claim(Use::Destination)) else {
            return Err(transfer);
        };
        status.hold(vec![claim]);
        let in_use = [handle.users.token(), slice.buffer.registrations().transfers.token()];
        let item = [state.reads.vacant_key() as u64, *file_offset, slice.offset as u64, slice.len as u64];
        let ((result, receiver), number) = (oneshot::channel(), state.written);
        let read = Read { number, transfer, status: status.clone(), result, in_use, waiter: None };
        let tag = state.reads.insert(read);
        self.page().reads.put(number, item);
        (state.written, state.last_activity) = (number + 1, Instant::now());
        drop(state);
        if let Some((connection, id)) = self.remote.get().filter(|_| self.page().reads.must_wake()) {
            connection.wake_ring(*id);
        }
        Ok((ReadId { tag, number }, receiver))
    }

    /// Ends the reads that have a result. Any thread may call this.
    pub fn reap(&self) {
        let results = &self.page().results;
        loop {
            let mut state = self.state.lock();
            if state.reaped >= results.count().min(state.written) {
                return;
            }
            let [tag, engine, bounced, start_unix_ns, queued_ns, storage_ns, copy_ns, total_ns] =
                results.get(state.reaped);
            (state.reaped, state.last_activity) = (state.reaped + 1, Instant::now());
            let Some(read) = state.reads.try_remove(tag as usize) else { continue };
            let next_poller = state.hand_over_polling(read.number);
            let Ok(engine @ (Engine::IoUring | Engine::Threads)) = Engine::try_from(engine as i32) else {
                state.declined.push(read);
                drop(state);
                next_poller.into_iter().for_each(Waker::wake);
                self.wake_task.notify_one();
                continue;
            };
            state.succeeded += 1;
            // Unlock first: dropping the transfer can free memory, and a waker can run any code.
            drop(state);
            let Read { transfer, status, result, in_use, .. } = read;
            let timing =
                proto::Timing { start_unix_ns, queued_ns, storage_ns, copy_ns, sync_ns: 0, total_ns };
            let done = Ok(Completion {
                copied_by: None,
                bytes: transfer.segments[0].1.len as u64,
                bytes_bounced: bounced,
                bytes_from_cache: 0,
                bytes_shared: 0,
                route: Route::Host,
                engine,
                reason: if bounced > 0 { proto::BOUNCED_EDGES.into() } else { String::new() },
                fallbacks: Vec::new(),
                timing: timing.into(),
            });
            drop(transfer);
            status.end(&done);
            drop((in_use, result.send(done)));
            next_poller.into_iter().for_each(Waker::wake);
        }
    }

    /// Stops relying on polling: the ring's task will end the reads in flight as their results arrive.
    pub fn park(&self) {
        let mut state = self.state.lock();
        state.parked_below = state.written;
        drop(state);
        self.page().results.ask_for_waking();
        self.reap();
    }

    /// Whether a waiter that has no result yet should poll again at once. If not, it will be woken. One
    /// waiter polls for all, and hands that job over when its own read ends.
    pub fn should_spin(&self, ReadId { tag, number }: ReadId, waker: &Waker) -> bool {
        let (mut state, now) = (self.state.lock(), Instant::now());
        // A poller that has not polled lately is replaced: its future may have been dropped or left alone.
        let has_poller = state.poller.is_some_and(|poller| poller != number) && now - state.last_poll < SPIN;
        let Some(read) = state.reads.get_mut(tag).filter(|read| read.number == number) else { return false };
        if has_poller {
            read.waiter = Some(waker.clone());
            return false;
        }
        (state.poller, state.last_poll) = (Some(number), now);
        if now - state.last_activity >= SPIN + SPIN_PER_READ * state.reads.len().min(64) as u32 {
            state.poller = None;
            drop(state);
            self.park();
            return false;
        }
        if now - state.last_yield.max(state.last_activity) >= YIELD_INTERVAL {
            state.last_yield = now;
            drop(state);
            thread::yield_now();
        }
        true
    }
}
