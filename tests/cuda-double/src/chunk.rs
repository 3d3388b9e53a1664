//! Chunks of physical memory for the virtual memory calls: their handles, export and import.

use std::{
    collections::BTreeMap,
    fs::File,
    os::{
        fd::{BorrowedFd, IntoRawFd},
        unix::fs::FileExt,
    },
    sync::Arc,
    thread,
};

use parking_lot::Mutex;

use crate::{
    Out, Outcome,
    backing::{self, Backing},
    capture,
    codes::{INVALID_VALUE, NOT_PERMITTED, NOT_SUPPORTED, OUT_OF_MEMORY},
    device::{self, initialised},
    export,
    log::log,
    require,
    settings::SETTINGS,
};

pub const GRANULARITY: usize = 2 << 20;

const PINNED: u32 = 1;
const ON_DEVICE: u32 = 1;
const DESCRIPTOR: u32 = 1;
const FABRIC: u32 = 8;

/// A chunk's file starts with a header that holds `MAGIC` and the GPU.
const HEADER: usize = 4096;
const MAGIC: [u8; 8] = *b"chunked!";

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Location {
    kind: u32,
    ordinal: i32,
}

impl Location {
    pub fn gpu(self) -> Outcome<usize> {
        require(self.kind == ON_DEVICE, INVALID_VALUE)?;
        device::physical(self.ordinal)
    }
}

#[repr(C)]
pub struct Properties {
    kind: u32,
    handle_types: u32,
    location: Location,
    unused: [u64; 2],
}

impl Properties {
    fn gpu(&self) -> Outcome<usize> {
        require(self.kind == PINNED && self.handle_types & !(DESCRIPTOR | FABRIC) == 0, INVALID_VALUE)?;
        self.location.gpu()
    }
}

pub struct Chunk {
    pub gpu: usize,
    pub handle_types: u32,
    pub imported: bool,
    pub backing: Arc<Backing>,
    /// Only a chunk that can be exported keeps a descriptor.
    file: Option<File>,
}

/// A handle's value stays taken until it is neither retained nor mapped.
struct Entry {
    chunk: Arc<Chunk>,
    retains: usize,
    mappings: usize,
}

static HANDLES: Mutex<BTreeMap<u64, Entry>> = Mutex::new(BTreeMap::new());

fn add(chunk: Chunk) -> Outcome<u64> {
    let mut handles = HANDLES.lock();
    let handle = (0x7000..u64::MAX).find(|handle| !handles.contains_key(handle)).ok_or(OUT_OF_MEMORY)?;
    handles.insert(handle, Entry { chunk: Arc::new(chunk), retains: 1, mappings: 0 });
    Ok(handle)
}

/// The chunk of a handle that the caller has not released.
pub fn get(handle: u64) -> Outcome<Arc<Chunk>> {
    HANDLES
        .lock()
        .get(&handle)
        .filter(|entry| entry.retains > 0)
        .map(|it| it.chunk.clone())
        .ok_or(INVALID_VALUE)
}

/// Changes a handle's counts. Neither may go below zero.
pub fn count(handle: u64, retains: isize, mappings: isize) -> Outcome {
    let mut handles = HANDLES.lock();
    let entry = handles.get_mut(&handle).ok_or(INVALID_VALUE)?;
    entry.retains = entry.retains.checked_add_signed(retains).ok_or(INVALID_VALUE)?;
    entry.mappings = entry.mappings.checked_add_signed(mappings).ok_or(INVALID_VALUE)?;
    if entry.retains + entry.mappings == 0 {
        handles.remove(&handle);
    }
    Ok(())
}

fn import(descriptor: i32) -> Outcome<u64> {
    require(descriptor >= 0, INVALID_VALUE)?;
    // SAFETY: the caller keeps its descriptor open during the call, and duplicating a closed one only fails.
    let duplicate = unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned();
    let file = File::from(duplicate.map_err(|_| INVALID_VALUE)?);
    let (backing, mut header) = (Backing::open(HEADER, &file)?, [[0; 8]; 2]);
    require(file.read_exact_at(header.as_flattened_mut(), 0).is_ok() && header[0] == MAGIC, INVALID_VALUE)?;
    let gpu = u64::from_ne_bytes(header[1]) as usize;
    device::ordinal(gpu)?;
    if SETTINGS.imports == "none" {
        log("import-refused", gpu);
        return Err(NOT_PERMITTED);
    }
    thread::sleep(SETTINGS.import_delay);
    log("chunk-imported", gpu);
    add(Chunk { gpu, handle_types: DESCRIPTOR, imported: true, backing: Arc::new(backing), file: None })
}

export! { initialised, capture::unsafe_call;
    fn cuMemGetAllocationGranularity(granularity: Out<usize>, properties: Option<&Properties>, option: u32) {
        properties.ok_or(INVALID_VALUE)?.gpu()?;
        require(option <= 1, INVALID_VALUE)?;
        granularity.set(GRANULARITY)
    }

    fn cuMemCreate(handle: Out<u64>, size: usize, properties: Option<&Properties>, flags: u64) {
        let properties = properties.ok_or(INVALID_VALUE)?;
        let (gpu, handle_types) = (properties.gpu()?, properties.handle_types);
        require(flags == 0 && size.is_multiple_of(GRANULARITY), INVALID_VALUE)?;
        let (backing, file) = Backing::create(HEADER, size)?;
        file.write_all_at([MAGIC, (gpu as u64).to_ne_bytes()].as_flattened(), 0).map_err(|_| OUT_OF_MEMORY)?;
        let file = (handle_types & DESCRIPTOR != 0).then_some(file);
        handle.set(add(Chunk { gpu, handle_types, imported: false, backing: Arc::new(backing), file })?)
    }

    fn cuMemRelease(handle: u64) {
        count(handle, -1, 0)
    }

    fn cuMemGetAllocationPropertiesFromHandle(properties: Out<Properties>, handle: u64) {
        let chunk = get(handle)?;
        let location = Location { kind: ON_DEVICE, ordinal: device::ordinal(chunk.gpu)? };
        properties.set(Properties { kind: PINNED, handle_types: chunk.handle_types, location, unused: [0; 2] })
    }

    fn cuMemExportToShareableHandle(descriptor: Out<i32>, handle: u64, handle_type: u32, flags: u64) {
        let chunk = get(handle)?;
        require(flags == 0 && chunk.handle_types & handle_type != 0, INVALID_VALUE)?;
        require(handle_type == DESCRIPTOR, NOT_SUPPORTED)?;
        let file = chunk.file.as_ref().ok_or(INVALID_VALUE)?;
        descriptor.set(backing::reopen(file).ok_or(OUT_OF_MEMORY)?.into_raw_fd())
    }

    fn cuMemImportFromShareableHandle(handle: Out<u64>, descriptor: usize, handle_type: u32) {
        require(handle_type == DESCRIPTOR, NOT_SUPPORTED)?;
        // The descriptor is the argument's value. A pointer to one is out of range.
        handle.set(import(descriptor.try_into().map_err(|_| INVALID_VALUE)?)?)
    }
}
