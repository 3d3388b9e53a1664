//! The copies between a staging buffer and the caller's memory.

use std::ptr;

use gpuferry_gpu::Context;

use super::pieces::Part;
use crate::{Result, gpu::Queue};

/// The GPU that a piece's memory is on, if any.
pub fn gpu_of(parts: &[Part]) -> Option<&Context> {
    parts.first()?.slice.buffer.storage().gpu()
}

/// Copies the first `bytes` of some parts into their own memory, or out of it. GPU memory needs its
/// `queue`. This blocks, and runs on one of the client's own threads.
///
/// # Safety
/// The parts' places lie in valid host memory from `staging` on, which nothing else uses meanwhile. Their
/// slices have been checked and claimed.
pub unsafe fn run(
    parts: &[Part],
    staging: u64,
    queue: Option<&Queue>,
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
    // The client's threads end before its queues do. This saves four driver calls for each piece.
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
