//! The io_uring engine: one io_uring, used by one thread.

use std::{
    collections::VecDeque,
    fs, io,
    os::fd::{AsRawFd, BorrowedFd},
    sync::{Arc, LazyLock},
    thread,
    time::Duration,
};

use io_uring::{
    EnterFlags, IoUring,
    opcode::{Read, ReadFixed, Write, WriteFixed},
    squeue,
    types::{Fd, SubmitArgs, Timespec},
};
use procfs_core::KernelVersion;
use rustix::thread::{CapabilitySet, capabilities};

use super::file_io::{Engine, Io, NO_WAIT};
use super::results::ChunkResult;
use super::uring_setup::{self, REGISTRATIONS};
use crate::base::{Result, Wakeup};
use crate::resource::Caller;

/// The `user_data` of the read of the eventfd.
const WAKEUP: u64 = u64::MAX;

/// A drive starts on no entry of a batch until the kernel has prepared them all. So a batch is submitted once it has
/// this many entries, and is not too small a share of the I/O in flight for the drive to miss it.
const MIN_BATCH: usize = 2;
const IN_FLIGHT_PER_QUEUED: usize = 16;

pub struct Uring {
    ring: IoUring,
    wakeup: Arc<Wakeup>,
    /// The buffer for reading the eventfd. It is leaked, because that read can outlive the closing of the ring.
    wakeup_count: *mut u64,
    is_reading_wakeup: bool,
    in_flight: usize,
    /// Whether the kernel keeps a table of registered buffers.
    has_table: bool,
    free_registrations: Vec<u16>,
}

impl Uring {
    /// Only the calling thread may use the ring, because `SINGLE_ISSUER` binds it to the thread that enables it.
    /// The kernel may use at least `workers` threads for I/O that blocks.
    pub fn new(wakeup: Arc<Wakeup>, lifeline: BorrowedFd<'_>, workers: Option<u32>) -> io::Result<Self> {
        let (ring, has_table) = uring_setup::create(lifeline, workers)?;
        let free_registrations = (0..REGISTRATIONS).rev().filter(|_| has_table).collect();
        let wakeup_count = Box::into_raw(Box::new(0));
        Ok(Self {
            ring,
            wakeup,
            wakeup_count,
            is_reading_wakeup: false,
            in_flight: 0,
            has_table,
            free_registrations,
        })
    }

    /// # Safety
    /// What the entry points to stays valid until its completion.
    unsafe fn queue(&mut self, entry: squeue::Entry) {
        // SAFETY: as the caller promised.
        unsafe { self.ring.submission().push(&entry) }
            .expect("the scheduler keeps the queue within the ring");
    }

    fn enter(&mut self, timeout: Option<Duration>) -> io::Result<usize> {
        let mut flags = EnterFlags::GETEVENTS | EnterFlags::EXT_ARG;
        // Otherwise an idle daemon shows as a core stuck in iowait.
        flags.set(EnterFlags::NO_IOWAIT, self.in_flight == 0 && self.ring.params().is_feature_no_iowait());
        let timespec = timeout.filter(|time| !time.is_zero()).map(Timespec::from);
        let arguments = timespec.as_ref().map_or(SubmitArgs::new(), |time| SubmitArgs::new().timespec(time));
        let (queued, wanted) = (self.ring.submission().len() as u32, u32::from(timeout != NO_WAIT));
        // SAFETY: `arguments` is the structure that EXT_ARG calls for, and outlives the call.
        unsafe { self.ring.submitter().enter(queued, wanted, flags.bits(), Some(&arguments)) }
    }
}

impl Engine for Uring {
    unsafe fn push(&mut self, io: Io, _caller: &Arc<Caller>) {
        let (file, at) = (Fd(io.descriptor), io.address as *mut u8);
        let entry = match (io.write, io.registered) {
            (false, None) => Read::new(file, at, io.len).offset(io.offset).build(),
            (true, None) => Write::new(file, at, io.len).offset(io.offset).build(),
            (false, Some(index)) => ReadFixed::new(file, at, io.len, index).offset(io.offset).build(),
            (true, Some(index)) => WriteFixed::new(file, at, io.len, index).offset(io.offset).build(),
        };
        let entry = entry.flags(if io.offload { squeue::Flags::ASYNC } else { squeue::Flags::empty() });
        self.in_flight += 1;
        // SAFETY: as the caller promised.
        unsafe { self.queue(entry.user_data(io.tag as u64).personality(io.personality.unwrap_or(0))) };
        let queued = self.ring.submission().len();
        if io.submit_now || queued >= MIN_BATCH.max(self.in_flight / IN_FLIGHT_PER_QUEUED) {
            // If this fails, the entry stays queued for `submit_and_wait`.
            let _ = self.ring.submit();
        }
    }

    fn submit_and_wait(&mut self, timeout: Option<Duration>, results: &mut VecDeque<ChunkResult>) {
        if !self.is_reading_wakeup && timeout != NO_WAIT {
            self.is_reading_wakeup = true;
            let read = Read::new(Fd(self.wakeup.descriptor().as_raw_fd()), self.wakeup_count.cast(), 8);
            // SAFETY: the count is never freed.
            unsafe { self.queue(read.build().user_data(WAKEUP)) };
        }
        match self.enter(timeout).map_err(|error| error.raw_os_error()) {
            Ok(_) | Err(Some(libc::EINTR | libc::ETIME)) => {}
            // The kernel is short of memory. The entries stay queued for the next call.
            Err(Some(libc::EAGAIN | libc::EBUSY | libc::ENOMEM)) => thread::sleep(Duration::from_millis(1)),
            Err(errno) => panic!("io_uring_enter failed with errno {errno:?}"),
        }
        for completion in self.ring.completion() {
            if completion.user_data() == WAKEUP {
                self.is_reading_wakeup = false;
            } else {
                self.in_flight -= 1;
                let result = u64::try_from(completion.result()).map_err(|_| -completion.result());
                results.push_back(ChunkResult::of_call(completion.user_data() as usize, result));
            }
        }
    }

    fn registration_limit(&self) -> io::Result<u64> {
        if !self.has_table {
            return Err(io::Error::other("use Linux 5.14 or later"));
        }
        Ok(memlock_limit().unwrap_or(u64::MAX))
    }

    fn scans_registrations(&self) -> bool {
        static SCANS: LazyLock<bool> = LazyLock::new(|| {
            let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
            !release.trim().parse().is_ok_and(|version: KernelVersion| version >= KernelVersion::new(7, 2, 0))
        });
        *SCANS
    }

    unsafe fn register(&mut self, address: u64, len: u64) -> io::Result<Option<u16>> {
        let Some(&index) = self.free_registrations.last() else { return Ok(None) };
        let memory = libc::iovec { iov_base: address as _, iov_len: len as usize };
        // SAFETY: as the caller promised.
        unsafe { self.ring.submitter().register_buffers_update(index.into(), &[memory], None) }?;
        Ok(self.free_registrations.pop())
    }

    fn register_caller(&mut self, caller: &Caller) -> Result<Option<u16>> {
        let _as_caller = caller.assume()?;
        let personality = self.ring.submitter().register_personality();
        personality
            .map(Some)
            .map_err(|error| gpuferry_proto::Error::os("io_uring cannot act as the client", error))
    }

    fn unregister_caller(&mut self, personality: u16) {
        let _ = self.ring.submitter().unregister_personality(personality);
    }

    fn unregister(&mut self, index: u16) {
        let nothing = libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 };
        // SAFETY: an empty entry refers to no memory.
        if unsafe { self.ring.submitter().register_buffers_update(index.into(), &[nothing], None) }.is_ok() {
            self.free_registrations.push(index);
        }
    }
}

/// How much memory this process may pin. `None` for no limit, which is also what `CAP_IPC_LOCK` gives.
pub fn memlock_limit() -> Option<u64> {
    let is_exempt = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    rustix::process::getrlimit(rustix::process::Resource::Memlock).current.filter(|_| !is_exempt)
}

#[test]
fn a_ring_refuses_what_the_engine_does_not_use() {
    use std::{io::Write as _, os::fd::AsFd};

    if let Err(error) = IoUring::new(2) {
        // This bypasses the harness's capture, so that `tests/run` sees the skip.
        return writeln!(io::stderr(), "SKIPPED the test of restrictions: {}", uring_setup::explain(&error))
            .unwrap();
    }
    let zeros = fs::File::open("/dev/zero").unwrap();
    let mut engine = Uring::new(Wakeup::new().unwrap(), zeros.as_fd(), None).unwrap();
    let mut errno_of = |entry: squeue::Entry| {
        // SAFETY: the entries below refer to no memory.
        unsafe { engine.queue(entry) };
        engine.ring.submit_and_wait(1).unwrap();
        -engine.ring.completion().next().unwrap().result()
    };
    let read = || Read::new(Fd(zeros.as_raw_fd()), std::ptr::null_mut(), 0).build();
    assert_eq!(errno_of(read()), 0);
    assert_eq!(errno_of(read().flags(squeue::Flags::ASYNC)), 0);
    assert_eq!(errno_of(read().flags(squeue::Flags::FIXED_FILE)), libc::EACCES);
    assert_eq!(errno_of(io_uring::opcode::Nop::new().build()), libc::EACCES);

    let submitter = engine.ring.submitter();
    submitter.unregister_personality(submitter.register_personality().unwrap()).unwrap();
    assert_eq!(submitter.unregister_files().unwrap_err().raw_os_error(), Some(libc::EACCES));
}
