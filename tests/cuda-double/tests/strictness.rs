//! The double's own rules. A rule that it stopped enforcing would let the product's tests pass unearned.
//!
//! Each test runs in a process of its own, since several end it and all share the driver's state.
// Every call here is into the double, with pointers to locals or to memory that is the point of the test.
#![allow(clippy::undocumented_unsafe_blocks)]

#[path = "../../e2e/support/skip.rs"]
mod skip;

use std::{
    env,
    fs::File,
    os::{
        fd::AsRawFd,
        unix::{fs::OpenOptionsExt, process::ExitStatusExt},
    },
    process::{Command, Output},
    ptr::null_mut,
    time::{Duration, Instant},
};

use cudarc::driver::sys::{CUresult::*, *};
use gpuferry_cufile_sys::{self as cufile, CuFile};

const MIB: usize = 1 << 20;

fn this_test(role: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command
        .args(["--exact", std::thread::current().name().unwrap(), "--nocapture", "--test-threads=2"])
        .env("ROLE", role);
    command
}

/// Runs `body` in a child with these settings. In the parent, returns how that ended.
fn in_child(settings: &[(&str, &str)], body: impl FnOnce()) -> Option<Output> {
    if env::var_os("CUDA_DOUBLE_GPUS").is_none() {
        skip::skip("it tests the double; run under tests/cuda-double/with-gpus");
    } else if env::var_os("ROLE").is_some() {
        body();
    } else {
        return Some(
            this_test("child")
                .envs(settings.iter().copied())
                .env("CUDA_DOUBLE_LANDING_US", "60000000")
                .output()
                .unwrap(),
        );
    }
    None
}

fn passes(settings: &[(&str, &str)], body: impl FnOnce()) {
    if let Some(output) = in_child(settings, body) {
        assert!(
            String::from_utf8_lossy(&output.stdout).contains("1 passed"),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
    }
}

fn dies(signal: i32, words: &str, body: impl FnOnce()) {
    if let Some(output) = in_child(&[], body) {
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.signal() == Some(signal) && errors.contains(words),
            "{}: {errors}",
            output.status
        );
    }
}

#[track_caller]
fn ok(result: CUresult) {
    assert_eq!(result, CUDA_SUCCESS);
}

fn enter() {
    let mut context = null_mut();
    unsafe { [cuInit(0), cuDevicePrimaryCtxRetain(&mut context, 0), cuCtxSetCurrent(context)] }
        .into_iter()
        .for_each(ok);
}

fn allocate(len: usize) -> u64 {
    enter();
    let mut address = 0;
    ok(unsafe { cuMemAlloc_v2(&mut address, len) });
    address
}

fn stream() -> CUstream {
    let mut stream = null_mut();
    ok(unsafe { cuStreamCreate(&mut stream, 1) });
    stream
}

fn first_byte(address: u64) -> u8 {
    let mut byte = 0u8;
    ok(unsafe { cuMemcpyDtoH_v2((&raw mut byte).cast(), address, 1) });
    byte
}

fn pinned(value: u8) -> *mut u8 {
    let memory = vec![value; MIB].leak().as_mut_ptr();
    ok(unsafe { cuMemHostRegister_v2(memory.cast(), MIB, 0) });
    memory
}

fn import(handle: CUipcMemHandle) -> Result<u64, CUresult> {
    let mut address = 0;
    Some(unsafe { cuIpcOpenMemHandle_v2(&mut address, handle, 1) })
        .filter(|&code| code != CUDA_SUCCESS)
        .map_or(Ok(address), Err)
}

/// Exports an allocation and runs `importer` with its handle in another process. Returns the
/// allocation, and that process's output.
fn with_importer(importer: impl FnOnce(CUipcMemHandle)) -> Option<(u64, Output)> {
    let mut handle = CUipcMemHandle { reserved: [0; 64] };
    if let Ok(text) = env::var("HANDLE") {
        handle
            .reserved
            .iter_mut()
            .zip(text.split(' '))
            .for_each(|(byte, number)| *byte = number.parse().unwrap());
        enter();
        importer(handle);
        return None;
    }
    let address = allocate(MIB);
    ok(unsafe { cuIpcGetMemHandle(&mut handle, address) });
    assert_eq!(import(handle), Err(CUDA_ERROR_INVALID_CONTEXT), "IPC must not work within one process");
    let text = handle.reserved.map(|byte| byte.to_string()).join(" ");
    Some((address, this_test("importer").env("HANDLE", text).output().unwrap()))
}

fn open_cufile(flags: i32) -> (CuFile, File, Result<cufile::CUfileHandle_t, u32>) {
    let library = unsafe { CuFile::new(cufile::LIBRARY) }.unwrap();
    assert_eq!(unsafe { library.cuFileDriverOpen() }.err, 0);
    let named = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&named, vec![5; MIB]).unwrap();
    let file = File::options().read(true).custom_flags(flags).open(&named).unwrap();
    let mut description =
        cufile::CUfileDescr_t { type_: cufile::CU_FILE_HANDLE_TYPE_OPAQUE_FD, ..Default::default() };
    description.handle.fd = file.as_raw_fd();
    let mut handle = null_mut();
    let code = unsafe { library.cuFileHandleRegister(&mut handle, &mut description) }.err;
    (library, file, if code == 0 { Ok(handle) } else { Err(code) })
}

#[test]
fn the_host_faults_on_a_device_pointer() {
    dies(libc::SIGSEGV, "", || _ = unsafe { (allocate(MIB) as *const u8).read_volatile() });
}

#[test]
fn calls_need_initialisation_and_this_threads_context() {
    passes(&[], || {
        let try_to_allocate = || unsafe { cuMemAlloc_v2(&mut 0, MIB) };
        assert_eq!(try_to_allocate(), CUDA_ERROR_NOT_INITIALIZED);
        enter();
        ok(try_to_allocate());
        assert_eq!(std::thread::spawn(try_to_allocate).join().unwrap(), CUDA_ERROR_INVALID_CONTEXT);
        ok(unsafe { cuDevicePrimaryCtxRelease_v2(0) });
        assert_eq!(try_to_allocate(), CUDA_ERROR_CONTEXT_IS_DESTROYED);
    });
}

#[test]
fn copies_read_and_land_late_and_take_time() {
    passes(&[("CUDA_DOUBLE_COPY_US", "30000")], || unsafe {
        let (device, stream, host, started) = (allocate(MIB), stream(), pinned(1), Instant::now());
        let mut event = null_mut();
        ok(cuEventCreate(&mut event, 0));
        ok(cuMemcpyHtoDAsync_v2(device, host.cast(), MIB, stream));
        ok(cuEventSynchronize(event));
        assert_eq!(first_byte(device), 0xcd, "an event that was never recorded waits for nothing");
        host.write(2);
        ok(cuEventRecord(event, stream));
        ok(cuMemsetD8Async(device, 3, MIB, stream));
        ok(cuEventSynchronize(event));
        assert!(started.elapsed() >= Duration::from_millis(30));
        assert_eq!(first_byte(device), 2, "the source is read late, and later work is still to come");
        ok(cuStreamSynchronize(stream));
        assert_eq!(first_byte(device), 3);
        assert_eq!(cuMemcpyHtoDAsync_v2(device + 1, host.cast(), MIB, stream), CUDA_ERROR_INVALID_VALUE);
    });
}

#[test]
fn unpinning_under_a_copy_is_fatal() {
    dies(libc::SIGABRT, "unregistered under a queued copy", || unsafe {
        let (device, stream, host) = (allocate(MIB), stream(), pinned(1));
        ok(cuMemcpyHtoDAsync_v2(device, host.cast(), MIB, stream));
        ok(cuMemHostUnregister(host.cast()));
        cuStreamSynchronize(stream);
    });
}

#[test]
fn ipc_crosses_processes_and_one_close_unmaps_for_all() {
    passes(&[], || {
        let exported = with_importer(|handle| unsafe {
            let address = import(handle).unwrap();
            assert_eq!(import(handle), Ok(address));
            let (library, _file, _) = open_cufile(0);
            assert_eq!(
                library.cuFileBufRegister(address as _, MIB, 0).err,
                cufile::CU_FILE_CUDA_MEMORY_TYPE_INVALID
            );
            ok(cuMemsetD8_v2(address, 9, MIB));
            ok(cuCtxSynchronize());
            ok(cuIpcCloseMemHandle(address));
            assert_eq!(cuMemsetD8_v2(address, 1, MIB), CUDA_ERROR_INVALID_VALUE);
        });
        if let Some((address, output)) = exported {
            assert!(output.status.success(), "{output:?}");
            assert_eq!(first_byte(address), 9);
            let (mut pooled, mut handle) = (0, CUipcMemHandle { reserved: [0; 64] });
            ok(unsafe { cuMemAllocAsync(&mut pooled, MIB, null_mut()) });
            assert_eq!(unsafe { cuIpcGetMemHandle(&mut handle, pooled) }, CUDA_ERROR_INVALID_VALUE);
        }
    });
}

#[test]
fn freeing_imported_memory_is_fatal() {
    dies(libc::SIGABRT, "another process has it imported", || {
        // The importer leaves a child that holds its import for a while.
        let exported = with_importer(|handle| unsafe {
            import(handle).unwrap();
            if libc::fork() == 0 {
                libc::close(1);
                libc::close(2);
                libc::sleep(5);
                libc::_exit(0);
            }
        });
        exported.inspect(|(address, _)| _ = unsafe { cuMemFree_v2(*address) });
    });
}

#[test]
fn cufile_is_picky_and_returns_short_counts() {
    passes(&[], || unsafe {
        let device = allocate(32 * MIB);
        assert_eq!(open_cufile(libc::O_NOFOLLOW).2, Err(cufile::CU_FILE_INVALID_FILE_OPEN_FLAG));
        let (library, _file, Ok(handle)) = open_cufile(0) else { panic!() };
        assert_eq!(
            library.cuFileBufRegister(device as _, 32 * MIB, 0).err,
            cufile::CU_FILE_INVALID_MAPPING_SIZE
        );
        assert!(
            library.cuFileRead(handle, device as _, 4096, 0, 4096) < 0,
            "an offset needs a registered base"
        );
        assert_eq!(library.cuFileBufRegister(device as _, MIB, 0).err, 0);
        assert!(library.cuFileRead(handle, device as _, MIB, 0, 1) < 0, "past the registration");
        assert!(library.cuFileWrite(handle, device as _, 4096, 0, 0) < 0, "the file is read-only");
        let counts: Vec<_> =
            (0..50).map(|_| library.cuFileRead(handle, device as _, MIB, 0, 0) as usize).collect();
        assert!(counts.contains(&MIB) && counts.iter().any(|count| (1..MIB).contains(count)), "{counts:?}");
        assert_eq!(first_byte(device), 5);
        ok(cuCtxSetCurrent(null_mut()));
        assert!(library.cuFileRead(handle, device as _, 4096, 0, 0) < 0, "no context");
    });
}

#[test]
fn freeing_before_deregistering_is_fatal() {
    dies(libc::SIGABRT, "before cuFileBufDeregister", || unsafe {
        let (device, (library, ..)) = (allocate(MIB), open_cufile(0));
        assert_eq!(library.cuFileBufRegister(device as _, MIB, 0).err, 0);
        cuMemFree_v2(device);
    });
}

#[test]
fn closing_before_deregistering_is_fatal() {
    dies(libc::SIGABRT, "before cuFileHandleDeregister", || {
        let (library, file, handle) = open_cufile(0);
        drop(file);
        unsafe { library.cuFileHandleDeregister(handle.unwrap()) };
    });
}

#[test]
fn faults_follow_the_seed() {
    let run = |seed| {
        let output =
            in_child(&[("CUDA_DOUBLE_FAULTS", "cuMemAlloc_v2:0.5:2"), ("CUDA_DOUBLE_SEED", seed)], || {
                enter();
                eprintln!("{:?}", [0; 32].map(|_| unsafe { cuMemAlloc_v2(&mut 0, 1) } as u32));
            });
        output.map(|output| String::from_utf8(output.stderr).unwrap())
    };
    if let Some(first) = run("1") {
        assert!(first.contains('0') && first.contains('2'), "{first}");
        assert!(Some(&first) == run("1").as_ref() && Some(&first) != run("2").as_ref());
    }
}

#[test]
fn a_sticky_error_sticks() {
    passes(&[("CUDA_DOUBLE_FAULTS", "cuCtxSynchronize:1:700")], || unsafe {
        enter();
        assert_eq!([cuCtxSynchronize(), cuMemAlloc_v2(&mut 0, 1)], [CUDA_ERROR_ILLEGAL_ADDRESS; 2]);
    });
}
