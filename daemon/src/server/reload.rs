//! Reloads folders and profiles without disconnecting clients.

use std::{
    collections::{BTreeMap, HashSet},
    fs::File,
    sync::Arc,
    time::{Duration, Instant},
};

use gpuferry_os::{mounts, text::printable};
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

/// A folder that is slow to open is checked this often.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// Reads the configuration again.
pub type Reread = Arc<dyn Fn() -> Result<Config, StartError> + Send + Sync>;

/// Reloads on SIGHUP. It also reopens a folder when a filesystem is mounted over its path, so that writes do
/// not land in the hidden directory. For the same reason, an unmount does not reopen the folder. A folder that
/// answers late is served from then on.
pub async fn follow(mut hangups: Signal, context: Arc<SessionContext>, first: Config, reread: Reread) {
    // SAFETY: the `AsyncFd` owns the file, so it stays open for as long as it is registered.
    let watch = |file| unsafe { AsyncFd::register_with_interest(file, Interest::PRIORITY) }.ok();
    let mounts = File::open(mounts::MOUNTINFO).ok().and_then(watch);
    let remounted =
        async || mounts.as_ref()?.ready(Interest::PRIORITY).await.ok().map(|mut it| it.clear_ready());
    let mut state = Reloader { context, reread, config: first, mounts: HashSet::new() };
    let mut step: fn(&mut Reloader) = Reloader::follow_mounts;
    while let Ok(back) = tokio::task::spawn_blocking(move || (step(&mut state), state).1).await {
        state = back;
        let is_opening = state.context.dispatcher.folders().is_opening();
        step = tokio::select! {
            _ = hangups.recv() => Reloader::reload,
            Some(()) = remounted() => Reloader::follow_mounts,
            () = tokio::time::sleep(CHECK_INTERVAL), if is_opening => Reloader::take_late_folders,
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

impl Reloader {
    fn folders(&self) -> Folders {
        Folders::clone(&self.context.dispatcher.folders())
    }

    fn follow_mounts(&mut self) {
        let mut mounts = BTreeMap::from_iter(mounts::list().into_iter().map(|mount| (mount.id, mount.point)));
        let earlier = std::mem::replace(&mut self.mounts, mounts.keys().copied().collect());
        mounts.retain(|id, _| !earlier.contains(id));
        let mut folders = self.folders();
        folders.follow_mounts(&mounts, &self.context.dispatcher.drives);
        self.finish_opening(folders, Instant::now() + CHECK_INTERVAL);
    }

    fn take_late_folders(&mut self) {
        self.finish_opening(self.folders(), Instant::now());
    }

    fn finish_opening(&self, mut folders: Folders, deadline: Instant) {
        for error in folders.finish_opening(deadline) {
            tracing::error!("{error}; repair or mount it, and send the daemon SIGHUP");
        }
        let (dispatcher, old) = (&self.context.dispatcher, self.folders());
        match folders.iter().map(|it| &it.description).eq(old.iter().map(|it| &it.description)) {
            true => dispatcher.set_folders(folders),
            false => self.install(folders),
        }
    }

    fn reload(&mut self) {
        systemd::notify(&[NotifyState::Reloading]);
        let drives = &self.context.dispatcher.drives;
        let open = |config: Config| Ok((self.folders().reopen(&config.folders, drives)?, config));
        match (self.reread)().and_then(open) {
            Ok((folders, config)) => {
                self.install(folders);
                self.config.folders = config.folders.clone();
                if self.config != config {
                    tracing::warn!(
                        "settings other than folders have changed, and take effect only after a restart; restart the daemon to apply them"
                    );
                }
            }
            Err(error) => tracing::error!("nothing was reloaded: {error}; correct that, and reload again"),
        }
        systemd::notify(&[NotifyState::Ready]);
    }

    /// Open files stay open, even in a folder that is no longer served.
    fn install(&self, new: Folders) {
        let dispatcher = &self.context.dispatcher;
        announce(&new, &dispatcher.folders());
        dispatcher.set_folders(new);
        dispatcher.drives.reload_profiles();
        self.context.sessions.announce_change();
        tracing::info!("reloaded");
    }
}

/// Logs each folder that is served from now on, and starts removing the abandoned temporaries in it.
pub fn announce(new: &Folders, old: &Folders) {
    let changed = new.iter().filter(|it| old.iter().all(|old| old.description != it.description));
    changed.filter_map(|it| it.served.as_ref().ok()).for_each(|served| announce_folder(&served.folder));
}

fn announce_folder(folder: &Folder) {
    let (name, path) = (&folder.description.name, folder.path.clone());
    tracing::info!(folder = %name, path = %printable(&path), drive = %folder.description.drive, "serving");
    let sweep =
        std::thread::Builder::new().name("ferry-sweep".into()).spawn(move || files::sweep_tree(&path));
    if let Err(error) = sweep {
        tracing::warn!(
            folder = %name,
            "cannot start a thread to remove abandoned temporaries: {error}; raise the daemon's limit on threads (ulimit -u, TasksMax)"
        );
    }
}
