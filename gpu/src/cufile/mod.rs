//! GPUDirect Storage, and only where it is real.
//!
//! cuFile's compatibility mode succeeds at everything while copying through host memory, more slowly
//! than the staged route. It is turned off here, and a library that still runs in it is refused.

mod driver;
mod io;

pub use driver::{CuFile, check_host, installed_version, kernel_symbols_are_hidden, library_path};
pub use io::{Arena, File};

/// The meaning of an errno or a cuFile code, with the remedy where there is one.
pub(crate) fn explain(code: u32) -> String {
    use gpuferry_cufile_sys as sys;
    let meaning = match code {
        0..=5000 => return std::io::Error::from_raw_os_error(code as i32).to_string(),
        sys::CU_FILE_DRIVER_NOT_INITIALIZED | sys::CU_FILE_NVFS_SETUP_ERROR => {
            "only compatibility mode is possible, since the nvidia-fs module is not loaded; load it or enable P2PDMA"
        }
        sys::CU_FILE_PLATFORM_NOT_SUPPORTED => "this platform has no GPUDirect Storage; see gdscheck -p",
        sys::CU_FILE_DEVICE_NOT_SUPPORTED => "this GPU has no GPUDirect Storage",
        sys::CU_FILE_IO_NOT_SUPPORTED | sys::CU_FILE_HANDLE_NOT_REGISTERED | sys::CU_FILE_IO_DISABLED => {
            "this file's mount has no GPUDirect Storage; see gdscheck -p"
        }
        sys::CU_FILE_INVALID_MAPPING_SIZE | sys::CU_FILE_GPU_MEMORY_PINNING_FAILED => {
            "GPU memory could not be pinned; check free BAR1 memory with nvidia-smi -q"
        }
        _ => "set CUFILE_LOGFILE_PATH in the daemon's environment for cuFile's own account",
    };
    format!("cuFile error {code}: {meaning}")
}
