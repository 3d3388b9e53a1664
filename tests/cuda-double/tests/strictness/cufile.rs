//! cuFile's rules.

use std::{
    fs::File,
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, OpenOptionsExt},
    },
    ptr::null_mut,
    thread,
    time::{Duration, Instant},
};

use cudarc::driver::sys::*;
use gpuferry_cufile_sys::{self as cufile, CuFile};

use crate::{child::*, driver::*};

pub fn open_cufile(flags: i32) -> (CuFile, File, Result<cufile::CUfileHandle_t, u32>) {
    let library = unsafe { CuFile::new(cufile::LIBRARY) }.unwrap();
    assert_eq!(unsafe { library.cuFileDriverOpen() }.err, 0);
    let named = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&named, vec![5; MIB]).unwrap();
    let file =
        File::options().read(true).write(flags & libc::O_RDWR != 0).custom_flags(flags).open(&named).unwrap();
    let mut description =
        cufile::CUfileDescr_t { type_: cufile::CU_FILE_HANDLE_TYPE_OPAQUE_FD, ..Default::default() };
    description.handle.fd = file.as_raw_fd();
    let mut handle = null_mut();
    let code = unsafe { library.cuFileHandleRegister(&mut handle, &mut description) }.err;
    (library, file, if code == 0 { Ok(handle) } else { Err(code) })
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
fn threads_share_one_drive() {
    passes(&[("CUFILE_MIB_US", "400000"), ("CUFILE_US", "0")], || {
        let (device, (library, _file, handle)) = (allocate(MIB), open_cufile(0));
        let (handle, started) = (handle.unwrap() as usize, Instant::now());
        let read_a_quarter = || {
            enter();
            for _ in 0..64 {
                assert_eq!(unsafe { library.cuFileRead(handle as _, device as _, 4096, 0, 0) }, 4096);
            }
        };
        thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(read_a_quarter))));
        assert!(started.elapsed() >= Duration::from_millis(400));
    });
}

#[test]
fn reads_and_writes_can_be_corrupted() {
    passes(&[("CORRUPT", "cufile")], || unsafe {
        let (device, (library, file, handle)) = (allocate(MIB), open_cufile(libc::O_RDWR));
        let (wrong, mut written) = (|bytes: &[u8]| bytes.iter().filter(|&&byte| byte != 5).count(), [0; 100]);
        assert_eq!(library.cuFileRead(handle.unwrap(), device as _, 100, 0, 0), 100);
        assert_eq!(wrong(&read(device, 100)), 1);
        ok(write(device, &[5; 100]));
        assert_eq!(library.cuFileWrite(handle.unwrap(), device as _, 100, 0, 0), 100);
        file.read_exact_at(&mut written, 0).unwrap();
        assert_eq!((wrong(&written), wrong(&read(device, 100))), (1, 0));
    });
}
