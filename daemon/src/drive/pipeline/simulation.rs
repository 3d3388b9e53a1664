//! Runs the pipeline in memory against a model of files and memory, under seeded schedules of faults.
//!
//! The model moves an operation's bytes only when it delivers the result, and delivers results in any order.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use gpuferry_proto::{Error, Priority, Progress, steer_job_request::Action};
use rand::{prelude::*, rngs::StdRng};

use super::{Backend, InFlightChunk, Pipeline, Plan, PoolKey, Report};
use crate::engine::ARENA;
use crate::policy::{
    Actor, Alignment, Chunk, Extent, Owner, Parts, Rules, SLOT, Scheduler, SteeredJob, Window,
    put_file_end_last,
};
use crate::transfer::{Failure, Outcome, Tracker};

const SEEDS: u64 = 400;
const PAGE: u64 = 4096;
const STREAMS: u64 = 3;
/// Each block of memory starts at its index times this.
const BLOCK_STRIDE: u64 = 1 << 32;

/// A transfer as its client sees it. Each has a file and a block of memory of its own.
struct Client {
    file: usize,
    block: usize,
    stream: u64,
    pool: PoolKey,
    rules: Rules,
    grows_file: bool,
    extents: Vec<Extent>,
    file_before: Vec<u8>,
    memory_before: Vec<u8>,
    tracker: Tracker,
    is_reusable: Cell<bool>,
    /// An operation of this transfer has failed for good.
    must_fail: Cell<bool>,
    /// A pool that this transfer may need could not get its first arena.
    may_fail: Cell<bool>,
    has_ended: Cell<bool>,
}

impl Report for Rc<Client> {
    fn tracker(&self) -> &Tracker {
        &self.tracker
    }

    fn progress(&self, progress: Progress) {
        assert!(self.rules.write || !progress.reusable, "a read's buffer was called reusable");
        self.is_reusable.set(self.is_reusable.get() || progress.reusable);
    }
}

enum Work {
    Io { chunk: Chunk, moved: u64, address: u64, is_cufile: bool },
    Check,
    Copy(Vec<(u64, u64, u64)>),
}

struct Operation {
    tag: usize,
    client: Rc<Client>,
    /// The bounce memory that it uses, which is empty for I/O in place.
    slot: Range<u64>,
    work: Work,
}

#[derive(Default)]
struct Model {
    files: Vec<Vec<u8>>,
    blocks: Vec<Vec<u8>>,
    operations: Vec<Operation>,
    growing: Vec<PoolKey>,
    /// The situations that have come up, to show that the schedules reach them.
    seen: BTreeSet<String>,
}

fn span(start: u64, len: u64) -> Range<usize> {
    start as usize..(start + len) as usize
}

impl Model {
    fn memory(&mut self, address: u64, len: u64) -> &mut [u8] {
        &mut self.blocks[(address / BLOCK_STRIDE) as usize][span(address % BLOCK_STRIDE, len)]
    }

    /// Reads memory on behalf of a transfer.
    fn load(&mut self, client: &Client, address: u64, len: u64) -> Vec<u8> {
        let is_clients = (address / BLOCK_STRIDE) as usize == client.block;
        assert!(!(is_clients && client.is_reusable.get()), "a buffer was read after it was called reusable");
        self.memory(address, len).to_vec()
    }

    fn start(&mut self, operation: Operation) {
        for other in &self.operations {
            assert_ne!(other.tag, operation.tag, "a chunk has two operations at once");
            let overlaps = other.slot.start < operation.slot.end && operation.slot.start < other.slot.end;
            assert!(!overlaps, "a slot was reused while it was in flight");
        }
        self.operations.push(operation);
    }

    fn see(&mut self, situation: impl Into<String>) {
        self.seen.insert(situation.into());
    }
}

impl Backend for Model {
    type Transfer = Rc<Client>;

    fn start_io(&mut self, tag: usize, client: &Rc<Client>, flight: &InFlightChunk) {
        let InFlightChunk { chunk, moved, .. } = *flight;
        let slot = flight.slot.map_or(0..0, |slot| slot.address..slot.address + chunk.len);
        let address = chunk.in_place.map_or(slot.start, |extent| extent.address);
        let is_cufile = flight.slot.is_some_and(|slot| matches!(slot.pool, PoolKey::Device(_)));
        assert!(!is_cufile || (chunk.direct && moved == 0), "cuFile takes only whole direct chunks");
        assert!(chunk.in_place.is_none() || client.pool == PoolKey::Host, "file I/O cannot reach a GPU");
        if !moved.is_multiple_of(512) {
            assert!(client.rules.write || !chunk.direct, "a direct read was continued off its alignment");
            self.see("unaligned continuation");
        }
        let work = Work::Io { chunk, moved, address, is_cufile };
        self.start(Operation { tag, client: client.clone(), slot, work });
    }

    fn spend(&mut self, _: u32, bytes: u64, bytes_per_second: u64, now: Duration) -> Duration {
        crate::policy::spend(now, bytes, bytes_per_second, now)
    }

    fn start_check(&mut self, tag: usize, client: &Rc<Client>, flight: &InFlightChunk) {
        let slot = flight.slot.map_or(0..0, |slot| slot.address..slot.address + flight.chunk.len);
        self.start(Operation { tag, client: client.clone(), slot, work: Work::Check });
    }

    fn start_copy(
        &mut self,
        tag: usize,
        client: &Rc<Client>,
        _: PoolKey,
        copies: impl Iterator<Item = (u64, u64, u64)>,
    ) {
        let copies = Vec::from_iter(copies);
        let in_slot = |&(to, from, _): &(u64, u64, u64)| if client.rules.write { to } else { from };
        let start = copies.iter().map(in_slot).min().unwrap_or(0);
        let end = copies.iter().map(|copy| in_slot(copy) + copy.2).max().unwrap_or(0);
        self.start(Operation { tag, client: client.clone(), slot: start..end, work: Work::Copy(copies) });
    }

    fn grow_pool(&mut self, pool: PoolKey, _: &Rc<Client>) {
        assert!(!self.growing.contains(&pool), "a pool asked for two arenas at once");
        self.growing.push(pool);
    }

    fn finish(&mut self, client: Rc<Client>, outcome: Outcome, _: Duration) {
        assert!(!client.has_ended.replace(true), "a transfer ended twice");
        let is_running = self.operations.iter().any(|operation| Rc::ptr_eq(&operation.client, &client));
        assert!(!is_running, "a transfer ended with a chunk in flight");
        let (file, memory) = (&self.files[client.file], &self.blocks[client.block]);
        let len: u64 = client.extents.iter().map(|extent| extent.len).sum();
        let end = client.extents.iter().map(Extent::file_end).max().unwrap_or(0);
        let is_past_end = !client.rules.write && end > file.len() as u64;

        let ending = match &outcome.failure {
            None => "success",
            Some(Failure::EndOfFile) => "end of file",
            Some(Failure::Storage(..)) => "storage error",
            Some(Failure::Error(Error { errno: libc::ECANCELED, .. })) => "cancel",
            Some(Failure::Error(Error { errno: libc::ENOMEM, .. })) => "no memory",
            Some(Failure::Error(Error { errno: libc::EBADMSG, .. })) => "bad checksum",
            Some(Failure::Error(_)) => "copy error",
        };
        let has_cause = match ending {
            "success" => outcome.bytes == len && !client.must_fail.get() && !is_past_end,
            "end of file" => is_past_end,
            "cancel" => client.tracker.is_cancelled(),
            "no memory" => client.may_fail.get(),
            _ => client.must_fail.get(),
        };
        assert!(has_cause, "a transfer wrongly ended in {ending}");
        if client.grows_file && outcome.failure.is_some() {
            assert!((file.len() as u64) < end, "a failed write reached its full length");
        }

        // The reported prefix has been moved, the source is unchanged, and so is all outside the extents.
        let (mut file_allowed, mut memory_allowed) =
            (client.file_before.clone(), client.memory_before.clone());
        file_allowed.resize(file.len(), 0);
        let mut left = outcome.bytes;
        for extent in &client.extents {
            let (offset, done) = (extent.address % BLOCK_STRIDE, extent.len.min(left));
            left -= done;
            let is_moved =
                done == 0 || file.get(span(extent.file, done)) == Some(&memory[span(offset, done)]);
            assert!(is_moved, "the reported prefix was not moved");
            if !client.rules.write {
                memory_allowed[span(offset, extent.len)].copy_from_slice(&memory[span(offset, extent.len)]);
            } else if extent.file < file.len() as u64 {
                let range = extent.file as usize..file.len().min(extent.file_end() as usize);
                file_allowed[range.clone()].copy_from_slice(&file[range]);
            }
        }
        assert_eq!(left, 0, "the reported prefix is longer than the transfer");
        assert!(*file == file_allowed && *memory == memory_allowed, "bytes outside the destination changed");

        let route = match client.pool {
            PoolKey::Host => "host",
            PoolKey::Pinned(_) => "staged",
            PoolKey::Device(_) => "gds",
        };
        self.see(format!("{route} {} {ending}", if client.rules.write { "write" } else { "read" }));
        if client.is_reusable.get() {
            self.see("reusable");
        }
    }
}

struct Simulation<'a> {
    pipeline: Pipeline<Model>,
    random: StdRng,
    noise: &'a [u8],
    clients: Vec<Rc<Client>>,
    /// How many arenas each pool has been given.
    arenas: BTreeMap<String, u32>,
    /// The chance that an operation fails for good, and that an allocation does.
    error_rate: f64,
    no_memory_rate: f64,
    /// If set, every transfer uses this pool in small chunks, which exhausts it.
    crowded_pool: Option<PoolKey>,
}

impl Simulation<'_> {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.random_range(0..choices.len())]
    }

    fn size(&mut self) -> u64 {
        let (small, pages, large) = (0..5000, 0..20, 0..300_000);
        let [small, pages, large] = [small, pages, large].map(|range| self.random.random_range(range));
        self.pick(&[0, small, pages * PAGE, large])
    }

    fn bytes(&mut self, len: u64) -> Vec<u8> {
        self.noise[span(self.random.random_range(0..self.noise.len() as u64 - len), len)].to_vec()
    }

    fn admit(&mut self) {
        let stream = if self.crowded_pool.is_some() { 0 } else { self.random.random_range(0..STREAMS) };
        let pool = self.pick(&[PoolKey::Host, PoolKey::Pinned(stream), PoolKey::Device(stream)]);
        let pool = self.crowded_pool.unwrap_or(pool);
        let (write, is_gds) = (self.random.random_bool(0.5), matches!(pool, PoolKey::Device(_)));
        let alignment = Alignment { file: if write || is_gds { PAGE } else { 512 }, memory: 512 };
        let direct = (is_gds || self.random.random_bool(0.8)).then_some(alignment);
        let block =
            if self.crowded_pool.is_some() { PAGE } else { self.pick(&[PAGE, 3 * PAGE, 16 * PAGE, SLOT]) };
        let rules = Rules { write, host_memory: pool == PoolKey::Host, direct, block };

        let (file, block) = (self.pipeline.backend.files.len(), self.pipeline.backend.blocks.len());
        let (mut extents, mut end, mut used) = (Vec::new(), 0, 0);
        for _ in 0..self.random.random_range(1..5) {
            (end, used) = (end + self.size() / 4, used + self.size() / 4);
            if self.random.random_bool(0.5) {
                used = used.next_multiple_of(PAGE) + end % PAGE;
            }
            let (address, len) = (block as u64 * BLOCK_STRIDE + used, self.size());
            Extent { file: end, address, len, buffer: 0 }.push_onto(&mut extents);
            (end, used) = (end + len, used + len);
        }
        if self.random.random_bool(0.3) {
            extents.shuffle(&mut self.random);
        }
        let end = extents.iter().map(Extent::file_end).max().unwrap_or(0);
        let shorter = self.random.random_range(0..=end);
        let size = self.pick(&[shorter, shorter, end, end, end + 5000]);
        let grows_file = write && end > size;
        if grows_file {
            put_file_end_last(&mut extents, PAGE);
        }

        let client = Rc::new(Client {
            file,
            block,
            stream,
            pool,
            rules,
            grows_file,
            extents: extents.clone(),
            file_before: self.bytes(size),
            memory_before: self.bytes(used + PAGE),
            tracker: Tracker::default(),
            is_reusable: false.into(),
            must_fail: false.into(),
            may_fail: false.into(),
            has_ended: false.into(),
        });
        self.pipeline.backend.files.push(client.file_before.clone());
        self.pipeline.backend.blocks.push(client.memory_before.clone());
        self.clients.push(client.clone());
        let chunks = self.pick(&[1, 3, 128, 128]);
        let window = Window { chunks, scale: None, in_waves: self.random.random_bool(0.2) };
        let parts = Parts::new(&mut extents, self.pick(&[0, 1, 3]), window);
        let priority = self.pick(&[Priority::Urgent, Priority::Normal, Priority::Bulk]);
        let owner =
            Owner { priority, job: stream % 2, connection: stream, job_id: stream % 2, ..Owner::default() };
        let ends_with_sync = self.random.random_bool(0.5);
        let (len, has_checksums) = (parts.unissued, !write && !is_gds && self.random.random_bool(0.2));
        self.pipeline.admit(
            client,
            Plan { len, parts, extents, rules, owner, pool, grows_file, ends_with_sync, has_checksums },
        );
    }

    fn complete_operation(&mut self) {
        let index = self.random.random_range(0..self.pipeline.backend.operations.len());
        let Operation { tag, client, work, .. } = self.pipeline.backend.operations.swap_remove(index);
        let fails = self.random.random_bool(self.error_rate);
        let (bytes, errno) = match work {
            Work::Check => (0, fails.then_some(libc::EBADMSG)),
            Work::Copy(_) if fails => (0, Some(libc::EFAULT)),
            Work::Copy(copies) => {
                for (to, from, len) in copies {
                    let bytes = self.pipeline.backend.load(&client, from, len);
                    self.pipeline.backend.memory(to, len).copy_from_slice(&bytes);
                }
                (0, None)
            }
            Work::Io { is_cufile: false, .. } if self.random.random_bool(0.05) => {
                // The pipeline retries these, unless the transfer has been cancelled.
                client.must_fail.set(client.must_fail.get() || client.tracker.is_cancelled());
                self.pipeline.backend.see("interrupted");
                (0, Some(self.pick(&[libc::EINTR, libc::EAGAIN])))
            }
            Work::Io { chunk, moved, address, is_cufile } => {
                let (write, wanted) = (client.rules.write, chunk.len - moved);
                let unit = if write && !is_cufile || !chunk.direct { 1 } else { 512 };
                let short = self.random.random_range(0..chunk.needed - moved) / unit * unit;
                let len = match (fails, is_cufile) {
                    // Only cuFile reports bytes together with an error.
                    (true, true) => short,
                    (true, false) => 0,
                    (false, false) if short > 0 && self.random.random_bool(0.2) => short,
                    (false, _) => wanted,
                };
                let bytes = self.do_io(&client, chunk.file_offset + moved, address + moved, len);
                // A write can also fail by returning zero.
                (bytes, (fails && !(write && self.random.random_bool(0.3))).then_some(libc::EIO))
            }
        };
        let is_interrupted = matches!(errno, Some(libc::EINTR | libc::EAGAIN));
        client.must_fail.set(client.must_fail.get() || (fails && !is_interrupted));
        self.pipeline.handle_result(tag, bytes, errno.map_or(Ok(()), |it| Err(Error::new(it, "injected"))));
    }

    fn do_io(&mut self, client: &Client, offset: u64, address: u64, len: u64) -> u64 {
        let model = &mut self.pipeline.backend;
        if len == 0 {
            0
        } else if client.rules.write {
            let (bytes, file) = (model.load(client, address, len), &mut model.files[client.file]);
            file.extend_from_slice(&vec![0; ((offset + len) as usize).saturating_sub(file.len())]);
            file[span(offset, len)].copy_from_slice(&bytes);
            len
        } else {
            let rest = model.files[client.file].get(offset as usize..).unwrap_or_default();
            let bytes = rest[..rest.len().min(len as usize)].to_vec();
            model.memory(address, bytes.len() as u64).copy_from_slice(&bytes);
            bytes.len() as u64
        }
    }

    fn complete_allocation(&mut self) {
        let model = &mut self.pipeline.backend;
        let pool = model.growing.swap_remove(self.random.random_range(0..model.growing.len()));
        let arenas = self.arenas.entry(format!("{pool:?}")).or_default();
        // Most pools get only one arena, so that chunks have to wait for slots.
        if self.random.random_bool(if *arenas == 0 { self.no_memory_rate } else { 0.8 }) {
            let needs_pool =
                |client: &&Rc<Client>| client.pool == pool || pool == PoolKey::Pinned(client.stream);
            self.clients
                .iter()
                .filter(needs_pool)
                .for_each(|it| it.may_fail.set(it.may_fail.get() || *arenas == 0));
            model.see(if *arenas == 0 { "empty pool" } else { "exhausted pool" });
            return self.pipeline.add_arena(pool, Err(Error::new(libc::ENOMEM, "injected")));
        }
        *arenas += 1;
        let address = model.blocks.len() as u64 * BLOCK_STRIDE;
        model.blocks.push(vec![0; ARENA as usize]);
        self.pipeline.add_arena(pool, Ok((address, None)));
    }

    fn cancel(&mut self, is_cancelled: impl Fn(&Client) -> bool) {
        self.clients.iter().filter(|client| is_cancelled(client)).for_each(|client| client.tracker.cancel());
        // A result can arrive between the cancel and the command that announces it.
        if !self.pipeline.backend.operations.is_empty() && self.random.random_bool(0.5) {
            self.complete_operation();
        }
        self.pipeline.stop_cancelled();
    }

    /// Gives each job a limit and a priority, or lifts them.
    fn steer(&mut self) {
        let operator = Actor { uid: 0, name: String::new(), is_operator: true };
        let jobs = [0, 1].map(|id| {
            let mut job = SteeredJob { id, ..SteeredJob::default() };
            let (rate, cap) = (self.pick(&[0, 1 << 20]), self.pick(&[0, 1, 2]));
            for action in [Action::BytesPerSecond(rate), Action::Priority(cap)] {
                job.apply(action, &operator, 0).unwrap();
            }
            job
        });
        self.pipeline.steer(&jobs);
    }

    /// Removes the pools of a disconnected stream's GPU once nothing uses them. Returns whether it has.
    fn forget(&mut self, stream: u64) -> bool {
        let pools = [PoolKey::Pinned(stream), PoolKey::Device(stream)];
        let is_used = self.clients.iter().any(|client| client.stream == stream && !client.has_ended.get())
            || pools.iter().any(|pool| self.pipeline.backend.growing.contains(pool));
        for pool in pools.into_iter().filter(|_| !is_used) {
            let used = self.pipeline.pools.get(&pool).map_or(0, |pool| pool.bytes_used());
            assert_eq!(used, 0, "a disconnected stream leaked a slot");
            self.pipeline.remove_pool(pool);
            self.arenas.remove(&format!("{pool:?}"));
            self.pipeline.backend.see("forgotten stream");
        }
        !is_used
    }

    fn run(&mut self) {
        let mut to_admit = if self.crowded_pool.is_some() { 40 } else { self.pick(&[1, 4, 10, 24]) };
        let (admit_rate, cancel_rate) = (self.pick(&[0.05, 1.0]), self.pick(&[0.0, 0.0, 0.02]));
        let (mut disconnected, steer_rate) = (Vec::new(), self.pick(&[0.0, 0.1]));
        for _ in 0..1_000_000 {
            let elapsed = self.pick(&[0, 5, 50, 2000]);
            self.pipeline.now += Duration::from_micros(elapsed);
            self.pipeline.sample_times(|_, times| assert!(times.fractions().is_some()));
            if self.random.random_bool(steer_rate) {
                self.steer();
            }
            let deadline = self.pipeline.issue_chunks();
            if self.pipeline.steering.next_release().is_some() {
                self.pipeline.backend.see("held");
            }
            disconnected.retain(|&stream| !self.forget(stream));
            let Model { operations, growing, .. } = &self.pipeline.backend;
            let (has_operations, is_growing) = (!operations.is_empty(), !growing.is_empty());
            if !has_operations && !is_growing && deadline.is_none() {
                assert!(self.pipeline.is_idle(), "a transfer waits for an event that will never come");
                if to_admit == 0 {
                    return self.check_nothing_is_left();
                }
            }
            if to_admit > 0 && self.random.random_bool(admit_rate) {
                to_admit -= 1;
                self.admit();
            } else if !self.clients.is_empty() && self.random.random_bool(cancel_rate) {
                let victim = self.clients[self.random.random_range(0..self.clients.len())].clone();
                let disconnects = self.random.random_bool(0.3);
                self.cancel(|it| it.file == victim.file || (disconnects && it.stream == victim.stream));
                disconnected.extend(disconnects.then_some(victim.stream));
            } else if is_growing && self.random.random_bool(0.2) {
                self.complete_allocation();
            } else if has_operations {
                // Several results can arrive in one pass.
                let count = self.random.random_range(1..4).min(self.pipeline.backend.operations.len());
                (0..count).for_each(|_| self.complete_operation());
            }
        }
        panic!("the transfers never ended");
    }

    fn check_nothing_is_left(&self) {
        assert!(self.clients.iter().all(|client| client.has_ended.get()), "a transfer was lost");
        let stats = self.pipeline.counters.stats("");
        assert_eq!((stats.chunks_in_flight, stats.bytes_in_flight, self.pipeline.in_flight.len()), (0, 0, 0));
        assert!(stats.pools.iter().all(|pool| pool.bytes_used == 0), "a slot was leaked");
    }
}

#[test]
fn transfers_end_once_and_match_the_model_under_any_schedule() {
    let mut noise = vec![0; 4 << 20];
    StdRng::seed_from_u64(0).fill(&mut noise[..]);
    let mut seen = BTreeSet::new();
    for seed in 0..SEEDS {
        let scheduler = Scheduler::new(Duration::from_millis(1));
        let mut simulation = Simulation {
            pipeline: Pipeline::new(Model::default(), scheduler, Arc::default(), Instant::now()),
            random: StdRng::seed_from_u64(seed),
            noise: &noise,
            clients: Vec::new(),
            arenas: BTreeMap::new(),
            error_rate: [0.0, 0.005, 0.1][seed as usize % 3],
            no_memory_rate: if seed % 5 == 0 { 0.5 } else { 0.0 },
            crowded_pool: [PoolKey::Host, PoolKey::Pinned(0), PoolKey::Device(0)]
                .get(seed as usize % 23)
                .copied(),
        };
        assert!(catch_unwind(AssertUnwindSafe(|| simulation.run())).is_ok(), "seed {seed} failed");
        seen.append(&mut simulation.pipeline.backend.seen);
    }

    let others =
        ["unaligned continuation", "interrupted", "reusable", "exhausted pool", "forgotten stream", "held"];
    let mut expected = Vec::from(others.map(String::from));
    for route in ["host", "staged", "gds"] {
        expected.push(format!("{route} read end of file"));
        for ending in ["success", "storage error", "copy error", "cancel", "no memory"] {
            expected.extend(["read", "write"].map(|direction| format!("{route} {direction} {ending}")));
        }
    }
    expected.retain(|situation| !seen.contains(situation));
    assert!(expected.is_empty(), "no schedule reached {expected:?}");
}
