//! Bounce buffers. A drive has one pool for each kind of memory in use; a pool grows on demand,
//! up to twice the drive's window.

use std::sync::Arc;

use gpuferry_gpu::{Pinned, cufile};
use gpuferry_os::mapping::Mapping;
use gpuferry_proto::Error;

use super::{Mailbox, Message, cufile::CufileCall};
use crate::{
    Result,
    engine::Engine,
    gpu_error,
    gpus::Gpu,
    handoff::Crew,
    plan::SLOT,
    scheduler::MOST_IN_FLIGHT,
    workers::{Deferred, Workers},
};

const ARENA: u64 = 8 << 20;
/// cuFile's calls block, so each chunk of a large window needs a thread. They start on demand.
const CUFILE_THREADS: usize = 64;
const ROWS_PER_ARENA: usize = (ARENA / SLOT) as usize;
/// A slot is a run of these within a row, so that small chunks do not use up the pool.
const UNIT: u64 = SLOT / u32::BITS as u64;

/// A kind of bounce memory. GPUs go by their serial number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum PoolKey {
    Host,
    Pinned(u64),
    Device(u64),
}

pub type Arena = Deferred<Memory>;

pub enum Memory {
    /// Unpinned before it is unmapped: the fields drop in this order.
    Host {
        _pinned: Option<Pinned>,
        mapping: Mapping,
    },
    Device(cufile::Arena),
}

impl Memory {
    fn new(key: PoolKey, gpu: Option<&Gpu>) -> Result<Self> {
        if let (PoolKey::Device(_), Some(gpu)) = (key, gpu) {
            let arena = cufile::Arena::new(&gpu.cufile()?, ARENA as usize).map_err(gpu_error)?;
            arena
                .unregistered
                .iter()
                .for_each(|error| tracing::warn!("cuFile will add a copy of its own: {error}"));
            return Ok(Self::Device(arena));
        }
        let mapping = Mapping::anonymous(ARENA as usize)
            .map_err(|error| Error::os("cannot allocate a bounce buffer", error))?;
        // SAFETY: the mapping is dropped after the pin, and a slot in use keeps its pool.
        let pinned = gpu.map(|gpu| unsafe { Pinned::new(&gpu.context, mapping.as_ptr(), mapping.size()) });
        let pinned =
            pinned.and_then(|it| it.inspect_err(|error| tracing::warn!("copies will be slow: {error}")).ok());
        Ok(Self::Host { _pinned: pinned, mapping })
    }
}

/// Bounce memory in use by one chunk.
#[derive(Debug, Clone, Copy)]
pub struct Slot {
    pub pool: PoolKey,
    pub address: u64,
    pub registered: Option<u16>,
    row: usize,
    units: u32,
}

pub struct Pool {
    key: PoolKey,
    arenas: Vec<(Arc<Arena>, u64, Option<u16>)>,
    /// For each row, a bit for each unit in use.
    rows: Vec<u32>,
    growing: bool,
    /// Growing has failed, so what there is must do.
    stunted: bool,
    /// Transfers to wake when memory comes free.
    pub waiters: Vec<usize>,
    /// For I/O on a pool of device memory.
    cufile_calls: Option<Crew<CufileCall>>,
}

impl Pool {
    pub fn new(key: PoolKey) -> Self {
        Self {
            key,
            arenas: Vec::new(),
            rows: Vec::new(),
            growing: false,
            stunted: false,
            waiters: Vec::new(),
            cufile_calls: None,
        }
    }

    pub fn take(&mut self, len: u64) -> Option<Slot> {
        let (row, units) = claim(&mut self.rows, len.div_ceil(UNIT) as u32)?;
        let (_, base, registered) = self.arenas[row / ROWS_PER_ARENA];
        let address = base + (row % ROWS_PER_ARENA) as u64 * SLOT + u64::from(units.trailing_zeros()) * UNIT;
        Some(Slot { pool: self.key, address, registered, row, units })
    }

    /// Its kind, and its bytes: allocated, and in use.
    pub fn usage(&self) -> (PoolKey, [u64; 2]) {
        let units: u32 = self.rows.iter().map(|row| row.count_ones()).sum();
        (self.key, [self.arenas.len() as u64 * ARENA, u64::from(units) * UNIT])
    }

    pub fn give_back(&mut self, slot: Slot) {
        self.rows[slot.row] &= !slot.units;
    }

    pub fn call_cufile(&mut self, call: CufileCall) {
        self.cufile_calls
            .get_or_insert_with(|| Crew::new("ferry-cufile", CUFILE_THREADS, MOST_IN_FLIGHT, CufileCall::run))
            .give(call);
    }

    pub fn arena_of(&self, slot: Slot) -> Arc<Arena> {
        self.arenas[slot.row / ROWS_PER_ARENA].0.clone()
    }

    /// Asks for another arena, if the pool may have one. It arrives by mail.
    pub fn grow(
        &mut self,
        drive_window: u64,
        gpu: Option<Arc<Gpu>>,
        host_workers: &Workers,
        mailbox: &Mailbox,
    ) {
        if self.growing || self.stunted || self.arenas.len() as u64 * ARENA >= 2 * drive_window {
            return;
        }
        self.growing = true;
        let workers = gpu.as_ref().map_or(host_workers, |gpu| &gpu.workers).clone();
        let (key, mailbox) = (self.key, mailbox.clone());
        workers.clone().spawn(move || {
            let arena = Memory::new(key, gpu.as_deref()).map(|memory| Arc::new(workers.defer(memory)));
            mailbox.post(Message::Grown { pool: key, arena });
        });
    }

    /// Takes the answer to `grow`. It is an error only if the pool has no memory at all.
    pub fn grown(&mut self, arena: Result<Arc<Arena>>, engine: &mut dyn Engine) -> Result<()> {
        self.growing = false;
        let arena = match arena {
            Ok(arena) => arena,
            Err(error) if self.arenas.is_empty() => return Err(error),
            Err(error) => {
                tracing::warn!("a bounce pool stays small: {error}");
                self.stunted = true;
                return Ok(());
            }
        };
        let (base, registered) = match &**arena {
            Memory::Host { mapping, .. } => {
                // SAFETY: `close` unregisters an arena before letting it go.
                (mapping.address(), unsafe { engine.register(mapping.address(), ARENA) }.ok().flatten())
            }
            Memory::Device(arena) => (arena.address(), None),
        };
        self.arenas.push((arena, base, registered));
        self.rows.resize(self.arenas.len() * ROWS_PER_ARENA, 0);
        Ok(())
    }

    /// Frees the pool, which must have no slot in use.
    pub fn close(self, engine: &mut dyn Engine) {
        self.arenas
            .iter()
            .filter_map(|(_, _, registered)| *registered)
            .for_each(|index| engine.unregister(index));
    }
}

/// Marks the first free run of `count` units, from 1 to 32, as used. Returns its row and bits.
fn claim(rows: &mut [u32], count: u32) -> Option<(usize, u32)> {
    let run = u32::MAX >> (u32::BITS - count);
    rows.iter_mut().enumerate().filter(|(_, used)| used.count_zeros() >= count).find_map(|(row, used)| {
        let units = (0..=u32::BITS - count).map(|shift| run << shift).find(|units| units & *used == 0)?;
        *used |= units;
        Some((row, units))
    })
}

#[test]
fn runs_never_overlap_or_span_rows() {
    let mut rows = [0; 2];
    assert_eq!(claim(&mut rows, 1), Some((0, 0b1)));
    assert_eq!(claim(&mut rows, 32), Some((1, u32::MAX)));
    assert_eq!(claim(&mut rows, 2), Some((0, 0b110)));
    assert_eq!(claim(&mut rows, 30), None);
    assert_eq!(claim(&mut rows, 29), Some((0, !0b111)));
}
