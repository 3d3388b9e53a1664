//! Making a file's name known to a daemon: as a folder and a path, or by passing descriptors.
//!
//! The `async` functions run on the client's thread, so they leave every lookup that can block to a pool.

mod folders;
mod local;

use std::{
    ffi::{OsStr, OsString},
    fs,
    os::{fd::AsFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

pub(crate) use folders::LastDirectory;
use futures::future::Either;
use gpuferry_os::text::printable;
use rustix::fs::{AtFlags, CWD, StatxFlags};
use tokio::task::spawn_blocking;

use crate::model::{Device, Error, FileKind, FileRef, LocalPath, Name, Purpose, Result, error};
use crate::proto::{self, Conditions, conditional_file::Source as Found, file::Source};
use crate::wire::Connection;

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

/// Whether a name leads into a folder, judged by its text alone. That is all there is to go by until the folder's
/// mount has answered the daemon.
pub(super) fn may_be_in(name: &Name, folder: &proto::Folder) -> bool {
    let is_beneath = |local: &LocalPath| local.absolute.starts_with(OsStr::from_bytes(&folder.path));
    name.folder() == Some(&folder.name)
        || matches!(name, Name::Ambiguous(it) | Name::Local(it) if is_beneath(it))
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
        Name::Local(local) => {
            folders::containing(daemon, &local.absolute, false, false).map(|(folder, _)| folder)
        }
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

/// The absolute path by which this process reaches a file, if it can. This blocks.
fn absolute_path(name: &Name, daemon: &proto::Daemon) -> Option<PathBuf> {
    match disambiguate(name, daemon).ok()? {
        Name::InFolder(folder, path) => {
            Some(folders::visible_path(daemon, &folder, Path::new("")).ok()?.join(path))
        }
        Name::Ambiguous(local) | Name::Local(local) => Some(local.absolute),
        Name::Descriptor(_) => None,
    }
}

/// [`absolute_path`] without links. With `keep_name`, a link in the last component is not followed.
pub(super) fn own_path(name: &Name, daemon: &proto::Daemon, keep_name: bool) -> Option<PathBuf> {
    local::resolve(&absolute_path(name, daemon)?, keep_name).ok()
}

/// The identity of the file that a path names now, if this process sees one. This blocks.
pub(super) fn identity_of(name: &Name, daemon: &proto::Daemon) -> Option<(u64, u64, u64)> {
    let wanted = StatxFlags::INO | StatxFlags::BTIME;
    let stat = rustix::fs::statx(CWD, absolute_path(name, daemon)?, AtFlags::empty(), wanted).ok()?;
    Some(gpuferry_os::file::identity(&stat))
}

/// The `st_dev` of the filesystem that holds a file or would hold it once created, or 0 if that is unknown.
pub(crate) async fn filesystem(file: &FileRef, daemon: &Arc<proto::Daemon>) -> Result<u64> {
    match &file.0 {
        FileKind::Handle(file) => Ok(file.state.filesystem),
        FileKind::Named(name) => filesystem_of(&disambiguate_async(name, daemon).await?, daemon).await,
    }
}

async fn filesystem_of(name: &Name, daemon: &proto::Daemon) -> Result<u64> {
    Ok(match name.clone() {
        Name::InFolder(folder, _) => folders::named(daemon, &folder).map_or(0, |folder| folder.filesystem),
        name => spawn_blocking(move || local::filesystem(&name)).await?,
    })
}

/// A name, and for a local path the daemon's folder that holds it, if that has been looked up.
pub(crate) struct Located {
    pub name: Name,
    pub conditions: Conditions,
    /// For a write in place: the result of [`identity_of`], unless that needs another switch to a pool thread.
    pub identity: Option<Option<(u64, u64, u64)>>,
    /// Valid only for this description, since a reload may give the folder's name to another directory.
    in_folder: Option<(Arc<proto::Daemon>, proto::FolderPath)>,
}

impl From<Name> for Located {
    fn from(name: Name) -> Self {
        Self { name, conditions: Conditions::default(), identity: None, in_folder: None }
    }
}

impl Located {
    /// Locates a file and returns its filesystem too. Switching to a pool thread costs more than the lookups
    /// themselves, so both share one switch, or need none if the kernel has the path cached.
    pub async fn new(
        name: &Name,
        connection: &Connection,
        purpose: Purpose,
        (last_directory, submitted): (&LastDirectory, Instant),
    ) -> Result<(Self, u64)> {
        let daemon = connection.daemon();
        let name = disambiguate_async(name, &daemon).await?;
        let path = match &name {
            Name::Local(local) if !connection.descriptors_only => &local.absolute,
            Name::InFolder(folder, path) if purpose.writes_in_place() => {
                let identity =
                    folders::named(&daemon, folder).and_then(|it| folders::identity_cached(it, path));
                let filesystem = filesystem_of(&name, &daemon).await?;
                return Ok((Self { identity: identity.map(Some), ..name.into() }, filesystem));
            }
            _ => return filesystem_of(&name, &daemon).await.map(|filesystem| (name.into(), filesystem)),
        };
        if purpose.write.is_none()
            && let Some((folder, path)) = last_directory.containing(&daemon, path, submitted)
        {
            let in_folder = Some((daemon.clone(), folder_path(&folder.name, &path)));
            return Ok((Self { in_folder, ..name.into() }, folder.filesystem));
        }
        let path = path.clone();
        let look_up = move || {
            let (found, filesystem) = (
                folders::containing(&daemon, &path, purpose.write.is_some(), purpose.replaces_name),
                local::filesystem(&name),
            );
            let in_folder = found.map(|(folder, path)| (daemon.clone(), folder_path(&folder.name, &path)));
            let identity = purpose.writes_in_place().then(|| identity_of(&name, &daemon));
            (Self { in_folder, identity, ..name.into() }, filesystem)
        };
        Ok(spawn_blocking(look_up).await?)
    }

    fn path_in_folder(&self, daemon: &Arc<proto::Daemon>) -> Option<&proto::FolderPath> {
        self.in_folder.as_ref().filter(|(known, _)| Arc::ptr_eq(known, daemon)).map(|(_, path)| path)
    }

    /// Whether `to_source` is certain to name the file by its folder, and so to pass no descriptors.
    pub fn is_in_folder(&self, daemon: &Arc<proto::Daemon>) -> bool {
        matches!(self.name, Name::InFolder(..)) || self.path_in_folder(daemon).is_some()
    }

    /// The file as a command names it. This may pass descriptors, so the caller must send exactly one command
    /// with the result, before awaiting anything else.
    pub async fn to_source(&self, connection: &Connection, purpose: Purpose) -> Result<Source> {
        let daemon = connection.daemon();
        let conditions = Conditions { replace_name: purpose.replaces_name, ..self.conditions };
        if !daemon.accepts_conditions && conditions != Conditions::default() {
            let (name, daemon) = (self.name.clone(), daemon.clone());
            spawn_blocking(move || check_conditions(&name, &daemon, conditions)).await??;
        }
        let source = self.find(connection, daemon.clone(), purpose).await?;
        Ok(match daemon.accepts_conditions && conditions != Conditions::default() {
            true => Source::Conditional(proto::ConditionalFile {
                source: Some(source),
                conditions: Some(conditions),
            }),
            false => source.into(),
        })
    }

    async fn find(
        &self,
        connection: &Connection,
        daemon: Arc<proto::Daemon>,
        purpose: Purpose,
    ) -> Result<Found> {
        if let Some(path) = self.path_in_folder(&daemon) {
            return Ok(Found::Path(path.clone()));
        }
        let (may_use_folder, may_create) = (!connection.descriptors_only, self.conditions.same_as.is_none());
        let found = match disambiguate_async(&self.name, &daemon).await? {
            Name::InFolder(folder, path) => Either::Left(folder_path(&folder, &path)),
            Name::Descriptor(file) => {
                Either::Right(spawn_blocking(move || local::reopen_both(&file, purpose)).await??)
            }
            Name::Ambiguous(local) | Name::Local(local) => {
                spawn_blocking(move || find_or_open(&local, &daemon, may_use_folder, may_create, purpose))
                    .await??
            }
        };
        let (descriptors, path) = match found {
            Either::Left(path) => return Ok(Found::Path(path)),
            Either::Right(opened) => opened,
        };
        let descriptors = connection.pass(&Vec::from_iter(descriptors.iter().map(AsFd::as_fd))).await?;
        Ok(Found::Passed(proto::PassedFile { descriptors, path: path.as_os_str().as_bytes().into() }))
    }
}

/// Checks, as far as this process sees the file, what an older daemon cannot. This blocks.
fn check_conditions(name: &Name, daemon: &proto::Daemon, conditions: Conditions) -> Result<()> {
    let Some(path) = own_path(name, daemon, true) else { return Ok(()) };
    if conditions.replace_name && path.is_symlink() {
        let remedy = "upgrade the daemon, or remove the link first";
        return Err(error!(ENOSYS, "{name} is a symbolic link, which this daemon cannot replace; {remedy}"));
    }
    if conditions.same_as.is_some_and(|same| Some(same.identity()) != identity_of(name, daemon)) {
        return Err(proto::Error::not_the_same_file(name).into());
    }
    Ok(())
}

/// Finds a local path in one of the daemon's folders, or else opens it here. This blocks.
fn find_or_open(
    local: &LocalPath,
    daemon: &proto::Daemon,
    may_use_folder: bool,
    may_create: bool,
    purpose: Purpose,
) -> Result<Either<proto::FolderPath, local::Opened>> {
    match folders::containing(daemon, &local.absolute, purpose.write.is_some(), purpose.replaces_name)
        .filter(|_| may_use_folder)
    {
        Some((folder, path)) => Ok(Either::Left(folder_path(&folder.name, &path))),
        None if daemon.accepts_descriptors => local::open(local, purpose, may_create).map(Either::Right),
        None => Err(error!(
            EACCES,
            "{} is in none of the daemon's folders, and it serves no other files; `gpuferry status` lists them",
            printable(&local.given)
        )),
    }
}

fn folder_path(folder: &str, path: &Path) -> proto::FolderPath {
    let path = path.as_os_str().as_bytes();
    proto::FolderPath { folder: folder.into(), path: if path.is_empty() { b"." } else { path }.into() }
}
