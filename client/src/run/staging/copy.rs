//! The copies between a staging buffer and the caller's memory.

use std::ptr;

use gpuferry_gpu::Context;

use super::pieces::Part;
use crate::model::{GpuQueue, Result};

/// The GPU that a piece's memory is on, if any.
pub fn gpu_of(parts: &[Part]) -> Option<&Context> {
    parts.first()?.slice.buffer.storage().gpu()
}

/// Copies the first `bytes` of the parts from the staging buffer into the caller's memory, or the other way.
/// GPU memory needs its `queue`. This blocks, and must run on one of the client's pool threads.
///
/// # Safety
/// Each part's range from `staging + at` is valid host memory that nothing else uses during the call. The
/// parts' slices have been checked and claimed.
pub unsafe fn run(
    parts: &[Part],
    staging: u64,
    queue: Option<&GpuQueue>,
    into_memory: bool,
    mut bytes: u64,
) -> Result<()> {
    let copies = parts.iter().map(|part| {
        let len = bytes.min(part.slice.len as u64);
        bytes -= len;
        let (own, staged) =
            (part.slice.buffer.address() + part.slice.offset as u64, staging + part.at as u64);
        if into_memory { (own, staged, len) } else { (staged, own, len) }
    });
    // Leaving the context current saves four driver calls per piece. The threads exit before it is destroyed.
    queue.map(|queue| queue.context.dedicate_thread()).transpose()?;
    // SAFETY: as the caller promised.
    unsafe {
        match queue {
            Some(queue) => queue.copy(into_memory, copies)?,
            None => {
                copies.for_each(|(to, from, len)| ptr::copy(from as *const u8, to as *mut u8, len as usize))
            }
        }
    }
    Ok(())
}
