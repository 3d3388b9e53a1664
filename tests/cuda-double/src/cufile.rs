//! cuFile. Its I/O is synchronous and ordered with no stream.

use std::{
    collections::BTreeMap,
    fs::{self, File, OpenOptions},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, MetadataExt},
    },
    sync::Arc,
    thread,
    time::Instant,
};

use gpuferry_cufile_sys::*;
use parking_lot::Mutex;

use crate::{
    Out, Outcome, clock,
    context::current,
    faults::injected_fault,
    log::log,
    memory::{self, Allocation, Kind},
    require,
    settings::{SETTINGS, random},
    transfer::corrupt,
    violation,
};

struct Handle {
    descriptor: i32,
    inode: u64,
    access: i32,
    /// Like the real library, the double opens the file again, for I/O that is not aligned.
    own: File,
}

impl Handle {
    fn check_still_open(&self) {
        if !fs::metadata(link(self.descriptor)).is_ok_and(|file| file.ino() == self.inode) {
            violation("a descriptor was closed before cuFileHandleDeregister");
        }
    }
}

struct State {
    opens: usize,
    allow_compat: bool,
    /// By descriptor plus one, which is also the handle's value.
    handles: BTreeMap<usize, Arc<Handle>>,
    buffers: BTreeMap<u64, usize>,
}

static STATE: Mutex<State> =
    Mutex::new(State { opens: 0, allow_compat: true, handles: BTreeMap::new(), buffers: BTreeMap::new() });

fn link(descriptor: i32) -> String {
    format!("/proc/self/fd/{descriptor}")
}

fn in_compat_mode() -> bool {
    SETTINGS.gds == "compat" || std::env::var("CUFILE_FORCE_COMPAT_MODE").is_ok_and(|value| value == "true")
}

pub fn is_registered(allocation: &Allocation) -> bool {
    STATE.lock().buffers.range(allocation.base..allocation.end()).next().is_some()
}

fn opened() -> Outcome<parking_lot::MutexGuard<'static, State>> {
    let state = STATE.lock();
    require(state.opens > 0, CU_FILE_DRIVER_NOT_INITIALIZED).map(|()| state)
}

/// Memory that cuFile accepts: this process's own plain allocations, in the current context.
fn own_memory(address: u64, len: usize) -> Outcome<Arc<Allocation>> {
    let gpu = current().map_err(|_| CU_FILE_CUDA_DRIVER_ERROR)?;
    let allocation = memory::find(address, 1).ok_or(CU_FILE_CUDA_POINTER_INVALID)?;
    require(matches!(allocation.kind, Kind::Plain(_)), CU_FILE_CUDA_MEMORY_TYPE_INVALID)?;
    require(allocation.gpu == gpu, CU_FILE_CUDA_CONTEXT_MISMATCH)?;
    memory::find(address, len).ok_or(CU_FILE_CUDA_POINTER_RANGE_ERROR)
}

macro_rules! export_status {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> CUfileError_t {
            let result = injected_fault(stringify!($name)).and_then(|()| $body);
            CUfileError_t { err: result.err().unwrap_or(CU_FILE_SUCCESS), cu_err: 0 }
        }
    )*};
}

export_status! {
    fn cuFileGetVersion(version: Out<i32>) {
        version.set(1200)
    }

    fn cuFileSetParameterBool(parameter: u32, value: bool) {
        let mut state = STATE.lock();
        require(state.opens == 0, CU_FILE_DRIVER_ALREADY_OPEN)?;
        if parameter == CUFILE_PARAM_PROPERTIES_ALLOW_COMPAT_MODE {
            state.allow_compat = value;
        }
        Ok(())
    }

    fn cuFileDriverOpen() {
        if SETTINGS.gds == "hang" {
            thread::sleep(std::time::Duration::MAX);
        }
        STATE.lock().opens += 1;
        Ok(())
    }

    fn cuFileDriverClose_v2() {
        let mut state = opened()?;
        state.opens -= 1;
        if state.opens == 0 && !(state.handles.is_empty() && state.buffers.is_empty()) {
            violation("cuFile was closed with files or buffers still registered");
        }
        Ok(())
    }

    fn cuFileDriverGetProperties(properties: Out<CUfileDrvProps_t>) {
        let mut found = CUfileDrvProps_t::default();
        found.nvfs.dcontrolflags = u32::from(opened()?.allow_compat) << CU_FILE_ALLOW_COMPAT_MODE;
        if !in_compat_mode() {
            found.nvfs.major_version = 2;
            found.nvfs.dstatusflags = 1 << CU_FILE_NVME_SUPPORTED;
        }
        properties.set(found)
    }

    fn cuFileHandleRegister(handle: Out<usize>, description: Option<&CUfileDescr_t>) {
        let mut state = opened()?;
        let description = description.filter(|it| it.type_ == CU_FILE_HANDLE_TYPE_OPAQUE_FD).ok_or(CU_FILE_INVALID_VALUE)?;
        // SAFETY: the type says which member of the union is set, and F_GETFL takes no pointer.
        let (descriptor, flags) = unsafe { (description.handle.fd, libc::fcntl(description.handle.fd, libc::F_GETFL)) };
        let file = fs::metadata(link(descriptor)).map_err(|_| CU_FILE_INVALID_VALUE)?;
        require(file.is_file(), CU_FILE_INVALID_FILE_TYPE)?;
        let banned = libc::O_APPEND | libc::O_NONBLOCK | libc::O_NOFOLLOW | libc::O_NOATIME | libc::O_TMPFILE;
        require(flags & banned == 0, CU_FILE_INVALID_FILE_OPEN_FLAG)?;
        require(SETTINGS.gds != "no-mount" || state.allow_compat, CU_FILE_IO_NOT_SUPPORTED)?;
        let key = descriptor as usize + 1;
        require(!state.handles.contains_key(&key), CU_FILE_HANDLE_ALREADY_REGISTERED)?;
        let access = flags & libc::O_ACCMODE;
        let own = OpenOptions::new().read(access != libc::O_WRONLY).write(access != libc::O_RDONLY).open(link(descriptor));
        let own = own.map_err(|_| CU_FILE_GETNEWFD_FAILED)?;
        state.handles.insert(key, Arc::new(Handle { descriptor, inode: file.ino(), access, own }));
        handle.set(key)
    }

    fn cuFileBufRegister(address: u64, len: usize, flags: i32) {
        require(flags == 0 && len > 0, CU_FILE_INVALID_VALUE)?;
        own_memory(address, len)?;
        require(len <= 16 << 20, CU_FILE_INVALID_MAPPING_SIZE)?;
        let mut state = opened()?;
        require(!state.buffers.contains_key(&address), CU_FILE_MEMORY_ALREADY_REGISTERED)?;
        state.buffers.insert(address, len);
        Ok(())
    }

    fn cuFileBufDeregister(address: u64) {
        opened()?.buffers.remove(&address).map(drop).ok_or(CU_FILE_MEMORY_NOT_REGISTERED)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuFileHandleDeregister(handle: usize) {
    match STATE.lock().handles.remove(&handle) {
        Some(handle) if Arc::strong_count(&handle) > 1 => violation("a file was deregistered during its I/O"),
        Some(handle) => handle.check_still_open(),
        None => violation("an unknown file handle was deregistered"),
    }
}

/// Takes the next turn on the one drive that all threads share, and returns when that turn ends.
fn reserve_drive(len: usize) -> Instant {
    static FREE_AT: Mutex<Option<Instant>> = Mutex::new(None);
    let (mut free_at, now) = (FREE_AT.lock(), Instant::now());
    let end = free_at.map_or(now, |free_at| free_at.max(now)) + clock::time_for(len, SETTINGS.cufile_per_mib);
    *free_at.insert(end)
}

fn transfer(write: bool, handle: usize, base: u64, mut len: usize, offset: i64, at: i64) -> Outcome<usize> {
    require(offset >= 0 && at >= 0, CU_FILE_INVALID_VALUE)?;
    let (handle, registered) = {
        let state = opened()?;
        (
            state.handles.get(&handle).cloned().ok_or(CU_FILE_HANDLE_NOT_REGISTERED)?,
            state.buffers.get(&base).copied(),
        )
    };
    handle.check_still_open();
    require(
        handle.access != if write { libc::O_RDONLY } else { libc::O_WRONLY },
        CU_FILE_INVALID_FILE_OPEN_FLAG,
    )?;
    match registered {
        Some(size) => require(at as usize + len <= size, CU_FILE_INVALID_MAPPING_RANGE)?,
        None => require(at == 0, CU_FILE_INVALID_VALUE)?,
    }
    let address = base + at as u64;
    let allocation = own_memory(address, len)?;
    if registered.is_none() || in_compat_mode() || SETTINGS.gds == "no-mount" {
        log("cufile-bounced", allocation.gpu);
    }
    thread::sleep(SETTINGS.cufile_delay);
    if len > 4096 && random() < 0.25 {
        len = ((len as f64 * random()) as usize / 4096).max(1) * 4096;
    }
    let (bytes, due) = (allocation.byte(address), reserve_drive(len));
    let aligned = (bytes | len | offset as usize).is_multiple_of(4096);
    let descriptor = if aligned { handle.descriptor } else { handle.own.as_raw_fd() };
    // SAFETY: the range is inside `allocation`, which is held across the call.
    let count = unsafe {
        if write {
            libc::pwrite(descriptor, bytes as _, len, offset)
        } else {
            libc::pread(descriptor, bytes as _, len, offset)
        }
    };
    let count = usize::try_from(count)
        .map_err(|_| io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO) as u32)?;
    if SETTINGS.corrupt == "cufile" && count > 0 {
        // SAFETY: the byte is inside the range that was just transferred.
        let byte = unsafe { &mut *((bytes + count / 2) as *mut u8) };
        if write {
            handle
                .own
                .write_all_at(&[corrupt(*byte)], offset as u64 + count as u64 / 2)
                .map_err(|_| libc::EIO as u32)?;
        } else {
            *byte = corrupt(*byte);
        }
    }
    clock::wait_until(due);
    Ok(count)
}

/// A cuFile code comes back negated or in `errno`, by chance. After success `errno` is junk.
fn report(result: Outcome<usize>) -> isize {
    let (returned, errno) = match result {
        Ok(count) => (count as isize, libc::ENOENT),
        Err(code) if code > 5000 && random() < 0.5 => (-(code as isize), 0),
        Err(code) => (-1, code as i32),
    };
    // SAFETY: `errno` belongs to this thread.
    unsafe { *libc::__errno_location() = errno };
    returned
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuFileRead(handle: usize, base: u64, len: usize, offset: i64, at: i64) -> isize {
    report(injected_fault("cuFileRead").and_then(|()| transfer(false, handle, base, len, offset, at)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuFileWrite(handle: usize, base: u64, len: usize, offset: i64, at: i64) -> isize {
    report(injected_fault("cuFileWrite").and_then(|()| transfer(true, handle, base, len, offset, at)))
}
