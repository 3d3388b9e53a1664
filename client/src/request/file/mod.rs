//! Making a file's name known to a daemon: as a folder and a path, or by passing descriptors.
//!
//! The `async` functions run on the client's thread, so they leave every lookup that can block to a pool.

mod folders;
mod local;

use std::{
    ffi::OsString,
    fs,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use futures::future::Either;
use gpuferry_os::text::printable;
use tokio::task::spawn_blocking;

use crate::{
    model::{Device, Error, LocalPath, Name, Purpose, Result},
    proto::{self, file::Source},
    wire::Connection,
};

/// Decides whether ambiguous text names a folder. This blocks if the text before a colon is not a folder's
/// name: unless such a path exists, it is far more likely a typo than a new file, and is refused.
fn disambiguate(name: &Name, daemon: &proto::Daemon) -> Result<Name> {
    let Name::Ambiguous(local) = name else { return Ok(name.clone()) };
    let Some((folder, path)) = local.split() else { return Ok(Name::Local(local.clone())) };
    if folders::named(daemon, folder).is_some() {
        return Ok(Name::InFolder(folder.into(), path.into()));
    }
    let mut with_the_colon = local.absolute.ancestors().take(path.components().count().max(1));
    let exists = with_the_colon.any(|it| fs::symlink_metadata(it).is_ok());
    exists.then(|| Name::Local(local.clone())).ok_or_else(|| folders::unknown(daemon, folder))
}

/// [`disambiguate`], on a pool thread if it would block.
async fn disambiguate_async(name: &Name, daemon: &Arc<proto::Daemon>) -> Result<Name> {
    if name.folder().is_none_or(|folder| folders::named(daemon, folder).is_some()) {
        return disambiguate(name, daemon);
    }
    let (name, daemon) = (name.clone(), daemon.clone());
    spawn_blocking(move || disambiguate(&name, &daemon)).await?
}

/// The last component of a file's path. This can block.
pub(crate) fn file_name(name: &Name, daemon: &proto::Daemon) -> Option<OsString> {
    match disambiguate(name, daemon).ok()? {
        Name::Ambiguous(local) | Name::Local(local) => local.given.file_name().map(Into::into),
        Name::InFolder(_, path) => path.file_name().map(Into::into),
        Name::Descriptor(_) => None,
    }
}

/// The default device of the folder that holds a file. This blocks.
pub(crate) fn default_device(name: &Name, daemon: &proto::Daemon) -> Result<Option<Device>> {
    let folder = match disambiguate(name, daemon)? {
        Name::InFolder(folder, _) => folders::named(daemon, &folder),
        Name::Local(local) => folders::containing(daemon, &local.absolute, false).map(|(folder, _)| folder),
        _ => None,
    };
    Ok(folder.and_then(|folder| folder.default_device.parse().ok()))
}

/// The path at which this process sees a file. This blocks.
pub(crate) fn local_path(name: &Name, daemon: &proto::Daemon) -> Result<PathBuf> {
    match disambiguate(name, daemon)? {
        Name::InFolder(folder, path) => folders::visible_path(daemon, &folder, &path),
        Name::Ambiguous(local) | Name::Local(local) => Ok(local.given),
        Name::Descriptor(_) => Err(Error::no_path()),
    }
}

/// The `st_dev` of the filesystem that holds a file or would hold it once created, or 0 if that is unknown.
pub(crate) async fn filesystem(name: &Name, daemon: &Arc<proto::Daemon>) -> Result<u64> {
    Ok(match disambiguate_async(name, daemon).await? {
        Name::InFolder(folder, _) => folders::named(daemon, &folder).map_or(0, |folder| folder.filesystem),
        Name::Descriptor(file) => {
            spawn_blocking(move || rustix::fs::fstat(&file).map_or(0, |it| it.st_dev)).await?
        }
        Name::Ambiguous(local) | Name::Local(local) => {
            spawn_blocking(move || local::filesystem(&local)).await?
        }
    })
}

/// A name, and for a local path the daemon's folder that holds it, if that has been looked up.
pub(crate) struct Located {
    pub name: Name,
    in_folder: Option<InFolder>,
}

struct InFolder {
    /// The lookup is valid only for this description: a reload may give the folder's name to another directory.
    daemon: Arc<proto::Daemon>,
    path: proto::FolderPath,
}

impl From<Name> for Located {
    fn from(name: Name) -> Self {
        Self { name, in_folder: None }
    }
}

impl Located {
    /// Also returns the filesystem. A switch to a pool thread costs more than the lookups themselves, so both
    /// are done in one switch, or in none if the kernel has the path cached.
    pub async fn new(name: &Name, connection: &Connection, write: bool) -> Result<(Self, u64)> {
        let daemon = connection.daemon();
        let local = match disambiguate_async(name, &daemon).await? {
            Name::Local(local) if !connection.descriptors_only => local,
            name => return filesystem(&name, &daemon).await.map(|filesystem| (name.into(), filesystem)),
        };
        if !write && let Some(found) = folders::containing_cached(&daemon, &local.absolute) {
            let filesystem = found.0.filesystem;
            return Ok((Self::local(local, &daemon, Some(found)), filesystem));
        }
        let look_up = move || {
            let found = folders::containing(&daemon, &local.absolute, write);
            let filesystem = local::filesystem(&local);
            (Self::local(local, &daemon, found), filesystem)
        };
        Ok(spawn_blocking(look_up).await?)
    }

    fn local(
        local: LocalPath,
        daemon: &Arc<proto::Daemon>,
        found: Option<(&proto::Folder, PathBuf)>,
    ) -> Self {
        let in_folder = found.map(|(folder, path)| InFolder {
            daemon: daemon.clone(),
            path: folder_path(&folder.name, &path),
        });
        Self { name: Name::Local(local), in_folder }
    }

    fn path_in_folder(&self, daemon: &Arc<proto::Daemon>) -> Option<&proto::FolderPath> {
        self.in_folder.as_ref().filter(|found| Arc::ptr_eq(&found.daemon, daemon)).map(|found| &found.path)
    }

    /// Whether `send` is certain to name the file by its folder, and so to pass no descriptors.
    pub fn is_in_folder(&self, daemon: &Arc<proto::Daemon>) -> bool {
        matches!(self.name, Name::InFolder(..)) || self.path_in_folder(daemon).is_some()
    }

    /// The file as a command names it. This may pass descriptors, so the caller must send exactly one command
    /// with the result, before awaiting anything else.
    pub async fn send(&self, connection: &Connection, purpose: Purpose) -> Result<Source> {
        let daemon = connection.daemon();
        if let Some(path) = self.path_in_folder(&daemon) {
            return Ok(Source::Path(path.clone()));
        }
        let local = match disambiguate_async(&self.name, &daemon).await? {
            Name::InFolder(folder, path) => return Ok(Source::Path(folder_path(&folder, &path))),
            Name::Descriptor(file) => {
                return pass(connection, spawn_blocking(move || local::reopen_both(&file, purpose)).await??)
                    .await;
            }
            Name::Ambiguous(local) | Name::Local(local) => local,
        };
        let may_use_folder = !connection.descriptors_only;
        let find_or_open = move || match folders::containing(
            &daemon,
            &local.absolute,
            purpose.write.is_some(),
        )
        .filter(|_| may_use_folder)
        {
            Some((folder, path)) => Ok(Either::Left(folder_path(&folder.name, &path))),
            None if daemon.accepts_descriptors => local::open(&local, purpose).map(Either::Right),
            None => Err(Error::new(
                libc::EACCES,
                format!(
                    "{} is in none of the daemon's folders, and it serves no other files; `gpuferry status` lists them",
                    printable(&local.given)
                ),
            )),
        };
        match spawn_blocking(find_or_open).await?? {
            Either::Left(path) => Ok(Source::Path(path)),
            Either::Right(opened) => pass(connection, opened).await,
        }
    }
}

fn folder_path(folder: &str, path: &Path) -> proto::FolderPath {
    let path = path.as_os_str().as_bytes();
    proto::FolderPath { folder: folder.into(), path: if path.is_empty() { b"." } else { path }.into() }
}

async fn pass(connection: &Connection, (descriptors, path): (Vec<OwnedFd>, PathBuf)) -> Result<Source> {
    let descriptors = connection.pass(&Vec::from_iter(descriptors.iter().map(AsFd::as_fd))).await?;
    Ok(Source::Passed(proto::PassedFile { descriptors, path: path.as_os_str().as_bytes().into() }))
}
