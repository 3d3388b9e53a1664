//! A ring on its drive's I/O thread. Each read in it becomes an ordinary transfer, which starts and ends
//! on this thread; the session hears of the completions later, many at a time.

use std::{sync::Arc, time::Duration};

use gpuferry_proto::{
    Completion, Progress, Route, Tuning,
    ring::{Page, READ_BYTES, SLOTS, SPIN},
};

use crate::{
    buffers::Buffer,
    files::File,
    plan::{Extent, LARGEST_OFFSET},
    route::{Lane, Notes},
    scheduler::Owner,
    transfer::{Request, Ticket, Transfer},
};

/// Completions wait for the session until there are this many, or the oldest is this old, or the ring rests.
const BATCH: usize = 1024;
const BATCH_TIME: Duration = Duration::from_millis(10);

/// A registered host buffer that is large enough for a ring's page.
#[derive(Clone)]
pub struct SharedPage(Arc<Buffer>);

impl SharedPage {
    pub fn new(buffer: Arc<Buffer>) -> Option<Self> {
        (buffer.gpu.is_none() && buffer.len >= size_of::<Page>() as u64).then_some(Self(buffer))
    }

    pub fn get(&self) -> &Page {
        // SAFETY: a host buffer starts on a page, and `self` keeps it mapped.
        unsafe { Page::at(self.0.address) }
    }
}

/// What a ring reads from and into.
pub struct Binding {
    pub page: SharedPage,
    pub buffer: Arc<Buffer>,
    pub file: Arc<File>,
    pub owner: Owner,
    pub ticket: Ticket,
}

pub struct Ring {
    binding: Binding,
    /// Our own counts: those on the page are the client's to spoil.
    taken: u64,
    answered: u64,
    last_news: Duration,
    untold: Vec<Completion>,
    untold_since: Duration,
}

impl Ring {
    pub fn new(binding: Binding, now: Duration) -> Self {
        Self { binding, taken: 0, answered: 0, last_news: now, untold: Vec::new(), untold_since: now }
    }

    fn has_reads(&self) -> bool {
        self.taken < self.binding.page.get().reads.count()
            && self.taken - self.answered < SLOTS
            && !self.binding.ticket.is_cancelled()
    }

    /// The next read's tag, and its transfer unless it is out of bounds.
    pub fn take(&mut self, now: Duration) -> Option<(u64, Option<Box<Transfer>>)> {
        if !self.has_reads() {
            return None;
        }
        let Binding { page, buffer, file, owner, ticket } = &self.binding;
        let [tag, file_offset, buffer_offset, len] = page.get().reads.get(self.taken);
        (self.taken, self.last_news) = (self.taken + 1, now);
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
            tuning: Tuning::default(),
            // A result has no room for a fallback's message.
            strict: true,
            cached: false,
            owner: *owner,
        };
        Some((
            tag,
            fits.then(|| request().into_transfer(Lane::Host, Notes::default(), file.clone(), ticket.child())),
        ))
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
        self.binding.page.get().results.put(self.answered, result);
        (self.answered, self.last_news) = (self.answered + 1, now);
        if self.untold.is_empty() {
            self.untold_since = now;
        }
        self.untold.extend(completion);
        if self.binding.page.get().results.must_wake() {
            self.binding.ticket.progress(Progress::default());
        }
    }

    /// Whether the thread must keep looking. If not, the client will wake it.
    pub fn is_busy(&mut self, now: Duration) -> bool {
        let rests = now.saturating_sub(self.last_news) >= SPIN;
        if self.untold.len() >= BATCH
            || now.saturating_sub(self.untold_since) >= BATCH_TIME
            || (rests && self.taken == self.answered)
        {
            self.tell_session();
        }
        if rests {
            self.binding.page.get().reads.ask_for_waking();
        }
        !rests || self.has_reads()
    }

    fn tell_session(&mut self) {
        if !self.untold.is_empty() {
            self.binding.ticket.ring_completed(std::mem::take(&mut self.untold));
        }
    }

    pub fn is_over(&self) -> bool {
        self.binding.ticket.is_cancelled() && self.taken == self.answered
    }

    pub fn end(mut self) {
        self.tell_session();
        let Binding { ticket, page, buffer, file, .. } = self.binding;
        drop((page, buffer, file));
        ticket.refuse(crate::transfer::cancelled());
    }
}
