//! Linux primitives that the daemon and the client both need.

pub mod byte_lock;
pub mod claim;
pub mod disk;
pub mod file;
pub mod filesystem;
pub mod fork;
pub mod launcher;
pub mod leased;
pub mod mapping;
pub mod memory;
pub mod mounts;
pub mod own_table;
pub mod pages;
pub mod process;
pub mod size;
pub mod socket;
pub mod text;
pub mod time_slice;
pub mod topology;
mod write_barrier;

/// User and system CPU time that this process has used.
pub fn cpu_time() -> std::time::Duration {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    time.try_into().unwrap_or_default()
}

/// CPU time that the calling thread has used.
pub fn thread_cpu_time() -> std::time::Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// Returns the heap's free pages to the kernel. By itself, glibc returns only those at the end of a heap.
pub fn trim_heap() {
    // SAFETY: the call touches only memory that the allocator owns, and takes the allocator's locks.
    #[cfg(target_env = "gnu")]
    let _ = unsafe { libc::malloc_trim(0) };
}

/// The monotonic clock, which reads the same in every process of the host.
pub fn host_time() -> std::time::Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).try_into().unwrap_or_default()
}
