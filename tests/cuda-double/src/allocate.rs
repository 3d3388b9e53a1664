//! The calls that allocate and free device memory.

use crate::{
    Out, Outcome,
    backing::Backing,
    capture,
    codes::{INVALID_VALUE, NOT_FOUND},
    context::current,
    cufile, export,
    memory::{ALIGNMENT, Kind, add, find},
    settings::SETTINGS,
    timeline, violation,
};

fn free(address: u64) -> Outcome {
    timeline::finish_all(current()?);
    let allocation = find(address, 1)
        .filter(|found| found.base == address && matches!(found.kind, Kind::Plain(_) | Kind::Pooled))
        .ok_or(INVALID_VALUE)?;
    if cufile::is_registered(&allocation) {
        violation("memory was freed before cuFileBufDeregister");
    }
    if SETTINGS.free_imported == "abort"
        && matches!(&allocation.kind, Kind::Plain(file) if file.try_lock().is_err())
    {
        violation("memory was freed while another process has it imported");
    }
    allocation.remove();
    Ok(())
}

export! { current, capture::unsafe_call;
    fn cuMemAlloc_v2(address: Out<u64>, size: usize) {
        let (backing, file) = Backing::create(ALIGNMENT, size)?;
        address.set(add(current()?, Kind::Plain(file), backing)?)
    }

    fn cuMemAllocAsync(address: Out<u64>, size: usize, _stream: usize) {
        address.set(add(current()?, Kind::Pooled, Backing::create(ALIGNMENT, size)?.0)?)
    }

    fn cuMemFree_v2(address: u64) {
        free(address)
    }

    fn cuMemFreeAsync(address: u64, _stream: usize) {
        free(address)
    }
}

export! { current;
    fn cuMemGetAddressRange_v2(base: Out<u64>, size: Out<usize>, address: u64) {
        let allocation = find(address, 1).ok_or(NOT_FOUND)?;
        // Either may be null.
        let _ = (base.set(allocation.base), size.set(allocation.backing.len));
        Ok(())
    }
}
