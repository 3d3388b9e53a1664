//! Where NVIDIA's libraries may be, when the loader does not find the right one by itself.

use std::{
    env,
    ffi::{CStr, OsStr},
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

/// The driver's name for the loader. The toolkit's stub is `libcuda.so`, so that name is never tried.
pub(crate) const DRIVER: &str = "libcuda.so.1";

/// Names the cuFile library to use, in place of any search.
pub const CUFILE_VARIABLE: &str = "GPUFERRY_CUFILE";

fn paths_in(variable: &str) -> Vec<PathBuf> {
    let list = env::var_os(variable).unwrap_or_default();
    env::split_paths(&list).filter(|path| path.is_absolute()).collect()
}

/// The entries of a directory whose names start so, with the highest version first.
fn entries(directory: &Path, prefix: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut found = Vec::from_iter(
        all.filter(|entry| entry.file_name().as_bytes().starts_with(prefix.as_bytes())).map(|it| it.path()),
    );
    found.sort_by(|a, b| b.cmp(a));
    found
}

/// The loader's choice comes first. The others matter when that is a link to the stub.
pub(crate) fn driver_candidates() -> impl Iterator<Item = PathBuf> {
    let multiarch = format!("/usr/lib/{}-linux-gnu", env::consts::ARCH);
    let usual = [&multiarch, "/usr/lib64", "/usr/local/nvidia/lib64", "/usr/lib/wsl/lib"].map(PathBuf::from);
    let others = paths_in("LD_LIBRARY_PATH").into_iter().chain(usual).map(|folder| folder.join(DRIVER));
    std::iter::once(DRIVER.into()).chain(others.filter(|path| path.exists()))
}

/// The loader's choice, then the toolkit's copy, and then those that pip installs beside PyTorch.
pub(crate) fn cufile_candidates() -> Vec<PathBuf> {
    const NAME: &str = gpuferry_cufile_sys::LIBRARY;
    if let Some(named) = env::var_os(CUFILE_VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from) {
        return vec![if named.is_dir() { named.join(NAME) } else { named }];
    }
    let toolkits = [paths_in("CUDA_HOME"), paths_in("CUDA_PATH"), vec!["/usr/local/cuda".into()]];
    let toolkits = toolkits.into_iter().flatten().chain(entries(Path::new("/usr/local"), "cuda-"));
    let wheels = python_package_folders()
        .into_iter()
        .flat_map(|packages| ["nvidia/cu13/lib", "nvidia/cufile/lib"].map(|folder| packages.join(folder)));
    let folders = toolkits.map(|toolkit| toolkit.join("lib64")).chain(wheels);
    let found = folders.map(|folder| folder.join(NAME)).filter(|path| path.exists());
    std::iter::once(NAME.into()).chain(found).collect()
}

/// The folder that gpuferry's own wheel is in, and those of the Python environments in use.
fn python_package_folders() -> Vec<PathBuf> {
    // A virtual environment's interpreter is a link, so only the command line shows the environment.
    let program = env::args_os().next().map(PathBuf::from).filter(|path| path.is_absolute());
    let folders_of_programs = program.iter().filter_map(|it| it.parent()).map(PathBuf::from);
    let prefixes = folders_of_programs.chain(paths_in("PATH")).filter_map(|it| Some(it.parent()?.into()));
    let prefixes = [paths_in("VIRTUAL_ENV"), paths_in("CONDA_PREFIX")].into_iter().flatten().chain(prefixes);
    let installed = prefixes
        .flat_map(|prefix| entries(&prefix.join("lib"), "python3"))
        .flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)));
    let own = own_file().and_then(|file| Some(file.parent()?.parent()?.into()));
    own.into_iter().chain(paths_in("PYTHONPATH")).chain(installed).collect()
}

/// The program or the Python extension that holds this code.
fn own_file() -> Option<PathBuf> {
    // SAFETY: zeros are a valid `Dl_info`. The loader owns the name for as long as this code is loaded.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let is_found = libc::dladdr(own_file as *const _, &mut info) != 0 && !info.dli_fname.is_null();
        is_found.then(|| CStr::from_ptr(info.dli_fname))?
    };
    Some(PathBuf::from(OsStr::from_bytes(name.to_bytes()))).filter(|path| path.is_absolute())
}
