//! The shared page that holds the steered jobs, for all the host's daemons and for those that start later.
//!
//! It has two copies of the list. A writer takes the file's lock, fills the copy that is not current, and then
//! counts up `version`, whose lowest bit names the current copy. So readers never wait, and a writer that dies
//! changes nothing.

use std::{
    fs::File,
    io,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::Path,
    sync::{
        LazyLock,
        atomic::{AtomicU8, AtomicU64, Ordering, fence},
    },
    time::Duration,
};

use gpuferry_os::{host_time, mapping::Mapping};
use gpuferry_proto::Error;
use parking_lot::Mutex;
use prost::Message;

use crate::base::Result;
use crate::policy::{MAX_STEERED, SteeredJob, change_rate, spend};

/// A job has room for the longest label and name of a user.
const LIST_BYTES: usize = MAX_STEERED << 10;

/// What is set on a job ends when the job has made no request for this long.
const LIFETIME: Duration = Duration::from_secs(24 * 3600);

/// The page's times mean nothing in another boot, which a directory on a drive lives to see.
static BOOT: LazyLock<Vec<u8>> =
    LazyLock::new(|| std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default());

#[derive(prost::Message)]
struct List {
    #[prost(bytes, tag = "1")]
    boot: Vec<u8>,
    #[prost(message, repeated, tag = "2")]
    jobs: Vec<SteeredJob>,
}

/// Both are nanoseconds by `host_time`.
#[repr(C, align(64))]
struct Slot {
    /// Up to when the job has spent its allowance.
    spent_until: AtomicU64,
    last_request: AtomicU64,
}

#[repr(C)]
struct Layout {
    version: AtomicU64,
    slots: [Slot; MAX_STEERED],
    /// Each is a `List` that is preceded by its length.
    lists: [[AtomicU8; LIST_BYTES]; 2],
}

pub struct Page {
    mapping: Mapping,
    /// The file's lock keeps out other daemons, and the mutex this one's other threads.
    file: Mutex<File>,
}

impl Page {
    /// Without a path, the page is this process's alone.
    pub fn open(path: Option<&Path>) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let in_memory = || Ok(rustix::fs::memfd_create("jobs", rustix::fs::MemfdFlags::CLOEXEC)?.into());
        let file = path.map_or_else(in_memory, |path| options.open(path))?;
        let metadata = file.metadata()?;
        if metadata.uid() != rustix::process::geteuid().as_raw() || metadata.nlink() > 1 {
            return Err(io::Error::other("it belongs to another user, or has a second name"));
        }
        rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, size_of::<Layout>() as u64)?;
        Ok(Self { mapping: Mapping::of(&file, size_of::<Layout>())?, file: file.into() })
    }

    fn layout(&self) -> &Layout {
        // SAFETY: the mapping is large and aligned enough and lives as long as the reference. The layout is
        // only atomics, so any bytes are valid and other processes may write them.
        unsafe { &*self.mapping.as_ptr().cast() }
    }

    fn slot(&self, index: u32) -> &Slot {
        &self.layout().slots[index as usize % MAX_STEERED]
    }

    /// It changes whenever the list does.
    pub fn version(&self) -> u64 {
        self.layout().version.load(Ordering::Acquire)
    }

    /// The list, and its version.
    pub fn read(&self) -> (u64, Vec<SteeredJob>) {
        loop {
            let version = self.version();
            let bytes = &self.layout().lists[version as usize % 2];
            let copy = |len| Vec::from_iter(bytes.iter().take(len).map(|it| it.load(Ordering::Relaxed)));
            let len = prost::decode_length_delimiter(&copy(10)[..]).unwrap_or(0);
            let list = List::decode_length_delimited(&copy(len.saturating_add(10))[..]);
            fence(Ordering::Acquire);
            if self.version() == version {
                return (version, list.ok().filter(|it| it.boot == *BOOT).map_or(Vec::new(), |it| it.jobs));
            }
        }
    }

    /// Changes one job, which `change` returns. This blocks.
    pub fn update(
        &self,
        change: impl FnOnce(&mut Vec<SteeredJob>) -> Result<SteeredJob>,
    ) -> Result<SteeredJob> {
        let file = self.file.lock();
        file.lock().map_err(|error| Error::os("cannot lock the list of steered jobs", error))?;
        let (version, mut jobs) = self.read();
        jobs.retain(|job| !self.has_expired(job, host_time()));
        let before = jobs.clone();
        let result = change(&mut jobs);
        if let Ok(changed) = &result {
            if jobs.contains(changed) {
                let old_limit = before.iter().find(|job| job.id == changed.id).and_then(SteeredJob::limit);
                self.change_limit(changed.slot, old_limit.zip(changed.limit()));
                self.note_request(changed.slot);
            }
            let encoded = List { boot: BOOT.clone(), jobs }.encode_length_delimited_to_vec();
            fence(Ordering::Release);
            for (place, byte) in self.layout().lists[(version as usize + 1) % 2].iter().zip(encoded) {
                place.store(byte, Ordering::Relaxed);
            }
            self.layout().version.store(version.wrapping_add(1), Ordering::Release);
        }
        let _ = file.unlock();
        result
    }

    /// A job whose limit is new owes nothing. Otherwise its user must not get a free chunk for each change.
    fn change_limit(&self, slot: u32, old_and_new: Option<(u64, u64)>) {
        let after =
            |until, rates| change_rate(Duration::from_nanos(until), rates, host_time()).as_nanos() as u64;
        let change = |until| Some(old_and_new.map_or(0, |rates| after(until, rates.into())));
        let _ = self.slot(slot).spent_until.fetch_update(Ordering::Relaxed, Ordering::Relaxed, change);
    }

    pub fn note_request(&self, slot: u32) {
        self.slot(slot).last_request.store(host_time().as_nanos() as u64, Ordering::Relaxed);
    }

    pub fn has_expired(&self, job: &SteeredJob, now: Duration) -> bool {
        let last_request = Duration::from_nanos(self.slot(job.slot).last_request.load(Ordering::Relaxed));
        now.saturating_sub(last_request) > LIFETIME
    }

    /// Takes bytes from a job's allowance, and returns when they will have been earned.
    pub fn spend(&self, slot: u32, bytes: u64, bytes_per_second: u64, now: Duration) -> Duration {
        let after = |until| spend(Duration::from_nanos(until), bytes, bytes_per_second, now);
        let change = |until| Some(after(until).as_nanos() as u64);
        let before = self.slot(slot).spent_until.fetch_update(Ordering::Relaxed, Ordering::Relaxed, change);
        after(before.unwrap_or_default())
    }
}

#[test]
fn two_mappings_share_the_list_and_the_allowance_and_an_idle_job_expires() {
    let directory = tempfile::tempdir().unwrap();
    let [first, second] = [0; 2].map(|_| Page::open(Some(&directory.path().join("jobs"))).unwrap());
    let label = "\u{10ffff}".repeat(128);
    let job =
        |slot| SteeredJob { slot, label: label.clone(), cancelled_by: "x".repeat(300), ..Default::default() };
    for slot in 0..MAX_STEERED as u32 {
        let add = |jobs: &mut Vec<_>| {
            jobs.push(job(slot));
            Ok(job(slot))
        };
        [&first, &second][slot as usize % 2].update(add).unwrap();
    }
    assert!(first.read() == (MAX_STEERED as u64, Vec::from_iter((0..MAX_STEERED as u32).map(job))));

    let now = Duration::from_secs(100);
    let earned = [&first, &second].map(|page| page.spend(3, 1000, 1000, now));
    assert_eq!(earned, [100_950, 101_950].map(Duration::from_millis));

    let times = [host_time(), host_time() + LIFETIME];
    assert_eq!(times.map(|now| second.has_expired(&job(3), now)), [false, true]);
}
