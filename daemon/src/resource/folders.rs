//! The served directories.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::PathBuf,
    sync::Arc,
};

use gpuferry_os::text::printable;
use gpuferry_proto::{self as proto, Error};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatxFlags};

use crate::{
    FolderConfig, Result, StartError,
    config::Device,
    drive::{Drive, Drives},
    scheduler::RateLimit,
};

pub struct Folder {
    pub root: OwnedFd,
    pub path: PathBuf,
    pub drive: Arc<Drive>,
    pub description: proto::Folder,
    pub limit: Option<RateLimit>,
}

pub struct Folders(BTreeMap<String, Arc<Folder>>);

impl Folders {
    pub fn open(configs: &BTreeMap<String, FolderConfig>, drives: &Drives) -> Result<Self, StartError> {
        configs
            .iter()
            .try_fold(Self(BTreeMap::new()), |folders, (name, config)| folders.with(name, config, drives))
    }

    /// These folders, and one more that is opened now and replaces any of its name.
    pub fn with(&self, name: &str, config: &FolderConfig, drives: &Drives) -> Result<Self, StartError> {
        let folder = Folder::open(name, config, drives)
            .map_err(|error| StartError::Host(format!("cannot serve folder {name}: {error}")))?;
        Ok(Self(self.0.clone().into_iter().chain([(name.into(), folder.into())]).collect()))
    }

    pub fn get(&self, name: &str) -> Result<&Arc<Folder>> {
        self.0.get(name).ok_or_else(|| {
            let known = self.0.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
            let known = if known.is_empty() { "none; add one with serve --folder" } else { &known };
            Error::new(
                libc::ENOENT,
                format!("unknown folder '{:.64}': the daemon serves {known}", printable(name).to_string()),
            )
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Folder>> {
        self.0.values()
    }
}

impl Folder {
    /// If its path leads to another directory by now, the id of that one's mount. This blocks.
    pub fn mount_in_its_place(&self) -> Option<u64> {
        let now = rustix::fs::statx(CWD, &self.path, AtFlags::empty(), StatxFlags::INO | StatxFlags::MNT_ID)
            .ok()?;
        let identity = (rustix::fs::makedev(now.stx_dev_major, now.stx_dev_minor), now.stx_ino);
        (identity != (self.description.filesystem, self.description.inode)).then_some(now.stx_mnt_id)
    }

    fn open(name: &str, config: &FolderConfig, drives: &Drives) -> Result<Self> {
        let failed = |error: std::io::Error| {
            Error::os(format!("{} must be a directory", printable(&config.path)), error)
        };
        let path = config.path.canonicalize().map_err(failed)?;
        let root = rustix::fs::open(&path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        let root = root.map_err(|error| failed(error.into()))?;
        let stat = rustix::fs::fstat(&root).map_err(|error| failed(error.into()))?;
        let drive = drives.of(stat.st_dev, root.as_fd())?;
        let description = proto::Folder {
            name: name.into(),
            path: path.as_os_str().as_bytes().into(),
            filesystem: stat.st_dev,
            inode: stat.st_ino,
            default_device: config
                .device
                .map(device_name)
                .transpose()
                .map_err(crate::gpu_error)?
                .unwrap_or_default(),
            drive: drive.name.to_string(),
            read_only: config.read_only,
            bytes_per_second: config.bytes_per_second.map_or(0, |size| size.0),
        };
        let folder = BuildHasherDefault::<DefaultHasher>::new().hash_one(name);
        let limit = config.bytes_per_second.map(|size| RateLimit { folder, bytes_per_second: size.0 });
        Ok(Self { root, path, drive, description, limit })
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
