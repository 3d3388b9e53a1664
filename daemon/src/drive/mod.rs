//! Drives. Each has one I/O thread, which owns the drive's pipeline, engine and bounce buffers, and thread
//! pools for the calls that block.

mod executor;
mod heartbeat;
mod mailbox;
mod peers;
mod pipeline;
mod profiles;
mod registry;
mod ring;
mod ring_handle;
mod thread;

use std::{
    collections::HashMap,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering, mpsc},
    thread::JoinHandle,
    time::Duration,
};

use executor::Executor;
use gpuferry_os::{disk, filesystem::Kind};
use gpuferry_proto::{DriveStats, Error};
use heartbeat::Heartbeat;
use mailbox::{Command, Mailbox, OnDone};
use parking_lot::Mutex;
pub use peers::Membership;
use pipeline::Counters;
use profiles::{ProfileStore, READ_TIMEOUT, profile_name};
pub use ring::SharedRing;
pub use ring_handle::RingHandle;
use thread::IoThread;

use crate::base::{Config, DriveProfile, EngineChoice, Profiles, QueueTimes, Result, Workers};
use crate::engine::{self, ResultQueue, Selection};
use crate::policy::Scheduler;
use crate::resource::Jobs;
use crate::transfer::Transfer;

/// Once this many drives are running, all further ones share one I/O thread.
const MAX_DRIVES: usize = 64;
/// Once this many drives are running, starting another stops the unused ones. Otherwise they would pile
/// up, because every container has mounts of its own.
const KEPT_DRIVES: usize = 16;
/// The name of the drive that `Drives::memory` returns.
const MEMORY: &str = "memory";
/// Saving a profile syncs it, which can be slow on a busy drive.
const SAVE_TIMEOUT: Duration = Duration::from_secs(60);

/// A whole disk, an array, or a mount that has no block device.
pub struct Drive {
    pub name: Arc<str>,
    /// The `st_dev` of one filesystem on it. The kernel can reuse that number for another disk or mount, so
    /// the name of the drive's profile is looked up each time and never cached.
    filesystem: u64,
    /// Its directory in sysfs.
    disk: Option<PathBuf>,
    pub profile: Mutex<DriveProfile>,
    counters: Arc<Counters>,
    mailbox: Mailbox,
    pub heartbeat: Heartbeat,
    pub engine: Selection,
    /// The threads that open and close files.
    pub opens: Workers,
    /// The threads that call `fsync`. They are separate so that a slow sync delays no open.
    pub syncs: Workers,
}

impl Drive {
    /// Sends a transfer to `IoThread::receive`. That thread calls `on_done` at the end, so it must not block.
    pub fn submit(&self, transfer: Box<Transfer>, on_done: OnDone) {
        self.mailbox.send(Command::Start(transfer, on_done));
    }

    /// Asks the I/O thread to show that it is running. The answer appears in `heartbeat`.
    pub fn ping(&self) {
        self.heartbeat.ping(&self.mailbox);
    }

    /// The bytes a second that it has lately moved while it was busy; 0 until that is known.
    pub fn rate(&self) -> u64 {
        self.counters.rate.load(Ordering::Relaxed)
    }

    pub fn stats(&self) -> DriveStats {
        let (kernel_bytes_read, kernel_bytes_written) =
            self.disk.as_deref().and_then(disk::traffic_at).unzip();
        DriveStats { kernel_bytes_read, kernel_bytes_written, ..self.counters.stats(&self.name) }
    }
}

/// The drives in use. Each starts on first use.
pub struct Drives {
    pub jobs: Arc<Jobs>,
    choice: EngineChoice,
    queue_times: QueueTimes,
    /// The write end of the pipe that tells clients when a dead daemon's I/O has stopped.
    lifeline: Arc<OwnedFd>,
    membership: Option<Membership>,
    started: Mutex<Started>,
    profiles: ProfileStore,
}

#[derive(Default)]
struct Started {
    by_name: HashMap<String, Arc<Drive>>,
    by_filesystem: HashMap<u64, Arc<Drive>>,
    threads: Vec<JoinHandle<()>>,
}

impl Started {
    /// Stops the drives that no folder or open file refers to.
    fn retire_unused(&mut self) {
        self.by_filesystem.clear();
        self.by_name
            .extract_if(|_, drive| Arc::strong_count(drive) == 1)
            .for_each(|(_, drive)| drive.mailbox.send(Command::Stop));
        self.threads.retain(|thread| !thread.is_finished());
    }
}

impl Drives {
    pub fn new(config: &Config, lifeline: OwnedFd, membership: Option<Membership>, jobs: Arc<Jobs>) -> Self {
        Self {
            jobs,
            choice: config.engine,
            queue_times: config.scheduler,
            membership,
            lifeline: Arc::new(lifeline),
            started: Mutex::default(),
            profiles: ProfileStore::new(config.profile_directory.clone()),
        }
    }

    /// Finds out which engine a drive would get, by starting one.
    pub fn probe(&self) -> Result<Selection, String> {
        let results = ResultQueue::new().map_err(|error| error.to_string())?;
        engine::start(self.choice, false, &results, self.lifeline.as_fd()).map(|(_, selection)| selection)
    }

    /// The drive behind a file with this `st_dev`. The first call for a filesystem can block.
    pub fn of(&self, filesystem: u64, kind: Kind) -> Result<Arc<Drive>> {
        if let Some(drive) = self.started.lock().by_filesystem.get(&filesystem) {
            return Ok(drive.clone());
        }
        let drive = self.named(disk::name(filesystem), filesystem, self.stored_profile(filesystem), kind)?;
        let mut started = self.started.lock();
        if started.by_filesystem.len() < 64 * MAX_DRIVES {
            started.by_filesystem.insert(filesystem, drive.clone());
        }
        Ok(drive)
    }

    /// The drive whose thread copies the bytes of shared reads to their readers. The first call can block.
    pub fn memory(&self) -> Result<Arc<Drive>> {
        self.named(MEMORY.into(), 0, DriveProfile::default(), Kind::Local)
    }

    fn named(
        &self,
        mut name: String,
        filesystem: u64,
        profile: DriveProfile,
        kind: Kind,
    ) -> Result<Arc<Drive>> {
        let mut started = self.started.lock();
        if started.by_name.len() >= KEPT_DRIVES && !started.by_name.contains_key(&name) {
            started.retire_unused();
        }
        if started.by_name.len() >= MAX_DRIVES && !started.by_name.contains_key(&name) {
            name = "others".into();
        }
        if !started.by_name.contains_key(&name) {
            let (drive, thread) = self.start(&name, filesystem, profile, kind == Kind::Network)?;
            started.threads.push(thread);
            started.by_name.insert(name.clone(), Arc::new(drive));
        }
        Ok(started.by_name[&name].clone())
    }

    fn start(
        &self,
        name: &str,
        filesystem: u64,
        profile: DriveProfile,
        is_network: bool,
    ) -> Result<(Drive, JoinHandle<()>)> {
        let QueueTimes { queue_time_us, network_queue_time_us, .. } = self.queue_times;
        let scheduler = match is_network {
            true => Scheduler::for_network(Duration::from_micros(network_queue_time_us.into())),
            false => Scheduler::new(Duration::from_micros(queue_time_us.into())),
        };
        let failed = |error| Error::os(format!("cannot start the I/O thread of drive {name}"), error);
        let results = ResultQueue::new().map_err(failed)?;
        let (mailbox, inbox) = Mailbox::new(results.wakeup.clone());
        let (choice, lifeline, own_mailbox) = (self.choice, self.lifeline.clone(), mailbox.clone());
        let (report, started) = mpsc::channel();
        let counters = Arc::<Counters>::default();
        let (own_counters, jobs) = (counters.clone(), self.jobs.clone());
        let peers = self.membership.as_ref().filter(|_| name != MEMORY).and_then(|membership| {
            let warn =
                |error: &_| tracing::warn!(drive = %name, "cannot coordinate with other daemons, so the drive is shared fairly only within this one: {error}; make peer_directory writable for every daemon, and restart this one");
            membership.page(name).inspect_err(warn).ok()
        });
        // The engine starts on the I/O thread, because an io_uring belongs to the thread that enables it.
        let run = move || match engine::start(choice, is_network, &results, lifeline.as_fd()) {
            Ok((engine, selection)) => {
                let _ = report.send(Ok((selection, Heartbeat::of_this_thread())));
                let executor = Executor::new(engine, results, own_mailbox, jobs);
                IoThread::run(executor, inbox, own_counters, scheduler, peers);
            }
            Err(why) => drop(report.send(Err(why))),
        };
        let thread = std::thread::Builder::new().name(format!("io-{name}")).spawn(run).map_err(failed)?;
        let engine = started.recv().map_err(|error| error.to_string()).flatten();
        let (engine, heartbeat) = engine.map_err(|why| Error::new(libc::EOPNOTSUPP, why))?;
        tracing::debug!(drive = %name, engine = %engine.engine, "started an I/O thread");
        let (opens, syncs) = (Workers::new("ferry-open", 8), Workers::new("ferry-sync", 16));
        let disk = Some(Path::new("/sys/class/block").join(name)).filter(|directory| directory.exists());
        let (name, profile) = (name.into(), profile.into());
        Ok((
            Drive { name, filesystem, disk, profile, counters, mailbox, heartbeat, engine, opens, syncs },
            thread,
        ))
    }

    /// The drives in use, sorted by name.
    pub fn all(&self) -> Vec<Arc<Drive>> {
        let mut drives: Vec<_> = self.started.lock().by_name.values().cloned().collect();
        drives.sort_by(|a, b| a.name.cmp(&b.name));
        drives
    }

    /// Rereads the profiles, which another daemon or an operator may have changed. Returns the profile of each
    /// drive in use, followed by every other stored profile under the name of its file. This blocks.
    pub fn reload_profiles(&self) -> Vec<(String, DriveProfile)> {
        let mut drives = self.all();
        drives.retain(|drive| &*drive.name != MEMORY);
        let reloaded = drives.clone();
        let reload = move |profiles: &Profiles| {
            let mut unused = profiles.stored();
            for drive in reloaded {
                let name = profile_name(profiles, drive.filesystem);
                let profile = profiles.load(&name);
                *drive.profile.lock() = profile;
                unused.retain(|other| *other != name);
            }
            Vec::from_iter(unused.into_iter().map(|name| (name.clone(), profiles.load(&name))))
        };
        let unused = self.profiles.run(READ_TIMEOUT, reload).unwrap_or_default();
        drives.iter().map(|drive| (drive.name.to_string(), *drive.profile.lock())).chain(unused).collect()
    }

    /// The profile of the drive behind a filesystem, even if that drive is not in use. This blocks.
    pub fn profile_of(&self, filesystem: u64) -> DriveProfile {
        let drive = self.started.lock().by_filesystem.get(&filesystem).cloned();
        drive.map_or_else(|| self.stored_profile(filesystem), |drive| *drive.profile.lock())
    }

    fn stored_profile(&self, filesystem: u64) -> DriveProfile {
        let load = move |profiles: &Profiles| profiles.load(&profile_name(profiles, filesystem));
        self.profiles.run(READ_TIMEOUT, load).unwrap_or_default()
    }

    /// Stores a profile and applies it. Returns the drive's name and the profile's path. This blocks.
    pub fn save_profile(&self, filesystem: u64, update: DriveProfile) -> Result<(String, PathBuf)> {
        let unknown =
            || Error::new(libc::ENODEV, "the daemon has not used that filesystem; open a file on it first");
        let name = disk::name(filesystem);
        let drive = self.started.lock().by_name.get(&name).cloned().ok_or_else(unknown)?;
        let save = move |profiles: &Profiles| {
            let name = profile_name(profiles, filesystem);
            let path = profiles.save(&name, update)?;
            let profile = profiles.load(&name);
            *drive.profile.lock() = profile;
            Ok((drive.name.to_string(), path))
        };
        let stuck = "the daemon's directory of profiles does not answer; check its mount, and try again";
        self.profiles.run(SAVE_TIMEOUT, save).unwrap_or_else(|| Err(Error::new(libc::ETIMEDOUT, stuck)))
    }

    /// Makes every drive look for transfers whose trackers have been cancelled.
    pub fn notify_cancelled(&self) {
        self.broadcast(|| Command::CheckCancelled);
    }

    /// Unregisters a stream's credentials from every drive. The stream and its transfers must have ended.
    pub fn forget_stream(&self, number: u64) {
        self.broadcast(|| Command::ForgetStream(number));
    }

    fn broadcast(&self, command: impl Fn() -> Command) {
        self.started.lock().by_name.values().for_each(|drive| drive.mailbox.send(command()));
    }

    /// Ends the I/O threads, which must have no transfer left.
    pub fn stop(&self) {
        self.broadcast(|| Command::Stop);
        let threads = std::mem::take(&mut self.started.lock().threads);
        threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}
