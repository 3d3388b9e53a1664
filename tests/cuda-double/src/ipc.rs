//! Legacy IPC: a 64-byte handle that another process opens.

use std::{
    fs::File,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    process, thread,
};

use crate::{
    Out, Outcome,
    backing::{self, Backing},
    capture,
    chunk::GRANULARITY,
    codes::{INVALID_CONTEXT, INVALID_HANDLE, INVALID_VALUE},
    context::current,
    export,
    ipc_socket::{self, Server},
    log::log,
    memory::{self, Kind},
    require,
    settings::SETTINGS,
};

#[repr(C)]
pub struct IpcHandle {
    magic: u64,
    pid: u64,
    user: u64,
    descriptor: u64,
    inode: u64,
    gpu: u64,
    server: Server,
}
const MAGIC: u64 = u64::from_le_bytes(*b"doubled!");

fn user() -> u64 {
    // SAFETY: the call takes no arguments and cannot fail.
    unsafe { libc::geteuid() }.into()
}

/// `/proc` works while the exporter is stopped or in another network namespace, but only for its own user.
fn open_exported(handle: &IpcHandle) -> Option<File> {
    let is_it = |metadata: std::fs::Metadata| metadata.is_file() && metadata.ino() == handle.inode;
    let path = format!("/proc/{}/fd/{}", handle.pid, handle.descriptor);
    let direct = || {
        std::fs::metadata(&path).is_ok_and(is_it).then_some(())?;
        File::options()
            .read(true)
            .write(true)
            .open(&path)
            .ok()
            .filter(|file| file.metadata().is_ok_and(is_it))
    };
    direct().or_else(|| backing::reopen(&ipc_socket::fetch(handle.server, handle.inode)?))
}

fn import(handle: &IpcHandle) -> Outcome<u64> {
    let gpu = current()?;
    require(handle.magic == MAGIC, INVALID_VALUE)?;
    require(handle.pid != u64::from(process::id()) && handle.gpu == gpu as u64, INVALID_CONTEXT)?;
    if !(SETTINGS.imports == "any" || (SETTINGS.imports == "same-user" && handle.user == user())) {
        log("import-refused", gpu);
        return Err(INVALID_HANDLE);
    }
    thread::sleep(SETTINGS.import_delay);
    // A second open gives the same address and is not counted: one close unmaps it for all.
    let open =
        memory::matching(|it| matches!(it.kind, Kind::Imported(_)) && it.backing.inode == handle.inode);
    let base = match open.first() {
        Some(open) => open.base,
        None => {
            let file =
                open_exported(handle).filter(|file| file.lock_shared().is_ok()).ok_or(INVALID_HANDLE)?;
            let backing = Backing::open(memory::ALIGNMENT, &file)?;
            memory::add(gpu, Kind::Imported(file), backing)?
        }
    };
    log("imported", gpu);
    Ok(base)
}

export! { current, capture::unsafe_call;
    fn cuIpcGetMemHandle(handle: Out<IpcHandle>, address: u64) {
        // An address inside the allocation gives the same handle: the offset is lost.
        let allocation = memory::find(address, 1).ok_or(INVALID_VALUE)?;
        let Kind::Plain(file) = &allocation.kind else { return Err(INVALID_VALUE) };
        if !allocation.backing.len.is_multiple_of(GRANULARITY) {
            log("odd-size-export", allocation.gpu);
        }
        handle.set(IpcHandle {
            magic: MAGIC,
            pid: process::id().into(),
            user: user(),
            descriptor: file.as_raw_fd() as u64,
            inode: allocation.backing.inode,
            gpu: allocation.gpu as u64,
            server: ipc_socket::server(),
        })
    }

    fn cuIpcOpenMemHandle_v2(address: Out<u64>, handle: IpcHandle, flags: u32) {
        require(flags == 1, INVALID_VALUE)?;
        address.set(import(&handle)?)
    }

    fn cuIpcCloseMemHandle(address: u64) {
        let allocation = memory::find(address, 1)
            .filter(|found| found.base == address && matches!(found.kind, Kind::Imported(_)))
            .ok_or(INVALID_VALUE)?;
        allocation.remove();
        log("import-closed", allocation.gpu);
        Ok(())
    }
}
