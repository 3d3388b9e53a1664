//! Performs the actions that the pipeline requests, with the drive's engine, cuFile and the copy threads.
//! It owns what those need: the bounce memory, and the registrations of buffers and credentials.

use std::{collections::HashMap, sync::Arc, time::Duration};

use gpuferry_gpu::CopyKind;
use gpuferry_os::filesystem::Kind;
use gpuferry_proto::{Progress, Route};
use slab::Slab;

use super::mailbox::{Command, Mailbox, OnDone};
use super::pipeline::{Backend, InFlightChunk, Plan, PoolKey, Report, Slot};
use super::registry::{Registration, Registry};
use super::ring::Ring;
use crate::base::{CallPool, Result, Workers};
use crate::engine::{ARENA, Arena, Checker, CopyOrder, CufileCall, Engine, Io, Memory, ResultQueue};
use crate::policy::{MAX_IN_FLIGHT, Parts};
use crate::resource::Jobs;
use crate::transfer::{DataPath, Outcome, Tracker, Transfer};

/// cuFile's calls block, so a large window needs a thread for each chunk. The threads start on demand.
const CUFILE_THREADS: usize = 64;

/// I/O through the page cache copies its bytes. From this size, that would delay the I/O thread too long.
const LARGE_CACHED_IO: u64 = 256 << 10;

/// Where a transfer came from, and so where its outcome goes.
pub enum Origin {
    Submitted(OnDone),
    Ring { key: usize, tag: u64 },
}

pub struct Admitted {
    pub transfer: Box<Transfer>,
    pub origin: Origin,
    /// The engine's id for the credentials that its I/O is issued with.
    pub personality: Option<u16>,
}

impl Report for Admitted {
    fn tracker(&self) -> &Tracker {
        &self.transfer.ticket.tracker
    }

    fn progress(&self, progress: Progress) {
        self.transfer.ticket.progress(progress);
    }
}

#[derive(Default)]
pub struct PoolMemory {
    arenas: Vec<Arc<Arena>>,
    registrations: Vec<Registration>,
    /// The threads that do the I/O of a pool of device memory.
    cufile_calls: Option<CallPool<CufileCall>>,
}

pub struct Executor {
    pub engine: Box<dyn Engine>,
    pub results: ResultQueue,
    pub mailbox: Mailbox,
    pub jobs: Arc<Jobs>,
    pub rings: Slab<Ring>,
    pub registry: Registry,
    /// The engine's id for each stream's credentials.
    pub personalities: HashMap<u64, u16>,
    pub pools: HashMap<PoolKey, PoolMemory>,
    /// The tags of the chunks that wait for the I/O thread itself to copy them, oldest first.
    pub host_copies: Vec<usize>,
    /// The lists of finished GPU copies, kept so that the next copies need not allocate.
    pub spare_lists: Vec<Vec<(u64, u64, u64)>>,
    allocator: Workers,
    /// It is made when the first cached block is read.
    checker: Option<Checker>,
}

impl Executor {
    pub fn new(engine: Box<dyn Engine>, results: ResultQueue, mailbox: Mailbox, jobs: Arc<Jobs>) -> Self {
        let (rings, registry, personalities, pools, host_copies, spare_lists) = Default::default();
        let allocator = Workers::new("ferry-alloc", 1);
        Self {
            engine,
            results,
            mailbox,
            jobs,
            rings,
            registry,
            personalities,
            pools,
            host_copies,
            spare_lists,
            allocator,
            checker: None,
        }
    }

    /// Notes a transfer's buffers, registers its credentials, and checks that it may start. Returns its personality
    /// and its plan, into which its extents are moved.
    pub fn prepare(&mut self, transfer: &mut Transfer) -> Result<(Option<u16>, Plan)> {
        for buffer in transfer.request.buffers.iter().filter(|buffer| buffer.is_worth_registering) {
            let failure = self.registry.admit(buffer, &*self.engine, &self.mailbox);
            // When the client copies, these are its bounce buffers, for which no fallback is reported.
            if let Some(why) = failure.filter(|_| !transfer.request.is_copied_by_client) {
                transfer.notes.fall_back("unregistered", why);
            }
        }
        transfer.may_start()?;
        let (caller, stream) = (&transfer.file.caller, transfer.request.owner.connection);
        if caller.differs_from_daemon() && !self.personalities.contains_key(&stream) {
            self.personalities.extend(self.engine.register_caller(caller)?.map(|id| (stream, id)));
        }
        let plan = Plan {
            parts: Parts::new(
                &mut transfer.request.extents,
                transfer.request.tuning.parallelism,
                transfer.window,
            ),
            len: transfer.request.extents.iter().map(|extent| extent.len).sum(),
            extents: std::mem::take(&mut transfer.request.extents),
            rules: transfer.rules,
            owner: transfer.request.owner,
            pool: match &transfer.data_path {
                DataPath::Host => PoolKey::Host,
                DataPath::Staged(copier) => PoolKey::Pinned(copier.gpu.serial),
                DataPath::Gds(copier, _) => PoolKey::Device(copier.gpu.serial),
            },
            grows_file: transfer.grows_file,
            ends_with_sync: transfer.ends_with_sync(),
            // On the `gds` route, the bytes never come into host memory.
            has_checksums: transfer.file.checksums.is_some() && transfer.data_path.route() != Route::Gds,
        };
        Ok((self.personalities.get(&stream).copied().filter(|_| caller.differs_from_daemon()), plan))
    }

    /// Keeps a newly allocated arena, and returns its address and registration. `None` if its pool is gone.
    pub fn add_arena(&mut self, key: PoolKey, arena: Result<Arena>) -> Option<Result<(u64, Option<u16>)>> {
        let pool = self.pools.get_mut(&key)?;
        if let Some(error) = arena.as_ref().err().filter(|_| !pool.arenas.is_empty()) {
            tracing::warn!(
                "a bounce pool cannot grow, which slows transfers: {error}; free some of that memory, or raise the daemon's limit on it"
            );
        }
        Some(arena.map(Arc::new).map(|arena| {
            let (address, registration) = match &**arena {
                Memory::Host { mapping, .. } => {
                    let (engine, range) = (&mut *self.engine, (mapping.address(), ARENA));
                    // SAFETY: the range is the arena's own mapping.
                    (mapping.address(), unsafe { self.registry.register_arena(engine, range, arena.clone()) })
                }
                Memory::Device(arena) => (arena.address(), None),
            };
            let registered = registration.as_ref().map(|it| it.index);
            pool.arenas.push(arena);
            pool.registrations.extend(registration);
            (address, registered)
        }))
    }

    /// Frees a pool's memory, which must have no slot in use.
    pub fn remove_pool(&mut self, key: PoolKey) {
        if let Some(pool) = self.pools.remove(&key) {
            self.registry.unregister(pool.registrations);
        }
    }
}

impl Backend for Executor {
    type Transfer = Admitted;

    fn start_io(
        &mut self,
        tag: usize,
        Admitted { transfer, personality, .. }: &Admitted,
        flight: &InFlightChunk,
    ) {
        let (&InFlightChunk { ref chunk, moved, .. }, write) = (flight, transfer.rules.write);
        let (address, registered) = match (flight.slot, chunk.in_place, &transfer.data_path) {
            (Some(slot @ Slot { pool: PoolKey::Device(_), address, .. }), _, DataPath::Gds(_, file)) => {
                let pool = self.pools.get_mut(&slot.pool).expect("a slot in use keeps its pool");
                let (file, arena) = (file.clone(), pool.arenas[slot.arena()].clone());
                let (caller, results) = (transfer.file.caller.clone(), self.results.clone());
                let call = CufileCall { file, arena, caller, write, address, chunk: *chunk, tag, results };
                let start = || CallPool::new("ferry-cufile", CUFILE_THREADS, MAX_IN_FLIGHT, CufileCall::run);
                return pool.cufile_calls.get_or_insert_with(start).push(call);
            }
            (Some(slot), ..) => (slot.address, slot.registered),
            (None, Some(extent), _) => {
                let buffer = &transfer.request.buffers[extent.buffer];
                (extent.address, self.registry.for_io(&mut *self.engine, buffer, extent.address, chunk.len))
            }
            (None, None, _) => unreachable!("a chunk that is not in place has a slot"),
        };
        // io_uring calls into FUSE on the submitting thread, where even direct I/O can wait for the server.
        let is_network = transfer.file.filesystem_kind == Kind::Network;
        let io = Io {
            tag,
            descriptor: transfer.file.descriptor(chunk.direct && transfer.rules.is_aligned(moved)),
            write,
            address: address + moved,
            len: (chunk.len - moved) as u32,
            offset: chunk.file_offset + moved,
            registered,
            personality: *personality,
            offload: is_network || !chunk.direct && chunk.len >= LARGE_CACHED_IO,
            submit_now: transfer.request.tuning.single_submit(),
        };
        // SAFETY: the pipeline keeps the slot and the transfer, with its file and buffers, until the result.
        unsafe { self.engine.push(io, &transfer.file.caller) };
    }

    fn start_check(&mut self, tag: usize, Admitted { transfer, .. }: &Admitted, flight: &InFlightChunk) {
        let in_place = flight.chunk.in_place.map(|extent| extent.address);
        let address = flight.slot.map(|slot| slot.address).or(in_place).expect("a chunk has memory");
        let checksums = transfer.file.checksums.clone().expect("only a file with checksums is checked");
        let checker = self.checker.get_or_insert_with(|| Checker::new(self.results.clone()));
        // SAFETY: the pipeline keeps the slot and the transfer, with its buffers, until the result.
        unsafe { checker.start(tag, address, &flight.chunk, checksums) };
    }

    fn start_copy(
        &mut self,
        tag: usize,
        Admitted { transfer, .. }: &Admitted,
        pool: PoolKey,
        copies: impl Iterator<Item = (u64, u64, u64)>,
    ) {
        let Some(copier) = transfer.data_path.copier() else { return self.host_copies.push(tag) };
        let kind = match (pool, transfer.rules.write) {
            (PoolKey::Device(_), _) => CopyKind::DeviceToDevice,
            (_, true) => CopyKind::DeviceToHost,
            (_, false) => CopyKind::HostToDevice,
        };
        let mut list = self.spare_lists.pop().unwrap_or_default();
        list.clear();
        list.extend(copies);
        // SAFETY: the pipeline keeps the slot and the transfer, with its buffers, until the result.
        unsafe { copier.submit(CopyOrder { kind, copies: list, tag, results: self.results.clone() }) };
    }

    fn grow_pool(&mut self, key: PoolKey, Admitted { transfer, .. }: &Admitted) {
        let (gpu, mailbox) = (transfer.data_path.copier().map(|it| it.gpu.clone()), self.mailbox.clone());
        self.pools.entry(key).or_insert_with(|| {
            gpu.iter().for_each(|gpu| gpu.on_release.add(mailbox.sender_of(Command::RemovePool(key))));
            PoolMemory::default()
        });
        let workers = gpu.as_ref().map_or(&self.allocator, |gpu| &gpu.workers).clone();
        workers.clone().spawn(move || {
            let memory = Memory::new(gpu.as_deref(), matches!(key, PoolKey::Device(_)));
            mailbox.send(Command::AddArena(key, memory.map(|memory| workers.defer(memory))));
        });
    }

    fn spend(&mut self, slot: u32, bytes: u64, bytes_per_second: u64, now: Duration) -> Duration {
        self.jobs.spend(slot, bytes, bytes_per_second, now)
    }

    fn finish(&mut self, Admitted { transfer, origin, .. }: Admitted, outcome: Outcome, now: Duration) {
        match origin {
            Origin::Submitted(on_done) => on_done(transfer, outcome),
            Origin::Ring { key, tag } => {
                let completion = || transfer.into_completion(&outcome, None, drop).1;
                self.rings[key].answer(tag, outcome.failure.is_none().then(completion), now)
            }
        }
    }
}
