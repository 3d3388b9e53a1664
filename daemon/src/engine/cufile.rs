//! One chunk's I/O on the `gds` route.

use std::sync::Arc;

use gpuferry_gpu::cufile;

use super::arena::{Arena, Memory};
use super::results::{ChunkResult, ResultQueue};
use crate::base::{Result, gpu_error};
use crate::policy::Chunk;
use crate::resource::Caller;

pub struct CufileCall {
    pub file: Arc<cufile::File>,
    pub arena: Arc<Arena>,
    pub caller: Arc<Caller>,
    pub write: bool,
    /// The address of the chunk's slot.
    pub address: u64,
    pub chunk: Chunk,
    pub tag: usize,
    pub results: ResultQueue,
}

impl CufileCall {
    /// Blocks until the chunk is done, the file ends, or a call fails. It drops its reference to the file
    /// before it sends the result, because the file must be closable as soon as its transfer has ended.
    pub fn run(self) {
        let mut moved = 0;
        let status = self.move_bytes(&mut moved);
        let (tag, results) = (self.tag, self.results.clone());
        drop(self);
        results.push(ChunkResult { tag, bytes: moved, status, copies: Vec::new() });
    }

    fn move_bytes(&self, moved: &mut u64) -> Result<()> {
        let Memory::Device(arena) = &**self.arena else {
            unreachable!("the slot is from a pool of device memory")
        };
        // This thread serves only one GPU, so it stays in that GPU's context between chunks.
        arena.context().dedicate_thread().map_err(gpu_error)?;
        let _as_caller = self.caller.assume()?;
        let call = if self.write { cufile::File::write } else { cufile::File::read };
        while *moved < self.chunk.needed {
            let (len, offset) = (self.chunk.len - *moved, self.chunk.file_offset + *moved);
            match call(&self.file, arena, self.address + *moved, len, offset).map_err(gpu_error)? {
                0 => break,
                count => *moved += count,
            }
        }
        Ok(())
    }
}
