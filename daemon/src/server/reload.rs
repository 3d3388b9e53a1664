//! Taking up changed folders and profiles while clients stay.

use std::{
    collections::HashSet,
    fs::{self, File},
    sync::Arc,
};

use gpuferry_os::text::printable;
use sd_notify::NotifyState;
use tokio::{
    io::{Interest, unix::AsyncFd},
    signal::unix::Signal,
};

use super::systemd;
use crate::{
    base::{Config, StartError},
    dispatch::{Dispatcher, Folders},
    resource::{Folder, files},
    session::SessionRegistry,
};

const MOUNTS: &str = "/proc/self/mountinfo";

/// Reads the settings afresh.
pub type Reread = Arc<dyn Fn() -> Result<Config, StartError> + Send + Sync>;

/// Reloads on SIGHUP, and moves a folder onto a drive that is mounted over it later: writes must not land
/// beneath a mount. For the same reason, a folder does not follow its path when a mount is taken away.
pub async fn follow(
    mut hangups: Signal,
    dispatcher: Arc<Dispatcher>,
    sessions: Arc<SessionRegistry>,
    first: Config,
    reread: Reread,
) {
    // SAFETY: the `AsyncFd` owns the file, so it stays open for as long as it is registered.
    let watch = |file| unsafe { AsyncFd::register_with_interest(file, Interest::PRIORITY) }.ok();
    let mounts = File::open(MOUNTS).ok().and_then(watch);
    let remounted =
        async || mounts.as_ref()?.ready(Interest::PRIORITY).await.ok().map(|mut it| it.clear_ready());
    let (mut state, mut is_asked) = (
        State { dispatcher, sessions, reread, current: first.clone(), first, mounts: HashSet::new() },
        false,
    );
    loop {
        let work = move || {
            if is_asked {
                state.reload()
            } else {
                state.follow_mounts()
            }
            state
        };
        let Ok(back) = tokio::task::spawn_blocking(work).await else { return };
        state = back;
        is_asked = tokio::select! {
            _ = hangups.recv() => true,
            Some(()) = remounted() => false,
        };
    }
}

struct State {
    dispatcher: Arc<Dispatcher>,
    sessions: Arc<SessionRegistry>,
    reread: Reread,
    first: Config,
    current: Config,
    /// The ids of the mounts when they were last looked at.
    mounts: HashSet<u64>,
}

impl State {
    fn follow_mounts(&mut self) {
        let list = fs::read(MOUNTS).unwrap_or_default();
        let ids = String::from_utf8_lossy(&list)
            .lines()
            .filter_map(|line| line.split(' ').next()?.parse().ok())
            .collect();
        let earlier = std::mem::replace(&mut self.mounts, ids);
        let folders = self.dispatcher.folders();
        for folder in
            folders.iter().filter(|it| it.mount_in_its_place().is_some_and(|id| !earlier.contains(&id)))
        {
            let name = &folder.description.name;
            match self.dispatcher.folders().with(name, &self.current.folders[name], &self.dispatcher.drives) {
                Ok(folders) => self.install(folders),
                Err(error) => tracing::error!("{error}"),
            }
        }
    }

    fn reload(&mut self) {
        systemd::notify(&[NotifyState::Reloading]);
        match (self.reread)()
            .and_then(|config| Ok((Folders::open(&config.folders, &self.dispatcher.drives)?, config)))
        {
            Ok((folders, config)) => {
                self.install(folders);
                self.current = config;
                let rest = |config: &Config| {
                    format!("{:?}", Config { folders: Default::default(), ..config.clone() })
                };
                if rest(&self.first) != rest(&self.current) {
                    tracing::warn!(
                        "settings other than folders have changed, and take effect only after a restart"
                    );
                }
            }
            Err(error) => tracing::error!("nothing was reloaded: {error}"),
        }
        systemd::notify(&[NotifyState::Ready]);
    }

    /// Files that are open stay so, also in a folder that has gone.
    fn install(&self, new: Folders) {
        let old = self.dispatcher.folders();
        new.iter()
            .filter(|folder| old.iter().all(|it| it.description != folder.description))
            .for_each(announce);
        self.dispatcher.set_folders(new);
        self.dispatcher.drives.reload_profiles();
        self.sessions.announce_change();
        tracing::info!("reloaded");
    }
}

/// Logs a folder that is served from now on, and starts sweeping it.
pub fn announce(folder: &Arc<Folder>) {
    let (name, path) = (&folder.description.name, folder.path.clone());
    tracing::info!(folder = %name, path = %printable(&path), drive = %folder.description.drive, "serving");
    let sweep =
        std::thread::Builder::new().name("ferry-sweep".into()).spawn(move || files::sweep_tree(&path));
    if let Err(error) = sweep {
        tracing::warn!(folder = %name, "cannot look for abandoned temporaries: {error}");
    }
}
