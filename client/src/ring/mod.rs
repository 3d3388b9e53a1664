//! Streams of small reads from one handle into one shared buffer. They go through a page that the drive's
//! I/O thread watches, and so pass neither the client's thread nor gRPC.
//!
//! A ring opens by itself when such reads come close together, and ends when they pause. It only ever
//! reports success: a read that it did not do, for whatever reason, is sent again as a transfer.

mod keeper;

use std::{
    sync::{Arc, OnceLock},
    task::Waker,
    thread,
    time::{Duration, Instant},
};

use gpuferry_os::fork::Generation;
pub(crate) use keeper::Keeper;
use parking_lot::Mutex;
use slab::Slab;
use tokio::sync::{Notify, oneshot};
use tokio_util::{sync::CancellationToken, task::task_tracker::TaskTrackerToken};

use crate::{
    Buffer, Completion, Device, Engine, Priority, Result, Route, Transfer,
    buffer::{self, Use},
    connection::Connection,
    file::Name,
    handle::OpenHandle,
    pending::Status,
    proto::{
        self,
        ring::{Page, READ_BYTES, SLOTS, SPIN},
    },
};

/// A ring opens after this many reads in a row, and ends after a pause of this length.
const READS_TO_OPEN: u32 = 8;
const PAUSE: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(2);
const MOST_ON_A_HANDLE: usize = 8;
/// A drive answers a deep queue in bursts, so a waiter looks for this much longer for each unfinished read.
const SPIN_PER_READ: Duration = Duration::from_micros(15);
/// A waiter that spins gives way to other threads this often.
const YIELD_INTERVAL: Duration = Duration::from_micros(20);

/// What a ring is for: a client, a buffer and a priority.
type Key = (usize, usize, Priority);

/// A handle's rings.
#[derive(Default)]
pub(crate) struct Rings {
    open: Vec<(Key, Arc<Ring>)>,
    /// The latest reads that found none: their key, count and last time.
    streak: Option<(Key, u32, Instant)>,
    /// The handle is closing.
    is_barred: bool,
    /// When a ring last failed to help.
    failed: Option<Instant>,
}

pub(crate) enum Found {
    Ring(Arc<Ring>),
    /// A new one, which needs its keeper to run.
    Opening(Keeper),
    Nothing,
}

impl Rings {
    /// `client` is any number that tells clients apart.
    pub fn find(transfer: &Transfer, client: usize) -> Found {
        let (Name::Handle(handle), [(_, slice)], settings) =
            (&transfer.file.0, &transfer.segments[..], &transfer.settings)
        else {
            return Found::Nothing;
        };
        let tuning = settings.tuning;
        let suits = !settings.writes()
            && !settings.cached
            && matches!(settings.route, Route::Auto | Route::Host)
            && matches!(slice.buffer.storage().place, buffer::Place::Shared(_))
            && (1..READ_BYTES as usize).contains(&slice.len)
            && slice.check().is_ok()
            && (tuning.block_size == 0 || tuning.block_size as usize >= slice.len)
            && !tuning.single_submit()
            && tuning.check().is_ok();
        if !suits {
            return Found::Nothing;
        }
        handle.rings.lock().find_or_count(
            (client, slice.buffer.identity(), settings.priority),
            handle,
            &slice.buffer,
        )
    }

    fn find_or_count(&mut self, key: Key, handle: &Arc<OpenHandle>, buffer: &Buffer) -> Found {
        if let Some((_, ring)) = self.open.iter().find(|(known, _)| *known == key) {
            return Found::Ring(ring.clone());
        }
        let now = Instant::now();
        let earlier = self.streak.filter(|(known, _, last)| *known == key && now - *last < PAUSE);
        let count = earlier.map_or(1, |(_, count, _)| count.saturating_add(1));
        self.streak = Some((key, count, now));
        if count < READS_TO_OPEN
            || self.is_barred
            || self.failed.is_some_and(|when| now - when < RETRY)
            || self.open.len() >= MOST_ON_A_HANDLE
        {
            return Found::Nothing;
        }
        let Ok(page) = Buffer::new(Device::Host, size_of::<Page>()) else { return Found::Nothing };
        let state = State {
            is_open: false,
            reads: Slab::new(),
            undone: Vec::new(),
            written: 0,
            taken: 0,
            done: 0,
            parked: 0,
            watcher: None,
            last_news: now,
            last_look: now,
            last_yield: now,
        };
        let ring = Arc::new(Ring {
            page,
            state: state.into(),
            stream: OnceLock::new(),
            news: Arc::default(),
            stop: CancellationToken::new(),
            abort: CancellationToken::new(),
            generation: Generation::current(),
        });
        self.open.push((key, ring.clone()));
        Found::Opening(Keeper::new(ring, handle.clone(), buffer.clone(), key.2))
    }

    /// Ends them once their reads have, and opens no more.
    pub fn bar(&mut self) {
        self.is_barred = true;
        self.open.iter().for_each(|(_, ring)| ring.stop.cancel());
    }
}

pub(crate) struct Ring {
    page: Buffer,
    state: Mutex<State>,
    /// The connection, and the ring's id there.
    stream: OnceLock<(Arc<Connection>, u64)>,
    /// Tells the keeper of results, and of reads to send again.
    news: Arc<Notify>,
    /// End it once its reads have.
    stop: CancellationToken,
    /// End it now, since one of its reads has been cancelled.
    pub abort: CancellationToken,
    /// A forked child sees the parent's page, and must leave it alone.
    pub generation: Generation,
}

struct State {
    is_open: bool,
    /// By tag.
    reads: Slab<Read>,
    /// For the keeper to send as transfers.
    undone: Vec<Read>,
    /// Reads written, results taken, and those of them that were successes.
    written: u64,
    taken: u64,
    done: u64,
    /// Somebody may be asleep on a read with a number below this.
    parked: u64,
    /// The read whose waiter is looking for results.
    watcher: Option<u64>,
    last_news: Instant,
    last_look: Instant,
    last_yield: Instant,
}

/// It keeps the memory and the handle until its result, or until the ring has ended.
struct Read {
    number: u64,
    transfer: Transfer,
    status: Arc<Status>,
    result: oneshot::Sender<Result<Completion>>,
    in_use: [TaskTrackerToken; 2],
    /// Set while its waiter relies on the watcher.
    waiter: Option<Waker>,
}

/// Where a read is in its ring. A tag is used again, and a number is not.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    tag: usize,
    number: u64,
}

impl State {
    /// If this read's waiter was the watcher, returns another to wake in its place.
    fn successor_of(&mut self, number: u64) -> Option<Waker> {
        self.watcher.take_if(|watcher| *watcher == number)?;
        let waiting = self.reads.iter_mut().map(|(_, read)| read).filter(|read| read.waiter.is_some());
        let newest = waiting.max_by_key(|read| read.number)?;
        self.watcher = Some(newest.number);
        newest.waiter.take()
    }
}

impl Ring {
    fn page(&self) -> &Page {
        // SAFETY: shared memory starts on a page, and `self` keeps it.
        unsafe { Page::at(self.page.address()) }
    }

    /// Starts a read that [`Rings::find`] has found this ring for, or gives it back.
    #[expect(clippy::result_large_err)]
    pub fn submit(
        &self,
        transfer: Transfer,
        status: &Arc<Status>,
    ) -> Result<(Place, oneshot::Receiver<Result<Completion>>), Transfer> {
        let (Name::Handle(handle), [(file_offset, slice)]) = (&transfer.file.0, &transfer.segments[..])
        else {
            return Err(transfer);
        };
        let mut state = self.state.lock();
        let has_room = state.is_open && state.written - state.taken < SLOTS;
        let Some(Ok(claim)) = has_room.then(|| slice.buffer.claim(Use::Destination)) else {
            return Err(transfer);
        };
        status.hold(vec![claim]);
        let in_use = [handle.users.token(), slice.buffer.registrations().transfers.token()];
        let item = [state.reads.vacant_key() as u64, *file_offset, slice.offset as u64, slice.len as u64];
        let ((result, receiver), number) = (oneshot::channel(), state.written);
        let tag = state.reads.insert(Read {
            number,
            transfer,
            status: status.clone(),
            result,
            in_use,
            waiter: None,
        });
        self.page().reads.put(number, item);
        (state.written, state.last_news) = (number + 1, Instant::now());
        drop(state);
        if let Some((connection, id)) = self.stream.get().filter(|_| self.page().reads.must_wake()) {
            connection.wake_ring(*id);
        }
        Ok((Place { tag, number }, receiver))
    }

    /// Ends the reads that have a result. Any thread may call this.
    pub fn reap(&self) {
        let results = &self.page().results;
        loop {
            let mut state = self.state.lock();
            if state.taken >= results.count().min(state.written) {
                return;
            }
            let [tag, engine, bounced, start_unix_ns, queued_ns, storage_ns, copy_ns, total_ns] =
                results.get(state.taken);
            (state.taken, state.last_news) = (state.taken + 1, Instant::now());
            let Some(read) = state.reads.try_remove(tag as usize) else { continue };
            let successor = state.successor_of(read.number);
            let Ok(engine @ (Engine::IoUring | Engine::Threads)) = Engine::try_from(engine as i32) else {
                state.undone.push(read);
                drop(state);
                successor.into_iter().for_each(Waker::wake);
                self.news.notify_one();
                continue;
            };
            state.done += 1;
            // Dropping the transfer can free memory, and waking can run anything.
            drop(state);
            let Read { transfer, status, result, in_use, .. } = read;
            let timing =
                proto::Timing { start_unix_ns, queued_ns, storage_ns, copy_ns, sync_ns: 0, total_ns };
            let done = Ok(Completion {
                copied_by: None,
                bytes: transfer.segments[0].1.len as u64,
                bytes_bounced: bounced,
                route: Route::Host,
                engine,
                reason: if bounced > 0 { proto::BOUNCED_EDGES.into() } else { String::new() },
                fallbacks: Vec::new(),
                timing: timing.into(),
            });
            drop(transfer);
            status.end(&done);
            drop((in_use, result.send(done)));
            successor.into_iter().for_each(Waker::wake);
        }
    }

    /// Has the keeper end the unfinished reads as soon as they have results.
    pub fn park(&self) {
        let mut state = self.state.lock();
        state.parked = state.written;
        drop(state);
        self.page().results.ask_for_waking();
        self.reap();
    }

    /// For a waiter without its result: whether to look again at once. If not, it will be woken. One
    /// waiter looks for all, and hands that over when its own read ends.
    pub fn keep_looking(&self, Place { tag, number }: Place, waker: &Waker) -> bool {
        let (mut state, now) = (self.state.lock(), Instant::now());
        // A watcher may have been dropped, or left unpolled.
        let has_watcher =
            state.watcher.is_some_and(|watcher| watcher != number) && now - state.last_look < SPIN;
        let Some(read) = state.reads.get_mut(tag).filter(|read| read.number == number) else { return false };
        if has_watcher {
            read.waiter = Some(waker.clone());
            return false;
        }
        (state.watcher, state.last_look) = (Some(number), now);
        if now - state.last_news >= SPIN + SPIN_PER_READ * state.reads.len().min(64) as u32 {
            state.watcher = None;
            drop(state);
            self.park();
            return false;
        }
        if now - state.last_yield.max(state.last_news) >= YIELD_INTERVAL {
            state.last_yield = now;
            drop(state);
            thread::yield_now();
        }
        true
    }
}
