//! Device addresses: ranges with no access, so that the host faults on them.
//!
//! A range that is given back goes to the next request of the same size.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::{Outcome, backing, codes::OUT_OF_MEMORY};

/// Unused ranges by length and alignment, with the most recently used one last.
static UNUSED: Mutex<BTreeMap<(usize, usize), Vec<u64>>> = Mutex::new(BTreeMap::new());

/// The end of every range ever taken, by its start.
static RANGES: Mutex<BTreeMap<u64, u64>> = Mutex::new(BTreeMap::new());

/// Whether this is a device address, in use or not.
pub fn contains(address: u64) -> bool {
    RANGES.lock().range(..=address).next_back().is_some_and(|(_, &end)| address < end)
}

/// Returns an address that has this alignment and no better. Two ranges are never adjacent.
pub fn take(len: usize, alignment: usize) -> Outcome<u64> {
    if let Some(address) = UNUSED.lock().get_mut(&(len, alignment)).and_then(Vec::pop) {
        return Ok(address);
    }
    let padded =
        alignment.checked_mul(3).and_then(|padding| len.checked_add(padding)).ok_or(OUT_OF_MEMORY)?;
    let start = backing::map(padded, libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1)?;
    RANGES.lock().insert(start as u64, (start + padded) as u64);
    Ok((start.next_multiple_of(2 * alignment) + alignment) as u64)
}

pub fn give_back(address: u64, len: usize, alignment: usize) {
    UNUSED.lock().entry((len, alignment)).or_default().push(address);
}
