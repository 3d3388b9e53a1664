//! Runs the registry against an engine that only records its calls.

use super::*;
use crate::base::{Wakeup, Workers};
use crate::engine::{ChunkResult, Io};
use crate::policy::SLOT;
use crate::resource::Caller;

const GIB: u64 = 1 << 30;
const ADDRESS: u64 = 1 << 40;

#[derive(Default)]
struct Recorder {
    /// The address and the length of each registration.
    table: slab::Slab<(u64, u64)>,
    limit: Option<u64>,
    /// The CPU time that a registration takes.
    cost: Duration,
    is_refusing: bool,
    scans: bool,
    /// The calls of this pass, and their bytes.
    pass: (u64, u64),
}

impl Engine for Recorder {
    unsafe fn push(&mut self, _: Io, _: &Arc<Caller>) {}

    fn submit_and_wait(&mut self, _: Option<Duration>, _: &mut VecDeque<ChunkResult>) {}

    fn registration_limit(&self) -> io::Result<u64> {
        Ok(self.limit.unwrap_or(u64::MAX))
    }

    fn scans_registrations(&self) -> bool {
        self.scans
    }

    unsafe fn register(&mut self, address: u64, len: u64) -> io::Result<Option<u16>> {
        let started = thread_cpu_time();
        while thread_cpu_time() - started < self.cost {}
        if self.is_refusing {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
        }
        self.pass = (self.pass.0 + 1, self.pass.1 + len);
        Ok(Some(self.table.insert((address, len)) as u16))
    }

    fn unregister(&mut self, index: u16) {
        self.pass = (self.pass.0 + 1, self.pass.1 + self.table.remove(index.into()).1);
    }
}

#[derive(Default)]
struct Rig {
    registry: Registry,
    engine: Recorder,
}

fn buffer(serial: u64, len: u64) -> Buffer {
    let backing = Arc::new(Workers::new("test", 1).defer(Box::new(()) as _));
    Buffer {
        serial,
        address: ADDRESS,
        len,
        on_release: Default::default(),
        backing,
        gpu: None,
        is_worth_registering: true,
    }
}

impl Rig {
    fn admit(&mut self, buffer: &Buffer) -> Option<String> {
        let (mailbox, _) = Mailbox::new(Wakeup::new().unwrap());
        self.registry.admit(buffer, &self.engine, &mailbox).map(String::from)
    }

    /// Checks the work of the pass that has ended, and starts another.
    fn next_pass(&mut self) {
        let (calls, bytes) = std::mem::take(&mut self.engine.pass);
        assert!(calls <= 64 && bytes <= 150 << 20, "one pass made {calls} calls for {bytes} bytes");
        self.registry.start_pass(&mut self.engine);
    }

    /// Whether an I/O is registered, after checking that its registration covers it.
    fn io(&mut self, buffer: &Buffer, offset: u64, len: u64) -> bool {
        let address = ADDRESS + offset;
        let index = self.registry.for_io(&mut self.engine, buffer, address, len);
        let range = index.map(|index| self.engine.table[index.into()]);
        assert!(range.is_none_or(|(start, size)| start <= address && address + len <= start + size));
        assert!(range.is_none_or(|(start, size)| start + size <= ADDRESS + buffer.len));
        range.is_some()
    }

    /// Transfers a buffer from an offset on, and returns how many chunks were not registered.
    fn transfer(&mut self, buffer: &Buffer, from: u64, block: u64, chunks_per_pass: usize) -> usize {
        let starts = Vec::from_iter((from..buffer.len).step_by(block as usize));
        let pass = |starts: &[u64]| {
            self.next_pass();
            starts.iter().filter(|&&at| !self.io(buffer, at, block.min(buffer.len - at))).count()
        };
        starts.chunks(chunks_per_pass).map(pass).sum()
    }

    fn release(&mut self, buffers: &[Buffer]) {
        buffers.iter().for_each(|buffer| self.registry.forget(buffer.serial));
        while self.registry.has_work() {
            assert!(buffers.iter().any(|it| Arc::strong_count(&it.backing) > 1), "unmapped while registered");
            self.next_pass();
        }
        self.next_pass();
        assert!(self.engine.table.is_empty() && buffers.iter().all(|it| Arc::strong_count(&it.backing) == 1));
    }
}

#[test]
fn a_buffer_is_registered_as_it_is_used_and_a_little_on_each_pass() {
    let (mut rig, buffer) = (Rig::default(), buffer(0, 4 * GIB));
    assert_eq!(rig.admit(&buffer), None);
    assert!(rig.engine.table.is_empty());
    assert_eq!(rig.transfer(&buffer, 0, SLOT, 1), 0);
    rig.release(&[buffer]);
}

#[test]
fn a_pass_makes_only_one_call_that_is_slow() {
    let (mut rig, buffer) = (Rig::default(), buffer(0, GIB));
    rig.engine.cost = TIME_PER_PASS;
    assert_eq!(rig.admit(&buffer), None);
    rig.transfer(&buffer, 0, SLOT, 128);
    assert_eq!(rig.engine.table.len(), 4);
}

#[test]
fn where_the_kernel_scans_a_buffer_is_registered_at_its_second_use() {
    for (from, block) in [(0, SLOT), (4096, SLOT), (3 << 20, BLOCK), (0, 3 << 19), (0, 64 << 10)] {
        let (mut rig, buffer) = (Rig::default(), buffer(0, 4 * GIB + 5000));
        rig.engine.scans = true;
        assert_eq!(rig.admit(&buffer), None);
        rig.transfer(&buffer, from, block, 128);
        assert!(rig.engine.table.is_empty(), "one use registered memory");
        rig.transfer(&buffer, from, block, 128);
        assert!(rig.engine.table.len() >= 16);
        rig.transfer(&buffer, from, block, 1);
        assert_eq!(rig.transfer(&buffer, from, block, 128), 0);
        assert!(!rig.io(&buffer, PIECE - SLOT, 4 * SLOT));
        rig.release(&[buffer]);
    }
}

#[test]
fn many_small_buffers_are_spread_over_passes() {
    let (mut rig, buffers) = (Rig::default(), Vec::from_iter((0..200).map(|serial| buffer(serial, 4096))));
    buffers.iter().for_each(|buffer| assert_eq!(rig.admit(buffer), None));
    for _ in 0..200 {
        rig.next_pass();
        buffers.iter().for_each(|buffer| _ = rig.io(buffer, 0, 4096));
    }
    assert_eq!(rig.engine.table.len(), 200);
    rig.release(&buffers);
}

#[test]
fn the_table_stops_growing_while_the_kernel_is_slow_to_add_to_it() {
    let (mut rig, buffers) = (Rig::default(), [buffer(0, GIB), buffer(1, GIB)]);
    rig.engine.scans = true;
    for (buffer, cost, pieces) in [(&buffers[0], SLOW_CALL, 2), (&buffers[1], Duration::ZERO, 64)] {
        rig.engine.cost = cost;
        assert_eq!(rig.admit(buffer), None);
        (0..3).for_each(|_| _ = rig.transfer(buffer, 0, SLOT, 1));
        assert_eq!(rig.engine.table.len(), pieces);
        rig.release(std::slice::from_ref(buffer));
    }
}

#[test]
fn a_memlock_limit_is_reported_before_the_first_use_or_else_once_it_is_met() {
    let (mut rig, [first, second, third]) = (Rig::default(), [0, 1, 2].map(|serial| buffer(serial, GIB)));
    rig.engine.limit = Some(GIB + PIECE);
    assert_eq!(rig.admit(&first), None);
    assert!(rig.admit(&second).unwrap().contains("ulimit -l"));
    (0..2).for_each(|_| _ = rig.transfer(&second, 0, SLOT, 1));
    assert_eq!(rig.engine.table.len(), 1);
    rig.release(&[first, second]);

    rig.engine.is_refusing = true;
    assert_eq!(rig.admit(&third), None);
    (0..2).for_each(|_| assert_eq!(rig.transfer(&third, 0, SLOT, 1), 512));
    assert!(rig.admit(&third).unwrap().contains("ulimit -l"));
}
