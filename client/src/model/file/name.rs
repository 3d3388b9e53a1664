//! The ways to name a file that is not open on a daemon yet.

use std::{
    ffi::OsStr,
    fmt,
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use gpuferry_os::text::printable;

use crate::proto;

#[derive(Clone)]
pub(crate) enum Name {
    /// Text that means `Local` or `InFolder`, depending on which folders the daemon serves.
    Ambiguous(LocalPath),
    Local(LocalPath),
    InFolder(String, PathBuf),
    Descriptor(Arc<OwnedFd>),
}

/// A path as it was given, and made absolute against the working directory at that time.
#[derive(Clone)]
pub(crate) struct LocalPath {
    pub given: PathBuf,
    pub absolute: PathBuf,
}

impl LocalPath {
    pub fn new(given: PathBuf) -> Self {
        Self { absolute: std::path::absolute(&given).unwrap_or_else(|_| given.clone()), given }
    }

    /// The two halves of `FOLDER:relative/path`, if the path has that form.
    pub fn split(&self) -> Option<(&str, &Path)> {
        let bytes = self.given.as_os_str().as_bytes();
        let colon = bytes.iter().position(|&byte| byte == b':')?;
        let name = str::from_utf8(&bytes[..colon]).ok().filter(|name| proto::is_folder_name(name))?;
        Some((name, Path::new(OsStr::from_bytes(&bytes[colon + 1..]))))
    }
}

impl Name {
    /// The folder that this names, or would name if the daemon serves one of that name.
    pub fn folder(&self) -> Option<&str> {
        match self {
            Self::InFolder(folder, _) => Some(folder),
            Self::Ambiguous(local) => Some(local.split()?.0),
            Self::Local(_) | Self::Descriptor(_) => None,
        }
    }

    /// Appends a path. A descriptor has no path to append to.
    pub fn join(&self, name: &Path) -> Option<Self> {
        let join = |local: &LocalPath| LocalPath {
            given: local.given.join(name),
            absolute: local.absolute.join(name),
        };
        Some(match self {
            // `FOLDER:` and a name make `FOLDER:./name`, since `FOLDER:/name` would be absolute.
            Self::Ambiguous(local) if local.split().is_some_and(|(_, path)| path.as_os_str().is_empty()) => {
                let mut local = local.clone();
                local.given.as_mut_os_string().push(".");
                Self::Ambiguous(join(&local))
            }
            Self::Ambiguous(local) => Self::Ambiguous(join(local)),
            Self::Local(local) => Self::Local(join(local)),
            Self::InFolder(folder, path) => Self::InFolder(folder.clone(), path.join(name)),
            Self::Descriptor(_) => return None,
        })
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ambiguous(local) | Self::Local(local) => printable(&local.given).fmt(f),
            Self::InFolder(folder, path) => write!(f, "{}:{}", printable(folder), printable(path)),
            Self::Descriptor(_) => f.write_str("a passed descriptor"),
        }
    }
}
