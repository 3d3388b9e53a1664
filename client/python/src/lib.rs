//! `gpuferry._native`: the Rust client for the Python package beside it, whose `_native.pyi` gives the types.
//!
//! No thread of the client ever takes the GIL. They pass objects and log lines to Python through [`inbox`].

mod allocation;
mod buffer;
mod buffer_protocol;
mod captures;
mod client;
mod completion;
mod descriptors;
mod dlpack;
mod forks;
mod future;
mod handle;
mod inbox;
mod lease;
mod mapped;
mod pages;
mod segments;
mod slab;
mod storage;
mod tensors;
mod wait;

use std::{ffi::OsString, io, path::PathBuf};

use gpuferry_os::filesystem::{Kind, Type};
use pyo3::prelude::*;
use rustix::fs::{Mode, OFlags};

/// Runs the `gpuferry` command and returns its exit status. The process must have no other thread.
#[pyfunction]
fn run_command(py: Python<'_>, arguments: Vec<OsString>, own_command: Vec<OsString>) -> u8 {
    // Python's handler only sets a flag, which the command never checks.
    // SAFETY: this installs no handler.
    unsafe {
        if libc::signal(libc::SIGINT, libc::SIG_DFL) == libc::SIG_IGN {
            libc::signal(libc::SIGINT, libc::SIG_IGN);
        }
    }
    // SAFETY: only `_gpuferry_command` calls this, before any thread has started.
    py.detach(|| unsafe { gpuferry::run(arguments, own_command) })
}

/// The CRC-32 that zip files use, of host memory that the caller keeps allocated. It continues the CRC `earlier`.
#[pyfunction]
#[pyo3(signature = (address, len, earlier = 0))]
fn crc32(py: Python<'_>, address: usize, len: usize, earlier: u32) -> u32 {
    // SAFETY: the package passes a span that it has just described, and holds its owner meanwhile.
    let bytes = if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(address as *const u8, len) } };
    let mut hasher = crc32fast::Hasher::new_with_initial(earlier);
    py.detach(|| hasher.update(bytes));
    hasher.finalize()
}

/// Whether a path is on a network filesystem, and whether a program serves that through FUSE.
#[pyfunction]
fn describe_filesystem(py: Python<'_>, path: PathBuf) -> io::Result<(bool, bool)> {
    let found =
        py.detach(|| Type::of(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?))?;
    Ok((found.kind() == Kind::Network, found.is_fuse()))
}

// The registry of allocations and the handling of forks rely on the GIL.
#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use super::{
        allocation::{inherited_memory, shared_start},
        buffer::{Buffer, alloc, alloc_private, gpu_of},
        buffer_protocol::address_of,
        captures::count_capture,
        client::Connection,
        completion::{Completion, Timing},
        crc32, describe_filesystem,
        dlpack::describe_capsule,
        forks::{after_fork_in_child, after_fork_in_parent, before_fork},
        future::{Future, Notifier, Subscription},
        handle::Handle,
        inbox::shut_inbox,
        lease::Hold,
        mapped::MappableFile,
        pages::{populate, prefer_huge_pages, reads_without_sleeping},
        run_command,
        storage::set_storage_fields_offset,
        tensors::TensorMemory,
    };

    #[pymodule_export]
    const ALL_STREAMS: usize = super::captures::ALL_STREAMS;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
