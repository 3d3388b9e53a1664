//! The served folders, each with the drive that it is on.

use std::{collections::BTreeMap, os::fd::AsFd, sync::Arc};

use gpuferry_os::text::printable;
use gpuferry_proto::Error;

use crate::base::{FolderConfig, Result, StartError};
use crate::drive::{Drive, Drives};
use crate::resource::Folder;

#[derive(Clone)]
pub struct FolderOnDrive {
    pub folder: Arc<Folder>,
    pub drive: Arc<Drive>,
}

#[derive(Clone, Default)]
pub struct Folders(BTreeMap<String, FolderOnDrive>);

impl Folders {
    pub fn open(configs: &BTreeMap<String, FolderConfig>, drives: &Drives) -> Result<Self, StartError> {
        configs.iter().try_fold(Self::default(), |folders, (name, config)| folders.with(name, config, drives))
    }

    /// Opens a folder and adds it, in place of any that has its name.
    pub fn with(mut self, name: &str, config: &FolderConfig, drives: &Drives) -> Result<Self, StartError> {
        let find_drive = |mut folder: Folder| {
            let drive = drives.of(folder.description.filesystem, folder.root.as_fd())?;
            folder.description.drive = drive.name.to_string();
            Ok(FolderOnDrive { folder: folder.into(), drive })
        };
        let served = Folder::open(name, config)
            .and_then(find_drive)
            .map_err(|error| StartError::Host(format!("cannot serve folder {name}: {error}")))?;
        self.0.insert(name.into(), served);
        Ok(self)
    }

    pub fn get(&self, name: &str) -> Result<&FolderOnDrive> {
        self.0.get(name).ok_or_else(|| {
            let known = self.0.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
            let known = if known.is_empty() { "none; add one with serve --folder" } else { &known };
            let name = printable(name).to_string();
            Error::new(libc::ENOENT, format!("unknown folder '{name:.64}': the daemon serves {known}"))
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Folder>> {
        self.0.values().map(|served| &served.folder)
    }
}
