//! A transfer's life outside the I/O thread: from a checked request to its drive, and from there to
//! its completion.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use gpuferry_proto::{Completion, Copier, Engine, Error, Progress, Route, Stage, Timing, Tuning, WriteMode};

use crate::{
    Result,
    buffers::Buffer,
    drive::{Message, Window},
    files::File,
    gpus::Gpu,
    plan::{Alignment, Extent, Rules, SLOT, put_file_end_last},
    route::{self, Lane, Notes},
    scheduler::Owner,
    session::{Answer, Answers},
    tracker::Tracker,
};

/// The right and the duty to complete one transfer. Completing consumes it, so that happens once.
pub struct Ticket {
    id: u64,
    answers: Answers,
    pub tracker: Arc<Tracker>,
    received: Instant,
    received_at: SystemTime,
}

impl Ticket {
    pub fn new(id: u64, answers: Answers, tracker: Arc<Tracker>) -> Self {
        Self { id, answers, received: tracker.received, tracker, received_at: SystemTime::now() }
    }

    /// For a read in this ticket's ring, which is cancelled with the ring and never completes by itself.
    pub fn child(&self) -> Self {
        let (answers, tracker, received) = (self.answers.clone(), self.tracker.clone(), Instant::now());
        Self { id: self.id, answers, tracker, received, received_at: SystemTime::now() }
    }

    pub fn ring_completed(&self, completions: Vec<Completion>) {
        self.answers.send(Answer::RingCompleted(self.id, completions));
    }

    pub fn is_cancelled(&self) -> bool {
        self.tracker.is_cancelled()
    }

    pub fn progress(&self, progress: Progress) {
        self.answers.send(Answer::Progress(self.id, progress));
    }

    /// Completes a transfer that never got a route.
    pub fn refuse(self, error: Error) {
        let timing = Some(self.timing(&Outcome::default(), Duration::ZERO));
        self.complete(Completion { error: Some(error), timing, ..Completion::default() });
    }

    fn timing(&self, outcome: &Outcome, sync: Duration) -> Timing {
        let nanoseconds = |time: Duration| time.as_nanos() as u64;
        let now = Instant::now();
        Timing {
            start_unix_ns: self.received_at.duration_since(SystemTime::UNIX_EPOCH).map_or(0, nanoseconds),
            queued_ns: nanoseconds(outcome.first_issued.unwrap_or(now - sync) - self.received),
            storage_ns: nanoseconds(outcome.storage),
            copy_ns: nanoseconds(outcome.copy),
            sync_ns: nanoseconds(sync),
            total_ns: nanoseconds(now - self.received),
        }
    }

    fn complete(self, completion: Completion) {
        self.answers.send(Answer::Completion(self.id, completion));
    }
}

pub fn cancelled() -> Error {
    Error::new(libc::ECANCELED, "the transfer was cancelled")
}

/// A transfer whose ranges have been checked against its buffers.
pub struct Request {
    pub extents: Vec<Extent>,
    pub buffers: Vec<Arc<Buffer>>,
    pub gpu: Option<Arc<Gpu>>,
    /// `None` to read.
    pub write: Option<WriteMode>,
    pub on_handle: bool,
    pub route: Route,
    /// Whether its host buffers are the client's way to or from a GPU.
    pub is_copied_by_client: bool,
    pub tuning: Tuning,
    pub strict: bool,
    /// A read through the page cache.
    pub cached: bool,
    pub owner: Owner,
}

impl Request {
    /// Chooses the route and hands the transfer to the file's drive. This never blocks.
    pub fn start(mut self, file: Arc<File>, ticket: Ticket) {
        ticket.tracker.place_on(&file.drive.name);
        let mut notes = Notes::default();
        let profile = file.drive.profile.lock().tuned;
        let tuned = if self.gpu.is_some() { profile.gpu } else { profile.host }.unwrap_or_default();
        // A profile was measured on one large range, and says nothing of many small ones.
        if let Some(tuning) =
            tuned.tuning.filter(|it| route::average_range(&self.extents) >= it.block_size.into())
        {
            self.tuning = self.tuning.or(tuning);
        }
        self.cached &= file.can_use_cache();
        match self.gpu.take() {
            gpu if self.cached => {
                notes.reasons.push("read through the page cache, as asked".into());
                self.send_to_drive(gpu.map_or(Lane::Host, Lane::Staged), notes, file, ticket);
            }
            Some(gpu) if self.route == Route::Auto && tuned.route() == Route::Staged => {
                notes.reasons.push("the drive's tuned profile found the staged route faster".into());
                self.send_to_drive(Lane::Staged(gpu), notes, file, ticket);
            }
            Some(gpu) if route::wants_gds(self.route, &self.extents) => {
                // Opening cuFile must not hold the drive's threads, nor a stuck drive the GPU's.
                let opens = file.drive.opens.clone();
                let untried = Some(gpu.clone()).filter(|gpu| !gpu.has_tried_cufile());
                let choose = move || match route::with_gds(
                    self.route,
                    gpu,
                    &file,
                    self.trial_extents(&ticket),
                    self.write.is_some(),
                    &mut notes,
                ) {
                    Ok(lane) => self.send_to_drive(lane, notes, file, ticket),
                    Err(error) => {
                        file.drop_here();
                        ticket.refuse(error);
                    }
                };
                match untried {
                    Some(gpu) => gpu.workers.clone().spawn(move || {
                        let _ = gpu.cufile();
                        opens.spawn(choose);
                    }),
                    None => opens.spawn(choose),
                }
            }
            gpu => {
                let lane = route::without_gds(self.route, gpu, &mut notes);
                self.send_to_drive(lane, notes, file, ticket);
            }
        }
    }

    /// A trial moves bytes, which a cancelled transfer and a strict write must not do before they fail. A
    /// route that was asked for by name simply runs.
    fn trial_extents(&self, ticket: &Ticket) -> Option<&[Extent]> {
        let must_not_move = ticket.is_cancelled() || (self.strict && self.write.is_some());
        (self.route == Route::Auto && !must_not_move).then_some(&self.extents)
    }

    fn send_to_drive(self, lane: Lane, notes: Notes, file: Arc<File>, ticket: Ticket) {
        let mailbox = file.drive.mailbox.clone();
        mailbox.post(Message::Start(self.into_transfer(lane, notes, file, ticket)));
    }

    pub fn into_transfer(
        mut self,
        lane: Lane,
        mut notes: Notes,
        file: Arc<File>,
        ticket: Ticket,
    ) -> Box<Transfer> {
        ticket.tracker.take_route(lane.route());
        ticket.tracker.enter(Stage::Queued);
        let is_gds = matches!(lane, Lane::Gds(..));
        // Writes go direct in whole pages only, so that no page is ever written both ways. cuFile is
        // slower on less than a page.
        let least = if self.write.is_some() || is_gds { rustix::param::page_size() as u64 } else { 1 };
        let rules = Rules {
            write: self.write.is_some(),
            host_memory: lane.gpu().is_none(),
            direct: file
                .alignment
                .filter(|_| !self.cached)
                .map(|it| Alignment { file: it.file.max(least), ..it }),
            block: if self.tuning.block_size == 0 { SLOT } else { self.tuning.block_size.into() },
        };
        let (chunks, size) = match self.tuning.queue_depth {
            // cuFile's calls stay busy while other slots are being copied.
            0 => (128, Some(if is_gds { 1.5 } else { 1.0 })),
            chunks => (chunks, None),
        };
        let window = Window { chunks, size, in_waves: self.tuning.sequential_requests() };

        if let Some(why) = file.drive.engine.fallback.as_ref().filter(|_| !is_gds) {
            notes.fall_back("no_io_uring", why);
        }
        if rules.direct.is_none() && !self.cached {
            notes.fall_back(
                "no_direct_io",
                "the file's filesystem or descriptor has no O_DIRECT, so the page cache is used",
            );
        } else if self.extents.iter().any(|&extent| rules.is_misaligned(extent)) {
            let remedy = "give the address and the file offset the same remainder modulo 4096";
            notes
                .fall_back("misaligned", format!("misaligned memory goes through a bounce buffer; {remedy}"));
        }

        let end = self.extents.iter().map(Extent::file_end).max().unwrap_or(0);
        let grows_file = rules.write && !file.unpublished && end > file.known_size();
        let longest_prefix = if grows_file { put_file_end_last(&mut self.extents, least) } else { u64::MAX };
        Box::new(Transfer {
            len: self.extents.iter().map(|extent| extent.len).sum(),
            grows_file,
            longest_prefix,
            extents: self.extents,
            buffers: self.buffers,
            write: self.write,
            on_handle: self.on_handle,
            strict: self.strict,
            is_copied_by_client: self.is_copied_by_client,
            owner: Owner { limit: file.limit, ..self.owner },
            end,
            rules,
            tuning: self.tuning,
            window,
            lane,
            notes,
            file,
            ticket,
        })
    }
}

/// A transfer with its file and route. It keeps both, and the client's memory, alive.
pub struct Transfer {
    pub extents: Vec<Extent>,
    pub buffers: Vec<Arc<Buffer>>,
    pub len: u64,
    pub grows_file: bool,
    pub rules: Rules,
    pub tuning: Tuning,
    pub window: Window,
    pub lane: Lane,
    pub notes: Notes,
    pub file: Arc<File>,
    pub ticket: Ticket,
    pub owner: Owner,
    pub is_copied_by_client: bool,
    write: Option<WriteMode>,
    on_handle: bool,
    strict: bool,
    /// The highest file offset that it reaches.
    end: u64,
    /// The extents are in the client's order up to here.
    longest_prefix: u64,
}

pub enum Failure {
    /// File I/O failed at this offset.
    Storage(u64, Error),
    EndOfFile,
    Error(Error),
}

/// What a drive did for a transfer.
#[derive(Default)]
pub struct Outcome {
    /// The prefix done.
    pub bytes: u64,
    pub bounced: u64,
    /// Bytes that went through the page cache.
    pub cached: u64,
    pub failure: Option<Failure>,
    pub first_issued: Option<Instant>,
    pub storage: Duration,
    pub copy: Duration,
}

impl Transfer {
    /// Whether direct I/O can go on after so many bytes of a chunk.
    pub fn is_aligned(&self, bytes: u64) -> bool {
        self.rules.direct.is_none_or(|it| bytes.is_multiple_of(it.file))
    }

    pub fn ends_with_sync(&self) -> bool {
        matches!(self.write, Some(WriteMode::Sync | WriteMode::Atomic))
    }

    /// Checked last, when every fallback is known and no byte has moved.
    pub fn may_start(&self) -> Result<()> {
        match self.notes.fallbacks.first() {
            _ if self.ticket.is_cancelled() => Err(cancelled()),
            Some(fallback) if self.strict => Err(Error::new(
                libc::EOPNOTSUPP,
                format!("strict mode forbids this fallback: {}", fallback.message),
            )),
            _ => Ok(()),
        }
    }

    pub fn refuse(self: Box<Self>, error: Error) {
        self.conclude(Outcome { failure: Some(Failure::Error(error)), ..Outcome::default() });
    }

    /// Called on the I/O thread when no chunk is in flight. What can block goes to a pool.
    pub fn conclude(mut self: Box<Self>, outcome: Outcome) {
        self.buffers.clear();
        self.ticket.tracker.enter(Stage::Sync);
        let blocks = matches!(outcome.failure, Some(Failure::EndOfFile))
            || (self.rules.write && !self.on_handle)
            || self.must_push(&outcome);
        let drive = &self.file.drive;
        match self.ends_with_sync().then_some(&drive.syncs).or(blocks.then_some(&drive.opens)).cloned() {
            Some(workers) => workers.spawn(move || self.complete(outcome, true)),
            None => self.complete(outcome, false),
        }
    }

    fn must_push(&self, outcome: &Outcome) -> bool {
        self.rules.write && outcome.cached > 0 && self.file.may_be_remote()
    }

    /// Ends a ring's read, without blocking. `None` if it failed.
    pub fn conclude_in_ring(self: Box<Self>, outcome: Outcome) -> Option<Completion> {
        outcome.failure.is_none().then(|| self.finish(outcome, false).1)
    }

    fn complete(self: Box<Self>, outcome: Outcome, may_block: bool) {
        let (ticket, completion) = self.finish(outcome, may_block);
        ticket.complete(completion);
    }

    fn finish(mut self: Box<Self>, mut outcome: Outcome, may_block: bool) -> (Ticket, Completion) {
        let mut sync = Duration::ZERO;
        let result = match (outcome.failure.take(), self.write) {
            (Some(failure), _) => {
                outcome.bytes = outcome.bytes.min(self.longest_prefix);
                Err(self.explain(failure))
            }
            (None, None) => Ok(()),
            (None, Some(mode)) => {
                self.file.note_written(self.end);
                let started = Instant::now();
                let result = match mode {
                    WriteMode::InPlace if self.must_push(&outcome) => self.file.push_to_server(),
                    WriteMode::InPlace => Ok(()),
                    WriteMode::Sync => self.file.sync(),
                    WriteMode::Atomic => self.file.commit(),
                };
                sync = if self.ends_with_sync() { started.elapsed() } else { sync };
                // Which bytes were lost is not known, so none count as done.
                result.inspect_err(|_| outcome.bytes = 0)
            }
        };

        if outcome.bounced > 0
            && self.rules.host_memory
            && self.notes.fallbacks.iter().all(|it| it.kind != "misaligned")
        {
            self.notes.reasons.push(gpuferry_proto::BOUNCED_EDGES.into());
        }
        if outcome.cached > 0 && self.rules.direct.is_some() {
            self.notes.reasons.push("partial pages went through the page cache".into());
        }
        let Self { lane, notes, file, ticket, is_copied_by_client, .. } = *self;
        let copied_by = match lane {
            Lane::Host if is_copied_by_client => Copier::Client,
            Lane::Host => Copier::Auto,
            Lane::Staged(_) | Lane::Gds(..) => Copier::Daemon,
        };
        let mut completion = Completion {
            bytes: outcome.bytes,
            bytes_bounced: outcome.bounced,
            error: result.err(),
            route: lane.route().into(),
            engine: if lane.route() == Route::Gds { Engine::Cufile } else { file.drive.engine.engine }.into(),
            reason: notes.reasons.join("; "),
            fallbacks: notes.fallbacks,
            timing: None,
            copied_by: copied_by.into(),
        };
        // By the completion, a written file is closed and a failed temporary is gone.
        drop(lane);
        if may_block {
            file.drop_here()
        } else {
            drop(file)
        }
        completion.timing = Some(ticket.timing(&outcome, sync));
        (ticket, completion)
    }

    fn explain(&self, failure: Failure) -> Error {
        let label = &self.file.label;
        match failure {
            Failure::Error(error) => error,
            Failure::Storage(offset, Error { errno, message, .. }) => {
                let verb = if self.rules.write { "write" } else { "read" };
                let remedy = if matches!(errno, libc::ENOSPC | libc::EDQUOT) {
                    "; free some space and write it again"
                } else {
                    ""
                };
                Error::new(errno, format!("cannot {verb} {label} at offset {offset}: {message}{remedy}"))
            }
            Failure::EndOfFile => {
                self.file.size().map_or_else(|error| error, |size| Error::past_end(label, self.end, size))
            }
        }
    }
}
