//! Legacy IPC between two processes.

use std::{
    env,
    io::{Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    process::Stdio,
    ptr::null_mut,
};

use cudarc::driver::sys::{CUresult::*, *};

use crate::{child::*, cufile::open_cufile, driver::*};

fn import(handle: CUipcMemHandle) -> Result<u64, CUresult> {
    let mut address = 0;
    Some(unsafe { cuIpcOpenMemHandle_v2(&mut address, handle, 1) })
        .filter(|&code| code != CUDA_SUCCESS)
        .map_or(Ok(address), Err)
}

fn export(address: u64) -> CUipcMemHandle {
    let mut handle = CUipcMemHandle { reserved: [0; 64] };
    ok(unsafe { cuIpcGetMemHandle(&mut handle, address) });
    handle
}

/// The other process of a test. The two take turns.
struct Peer(UnixStream);

impl Peer {
    fn wait_for_turn(&mut self) {
        // The peer's exit also ends its turn.
        let _ = self.0.read_exact(&mut [0]);
    }

    fn give_turn(&mut self) {
        self.0.write_all(&[0]).unwrap();
        self.wait_for_turn();
    }
}

/// Exports an allocation to another process, which has the first turn. `users` are the exporter's and
/// the importer's, if they are not the test's.
fn share(
    users: Option<[u32; 2]>,
    importer: impl FnOnce(CUipcMemHandle, &mut Peer),
    exporter: impl FnOnce(u64, &mut Peer),
) {
    // The library is loaded while its folder can still be read.
    ok(unsafe { cuInit(0) });
    if env::var("ROLE").unwrap() == "importer" {
        let mut peer = Peer(std::io::stdin().as_fd().try_clone_to_owned().unwrap().into());
        let mut handle = [0; 64];
        peer.0.read_exact(&mut handle).unwrap();
        users.inspect(|users| become_user(users[1]));
        enter();
        return importer(CUipcMemHandle { reserved: handle.map(|byte| byte as _) }, &mut peer);
    }
    let (ours, theirs) = UnixStream::pair().unwrap();
    let process = this_test("importer").stdin(OwnedFd::from(theirs)).stdout(Stdio::piped()).spawn().unwrap();
    users.inspect(|users| become_user(users[0]));
    let (address, mut peer) = (allocate(2 * MIB), Peer(ours));
    peer.0.write_all(&export(address).reserved.map(|byte| byte.to_ne_bytes()[0])).unwrap();
    peer.wait_for_turn();
    exporter(address, &mut peer);
    drop(peer);
    assert_passed(&process.wait_with_output().unwrap());
}

/// Checks whether an import works, and that the logs and the exporter agree.
fn check_import(users: Option<[u32; 2]>, allowed: bool) {
    share(
        users,
        |handle, _| assert_eq!(import(handle).map(|address| ok(write(address, &[9]))).is_ok(), allowed),
        |address, _| {
            let expected = if allowed { (9, 1, 0) } else { (0xcd, 0, 1) };
            assert_eq!((first_byte(address), logged("imported"), logged("import-refused")), expected);
        },
    );
}

#[test]
fn ipc_crosses_processes_and_one_close_unmaps_for_all() {
    passes(&[], || unsafe {
        let importer = |handle, _: &mut _| {
            let address = import(handle).unwrap();
            assert_eq!(import(handle), Ok(address));
            let (library, _file, _) = open_cufile(0);
            let refused = library.cuFileBufRegister(address as _, MIB, 0).err;
            assert_eq!(refused, gpuferry_cufile_sys::CU_FILE_CUDA_MEMORY_TYPE_INVALID);
            ok(write(address, &[9]));
            ok(cuIpcCloseMemHandle(address));
            assert_eq!(write(address, &[1]), CUDA_ERROR_INVALID_VALUE);
        };
        share(None, importer, |address, _| {
            assert_eq!(first_byte(address), 9);
            ok(cuMemFree_v2(address));
        });
    });
}

#[test]
fn ipc_refuses_its_own_process_and_pooled_memory() {
    passes(&[], || unsafe {
        let (mut handle, mut pooled) = (export(allocate(MIB)), 0);
        assert_eq!(import(handle), Err(CUDA_ERROR_INVALID_CONTEXT));
        ok(cuMemAllocAsync(&mut pooled, MIB, null_mut()));
        assert_eq!(cuIpcGetMemHandle(&mut handle, pooled), CUDA_ERROR_INVALID_VALUE);
    });
}

#[test]
fn exporting_an_odd_size_is_logged() {
    passes(&[], || {
        for (size, count) in [(4 * MIB, 0), (3 * MIB, 1)] {
            export(allocate(size));
            assert_eq!(logged("odd-size-export"), count);
        }
    });
}

#[test]
fn the_importers_setting_decides_within_one_user() {
    for (imports, allowed) in [("same-user", true), ("any", true), ("no-legacy", false), ("none", false)] {
        passes(&[("IMPORTS", imports)], || check_import(None, allowed));
    }
}

#[test]
fn another_user_imports_only_when_any_user_may() {
    if can_change_user() {
        passes(&[], || check_import(Some([61001, 61002]), false));
        passes(&[("IMPORTS", "any")], || check_import(Some([61001, 61002]), true));
    }
}

#[test]
fn another_users_import_also_makes_a_free_fatal() {
    if can_change_user()
        && let Some(output) = in_child(&[("IMPORTS", "any")], || free_while_imported(Some([61001, 61002])))
    {
        assert!(
            String::from_utf8_lossy(&output.stderr).contains("another process has it imported"),
            "{output:?}"
        );
    }
}

fn free_while_imported(users: Option<[u32; 2]>) {
    let importer = |handle, peer: &mut Peer| {
        import(handle).unwrap();
        peer.give_turn();
    };
    share(users, importer, |address, _| _ = unsafe { cuMemFree_v2(address) });
}

#[test]
fn freeing_imported_memory_is_fatal() {
    dies(libc::SIGABRT, "another process has it imported", || free_while_imported(None));
}

#[test]
fn an_import_may_linger_on_the_old_memory_instead() {
    passes(&[("FREE_IMPORTED", "linger")], || {
        let importer = |handle, peer: &mut Peer| {
            let address = import(handle).unwrap();
            ok(write(address, &[1]));
            peer.give_turn();
            assert_eq!(first_byte(address), 1);
            ok(write(address, &[2]));
            ok(unsafe { cuIpcCloseMemHandle(address) });
            assert_eq!(import(handle), Err(CUDA_ERROR_INVALID_HANDLE), "the handle names the old memory");
        };
        share(None, importer, |address, peer| {
            ok(unsafe { cuMemFree_v2(address) });
            assert_eq!(allocate(2 * MIB), address);
            peer.give_turn();
            assert_eq!(first_byte(address), 0xcd);
        });
    });
}
