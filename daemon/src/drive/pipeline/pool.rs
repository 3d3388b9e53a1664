//! Which parts of a bounce pool are in use. A drive has one pool for each kind of memory. A pool grows on
//! demand, one arena at a time, up to twice the drive's window. The backend owns the memory itself.

use crate::{engine::ARENA, policy::SLOT};

/// An arena is divided into rows, each the size of the largest slot.
const ROWS_PER_ARENA: usize = (ARENA / SLOT) as usize;
/// A slot is a run of these units within one row, so that small chunks do not exhaust the pool.
const UNIT: u64 = SLOT / u32::BITS as u64;

/// A kind of bounce memory. The number is a GPU's serial number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum PoolKey {
    Host,
    Pinned(u64),
    Device(u64),
}

/// The bounce memory of one chunk.
#[derive(Debug, Clone, Copy)]
pub struct Slot {
    pub pool: PoolKey,
    pub address: u64,
    /// The engine's registration of the slot's arena.
    pub registered: Option<u16>,
    row: usize,
    units: u32,
}

impl Slot {
    /// The index of its arena, in the order in which they were added to the pool.
    pub fn arena(&self) -> usize {
        self.row / ROWS_PER_ARENA
    }
}

#[derive(Default)]
pub struct Pool {
    /// The address and the registration of each arena.
    arenas: Vec<(u64, Option<u16>)>,
    /// For each row, a bit for each unit in use.
    rows: Vec<u32>,
    /// Set while an arena is being allocated, and for good once a pool that has memory has failed to grow.
    pub must_not_grow: bool,
    /// The keys of the transfers that are waiting for a slot.
    pub waiters: Vec<usize>,
}

impl Pool {
    pub fn take(&mut self, pool: PoolKey, len: u64) -> Option<Slot> {
        let (row, units) = claim(&mut self.rows, len.div_ceil(UNIT) as u32)?;
        let (base, registered) = self.arenas[row / ROWS_PER_ARENA];
        let address = base + (row % ROWS_PER_ARENA) as u64 * SLOT + u64::from(units.trailing_zeros()) * UNIT;
        Some(Slot { pool, address, registered, row, units })
    }

    pub fn give_back(&mut self, slot: Slot) {
        self.rows[slot.row] &= !slot.units;
    }

    pub fn add_arena(&mut self, arena: (u64, Option<u16>)) {
        self.arenas.push(arena);
        self.rows.resize(self.arenas.len() * ROWS_PER_ARENA, 0);
    }

    pub fn bytes(&self) -> u64 {
        self.arenas.len() as u64 * ARENA
    }

    pub fn bytes_used(&self) -> u64 {
        self.rows.iter().map(|row| u64::from(row.count_ones()) * UNIT).sum()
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
