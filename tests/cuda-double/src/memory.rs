//! Device memory, IPC and pinned host memory.
//!
//! An allocation is a memfd. Its device address is a range with no access, so the host faults on it;
//! the bytes live in a second mapping that only the double knows.

use std::{
    collections::BTreeMap,
    fs::{File, OpenOptions},
    os::{
        fd::{AsRawFd, FromRawFd},
        unix::fs::MetadataExt,
    },
    ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
};

use parking_lot::Mutex;

use crate::{
    ALREADY_REGISTERED, INVALID_CONTEXT, INVALID_HANDLE, INVALID_VALUE, NOT_FOUND, NOT_REGISTERED,
    OUT_OF_MEMORY, Out, Outcome,
    context::current,
    cufile,
    device::{self, initialised},
    export,
    settings::{SETTINGS, log},
    stream, violation,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Plain,
    /// From `cuMemAllocAsync`: IPC refuses it.
    Pooled,
    Imported,
}

pub struct Allocation {
    pub gpu: usize,
    pub kind: Kind,
    pub base: u64,
    pub size: usize,
    /// Set once it is freed or closed, for queued work to notice.
    pub gone: AtomicBool,
    bytes: usize,
    file: File,
    inode: u64,
}

static ALLOCATIONS: Mutex<BTreeMap<u64, Arc<Allocation>>> = Mutex::new(BTreeMap::new());

pub struct Pin {
    gpu: usize,
    len: usize,
    pub gone: AtomicBool,
}

static PINS: Mutex<BTreeMap<usize, Arc<Pin>>> = Mutex::new(BTreeMap::new());

#[repr(C)]
pub struct IpcHandle {
    magic: u64,
    pid: u64,
    descriptor: u64,
    inode: u64,
    gpu: u64,
    padding: [u64; 3],
}
const MAGIC: u64 = u64::from_le_bytes(*b"doubled!");

/// Device addresses are only this well aligned, so that code which needs more must arrange it.
const SKEW: usize = 512;

fn map(len: usize, access: i32, flags: i32, descriptor: i32) -> Outcome<usize> {
    // SAFETY: the kernel picks an unused range; the `Allocation` made from it unmaps it.
    match unsafe { libc::mmap(ptr::null_mut(), len, access, flags, descriptor, 0) } {
        libc::MAP_FAILED => Err(OUT_OF_MEMORY),
        address => Ok(address as usize),
    }
}

impl Allocation {
    fn add(gpu: usize, kind: Kind, file: File) -> Outcome<Arc<Self>> {
        let metadata = file.metadata().map_err(|_| INVALID_HANDLE)?;
        let size = metadata.len() as usize - SKEW;
        let base = map(size + SKEW, libc::PROT_NONE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1)? + SKEW;
        let bytes =
            map(size + SKEW, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, file.as_raw_fd())? + SKEW;
        let (base, inode) = (base as u64, metadata.ino());
        let allocation = Arc::new(Self { gpu, kind, base, size, gone: false.into(), bytes, file, inode });
        ALLOCATIONS.lock().insert(base, allocation.clone());
        Ok(allocation)
    }

    /// Where the double keeps the byte at a device address.
    pub fn backing(&self, address: u64) -> usize {
        self.bytes + (address - self.base) as usize
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        for start in [self.base as usize, self.bytes] {
            // SAFETY: `self` owns both mappings, and queued work holds `self`.
            unsafe { libc::munmap((start - SKEW) as _, self.size + SKEW) };
        }
    }
}

/// The allocation that holds a whole range.
pub fn find(address: u64, len: usize) -> Option<Arc<Allocation>> {
    let allocations = ALLOCATIONS.lock();
    let (_, found) = allocations.range(..=address).next_back()?;
    (address.checked_add(len.max(1) as u64)? <= found.base + found.size as u64).then(|| found.clone())
}

/// The pinned region that holds a whole host range.
pub fn find_pin(address: usize, len: usize) -> Option<Arc<Pin>> {
    let pins = PINS.lock();
    let (start, pin) = pins.range(..=address).next_back()?;
    (address + len <= start + pin.len).then(|| pin.clone())
}

fn allocate(kind: Kind, size: usize) -> Outcome<u64> {
    const CAPACITY: usize = 16 << 30;
    let gpu = current()?;
    match size {
        0 => return Err(INVALID_VALUE),
        CAPACITY.. => return Err(OUT_OF_MEMORY),
        _ => {}
    }
    // SAFETY: the name is a C string, and the new descriptor has no other owner.
    let file = match unsafe { libc::memfd_create(c"cuda-double".as_ptr(), libc::MFD_CLOEXEC) } {
        -1 => return Err(OUT_OF_MEMORY),
        // SAFETY: as above.
        descriptor => unsafe { File::from_raw_fd(descriptor) },
    };
    file.set_len((size + SKEW) as u64).map_err(|_| OUT_OF_MEMORY)?;
    let allocation = Allocation::add(gpu, kind, file)?;
    // New memory is not zero. Only the start is spoiled, to keep large allocations cheap.
    // SAFETY: inside the mapping just made.
    unsafe { ptr::write_bytes(allocation.bytes as *mut u8, 0xcd, size.min(1 << 20)) };
    Ok(allocation.base)
}

fn remove(address: u64, imported: bool) -> Outcome<Arc<Allocation>> {
    let found =
        find(address, 1).filter(|found| found.base == address && (found.kind == Kind::Imported) == imported);
    let allocation = found.ok_or(INVALID_VALUE)?;
    ALLOCATIONS.lock().remove(&address);
    allocation.gone.store(true, Ordering::SeqCst);
    Ok(allocation)
}

fn free(address: u64) -> Outcome {
    stream::finish_all(current()?);
    let allocation = remove(address, false)?;
    if cufile::is_registered(&allocation) {
        violation("memory was freed before cuFileBufDeregister");
    }
    // Importers hold a shared lock.
    if allocation.file.try_lock().is_err() {
        violation("memory was freed while another process has it imported");
    }
    Ok(())
}

pub fn destroy_all(gpu: usize) {
    ALLOCATIONS.lock().retain(|_, allocation| allocation.gpu != gpu);
    PINS.lock().retain(|_, pin| pin.gpu != gpu);
}

fn import(handle: &IpcHandle) -> Outcome<u64> {
    let gpu = current()?;
    if handle.magic != MAGIC {
        return Err(INVALID_VALUE);
    }
    if handle.pid == u64::from(std::process::id()) || handle.gpu != gpu as u64 {
        return Err(INVALID_CONTEXT);
    }
    thread::sleep(SETTINGS.import_delay);
    log("imported", gpu);
    // A second open gives the same address and is not counted: one close unmaps it for all.
    if let Some(open) = ALLOCATIONS.lock().values().find(|open| open.inode == handle.inode) {
        return Ok(open.base);
    }
    let path = format!("/proc/{}/fd/{}", handle.pid, handle.descriptor);
    let file = OpenOptions::new().read(true).write(true).open(path).map_err(|_| INVALID_HANDLE)?;
    if !file.metadata().is_ok_and(|metadata| metadata.ino() == handle.inode) || file.lock_shared().is_err() {
        return Err(INVALID_HANDLE);
    }
    Ok(Allocation::add(gpu, Kind::Imported, file)?.base)
}

export! { current;
    fn cuMemAlloc_v2(address: Out<u64>, size: usize) {
        address.set(allocate(Kind::Plain, size)?)
    }

    fn cuMemAllocAsync(address: Out<u64>, size: usize, _stream: usize) {
        address.set(allocate(Kind::Pooled, size)?)
    }

    fn cuMemFree_v2(address: u64) {
        free(address)
    }

    fn cuMemFreeAsync(address: u64, _stream: usize) {
        free(address)
    }

    fn cuMemGetAddressRange_v2(base: Out<u64>, size: Out<usize>, address: u64) {
        let allocation = find(address, 1).ok_or(NOT_FOUND)?;
        // Either may be null.
        let _ = (base.set(allocation.base), size.set(allocation.size));
        Ok(())
    }

    fn cuIpcGetMemHandle(handle: Out<IpcHandle>, address: u64) {
        // An address inside the allocation gives the same handle: the offset is lost.
        let allocation = find(address, 1).filter(|found| found.kind == Kind::Plain).ok_or(INVALID_VALUE)?;
        handle.set(IpcHandle {
            magic: MAGIC,
            pid: std::process::id().into(),
            descriptor: allocation.file.as_raw_fd() as u64,
            inode: allocation.inode,
            gpu: allocation.gpu as u64,
            padding: [0; 3],
        })
    }

    fn cuIpcOpenMemHandle_v2(address: Out<u64>, handle: IpcHandle, flags: u32) {
        if flags != 1 { Err(INVALID_VALUE) } else { address.set(import(&handle)?) }
    }

    fn cuIpcCloseMemHandle(address: u64) {
        let allocation = remove(address, true)?;
        let _ = allocation.file.unlock();
        log("import-closed", allocation.gpu);
        Ok(())
    }

    fn cuMemHostRegister_v2(address: usize, len: usize, _flags: u32) {
        let gpu = current()?;
        if address == 0 || len == 0 {
            return Err(INVALID_VALUE);
        }
        let mut pins = PINS.lock();
        if pins.range(..address + len).next_back().is_some_and(|(start, pin)| start + pin.len > address) {
            return Err(ALREADY_REGISTERED);
        }
        pins.insert(address, Arc::new(Pin { gpu, len, gone: false.into() }));
        Ok(())
    }

    fn cuMemHostGetFlags(flags: Out<u32>, address: usize) {
        find_pin(address, 1).ok_or(INVALID_VALUE)?;
        flags.set(0)
    }

    fn cuMemHostUnregister(address: usize) {
        PINS.lock().remove(&address).ok_or(NOT_REGISTERED)?.gone.store(true, Ordering::SeqCst);
        Ok(())
    }
}

export! { initialised;
    fn cuPointerGetAttribute(value: Out<i32>, attribute: u32, address: u64) {
        const MEMORY_TYPE: u32 = 2;
        const DEVICE_ORDINAL: u32 = 9;
        const IS_LEGACY_IPC_CAPABLE: u32 = 10;
        let allocation = find(address, 1).ok_or(INVALID_VALUE)?;
        match attribute {
            MEMORY_TYPE => value.set(2),
            DEVICE_ORDINAL => value.set(device::ordinal(allocation.gpu)?),
            IS_LEGACY_IPC_CAPABLE => value.set((allocation.kind == Kind::Plain).into()),
            _ => Err(INVALID_VALUE),
        }
    }
}
