//! Loading and opening cuFile, and telling real GPUDirect Storage from compatibility mode.

use std::{
    env, fs,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::{Arc, OnceLock, mpsc},
    thread,
    time::Duration,
};

use gpuferry_cufile_sys as sys;

use crate::{CUFILE_VARIABLE, Context, Error, Result, libraries};

fn loaded() -> Result<&'static (sys::CuFile, PathBuf)> {
    static LOADED: OnceLock<Result<(sys::CuFile, PathBuf)>> = OnceLock::new();
    let load = || {
        let mut why = String::new();
        for path in libraries::cufile_candidates() {
            // SAFETY: loading runs the initialisers of NVIDIA's library, which we trust.
            why = match unsafe { sys::CuFile::new(&path) } {
                Ok(library) => match library.missing_call() {
                    Some(error) => format!("{} lacks a call: {error}", path.display()),
                    None => return Ok((library, path)),
                },
                Err(_) => format!("{} cannot be loaded", path.display()),
            };
        }
        Err(Error::NoGds(format!(
            "cuFile is not usable ({why}); install libcufile from CUDA 12.2 or later, or name the file in {CUFILE_VARIABLE}"
        )))
    };
    LOADED.get_or_init(load).as_ref().map_err(Error::clone)
}

fn library() -> Result<&'static sys::CuFile> {
    loaded().map(|(library, _)| library)
}

/// The library in use: its path, or only its name where the loader found it.
pub fn library_path() -> Result<&'static Path> {
    loaded().map(|(_, path)| path.as_path())
}

/// Whether this process is kept from `/proc/kallsyms`, where cuFile looks for the kernel's P2PDMA support.
pub fn kernel_symbols_are_hidden() -> bool {
    let first_byte = fs::File::open("/proc/kallsyms").and_then(|mut file| file.read(&mut [0]));
    // systemd and container runtimes hide a file by mounting an empty or a forbidden one over it.
    first_byte.map_or_else(|error| error.kind() != io::ErrorKind::NotFound, |count| count == 0)
}

/// cuFile's version, or why it cannot work. This does not open it, and so creates no context.
pub fn installed_version() -> Result<String> {
    let library = library()?;
    if env::var("CUFILE_FORCE_COMPAT_MODE").is_ok_and(|value| value.eq_ignore_ascii_case("true")) {
        return Err(Error::NoGds("cuFile is in compatibility mode: unset CUFILE_FORCE_COMPAT_MODE".into()));
    }
    // cuFile's open never returns without this file.
    if fs::File::open("/proc/modules").is_err() {
        return Err(Error::NoGds("cuFile needs /proc/modules, which this kernel or container lacks".into()));
    }
    let mut version = 0;
    // SAFETY: the symbol exists, and the call only fills in the local.
    let known =
        library.cuFileGetVersion.is_ok() && unsafe { library.cuFileGetVersion(&mut version) }.err == 0;
    Ok(if known { format!("{}.{}", version / 1000, version % 1000 / 10) } else { "(version unknown)".into() })
}

pub(super) fn check(call: &'static str, status: sys::CUfileError_t) -> Result<()> {
    match status.err {
        sys::CU_FILE_SUCCESS => Ok(()),
        sys::CU_FILE_CUDA_DRIVER_ERROR if status.cu_err != 0 => {
            crate::driver::Driver::get()?.check(call, status.cu_err)
        }
        code => Err(Error::CuFile { call, code }),
    }
}

/// Opens and closes cuFile with its own settings and no GPU, and fails unless this host has real
/// GPUDirect Storage. As with [`CuFile::open`], do not try again after the deadline.
pub fn check_host(deadline: Duration) -> Result<()> {
    within(deadline, || {
        let library = library()?;
        // SAFETY: takes no pointer, and is closed below.
        check("cuFileDriverOpen", unsafe { library.cuFileDriverOpen() })?;
        let verdict = properties_if_real(library).map(drop);
        // SAFETY: nothing was registered.
        unsafe { library.cuFileDriverClose_v2() };
        verdict
    })
}

fn within<T: Send + 'static>(
    deadline: Duration,
    open: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    installed_version()?;
    let (sender, result) = mpsc::channel();
    thread::Builder::new()
        .name("cufile-open".into())
        .spawn(move || sender.send(open()))
        .map_err(|error| Error::NoGds(format!("cannot start a thread to open cuFile: {error}")))?;
    result.recv_timeout(deadline).unwrap_or_else(|_| {
        Err(Error::NoGds(format!("cuFile did not open within {deadline:?}; check the host with gdscheck -p")))
    })
}

fn properties_if_real(library: &sys::CuFile) -> Result<sys::CUfileDrvProps_t> {
    let mut properties = sys::CUfileDrvProps_t::default();
    // SAFETY: only fills in the local.
    check("cuFileDriverGetProperties", unsafe { library.cuFileDriverGetProperties(&mut properties) })?;
    if properties.nvfs.major_version == 0 && properties.nvfs.dstatusflags == 0 {
        return Err(Error::NoGds(
            "cuFile is in compatibility mode: load the nvidia-fs module or enable P2PDMA (see gdscheck -p)"
                .into(),
        ));
    }
    Ok(properties)
}

/// An open cuFile driver that has real GPUDirect Storage. cuFile counts opens, and this one is closed
/// when its last clone is dropped.
#[derive(Clone)]
pub struct CuFile(Arc<Open>);

struct Open {
    library: &'static sys::CuFile,
    context: Context,
}

impl CuFile {
    /// Opens cuFile for use on a GPU. Opening can hang, so it runs on a thread that is abandoned at the
    /// deadline; do not try again after that.
    pub fn open(context: &Context, deadline: Duration) -> Result<Self> {
        let context = context.clone();
        within(deadline, move || Self::open_now(context))
    }

    fn open_now(context: Context) -> Result<Self> {
        let library = library()?;
        // SAFETY: the symbol exists and takes no pointer.
        let set = library.cuFileSetParameterBool.is_ok().then(|| unsafe {
            library.cuFileSetParameterBool(sys::CUFILE_PARAM_PROPERTIES_ALLOW_COMPAT_MODE, false).err
        });
        let compat_is_off = matches!(set, Some(sys::CU_FILE_SUCCESS | sys::CU_FILE_DRIVER_ALREADY_OPEN));
        // SAFETY: takes no pointer; `Open` closes it.
        context.run(|_| check("cuFileDriverOpen", unsafe { library.cuFileDriverOpen() }))?;
        let open = Open { library, context };

        let nvfs = properties_if_real(library)?.nvfs;
        if !compat_is_off && nvfs.dcontrolflags & (1 << sys::CU_FILE_ALLOW_COMPAT_MODE) != 0 {
            return Err(Error::NoGds(
                "this cuFile may use compatibility mode unseen: set allow_compat_mode to false in cufile.json".into(),
            ));
        }
        Ok(Self(Arc::new(open)))
    }

    pub(super) fn context(&self) -> &Context {
        &self.0.context
    }

    /// Runs `calls` with the GPU's context current, as cuFile needs.
    pub(super) fn run<T>(&self, calls: impl FnOnce(&sys::CuFile) -> Result<T>) -> Result<T> {
        self.0.context.run(|_| calls(self.0.library))
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        // SAFETY: every registered file and buffer holds a `CuFile`, so none of ours is left.
        let _ =
            self.context.run(|_| check("cuFileDriverClose", unsafe { self.library.cuFileDriverClose_v2() }));
    }
}
