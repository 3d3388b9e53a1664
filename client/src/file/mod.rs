//! Naming a file to the daemon: by folder and path, or by passing descriptors.

mod folders;
mod local;

use std::{
    ffi::{OsStr, OsString},
    fmt, fs,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use gpuferry_os::text::printable;

use crate::{
    Device, Error, Handle, Result, WriteMode,
    connection::Connection,
    handle::OpenHandle,
    proto::{self, file::Source},
};

/// A file. Text or a path converts to it: `FOLDER:relative/path`, or any path that this process can open.
#[derive(Clone)]
pub struct FileRef(pub(crate) Name);

#[derive(Clone)]
pub(crate) enum Name {
    /// Either of the next two, depending on the daemon's folders.
    Typed(Local),
    Local(Local),
    InFolder(String, PathBuf),
    Descriptor(Arc<OwnedFd>),
    Handle(Arc<OpenHandle>),
}

/// A path as it was given, and what it meant in the working directory of that moment.
#[derive(Clone)]
pub(crate) struct Local {
    given: PathBuf,
    absolute: PathBuf,
    /// What `locate` found, for one transfer.
    found: Option<Arc<Found>>,
}

/// A path's place in a folder. It holds only until the daemon describes itself anew: a reload may give
/// the folder's name to another directory.
struct Found {
    daemon: Arc<proto::Daemon>,
    folder: String,
    path: PathBuf,
}

impl Found {
    fn new(daemon: &Arc<proto::Daemon>, (folder, path): (&proto::Folder, PathBuf)) -> Arc<Self> {
        Arc::new(Self { daemon: daemon.clone(), folder: folder.name.clone(), path })
    }
}

impl Local {
    fn new(given: PathBuf) -> Self {
        Self { absolute: std::path::absolute(&given).unwrap_or_else(|_| given.clone()), given, found: None }
    }

    /// This blocks.
    fn filesystem(&self) -> Option<u64> {
        self.absolute.ancestors().find_map(|path| Some(rustix::fs::stat(path).ok()?.st_dev))
    }

    /// The path as `FOLDER:relative/path`, if it has that form.
    fn split(&self) -> Option<(&str, &Path)> {
        let bytes = self.given.as_os_str().as_bytes();
        let colon = bytes.iter().position(|&byte| byte == b':')?;
        let name = str::from_utf8(&bytes[..colon]).ok().filter(|name| proto::is_folder_name(name))?;
        Some((name, Path::new(OsStr::from_bytes(&bytes[colon + 1..]))))
    }
}

/// What a file is wanted for.
#[derive(Clone, Copy)]
pub(crate) struct Purpose {
    /// `None` to read.
    pub write: Option<WriteMode>,
    pub as_handle: bool,
    /// For a new file, before the umask.
    pub permissions: u32,
    /// Whether reads may go through the page cache.
    pub cached: bool,
}

impl Purpose {
    /// Whether the daemon needs a descriptor without `O_DIRECT`, beside one with it.
    pub fn needs_buffered(&self) -> bool {
        self.write.is_some() || self.cached
    }

    /// The permissions for the daemon to give a new file.
    pub fn masked_permissions(&self) -> Option<u32> {
        self.write.map(|_| self.permissions & !gpuferry_os::file::umask())
    }
}

impl FileRef {
    /// A path of this process, even if it looks like `FOLDER:path`.
    pub fn local(path: impl Into<PathBuf>) -> Self {
        Self(Name::Local(Local::new(path.into())))
    }

    /// A path beneath one of the daemon's folders.
    pub fn in_folder(folder: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        Self(Name::InFolder(folder.into(), path.into()))
    }

    /// A file that is already open, used with the access that it has. It cannot be replaced atomically.
    pub fn descriptor(file: impl AsFd) -> Result<Self> {
        let own = file
            .as_fd()
            .try_clone_to_owned()
            .map_err(|error| Error::os("cannot duplicate a descriptor", error))?;
        Ok(Self(Name::Descriptor(Arc::new(own))))
    }

    /// The file with this name in the directory that `self` names.
    pub fn join(&self, name: impl AsRef<Path>) -> Result<Self> {
        let join = |local: &Local| Local {
            given: local.given.join(&name),
            absolute: local.absolute.join(&name),
            found: None,
        };
        Ok(Self(match &self.0 {
            // `FOLDER:` and a name make `FOLDER:./name`, since `FOLDER:/name` would be absolute.
            Name::Typed(local) if local.split().is_some_and(|(_, path)| path.as_os_str().is_empty()) => {
                let mut given = local.given.clone().into_os_string();
                given.push(".");
                Name::Typed(join(&Local { given: given.into(), ..local.clone() }))
            }
            Name::Typed(local) => Name::Typed(join(local)),
            Name::Local(local) => Name::Local(join(local)),
            Name::InFolder(folder, path) => Name::InFolder(folder.clone(), path.join(name)),
            Name::Descriptor(_) | Name::Handle(_) => return Err(Error::invalid("an open file has no path")),
        }))
    }

    pub(crate) fn file_name(&self, daemon: &proto::Daemon) -> Option<OsString> {
        match self.settled(daemon).ok()? {
            Name::Typed(Local { given: path, .. })
            | Name::Local(Local { given: path, .. })
            | Name::InFolder(_, path) => path.file_name().map(Into::into),
            Name::Descriptor(_) | Name::Handle(_) => None,
        }
    }

    /// The folder that it names, or may name.
    pub(crate) fn folder_name(&self) -> Option<&str> {
        match &self.0 {
            Name::InFolder(name, _) => Some(name),
            Name::Typed(local) => Some(local.split()?.0),
            _ => None,
        }
    }

    /// Settles whether typed text names a folder. Before a colon, a name that is neither a folder nor
    /// the start of an existing path is far more likely a mistake than a new file.
    fn settled(&self, daemon: &proto::Daemon) -> Result<Name> {
        let Name::Typed(local) = &self.0 else { return Ok(self.0.clone()) };
        match local.split() {
            Some((name, path)) if daemon.folders.iter().any(|folder| folder.name == name) => {
                Ok(Name::InFolder(name.into(), path.into()))
            }
            Some((name, path))
                if !local
                    .absolute
                    .ancestors()
                    .take(path.components().count().max(1))
                    .any(|it| fs::symlink_metadata(it).is_ok()) =>
            {
                Err(folders::unknown(daemon, name))
            }
            _ => Ok(Name::Local(local.clone())),
        }
    }

    /// The default device of the folder that holds this file.
    pub(crate) fn default_device(&self, daemon: &proto::Daemon) -> Result<Option<Device>> {
        let folder = match self.settled(daemon)? {
            Name::InFolder(name, _) => daemon.folders.iter().find(|folder| folder.name == name),
            Name::Local(local) => folders::holding(daemon, &local.absolute, false).map(|(folder, _)| folder),
            _ => None,
        };
        Ok(folder.and_then(|folder| folder.default_device.parse().ok()))
    }

    pub(crate) fn local_path(&self, daemon: &proto::Daemon) -> Result<PathBuf> {
        match self.settled(daemon)? {
            Name::InFolder(name, path) => folders::visible_path(daemon, &name, &path),
            Name::Typed(local) | Name::Local(local) => Ok(local.given),
            Name::Descriptor(_) | Name::Handle(_) => Err(Error::invalid("an open file has no path")),
        }
    }

    /// The `st_dev` that the file is, or would be made, on; 0 if there is no telling.
    pub(crate) async fn filesystem(&self, daemon: &proto::Daemon) -> Result<u64> {
        let look: Box<dyn FnOnce() -> Option<u64> + Send> = match self.settled(daemon)? {
            Name::Handle(handle) => return Ok(handle.state.filesystem),
            Name::InFolder(name, _) => {
                return Ok(daemon
                    .folders
                    .iter()
                    .find(|folder| folder.name == name)
                    .map_or(0, |folder| folder.filesystem));
            }
            Name::Descriptor(file) => Box::new(move || Some(rustix::fs::fstat(&file).ok()?.st_dev)),
            Name::Typed(local) | Name::Local(local) => Box::new(move || local.filesystem()),
        };
        Ok(tokio::task::spawn_blocking(look).await?.unwrap_or(0))
    }

    /// The filesystem, and the same file with its place in a folder noted. Each trip to another thread
    /// costs more than the calls made there, so both are found in one, or in none for a cached path.
    pub(crate) async fn locate(&self, connection: &Connection, write: bool) -> Result<(u64, Self)> {
        let daemon = connection.daemon();
        match self.settled(&daemon)? {
            Name::Local(mut local) if !connection.descriptors_only => {
                if !write && let Some(held) = folders::holding_at_once(&daemon, &local.absolute) {
                    let filesystem = held.0.filesystem;
                    local.found = Some(Found::new(&daemon, held));
                    return Ok((filesystem, Self(Name::Local(local))));
                }
                let look = move || {
                    let held = folders::holding(&daemon, &local.absolute, write);
                    local.found = held.map(|held| Found::new(&daemon, held));
                    (local.filesystem().unwrap_or(0), Self(Name::Local(local)))
                };
                Ok(tokio::task::spawn_blocking(look).await?)
            }
            name => Ok((self.filesystem(&daemon).await?, Self(name))),
        }
    }

    /// Whether `send` is sure to name it by a folder.
    pub(crate) fn is_in_folder(&self, daemon: &Arc<proto::Daemon>) -> bool {
        match &self.0 {
            Name::Local(Local { found: Some(found), .. }) => Arc::ptr_eq(&found.daemon, daemon),
            name => matches!(name, Name::InFolder(..)),
        }
    }

    /// Makes the file known to the daemon. One command must use the result.
    pub(crate) async fn send(&self, connection: &Arc<Connection>, purpose: Purpose) -> Result<proto::File> {
        let in_folder = |folder: &str, path: &Path| {
            Source::Path(proto::FolderPath {
                folder: folder.into(),
                path: path.as_os_str().as_bytes().into(),
            })
        };
        let pass = async |(descriptors, path): (Vec<OwnedFd>, PathBuf)| {
            let descriptors =
                connection.pass(&descriptors.iter().map(AsFd::as_fd).collect::<Vec<_>>()).await?;
            Result::<_>::Ok(Source::Passed(proto::PassedFile {
                descriptors,
                path: path.as_os_str().as_bytes().into(),
            }))
        };
        let daemon = connection.daemon();
        let source = match self.settled(&daemon)? {
            Name::Handle(_) => return Err(Error::invalid("a handle is open already; use it as it is")),
            Name::InFolder(folder, path) if path.as_os_str().is_empty() => in_folder(&folder, Path::new(".")),
            Name::InFolder(folder, path) => in_folder(&folder, &path),
            Name::Descriptor(file) => {
                pass(tokio::task::spawn_blocking(move || local::reopen_both(&file, purpose)).await??).await?
            }
            Name::Local(Local { found: Some(found), .. }) if Arc::ptr_eq(&found.daemon, &daemon) => {
                in_folder(&found.folder, &found.path)
            }
            Name::Typed(local) | Name::Local(local) => {
                let connection = connection.clone();
                let resolve = move || match folders::holding(
                    &daemon,
                    &local.absolute,
                    purpose.write.is_some(),
                )
                .filter(|_| !connection.descriptors_only)
                {
                    Some((folder, path)) => Ok(Ok(in_folder(&folder.name, &path))),
                    None if daemon.accepts_descriptors => local::open(&local, purpose).map(Err),
                    None => Err(Error::new(
                        libc::EACCES,
                        format!(
                            "{} is in none of the daemon's folders, and it serves no other files; `gpuferry status` lists them",
                            printable(&local.given)
                        ),
                    )),
                };
                match tokio::task::spawn_blocking(resolve).await?? {
                    Ok(source) => source,
                    Err(opened) => pass(opened).await?,
                }
            }
        };
        Ok(proto::File { source: Some(source) })
    }
}

impl fmt::Display for FileRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Name::Typed(local) | Name::Local(local) => printable(&local.given).fmt(f),
            Name::InFolder(folder, path) => write!(f, "{}:{}", printable(folder), printable(path)),
            Name::Descriptor(_) => f.write_str("a passed descriptor"),
            Name::Handle(handle) => f.write_str(&handle.name),
        }
    }
}

impl fmt::Debug for FileRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "FileRef({self})")
    }
}

macro_rules! typed_from {
    ($($type:ty),*) => {$(
        impl From<$type> for FileRef {
            fn from(text: $type) -> Self {
                Self(Name::Typed(Local::new(text.into())))
            }
        }
    )*};
}
typed_from!(&str, String, &String, &Path, PathBuf, &PathBuf, &OsStr, OsString);

impl From<&Handle> for FileRef {
    fn from(handle: &Handle) -> Self {
        Self(Name::Handle(handle.open.clone()))
    }
}

impl From<&Self> for FileRef {
    fn from(file: &Self) -> Self {
        file.clone()
    }
}
