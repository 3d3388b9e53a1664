//! Copies and fills.

use std::{
    ptr, slice,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use crate::{
    INVALID_VALUE, Outcome,
    context::current,
    export,
    memory::{self, Allocation, Pin},
    settings::{SETTINGS, log},
    stream, violation,
};

/// One end of a copy, held until the copy has run.
enum End {
    Device(Arc<Allocation>, u64),
    Pinned(Arc<Pin>, usize),
    /// Valid only until the call returns.
    Pageable(usize),
    Snapshot(Vec<u8>),
}

impl End {
    fn device(address: u64, len: usize) -> Outcome<Self> {
        let gpu = current()?;
        let allocation = memory::find(address, len).filter(|found| found.gpu == gpu).ok_or(INVALID_VALUE)?;
        Ok(Self::Device(allocation, address))
    }

    fn host(address: usize, len: usize) -> Outcome<Self> {
        if address == 0 || memory::find(address as u64, 1).is_some() {
            return Err(INVALID_VALUE);
        }
        Ok(memory::find_pin(address, len).map_or(Self::Pageable(address), |pin| Self::Pinned(pin, address)))
    }

    fn pointer(&self) -> *mut u8 {
        match self {
            Self::Device(allocation, _) if allocation.gone.load(Ordering::SeqCst) => {
                violation("device memory was closed under a queued copy")
            }
            Self::Pinned(pin, _) if pin.gone.load(Ordering::SeqCst) => {
                violation("host memory was unregistered under a queued copy")
            }
            Self::Device(allocation, address) => allocation.backing(*address) as _,
            Self::Pinned(_, address) | Self::Pageable(address) => *address as _,
            Self::Snapshot(bytes) => bytes.as_ptr().cast_mut(),
        }
    }
}

/// A fixed delay for each MiB, and a tenth of it for the smallest copy.
fn cost(len: usize) -> Duration {
    SETTINGS.copy_delay.mul_f64((len as f64 / f64::from(1 << 20)).max(0.1))
}

/// As with the driver, a pageable source is read before the call returns but lands later, and a
/// pageable destination makes the call wait.
fn copy(to: End, mut from: End, len: usize, stream: usize, wait: bool) -> Outcome {
    let queue = stream::queue(stream)?;
    if !wait && (matches!(to, End::Pageable(_)) || matches!(from, End::Pageable(_))) {
        log("pageable-copy", current()?);
    }
    if let End::Pageable(address) = from {
        // SAFETY: the caller keeps its source valid during the call.
        from = End::Snapshot(unsafe { slice::from_raw_parts(address as *const u8, len) }.to_vec());
    }
    let wait = wait || matches!(to, End::Pageable(_));
    // SAFETY: each end holds its memory, or is pageable and waited for below.
    queue.push(cost(len), move || unsafe { ptr::copy(from.pointer(), to.pointer(), len) });
    if wait {
        queue.finish();
    }
    Ok(())
}

/// A fill does not wait for the GPU, even in its plain form.
fn fill(address: u64, value: u8, len: usize, stream: usize) -> Outcome {
    let to = End::device(address, len)?;
    // SAFETY: `to` holds the allocation, and the range is inside it.
    stream::queue(stream)?.push(cost(len), move || unsafe { to.pointer().write_bytes(value, len) });
    Ok(())
}

export! { current;
    fn cuMemcpyHtoDAsync_v2(to: u64, from: usize, len: usize, stream: usize) {
        copy(End::device(to, len)?, End::host(from, len)?, len, stream, false)
    }

    fn cuMemcpyDtoHAsync_v2(to: usize, from: u64, len: usize, stream: usize) {
        copy(End::host(to, len)?, End::device(from, len)?, len, stream, false)
    }

    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: usize) {
        copy(End::device(to, len)?, End::device(from, len)?, len, stream, false)
    }

    fn cuMemcpyHtoD_v2(to: u64, from: usize, len: usize) {
        copy(End::device(to, len)?, End::host(from, len)?, len, 0, true)
    }

    fn cuMemcpyDtoH_v2(to: usize, from: u64, len: usize) {
        copy(End::host(to, len)?, End::device(from, len)?, len, 0, true)
    }

    fn cuMemcpyDtoD_v2(to: u64, from: u64, len: usize) {
        copy(End::device(to, len)?, End::device(from, len)?, len, 0, false)
    }

    fn cuMemsetD8Async(address: u64, value: u8, len: usize, stream: usize) {
        fill(address, value, len, stream)
    }

    fn cuMemsetD8_v2(address: u64, value: u8, len: usize) {
        fill(address, value, len, 0)
    }
}
