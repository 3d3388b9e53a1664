//! A served directory.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::PathBuf,
};

use gpuferry_os::{
    disk,
    file::path_of,
    filesystem::Kind,
    mounts::{Location, place_in_filesystem},
    text::printable,
};
use gpuferry_proto::{self as proto, Error};
use rustix::fs::{Mode, OFlags};

use super::filesystems;
use crate::base::{Device, FolderConfig, Result, gpu_error};
use crate::policy::RateLimit;

pub struct Folder {
    pub root: OwnedFd,
    pub path: PathBuf,
    pub description: proto::Folder,
    pub filesystem_kind: Kind,
    pub limit: Option<RateLimit>,
    /// If the folder is cached, a name for its filesystem that survives a remount, as its `st_dev` does not.
    pub cached_as: Option<String>,
}

impl Folder {
    /// Whether the folder's path now leads to a different directory, in one of these mounts. This blocks.
    pub fn is_covered_by(&self, mounts: &[u64]) -> bool {
        let own = (self.description.filesystem, self.description.inode);
        // Before Linux 5.8, a daemon that has acted as another user may not read the mount's id.
        rustix::fs::stat(&self.path).is_ok_and(|now| (now.st_dev, now.st_ino) != own)
            && Location::of(&self.path, true).ok().is_none_or(|now| mounts.contains(&now.mount))
    }

    /// The daemon's path of a file that the process `opener` has opened on this folder's filesystem, if it is
    /// beneath the folder. A container may have mounted the folder, or a part of it, anywhere.
    pub fn path_of(&self, file: BorrowedFd<'_>, opener: u32) -> Option<PathBuf> {
        let through_other_mount = || {
            let own = place_in_filesystem(self.root.as_fd(), std::process::id())?;
            Some(self.path.join(place_in_filesystem(file, opener)?.strip_prefix(own).ok()?))
        };
        path_of(file).ok().filter(|path| path.starts_with(&self.path)).or_else(through_other_mount)
    }

    /// A folder's settings as clients know them. This does not touch its directory.
    pub fn describe(name: &str, config: &FolderConfig) -> Result<proto::Folder> {
        let device = config.device.map(device_name).transpose().map_err(gpu_error)?;
        Ok(proto::Folder {
            name: name.into(),
            path: config.path.as_os_str().as_bytes().into(),
            default_device: device.unwrap_or_default(),
            read_only: config.read_only,
            bytes_per_second: config.bytes_per_second.map_or(0, |size| size.0),
            cache: config.cache,
            ..Default::default()
        })
    }

    /// Opens the directory. The caller fills in `description.drive`. This blocks.
    pub fn open(settings: proto::Folder, config: &FolderConfig) -> Result<Self> {
        let failed = |error: std::io::Error| {
            Error::os(format!("{} must be a directory", printable(&config.path)), error)
        };
        let path = config.path.canonicalize().map_err(failed)?;
        let root = rustix::fs::open(&path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        let root = root.map_err(|error| failed(error.into()))?;
        let stat = rustix::fs::fstat(&root).map_err(|error| failed(error.into()))?;
        let filesystem_type = filesystems::examine(stat.st_dev, root.as_fd()).ok();
        let filesystem_kind = filesystems::kind(filesystem_type);
        let kind = match filesystem_kind {
            Kind::Local => proto::FilesystemKind::Local,
            Kind::Network => proto::FilesystemKind::Network,
            Kind::Other => proto::FilesystemKind::Other,
        };
        let description = proto::Folder {
            filesystem_type: filesystem_type.map(|it| it.to_string()).unwrap_or_default(),
            filesystem_kind: kind.into(),
            path: path.as_os_str().as_bytes().into(),
            filesystem: stat.st_dev,
            inode: stat.st_ino,
            unavailable: None,
            ..settings
        };
        let folder = BuildHasherDefault::<DefaultHasher>::new().hash_one(&description.name);
        let limit = config.bytes_per_second.map(|size| RateLimit { folder, bytes_per_second: size.0 });
        let cached_as = config.cache.then(|| disk::lasting_name(stat.st_dev));
        Ok(Self { root, path, description, filesystem_kind, limit, cached_as })
    }
}

/// A configured device as clients know it.
fn device_name(device: Device) -> gpuferry_gpu::Result<String> {
    Ok(match device {
        Device::Host => proto::HOST.into(),
        Device::Index(index) => gpuferry_gpu::nvml::uuid_by_index(index)?.to_string(),
        Device::Uuid(uuid) => gpuferry_gpu::Gpu::by_uuid(uuid)?.uuid().to_string(),
    })
}
