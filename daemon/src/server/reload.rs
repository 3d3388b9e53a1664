//! Reloads folders and profiles without disconnecting clients.

use std::{
    collections::HashSet,
    fs::{self, File},
    sync::Arc,
};

use gpuferry_os::text::printable;
use procfs_core::process::MountInfo;
use sd_notify::NotifyState;
use tokio::{
    io::{Interest, unix::AsyncFd},
    signal::unix::Signal,
};

use super::systemd;
use crate::base::{Config, StartError};
use crate::dispatch::Folders;
use crate::resource::{Folder, files};
use crate::session::SessionContext;

const MOUNTS: &str = "/proc/self/mountinfo";

/// Reads the configuration again.
pub type Reread = Arc<dyn Fn() -> Result<Config, StartError> + Send + Sync>;

/// Reloads on SIGHUP. It also reopens a folder when a filesystem is mounted over its path, so that writes do
/// not land in the hidden directory. For the same reason, an unmount does not reopen the folder.
pub async fn follow(mut hangups: Signal, context: Arc<SessionContext>, first: Config, reread: Reread) {
    // SAFETY: the `AsyncFd` owns the file, so it stays open for as long as it is registered.
    let watch = |file| unsafe { AsyncFd::register_with_interest(file, Interest::PRIORITY) }.ok();
    let mounts = File::open(MOUNTS).ok().and_then(watch);
    let remounted =
        async || mounts.as_ref()?.ready(Interest::PRIORITY).await.ok().map(|mut it| it.clear_ready());
    let mut state = Reloader { context, reread, config: first, mounts: HashSet::new() };
    let mut step: fn(&mut Reloader) = Reloader::follow_mounts;
    while let Ok(back) = tokio::task::spawn_blocking(move || (step(&mut state), state).1).await {
        state = back;
        step = tokio::select! {
            _ = hangups.recv() => Reloader::reload,
            Some(()) = remounted() => Reloader::follow_mounts,
        };
    }
}

struct Reloader {
    context: Arc<SessionContext>,
    reread: Reread,
    /// The configuration in effect: the one from start-up, with the folders of the last reload.
    config: Config,
    /// The ids of the mounts at the last check.
    mounts: HashSet<u64>,
}

/// Each line is parsed alone and lossily, so that an odd line or a path that is not UTF-8 hides no mount.
fn mount_ids(mountinfo: &[u8]) -> HashSet<u64> {
    let id = |line| Some(MountInfo::from_line(line).ok()?.mnt_id as u64);
    String::from_utf8_lossy(mountinfo).lines().filter_map(id).collect()
}

impl Reloader {
    fn follow_mounts(&mut self) {
        let earlier = std::mem::replace(&mut self.mounts, mount_ids(&fs::read(MOUNTS).unwrap_or_default()));
        let is_covered = |it: &&Arc<Folder>| it.mount_in_its_place().is_some_and(|id| !earlier.contains(&id));
        let dispatcher = &self.context.dispatcher;
        for name in dispatcher.folders().iter().filter(is_covered).map(|it| &it.description.name) {
            let config = &self.config.folders[name];
            match Folders::clone(&dispatcher.folders()).with(name, config, &dispatcher.drives) {
                Ok(folders) => self.install(folders),
                Err(error) => tracing::error!("{error}"),
            }
        }
    }

    fn reload(&mut self) {
        systemd::notify(&[NotifyState::Reloading]);
        let open =
            |config: Config| Ok((Folders::open(&config.folders, &self.context.dispatcher.drives)?, config));
        match (self.reread)().and_then(open) {
            Ok((folders, config)) => {
                self.install(folders);
                self.config.folders = config.folders.clone();
                if self.config != config {
                    tracing::warn!(
                        "settings other than folders have changed, and take effect only after a restart"
                    );
                }
            }
            Err(error) => tracing::error!("nothing was reloaded: {error}"),
        }
        systemd::notify(&[NotifyState::Ready]);
    }

    /// Open files stay open, even in a folder that is no longer served.
    fn install(&self, new: Folders) {
        let (dispatcher, old) = (&self.context.dispatcher, self.context.dispatcher.folders());
        new.iter().filter(|it| old.iter().all(|old| old.description != it.description)).for_each(announce);
        dispatcher.set_folders(new);
        dispatcher.drives.reload_profiles();
        self.context.sessions.announce_change();
        tracing::info!("reloaded");
    }
}

/// Logs a folder that is served from now on, and starts removing the abandoned temporaries in it.
pub fn announce(folder: &Arc<Folder>) {
    let (name, path) = (&folder.description.name, folder.path.clone());
    tracing::info!(folder = %name, path = %printable(&path), drive = %folder.description.drive, "serving");
    let sweep =
        std::thread::Builder::new().name("ferry-sweep".into()).spawn(move || files::sweep_tree(&path));
    if let Err(error) = sweep {
        tracing::warn!(folder = %name, "cannot look for abandoned temporaries: {error}");
    }
}

#[test]
fn odd_lines_and_paths_hide_no_mount() {
    let mountinfo = b"not a mount\n\
        21 1 0:1 / /caf\xe9 rw - tmpfs tmpfs rw\n\
        22 1 0:2 / /a\\040b\\012c rw shared:1 future:x - tmpfs none rw,size=1k\n\
        2147483647 1 0:3 / /c rw - tmpfs  rw\n";
    assert_eq!(mount_ids(mountinfo), HashSet::from([21, 22, 2147483647]));
}
