//! A ring on its drive's I/O thread. Each read in it becomes an ordinary transfer, which starts and ends
//! on this thread; the session is sent the completions later, many at a time.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use gpuferry_proto::{
    Completion, Progress, Route, Tuning,
    ring::{Page, READ_BYTES, SLOTS, SPIN},
};

use crate::{
    engine::Selection,
    policy::{Extent, LARGEST_OFFSET, Notes, Owner},
    resource::{Buffer, File},
    transfer::{DataPath, Request, Ticket, Transfer, cancelled},
};

/// Completions wait for the session until there are this many, or the oldest is this old, or the ring rests.
const BATCH: usize = 1024;
const BATCH_TIME: Duration = Duration::from_millis(10);

/// With this many reads unfinished, the thread may sleep unasked: their results will wake it soon enough.
const DEEP: u64 = 16;

/// What a ring's session and its I/O thread share.
pub struct SharedRing {
    page: Arc<Buffer>,
    /// No more reads are taken, and the ring ends when those taken have.
    pub is_closing: AtomicBool,
    /// The session has yet to pass on a call to wake the client.
    pub is_waking: AtomicBool,
}

impl SharedRing {
    /// `None` unless the buffer can be a ring's page.
    pub fn new(page: Arc<Buffer>) -> Option<Arc<Self>> {
        let suits = page.gpu.is_none() && page.len >= size_of::<Page>() as u64;
        suits.then(|| Arc::new(Self { page, is_closing: false.into(), is_waking: false.into() }))
    }

    pub fn page(&self) -> &Page {
        // SAFETY: a host buffer starts on a page, and `self` keeps it mapped.
        unsafe { Page::at(self.page.address) }
    }
}

/// What a ring reads from and into.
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
    /// Our own counts: those on the page are the client's to spoil.
    taken: u64,
    answered: u64,
    last_activity: Duration,
    unreported: Vec<Completion>,
    unreported_since: Duration,
}

impl Ring {
    pub fn new(binding: Binding, now: Duration) -> Self {
        Self {
            binding,
            taken: 0,
            answered: 0,
            last_activity: now,
            unreported: Vec::new(),
            unreported_since: now,
        }
    }

    fn is_closing(&self) -> bool {
        self.binding.shared.is_closing.load(Ordering::SeqCst)
    }

    pub fn close(&self) {
        self.binding.shared.is_closing.store(true, Ordering::SeqCst);
    }

    /// Answers a read that never reached the scheduler, and takes no more: nothing else would bound them.
    pub fn refuse(&mut self, tag: u64, now: Duration) {
        self.close();
        self.answer(tag, None, now);
    }

    fn has_reads(&self) -> bool {
        self.taken < self.binding.shared.page().reads.count()
            && self.taken - self.answered < SLOTS
            && !self.is_closing()
    }

    /// The next read's tag, and its transfer unless it is out of bounds.
    pub fn take(&mut self, now: Duration) -> Option<(u64, Option<Box<Transfer>>)> {
        if !self.has_reads() {
            return None;
        }
        let Binding { shared, buffer, file, owner, ticket, engine } = &self.binding;
        let [tag, file_offset, buffer_offset, len] = shared.page().reads.get(self.taken);
        (self.taken, self.last_activity) = (self.taken + 1, now);
        let fits = (1..READ_BYTES).contains(&len)
            && buffer_offset.saturating_add(len) <= buffer.len
            && file_offset.saturating_add(len) <= LARGEST_OFFSET;
        let request = || Request {
            extents: vec![Extent {
                file: file_offset,
                address: buffer.address + buffer_offset,
                len,
                buffer: 0,
            }],
            buffers: vec![buffer.clone()],
            gpu: None,
            write: None,
            on_handle: true,
            route: Route::Host,
            is_copied_by_client: false,
            tuning: Tuning::default(),
            // A result has no room for a fallback's message.
            strict: true,
            cached: false,
            owner: *owner,
        };
        let transfer = || {
            Transfer::new(request(), DataPath::Host, Notes::default(), file.clone(), ticket.child(), engine)
        };
        Some((tag, fits.then(transfer)))
    }

    /// Without a completion, the client sends the read again as a transfer, and so learns what is wrong.
    pub fn answer(&mut self, tag: u64, completion: Option<Completion>, now: Duration) {
        let result = completion.as_ref().map_or([tag, 0, 0, 0, 0, 0, 0, 0], |done| {
            let (engine, time) = (done.engine as u64, done.timing.unwrap_or_default());
            [
                tag,
                engine,
                done.bytes_bounced,
                time.start_unix_ns,
                time.queued_ns,
                time.storage_ns,
                time.copy_ns,
                time.total_ns,
            ]
        });
        self.binding.shared.page().results.put(self.answered, result);
        (self.answered, self.last_activity) = (self.answered + 1, now);
        if self.unreported.is_empty() {
            self.unreported_since = now;
        }
        self.unreported.extend(completion);
        if self.binding.shared.page().results.must_wake()
            && !self.binding.shared.is_waking.swap(true, Ordering::SeqCst)
        {
            self.binding.ticket.progress(Progress::default());
        }
    }

    /// Whether the thread must keep looking. If not, the client will wake it.
    pub fn is_busy(&mut self, now: Duration) -> bool {
        let rests = now.saturating_sub(self.last_activity) >= SPIN;
        if self.unreported.len() >= BATCH
            || now.saturating_sub(self.unreported_since) >= BATCH_TIME
            || (rests && self.taken == self.answered)
        {
            self.report();
        }
        if self.taken - self.answered >= DEEP {
            return self.has_reads();
        }
        if rests {
            self.binding.shared.page().reads.ask_for_waking();
        }
        !rests || self.has_reads()
    }

    fn report(&mut self) {
        if !self.unreported.is_empty() {
            self.binding.ticket.ring_completed(std::mem::take(&mut self.unreported));
        }
    }

    pub fn is_over(&self) -> bool {
        self.is_closing() && self.taken == self.answered
    }

    pub fn end(mut self) {
        self.report();
        let Binding { ticket, shared, buffer, file, .. } = self.binding;
        drop((shared, buffer, file));
        ticket.refuse(cancelled());
    }
}
