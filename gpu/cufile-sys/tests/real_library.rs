//! The bindings against NVIDIA's own library, which does host I/O on tmpfs with no GPU.

#[path = "../../../tests/e2e/support/skip.rs"]
mod skip;

use std::{
    env,
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    process::Command,
    ptr,
};

use gpuferry_cufile_sys::*;

#[test]
fn nvidias_library_agrees_with_the_bindings() {
    let Some(library) = env::var_os("GPUFERRY_TEST_CUFILE") else {
        return skip::skip("GPUFERRY_TEST_CUFILE does not name NVIDIA's libcufile.so.0");
    };
    if env::var_os("IN_CHILD").is_some() {
        // SAFETY: it is NVIDIA's library.
        return exercise(&unsafe { CuFile::new(library) }.unwrap());
    }
    // In a child, which must not find the double's libcuda, and may hang.
    let mut child = Command::new("timeout");
    child
        .arg("60")
        .arg(env::current_exe().unwrap())
        .env("IN_CHILD", "1")
        .env("CUFILE_LOGFILE_PATH", "/dev/null");
    let output = child.env_remove("LD_LIBRARY_PATH").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{}: {report}", output.status);
}

fn register(library: &CuFile, file: &File) -> Result<CUfileHandle_t, CUfileOpError> {
    let mut description = CUfileDescr_t { type_: CU_FILE_HANDLE_TYPE_OPAQUE_FD, ..Default::default() };
    description.handle.fd = file.as_raw_fd();
    let mut handle = ptr::null_mut();
    // SAFETY: both pointers are to locals.
    match unsafe { library.cuFileHandleRegister(&mut handle, &mut description) }.err {
        CU_FILE_SUCCESS => Ok(handle),
        code => Err(code),
    }
}

fn exercise(library: &CuFile) {
    assert!(library.missing_call().is_none());
    assert_eq!(
        (size_of::<CUfileError_t>(), size_of::<CUfileDescr_t>(), size_of::<CUfileDrvProps_t>()),
        (8, 24, 56)
    );
    let directory = tempfile::tempdir_in("/dev/shm").unwrap();
    let path = directory.path().join("f");
    let file = File::options().read(true).write(true).create_new(true).open(&path).unwrap();
    let mut memory: Vec<u8> = (0..65536).map(|index| (index % 251) as u8).collect();
    let (original, base) = (memory.clone(), memory.as_mut_ptr().cast());

    // SAFETY: every pointer is to a local, and `memory` and `file` outlive their registrations.
    unsafe {
        let mut version = 0;
        assert_eq!((library.cuFileGetVersion(&mut version).err, version), (0, 1200));
        assert_eq!(library.cuFileSetParameterBool(CUFILE_PARAM_PROPERTIES_ALLOW_COMPAT_MODE, true).err, 0);
        assert_eq!(library.cuFileDriverOpen().err, 0);
        assert_eq!(
            library.cuFileSetParameterBool(CUFILE_PARAM_PROPERTIES_ALLOW_COMPAT_MODE, false).err,
            CU_FILE_DRIVER_ALREADY_OPEN
        );

        // The library must fill the structure and nothing after it.
        let mut guarded = [CUfileDrvProps_t::default(); 2];
        guarded[1].nvfs.major_version = 77;
        assert_eq!(library.cuFileDriverGetProperties(&mut guarded[0]).err, 0);
        let properties = guarded[0];
        assert_eq!((guarded[1].nvfs.major_version, properties.max_batch_io_size), (77, 128));
        assert_ne!(properties.nvfs.dcontrolflags & (1 << CU_FILE_ALLOW_COMPAT_MODE), 0);
        if !fs::exists("/proc/driver/nvidia").unwrap() {
            assert_eq!((properties.nvfs.major_version, properties.nvfs.dstatusflags), (0, 0));
        }

        let handle = register(library, &file).unwrap();
        assert_eq!(register(library, &file), Err(CU_FILE_HANDLE_ALREADY_REGISTERED));
        let no_follow = File::options().read(true).custom_flags(libc::O_NOFOLLOW).open(&path).unwrap();
        assert_eq!(register(library, &no_follow), Err(CU_FILE_INVALID_FILE_OPEN_FLAG));
        assert_eq!(library.cuFileBufRegister(base, 65536, 0).err, 0);
        assert_eq!(library.cuFileBufRegister(base, 65536, 0).err, CU_FILE_MEMORY_ALREADY_REGISTERED);

        assert_eq!(library.cuFileWrite(handle, base, 10_000, 3, 100), 10_000);
        assert_eq!(fs::read(&path).unwrap()[3..], original[100..10_100]);
        assert_eq!(
            library.cuFileRead(handle, base, 20_000, 3, 32768),
            10_000,
            "a read is short across the end"
        );
        assert_eq!(library.cuFileRead(handle, base, 100, 10_003, 0), 0);
        assert_eq!(library.cuFileRead(handle, base, 100, 0, 65500), -1);
        assert_eq!(io::Error::last_os_error().raw_os_error(), Some(CU_FILE_INVALID_MAPPING_RANGE as i32));

        assert_eq!(library.cuFileBufDeregister(base).err, 0);
        assert_eq!(library.cuFileBufDeregister(base).err, CU_FILE_MEMORY_NOT_REGISTERED);
        library.cuFileHandleDeregister(handle);
        assert_eq!(library.cuFileDriverClose_v2().err, 0);
    }
    assert_eq!(memory[32768..42768], original[100..10_100]);
}
