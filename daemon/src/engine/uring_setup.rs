//! Creates an io_uring with whatever features the kernel has.
//!
//! Each feature is tried, since a version number does not say what a distribution has backported.

use std::{
    fs, io,
    os::fd::{AsRawFd, BorrowedFd},
};

use io_uring::{
    Builder, IoUring, Probe,
    opcode::{Read, ReadFixed, Write, WriteFixed},
    register::Restriction,
    squeue,
};

use crate::policy::MAX_CHUNKS;

/// Room for every chunk in flight and the read of the eventfd.
const ENTRIES: u32 = 4 * MAX_CHUNKS;
/// The size of the table of registered buffers, which is the kernel's limit from Linux 5.14.
pub const REGISTRATIONS: u16 = 16384;

/// The only operations that a ring accepts.
const OPCODES: [u8; 4] = [Read::CODE, Write::CODE, ReadFixed::CODE, WriteFixed::CODE];

// The `io_uring_register` operations in use, from linux/io_uring.h. The crate does not export them.
const REGISTER_PERSONALITY: u8 = 9;
const UNREGISTER_PERSONALITY: u8 = 10;
const REGISTER_BUFFERS_UPDATE: u8 = 16;

/// The setup flags that make a ring cheaper. A flag that the kernel refuses is left out.
const FLAGS: [fn(&mut Builder) -> &mut Builder; 3] = [
    // Linux 5.18: one bad entry does not end a submission.
    Builder::setup_submit_all,
    // Linux 5.19: a completion does not interrupt the thread.
    Builder::setup_coop_taskrun,
    // Linux 6.1: the kernel handles completions in a batch, when the thread asks for them.
    |builder| builder.setup_single_issuer().setup_defer_taskrun(),
];

/// Returns an enabled ring, and whether it has a table of registered buffers.
pub fn create(lifeline: BorrowedFd<'_>, workers: Option<u32>) -> io::Result<(IoUring, bool)> {
    let ring = build()?;
    let (submitter, mut probe) = (ring.submitter(), Probe::new());
    submitter.register_probe(&mut probe)?;
    if !ring.params().is_feature_ext_arg() || !OPCODES.iter().all(|&opcode| probe.is_supported(opcode)) {
        return Err(io::Error::from_raw_os_error(libc::ENOSYS));
    }
    // A dead process's reads continue until its ring is torn down, so the ring holds the lifeline open.
    submitter.register_files(&[lifeline.as_raw_fd()])?;
    set_up_workers(&ring, workers);

    // A table of empty entries works from Linux 5.13, and the flag for a sparse table only from 5.19.
    let empty = vec![libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 }; REGISTRATIONS.into()];
    // SAFETY: an empty entry refers to no memory.
    let has_table = unsafe { submitter.register_buffers2(&empty, &vec![0; empty.len()]) }.is_ok();
    // A kernel rejects a restriction that names an operation it lacks, and before Linux 5.13 it lacks updates.
    let registers = [REGISTER_PERSONALITY, UNREGISTER_PERSONALITY]
        .into_iter()
        .chain(has_table.then_some(REGISTER_BUFFERS_UPDATE));
    let mut allowed = vec![Restriction::sqe_flags_allowed(squeue::Flags::ASYNC.bits())];
    allowed.extend(registers.map(Restriction::register_op).chain(OPCODES.map(Restriction::sqe_op)));
    submitter.register_restrictions(&mut allowed)?;
    submitter.register_enable_rings()?;
    Ok((ring, has_table))
}

/// Tries all the flags, and then each subset of them, the later flags being the more valuable.
fn build() -> io::Result<IoUring> {
    let with = |subset: u32| {
        let mut builder = IoUring::builder();
        let chosen = (0..).zip(FLAGS).filter(|(bit, _)| subset >> bit & 1 == 1);
        chosen.fold(builder.setup_r_disabled(), |builder, (_, add)| add(builder)).build(ENTRIES)
    };
    let is_final = |ring: &io::Result<IoUring>| {
        ring.as_ref().err().and_then(io::Error::raw_os_error) != Some(libc::EINVAL)
    };
    (1..1 << FLAGS.len()).rev().map(with).find(is_final).unwrap_or_else(|| with(0))
}

/// The kernel's workers do the I/O that would block. A kernel that lacks these calls keeps its defaults.
fn set_up_workers(ring: &IoUring, at_least: Option<u32>) {
    // SAFETY: all zeros are a valid, empty CPU set.
    let mut cpus: libc::cpu_set_t = unsafe { std::mem::zeroed() };
    // SAFETY: the call writes only to `cpus`, within the size given.
    if unsafe { libc::sched_getaffinity(0, size_of_val(&cpus), &mut cpus) } == 0 {
        // The workers would otherwise run on any NUMA node.
        let _ = ring.submitter().register_iowq_aff(&cpus);
    }
    // The default is four for each CPU.
    let default = || 4 * std::thread::available_parallelism().map_or(1, usize::from) as u32;
    if let Some(count) = at_least.filter(|&count| count > default()) {
        let _ = ring.submitter().register_iowq_max_workers(&mut [count, 0]);
    }
}

/// Explains why a ring could not be created, and names the remedy.
pub fn explain(error: &io::Error) -> String {
    let disabled =
        fs::read_to_string("/proc/sys/kernel/io_uring_disabled").is_ok_and(|value| value.trim() != "0");
    let remedy = match error.raw_os_error() {
        Some(libc::EPERM) if disabled => "set the sysctl kernel.io_uring_disabled to 0",
        Some(libc::EPERM | libc::EACCES) => {
            "allow the io_uring calls in the seccomp profile or security policy"
        }
        Some(libc::ENOMEM) => "raise the memlock limit (ulimit -l, LimitMEMLOCK)",
        // Linux before 5.10 cannot create a ring disabled, and answers EINVAL.
        Some(libc::ENOSYS | libc::EINVAL) => {
            "use Linux 5.14 or later with io_uring built in and allowed by seccomp"
        }
        _ => "see the kernel's log",
    };
    format!("io_uring is not available: {error}; {remedy}")
}
