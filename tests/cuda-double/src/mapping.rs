//! A chunk that is mapped into reserved addresses, and which GPUs may access it.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;

use crate::chunk::Chunk;

pub const READ: u32 = 1;
pub const READ_WRITE: u32 = 3;

#[derive(Clone, Copy)]
pub struct Reservation {
    pub base: u64,
    pub size: usize,
    pub id: u64,
    pub alignment: usize,
}

pub struct Mapping {
    pub reservation: Reservation,
    pub chunk: Arc<Chunk>,
    pub handle: u64,
    /// Access flags by GPU.
    pub access: Mutex<BTreeMap<usize, u32>>,
}

impl Mapping {
    pub fn allows(&self, gpu: usize, wanted: u32) -> bool {
        self.access.lock().get(&gpu).is_some_and(|granted| granted & wanted == wanted)
    }
}
