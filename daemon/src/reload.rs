//! Taking up changed folders and profiles while clients stay.

use std::{fs::File, sync::Arc};

use gpuferry_os::text::printable;
use tokio::{
    io::{Interest, unix::AsyncFd},
    signal::unix::Signal,
};

use crate::{
    Config, StartError, files,
    folders::{Folder, Folders},
    server::Daemon,
    systemd::{self, NotifyState},
};

/// Reads the settings afresh.
pub type Reread = Arc<dyn Fn() -> Result<Config, StartError> + Send + Sync>;

/// Reloads on SIGHUP. When a mount comes or goes, it opens the same folders again if any path now leads
/// elsewhere: a drive may be mounted after the daemon has started, and writes must not land beneath it.
pub async fn follow(mut hangups: Signal, daemon: Arc<Daemon>, first: Config, reread: Reread) {
    // SAFETY: the `AsyncFd` owns the file, so it stays open for as long as it is registered.
    let watch = |file| unsafe { AsyncFd::register_with_interest(file, Interest::PRIORITY) }.ok();
    let mounts = File::open("/proc/self/mountinfo").ok().and_then(watch);
    let remounted =
        async || mounts.as_ref()?.ready(Interest::PRIORITY).await.ok().map(|mut it| it.clear_ready());
    let (mut current, mut is_asked) = (first.clone(), false);
    loop {
        let (daemon, first, reread, same) = (daemon.clone(), first.clone(), reread.clone(), current.clone());
        let work = move || match is_asked {
            true => reload(&daemon, &first, reread()?),
            false if daemon.folders().iter().any(|folder| folder.has_moved()) => {
                reload(&daemon, &same, same.clone())
            }
            false => Ok(same),
        };
        match tokio::task::spawn_blocking(work)
            .await
            .map_err(|error| StartError::Host(error.to_string()))
            .flatten()
        {
            Ok(config) => current = config,
            Err(error) => tracing::error!("nothing was reloaded: {error}"),
        }
        if is_asked {
            systemd::notify(&[NotifyState::Ready]);
        }
        is_asked = tokio::select! {
            _ = hangups.recv() => true,
            Some(()) = remounted() => false,
        };
        if is_asked {
            systemd::notify(&[NotifyState::Reloading]);
        }
    }
}

/// Files that are open stay so, also in a folder that has gone.
fn reload(daemon: &Daemon, first: &Config, config: Config) -> Result<Config, StartError> {
    let (old, new) = (daemon.folders(), Arc::new(Folders::open(&config.folders, &daemon.drives)?));
    let is_new = |folder: &&Arc<Folder>| old.iter().all(|it| it.description != folder.description);
    new.iter().filter(is_new).for_each(announce);
    *daemon.folders.write() = new;
    daemon.drives.reload_profiles();
    daemon.roster.announce_change();
    tracing::info!("reloaded");

    let rest = |config: &Config| format!("{:?}", Config { folders: Default::default(), ..config.clone() });
    if rest(first) != rest(&config) {
        tracing::warn!("settings other than folders have changed, and take effect only after a restart");
    }
    Ok(config)
}

/// Logs a folder that is served from now on, and starts sweeping it.
pub fn announce(folder: &Arc<Folder>) {
    let (name, path) = (&folder.description.name, folder.path.clone());
    tracing::info!(folder = %name, path = %printable(&path), drive = %folder.drive.name, "serving");
    let sweep =
        std::thread::Builder::new().name("ferry-sweep".into()).spawn(move || files::sweep_tree(&path));
    if let Err(error) = sweep {
        tracing::warn!(folder = %name, "cannot look for abandoned temporaries: {error}");
    }
}
