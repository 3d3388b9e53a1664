//! Bounce buffers. A drive has one pool for each kind of memory in use; a pool grows on demand,
//! up to twice the drive's window.

use std::sync::Arc;

use crate::{
    base::{CallPool, Result, Workers},
    engine::{ARENA, Arena, CufileCall, Engine, Memory},
    policy::{MAX_IN_FLIGHT, SLOT},
    resource::Gpu,
};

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
    cufile_calls: Option<CallPool<CufileCall>>,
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
            .get_or_insert_with(|| {
                CallPool::new("ferry-cufile", CUFILE_THREADS, MAX_IN_FLIGHT, CufileCall::run)
            })
            .push(call);
    }

    pub fn arena_of(&self, slot: Slot) -> Arc<Arena> {
        self.arenas[slot.row / ROWS_PER_ARENA].0.clone()
    }

    /// Asks for another arena, if the pool may have one. Another thread passes it to `deliver`.
    pub fn grow(
        &mut self,
        drive_window: u64,
        gpu: Option<Arc<Gpu>>,
        host_workers: &Workers,
        deliver: impl FnOnce(Result<Arc<Arena>>) + Send + 'static,
    ) {
        if self.growing || self.stunted || self.arenas.len() as u64 * ARENA >= 2 * drive_window {
            return;
        }
        self.growing = true;
        let workers = gpu.as_ref().map_or(host_workers, |gpu| &gpu.workers).clone();
        let on_device = matches!(self.key, PoolKey::Device(_));
        workers.clone().spawn(move || {
            deliver(Memory::new(gpu.as_deref(), on_device).map(|memory| Arc::new(workers.defer(memory))));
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
