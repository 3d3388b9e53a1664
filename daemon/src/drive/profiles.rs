//! Reads and writes the stored profiles on a thread of their own, since their directory may be on a stuck mount.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use gpuferry_os::disk;
use parking_lot::Mutex;

use crate::base::{Awaited, Profiles, Workers};

/// After this long, whoever needs a profile goes on without it.
pub const READ_TIMEOUT: Duration = Duration::from_secs(2);

/// The name of the profile for a filesystem's drive.
pub fn profile_name(profiles: &Profiles, filesystem: u64) -> String {
    let name = disk::lasting_name(filesystem);
    if rustix::fs::major(filesystem) != 0 || disk::directory(filesystem).is_none() {
        return name;
    }
    // Earlier releases found no drive behind btrfs, and named its profile after the subvolume's device number.
    let (earlier, stored) = (format!("0-{}", rustix::fs::minor(filesystem)), profiles.stored());
    if stored.contains(&earlier) && !stored.contains(&name) { earlier } else { name }
}

pub struct ProfileStore {
    profiles: Arc<Profiles>,
    /// One thread does the jobs in order, so that a stale profile never replaces a newer one.
    worker: Workers,
    /// When the job that is running began.
    busy_since: Arc<Mutex<Option<Instant>>>,
}

impl ProfileStore {
    pub fn new(directory: Option<PathBuf>) -> Self {
        let (profiles, worker) = (Arc::new(Profiles::new(directory)), Workers::new("ferry-profile", 1));
        Self { profiles, worker, busy_since: Arc::default() }
    }

    /// Returns the job's result, unless that takes longer than `timeout`. The job may still run later.
    pub fn run<T: Clone + Send + 'static>(
        &self,
        timeout: Duration,
        job: impl FnOnce(&Profiles) -> T + Send + 'static,
    ) -> Option<T> {
        // Jobs must not pile up behind one that is stuck.
        if self.busy_since.lock().is_some_and(|since| since.elapsed() >= timeout) {
            return None;
        }
        let (profiles, busy_since, result) = (self.profiles.clone(), self.busy_since.clone(), Awaited::new());
        let answer = result.clone();
        self.worker.spawn(move || {
            *busy_since.lock() = Some(Instant::now());
            answer.set(job(&profiles));
            *busy_since.lock() = None;
        });
        let result = result.get(Instant::now() + timeout);
        if result.is_none() {
            tracing::warn!(
                "the directory of profiles does not answer, so drives may run untuned; check its mount, or set profile_directory to a local one"
            );
        }
        result
    }
}
