//! References to files. The `request` layer resolves them against a daemon.

mod descriptors;
mod name;
mod open;

use std::{
    ffi::{OsStr, OsString},
    fmt,
    os::fd::AsFd,
    path::{Path, PathBuf},
    sync::Arc,
};

pub(crate) use descriptors::{ClaimedTemporary, Counted, OwnDescriptors};
pub(crate) use name::{LocalPath, Name};
pub(crate) use open::{OpenFile, Purpose};

use super::{Error, Result};

/// A file. Text or a path converts to it: `FOLDER:relative/path`, or any path that this process can open.
#[derive(Clone)]
pub struct FileRef(pub(crate) FileKind);

#[derive(Clone)]
pub(crate) enum FileKind {
    Named(Name),
    Handle(Arc<OpenFile>),
}

impl FileRef {
    /// A path of this process, even if it looks like `FOLDER:path`.
    pub fn local(path: impl Into<PathBuf>) -> Self {
        Self(FileKind::Named(Name::Local(LocalPath::new(path.into()))))
    }

    /// A path beneath one of the daemon's folders.
    pub fn in_folder(folder: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        Self(FileKind::Named(Name::InFolder(folder.into(), path.into())))
    }

    /// A file that is already open, used with the access that it has. It cannot be replaced atomically.
    pub fn descriptor(file: impl AsFd) -> Result<Self> {
        let own = file
            .as_fd()
            .try_clone_to_owned()
            .map_err(|error| Error::os("cannot duplicate a descriptor", error))?;
        Ok(Self(FileKind::Named(Name::Descriptor(Arc::new(own)))))
    }

    /// The file with this name in the directory that `self` names.
    pub fn join(&self, name: impl AsRef<Path>) -> Result<Self> {
        let joined = self.name().and_then(|own| own.join(name.as_ref()));
        Ok(Self(FileKind::Named(joined.ok_or_else(Error::no_path)?)))
    }

    pub(crate) fn name(&self) -> Option<&Name> {
        if let FileKind::Named(name) = &self.0 { Some(name) } else { None }
    }

    /// The folder that it names, or would name if the daemon serves one of that name.
    pub(crate) fn folder(&self) -> Option<&str> {
        self.name()?.folder()
    }

    pub(crate) fn handle(&self) -> Option<&Arc<OpenFile>> {
        if let FileKind::Handle(handle) = &self.0 { Some(handle) } else { None }
    }
}

impl fmt::Display for FileRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            FileKind::Named(name) => name.fmt(f),
            FileKind::Handle(handle) => write!(f, "{}", handle.name),
        }
    }
}

impl fmt::Debug for FileRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "FileRef({self})")
    }
}

macro_rules! from_text {
    ($($type:ty),*) => {$(
        impl From<$type> for FileRef {
            fn from(text: $type) -> Self {
                Self(FileKind::Named(Name::Ambiguous(LocalPath::new(text.into()))))
            }
        }
    )*};
}
from_text!(&str, String, &String, &Path, PathBuf, &PathBuf, &OsStr, OsString);

impl From<&Self> for FileRef {
    fn from(file: &Self) -> Self {
        file.clone()
    }
}
