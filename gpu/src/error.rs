//! What can go wrong with a GPU, and the errno that each case maps to.

use crate::Uuid;

/// A result with this crate's error.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of CUDA, cuFile or NVML.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The driver is missing or unusable.
    #[error(
        "no usable NVIDIA driver: {0}; install the driver (in a container, pass the GPU in), or use host memory"
    )]
    NoDriver(String),
    /// The only driver library that could be loaded is the toolkit's stub.
    #[error(
        "no usable NVIDIA driver: libcuda.so.1 is the CUDA toolkit's stub; take its stubs folder off LD_LIBRARY_PATH, and install the driver"
    )]
    OnlyStub,
    /// The GPUs wait for the fabric manager.
    #[error(
        "the GPUs are not ready (CUDA error 802), as on a host with NVSwitch until its fabric manager runs; see `systemctl status nvidia-fabricmanager`"
    )]
    NotReady,
    /// A stream is being captured into a graph.
    #[error(
        "the CUDA stream is being captured into a graph, which cannot hold a transfer; start it before the capture, or on another stream"
    )]
    Capturing,
    /// No GPU has this number.
    #[error(
        "unknown device {ordinal}: {count} GPU(s) are visible, numbered from 0; check nvidia-smi and CUDA_VISIBLE_DEVICES"
    )]
    UnknownOrdinal {
        /// The number asked for.
        ordinal: u32,
        /// How many there are.
        count: u32,
    },
    /// No GPU has this UUID.
    #[error("unknown device {0}: no visible GPU has this UUID; `gpuferry status` lists the daemon's GPUs")]
    UnknownUuid(Uuid),
    /// A range is not inside one GPU allocation.
    #[error("{0}")]
    BadRange(String),
    /// CUDA IPC cannot share this memory.
    #[error(
        "CUDA IPC cannot share this memory (it is pooled or managed, or its chunks cannot be exported as descriptors)"
    )]
    NotExportable,
    /// A driver call failed.
    #[error("{call} failed with {name} ({code})")]
    Cuda {
        /// The call.
        call: &'static str,
        /// Its `CUresult`.
        code: u32,
        /// The driver's name for that.
        name: String,
    },
    /// GPUDirect Storage cannot be used at all.
    #[error("{0}")]
    NoGds(String),
    /// A cuFile call failed.
    #[error("{call} failed: {}", explain_cufile_code(*.code))]
    CuFile {
        /// The call.
        call: &'static str,
        /// An errno, or a cuFile code above 5000.
        code: u32,
    },
}

impl Error {
    /// The closest Linux error number.
    pub fn errno(&self) -> i32 {
        match self {
            Self::NoDriver(_)
            | Self::OnlyStub
            | Self::NotReady
            | Self::UnknownOrdinal { .. }
            | Self::UnknownUuid(_) => libc::ENODEV,
            Self::BadRange(_) | Self::Capturing => libc::EINVAL,
            Self::NotExportable | Self::NoGds(_) => libc::EOPNOTSUPP,
            Self::Cuda { code: 2, .. } => libc::ENOMEM,
            Self::CuFile { code: code @ 1..=4095, .. } => *code as i32,
            Self::Cuda { .. } | Self::CuFile { .. } => libc::EIO,
        }
    }

    /// Whether CUDA stays broken in this process until it restarts.
    pub fn is_sticky(&self) -> bool {
        matches!(self, Self::Cuda { code: 226 | 700 | 702 | 714..=719 | 721 | 810 | 911, .. })
    }
}

/// The meaning of an errno or a cuFile code, with the remedy where there is one.
fn explain_cufile_code(code: u32) -> String {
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
        _ => "set CUFILE_LOGFILE_PATH in the daemon's environment to get cuFile's own log",
    };
    format!("cuFile error {code}: {meaning}")
}
