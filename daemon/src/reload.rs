//! Taking up changed folders and profiles on SIGHUP, while clients stay.

use std::sync::Arc;

use gpuferry_os::text::printable;
use tokio::signal::unix::Signal;

use crate::{
    Config, StartError, files,
    folders::{Folder, Folders},
    server::Daemon,
    systemd::{self, NotifyState},
};

/// Reads the settings afresh.
pub type Reread = Arc<dyn Fn() -> Result<Config, StartError> + Send + Sync>;

pub async fn on_hangup(mut hangups: Signal, daemon: Arc<Daemon>, first: Config, reread: Reread) {
    while hangups.recv().await.is_some() {
        systemd::notify(&[NotifyState::Reloading]);
        let (daemon, first, reread) = (daemon.clone(), first.clone(), reread.clone());
        let reloaded = tokio::task::spawn_blocking(move || reload(&daemon, &first, reread()?)).await;
        match reloaded.map_err(|error| StartError::Host(error.to_string())).flatten() {
            Ok(()) => tracing::info!("reloaded"),
            Err(error) => tracing::error!("nothing was reloaded: {error}"),
        }
        systemd::notify(&[NotifyState::Ready]);
    }
}

/// Files that are open stay so, also in a folder that has gone.
fn reload(daemon: &Daemon, first: &Config, config: Config) -> Result<(), StartError> {
    let (old, new) = (daemon.folders(), Arc::new(Folders::open(&config.folders, &daemon.drives)?));
    let is_new = |folder: &&Arc<Folder>| old.iter().all(|it| it.description != folder.description);
    new.iter().filter(is_new).for_each(announce);
    *daemon.folders.write() = new;
    daemon.drives.reload_profiles();
    daemon.roster.announce_change();

    let rest = |config: &Config| format!("{:?}", Config { folders: Default::default(), ..config.clone() });
    if rest(first) != rest(&config) {
        tracing::warn!("settings other than folders have changed, and take effect only after a restart");
    }
    Ok(())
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
