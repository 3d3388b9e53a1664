//! A transfer: first as a checked request, and then with its file and route.

use std::sync::Arc;

use gpuferry_gpu::cufile;
use gpuferry_os::filesystem::Kind;
use gpuferry_proto::{self as proto, Completion, Error, Route, Sharing, Stage, Tuning, WriteMode};

use super::outcome::{Outcome, cancelled};
use super::ticket::Ticket;
use crate::base::Result;
use crate::engine::{Copier, Selection};
use crate::policy::{
    Alignment, BLOCK, Extent, Notes, Owner, Rules, SLOT, Window, network_block, put_file_end_last,
};
use crate::resource::{Buffer, File, Gpu};

/// A transfer whose ranges have been checked against its buffers.
pub struct Request {
    pub extents: Vec<Extent>,
    pub buffers: Vec<Arc<Buffer>>,
    pub gpu: Option<Arc<Gpu>>,
    /// `None` to read.
    pub write: Option<WriteMode>,
    pub on_handle: bool,
    pub skips_directory_sync: bool,
    pub route: Route,
    /// Whether the client itself copies between these host buffers and a GPU.
    pub is_copied_by_client: bool,
    pub tuning: Tuning,
    pub strict: bool,
    pub allow_misaligned: bool,
    /// A read through the page cache.
    pub cached: bool,
    pub sharing: Sharing,
    /// A read that only brings its whole file into the read-through cache.
    pub warms: bool,
    pub owner: Owner,
}

impl Request {
    pub fn len(&self) -> u64 {
        self.extents.iter().map(|extent| extent.len).sum()
    }

    /// The daemon's own transfer between a file and these buffers. It has no extents yet.
    pub fn internal(buffers: Vec<Arc<Buffer>>, owner: Owner) -> Self {
        Self {
            extents: Vec::new(),
            buffers,
            gpu: None,
            write: None,
            on_handle: true,
            skips_directory_sync: false,
            route: Route::Host,
            is_copied_by_client: false,
            tuning: Tuning::default(),
            strict: false,
            allow_misaligned: false,
            cached: false,
            sharing: Sharing::Never,
            warms: false,
            owner,
        }
    }

    /// The same request for other extents, with only the buffers that those use.
    pub fn part(&self, mut extents: Vec<Extent>) -> Self {
        let mut buffers = Vec::new();
        for run in extents.chunk_by_mut(|a, b| a.buffer == b.buffer) {
            buffers.push(self.buffers[run[0].buffer].clone());
            run.iter_mut().for_each(|extent| extent.buffer = buffers.len() - 1);
        }
        Self { extents, buffers, gpu: self.gpu.clone(), ..*self }
    }
}

/// A route, with what it needs to run.
pub enum DataPath {
    Host,
    Staged(Copier),
    Gds(Copier, Arc<cufile::File>),
}

impl DataPath {
    pub fn copier(&self) -> Option<&Copier> {
        match self {
            Self::Host => None,
            Self::Staged(copier) | Self::Gds(copier, _) => Some(copier),
        }
    }

    pub fn route(&self) -> Route {
        match self {
            Self::Host => Route::Host,
            Self::Staged(_) => Route::Staged,
            Self::Gds(..) => Route::Gds,
        }
    }
}

/// A transfer with its file and route. It keeps both, and the client's memory, alive.
pub struct Transfer {
    pub request: Request,
    pub grows_file: bool,
    pub rules: Rules,
    pub window: Window,
    pub data_path: DataPath,
    pub notes: Notes,
    pub file: Arc<File>,
    pub ticket: Ticket,
    engine: proto::Engine,
    /// The highest file offset that it reaches.
    pub end: u64,
    /// A failure reports at most this many bytes as done, since the extents after them were reordered.
    pub longest_prefix: u64,
}

impl Transfer {
    /// `engine` is the one that the file's drive uses.
    pub fn new(
        mut request: Request,
        data_path: DataPath,
        mut notes: Notes,
        file: Arc<File>,
        ticket: Ticket,
        engine: &Selection,
    ) -> Box<Self> {
        ticket.tracker.set_route(data_path.route());
        ticket.tracker.enter(Stage::Queued);
        let is_gds = matches!(data_path, DataPath::Gds(..));
        // Only whole pages are written with direct I/O, so that no page is written both directly and through
        // the page cache. cuFile gets whole pages too, because it is slower on anything smaller.
        let granule = if request.write.is_some() || is_gds { rustix::param::page_size() as u64 } else { 1 };
        let alignment = file.alignment.filter(|_| !request.cached);
        let block = match (request.tuning.block_size, file.filesystem_kind) {
            (0, Kind::Network) => network_block(request.len()),
            (0, _) if alignment.is_some() => BLOCK,
            (0, _) => SLOT,
            (asked, _) => asked.into(),
        };
        let rules = Rules {
            write: request.write.is_some(),
            host_memory: data_path.copier().is_none(),
            direct: alignment.map(|it| Alignment { file: it.file.max(granule), ..it }),
            block,
        };
        let (chunks, scale) = match request.tuning.queue_depth {
            // A larger window keeps cuFile's calls busy while other bounce buffers are being copied.
            0 => (128, Some(if is_gds { 1.5 } else { 1.0 })),
            chunks => (chunks, None),
        };
        let window = Window { chunks, scale, in_waves: request.tuning.sequential_requests() };

        if let Some(why) = engine.fallback.as_ref().filter(|_| !is_gds) {
            notes.fall_back("no_io_uring", why);
        }
        if rules.direct.is_none() && !request.cached {
            let why = "the file's filesystem or descriptor has no O_DIRECT, so the page cache is used; \
                       for full speed, keep the file on ext4, XFS or another filesystem that has it";
            notes.fall_back("no_direct_io", why);
        } else if request.extents.iter().any(|&extent| rules.is_misaligned(extent)) {
            let remedy = "give the address and the file offset the same remainder modulo 4096";
            notes
                .fall_back("misaligned", format!("misaligned memory goes through a bounce buffer; {remedy}"));
        }

        let end = request.extents.iter().map(Extent::file_end).max().unwrap_or(0);
        let grows_file = rules.write && !file.unpublished && end > file.known_size();
        let longest_prefix =
            if grows_file { put_file_end_last(&mut request.extents, granule) } else { u64::MAX };
        let engine = if is_gds { proto::Engine::Cufile } else { engine.engine };
        request.owner.limit = file.limit;
        Box::new(Self {
            request,
            grows_file,
            rules,
            window,
            data_path,
            notes,
            file,
            ticket,
            engine,
            end,
            longest_prefix,
        })
    }

    pub fn ends_with_sync(&self) -> bool {
        matches!(self.request.write, Some(WriteMode::Sync | WriteMode::Atomic))
    }

    /// The last check before any byte moves, when every fallback is known.
    pub fn may_start(&self) -> Result<()> {
        let is_allowed = |it: &&proto::Fallback| self.request.allow_misaligned && it.kind == "misaligned";
        match self.notes.fallbacks.iter().find(|it| !is_allowed(it)) {
            _ if self.ticket.tracker.is_cancelled() => Err(cancelled()),
            Some(fallback) if self.request.strict => Err(Error::new(
                libc::EOPNOTSUPP,
                format!("strict mode forbids this fallback: {}", fallback.message),
            )),
            _ => Ok(()),
        }
    }

    /// Ends the transfer. `close` gets the transfer's reference to the file, and counts toward the total time.
    pub fn into_completion(
        mut self: Box<Self>,
        outcome: &Outcome,
        error: Option<Error>,
        close: fn(Arc<File>),
    ) -> (Ticket, Completion) {
        if outcome.bounced > 0
            && self.rules.host_memory
            && self.notes.fallbacks.iter().all(|it| it.kind != "misaligned")
        {
            self.notes.reasons.push(gpuferry_proto::BOUNCED_EDGES.into());
        }
        if outcome.cached > 0 && self.rules.direct.is_some() {
            self.notes.reasons.push("partial pages went through the page cache".into());
        }
        let Self { data_path, notes, file, ticket, request, engine, .. } = *self;
        let copied_by = match data_path {
            DataPath::Host if request.is_copied_by_client => proto::Copier::Client,
            DataPath::Host => proto::Copier::Auto,
            DataPath::Staged(_) | DataPath::Gds(..) => proto::Copier::Daemon,
        };
        let mut completion = Completion {
            bytes: outcome.bytes,
            bytes_bounced: outcome.bounced,
            error,
            route: data_path.route().into(),
            engine: engine.into(),
            reason: notes.reasons.join("; "),
            fallbacks: notes.fallbacks,
            timing: None,
            copied_by: copied_by.into(),
            ..Completion::default()
        };
        // Before the client sees the completion, a written file must be closed and a failed temporary removed.
        drop((request, data_path));
        close(file);
        completion.timing = Some(ticket.timing(outcome));
        (ticket, completion)
    }
}
