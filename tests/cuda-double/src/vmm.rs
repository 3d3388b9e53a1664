//! Virtual memory management: reserving addresses, mapping chunks into them, and granting access.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;

use crate::{
    In, Out, Outcome, addresses, capture,
    chunk::{self, GRANULARITY, Location},
    codes::{INVALID_VALUE, NOT_SUPPORTED},
    device::initialised,
    export,
    log::log,
    mapping::{Mapping, READ, READ_WRITE, Reservation},
    memory::{self, Allocation, Kind},
    require,
};

/// Held throughout a call that maps or unmaps, so that no two claim the same addresses.
static RESERVATIONS: Mutex<BTreeMap<u64, Reservation>> = Mutex::new(BTreeMap::new());

#[repr(C)]
pub struct Access {
    location: Location,
    flags: u32,
}

fn mapping(allocation: &Allocation) -> Outcome<&Mapping> {
    match &allocation.kind {
        Kind::Mapped(mapping) => Ok(mapping),
        _ => Err(INVALID_VALUE),
    }
}

fn is_unmapped(address: u64, size: usize) -> bool {
    memory::matching(|it| it.base < address + size as u64 && address < it.end()).is_empty()
}

/// The chunks that make up a range exactly.
fn whole_chunks(address: u64, size: usize) -> Outcome<Vec<Arc<Allocation>>> {
    let found = memory::find_adjacent(address, size).ok_or(INVALID_VALUE)?;
    require(
        found[0].base == address && found[found.len() - 1].end() == address + size as u64,
        INVALID_VALUE,
    )?;
    Ok(found)
}

export! { initialised, capture::unsafe_call;
    fn cuMemAddressReserve(address: Out<u64>, size: usize, alignment: usize, _hint: u64, flags: u64) {
        require(flags == 0 && size > 0 && size.is_multiple_of(GRANULARITY), INVALID_VALUE)?;
        require(alignment == 0 || alignment.is_power_of_two(), INVALID_VALUE)?;
        let alignment = alignment.max(GRANULARITY);
        let base = addresses::take(size, alignment)?;
        RESERVATIONS.lock().insert(base, Reservation { base, size, id: memory::new_id(), alignment });
        address.set(base)
    }

    fn cuMemAddressFree(address: u64, size: usize) {
        let mut reservations = RESERVATIONS.lock();
        let reservation = *reservations.get(&address).ok_or(INVALID_VALUE)?;
        require(reservation.size == size && is_unmapped(address, size), INVALID_VALUE)?;
        reservations.remove(&address);
        addresses::give_back(address, size, reservation.alignment);
        Ok(())
    }

    fn cuMemMap(address: u64, size: usize, offset: usize, handle: u64, flags: u64) {
        let (chunk, reservations) = (chunk::get(handle)?, RESERVATIONS.lock());
        require(flags == 0 && address.is_multiple_of(GRANULARITY as u64), INVALID_VALUE)?;
        require(offset == 0 && size == chunk.backing.len, NOT_SUPPORTED)?;
        let reservation = *reservations.range(..=address).next_back().ok_or(INVALID_VALUE)?.1;
        let fits = (address - reservation.base).saturating_add(size as u64) <= reservation.size as u64;
        require(fits && is_unmapped(address, size), INVALID_VALUE)?;
        chunk::count(handle, 0, 1)?;
        let (gpu, backing) = (chunk.gpu, chunk.backing.clone());
        let mapping = Mapping { reservation, chunk, handle, access: Mutex::default() };
        memory::add_at(address, gpu, Kind::Mapped(mapping), backing);
        Ok(())
    }

    fn cuMemUnmap(address: u64, size: usize) {
        let _reservations = RESERVATIONS.lock();
        for allocation in whole_chunks(address, size)? {
            let mapping = mapping(&allocation)?;
            allocation.remove();
            chunk::count(mapping.handle, 0, -1)?;
            if mapping.chunk.imported {
                log("chunk-unmapped", allocation.gpu);
            }
        }
        Ok(())
    }

    fn cuMemSetAccess(address: u64, size: usize, grants: In<Access>, count: usize) {
        let chunks = whole_chunks(address, size)?;
        for grant in grants.slice(count)? {
            require(matches!(grant.flags, 0 | READ | READ_WRITE), INVALID_VALUE)?;
            for allocation in &chunks {
                mapping(allocation)?.access.lock().insert(grant.location.gpu()?, grant.flags);
            }
        }
        Ok(())
    }

    fn cuMemRetainAllocationHandle(handle: Out<u64>, address: u64) {
        let allocation = memory::find(address, 1).ok_or(INVALID_VALUE)?;
        let mapped = mapping(&allocation)?.handle;
        handle.set(mapped)?;
        chunk::count(mapped, 1, 0)
    }
}
