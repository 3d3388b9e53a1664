//! A client's ring of small reads, on its drive's I/O thread. Each read becomes an ordinary transfer that
//! starts and ends on this thread. The session receives the completions later, in batches.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use gpuferry_proto::{
    Completion, Progress, Timing,
    ring::{Page, READ_BYTES, SLOTS, SPIN},
};

use crate::engine::Selection;
use crate::policy::{Extent, LARGEST_OFFSET, Notes, Owner};
use crate::resource::{Buffer, File};
use crate::transfer::{DataPath, Request, Ticket, Transfer, cancelled};

/// Completions go to the session once there are this many, the oldest is this old, or the ring is idle.
const BATCH: usize = 1024;
const BATCH_TIME: Duration = Duration::from_millis(10);

/// With this many reads in flight, the thread may sleep without asking the client to wake it, since their
/// results will wake it soon enough.
const DEEP_QUEUE: u64 = 16;

/// The life of a ring, in order.
#[derive(PartialEq)]
pub enum State {
    /// It takes new reads.
    Open,
    /// It has been closed, and the reads that it had taken are still in flight.
    Draining,
    /// It has been closed and has answered every read, so it can be ended.
    Drained,
}

/// What a ring's session and its I/O thread share.
pub struct SharedRing {
    page: Arc<Buffer>,
    /// Set by either thread to close the ring.
    pub is_closed: AtomicBool,
    /// Set from when the I/O thread asks the session to wake the client until the session has done so.
    pub is_waking: AtomicBool,
}

impl SharedRing {
    /// `None` unless the buffer is host memory and large enough for a ring's page.
    pub fn new(page: Arc<Buffer>) -> Option<Arc<Self>> {
        let suits = page.gpu.is_none() && page.len >= size_of::<Page>() as u64;
        suits.then(|| Arc::new(Self { page, is_closed: false.into(), is_waking: false.into() }))
    }

    pub fn page(&self) -> &Page {
        // SAFETY: a host buffer is page-aligned, `new` has checked its length, and `self` keeps it mapped.
        unsafe { Page::at(self.page.address) }
    }
}

/// What a ring reads from and into, and for whom.
pub struct Binding {
    pub shared: Arc<SharedRing>,
    pub buffer: Arc<Buffer>,
    pub file: Arc<File>,
    pub owner: Owner,
    pub ticket: Ticket,
    pub engine: Selection,
}

pub struct Ring {
    binding: Binding,
    /// The client can overwrite the counters on the page, so the daemon keeps its own.
    taken: u64,
    answered: u64,
    last_activity: Duration,
    unreported: Vec<Completion>,
    unreported_since: Duration,
}

impl Ring {
    pub fn new(binding: Binding, now: Duration) -> Self {
        let (taken, answered, unreported) = Default::default();
        Self { binding, taken, answered, last_activity: now, unreported, unreported_since: now }
    }

    pub fn state(&self) -> State {
        match self.binding.shared.is_closed.load(Ordering::SeqCst) {
            false => State::Open,
            true if self.taken > self.answered => State::Draining,
            true => State::Drained,
        }
    }

    /// Answers a read that never reached the scheduler, and closes the ring. Nothing else would limit how
    /// many such reads a client can make the thread handle.
    pub fn refuse(&mut self, tag: u64, now: Duration) {
        self.binding.shared.is_closed.store(true, Ordering::SeqCst);
        self.answer(tag, None, now);
    }

    fn has_reads(&self) -> bool {
        self.taken < self.binding.shared.page().reads.count()
            && self.taken - self.answered < SLOTS
            && self.state() == State::Open
    }

    /// The next read's tag, and its transfer unless it is out of bounds.
    pub fn take(&mut self, now: Duration) -> Option<(u64, Option<Box<Transfer>>)> {
        if !self.has_reads() {
            return None;
        }
        let Binding { shared, buffer, file, owner, ticket, engine } = &self.binding;
        let [tag, file_offset, buffer_offset, len] = shared.page().reads.get(self.taken);
        let fits = (1..READ_BYTES).contains(&len)
            && buffer_offset.saturating_add(len) <= buffer.len
            && file_offset.saturating_add(len) <= LARGEST_OFFSET;
        let extent = || Extent { file: file_offset, address: buffer.address + buffer_offset, len, buffer: 0 };
        let request = || Request {
            extents: vec![extent()],
            // A result on the page has no room for a fallback's message.
            strict: true,
            ..Request::internal(vec![buffer.clone()], *owner)
        };
        let transfer = fits.then(|| {
            Transfer::new(request(), DataPath::Host, Notes::default(), file.clone(), ticket.child(), engine)
        });
        (self.taken, self.last_activity) = (self.taken + 1, now);
        Some((tag, transfer))
    }

    /// Writes a read's result. `None` makes the client resend the read as a transfer, which reports the error.
    pub fn answer(&mut self, tag: u64, completion: Option<Completion>, now: Duration) {
        let (engine, bounced, time) = completion.as_ref().map_or_else(Default::default, |done| {
            (done.engine as u64, done.bytes_bounced, done.timing.unwrap_or_default())
        });
        let Timing { start_unix_ns, queued_ns, storage_ns, copy_ns, total_ns, .. } = time;
        let result = [tag, engine, bounced, start_unix_ns, queued_ns, storage_ns, copy_ns, total_ns];
        let Binding { shared, ticket, .. } = &self.binding;
        shared.page().results.put(self.answered, result);
        (self.answered, self.last_activity) = (self.answered + 1, now);
        if self.unreported.is_empty() {
            self.unreported_since = now;
        }
        self.unreported.extend(completion);
        if shared.page().results.must_wake() && !shared.is_waking.swap(true, Ordering::SeqCst) {
            ticket.progress(Progress::default());
        }
    }

    /// Reports the completions that are due, and returns whether the thread must keep polling this ring.
    /// If not, the client or a result will wake the thread.
    pub fn must_poll(&mut self, now: Duration) -> bool {
        let is_idle = now.saturating_sub(self.last_activity) >= SPIN;
        if self.unreported.len() >= BATCH
            || now.saturating_sub(self.unreported_since) >= BATCH_TIME
            || (is_idle && self.taken == self.answered)
        {
            self.report();
        }
        if self.taken - self.answered >= DEEP_QUEUE {
            return self.has_reads();
        }
        if is_idle {
            self.binding.shared.page().reads.ask_for_waking();
        }
        !is_idle || self.has_reads()
    }

    fn report(&mut self) {
        if !self.unreported.is_empty() {
            self.binding.ticket.report_ring_reads(std::mem::take(&mut self.unreported));
        }
    }

    /// Releases the ring's buffers and file, and then completes its ticket.
    pub fn end(mut self) {
        self.report();
        let Binding { ticket, shared, buffer, file, .. } = self.binding;
        drop((shared, buffer, file));
        ticket.refuse(cancelled());
    }
}
