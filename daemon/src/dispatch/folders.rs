//! The configured folders, each with the drive that it is on.
//!
//! Opening a folder blocks while its mount is stuck. So each is opened on a thread of its own, and one that
//! takes too long is listed as unavailable until that thread returns.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use gpuferry_os::text::printable;
use gpuferry_proto::{self as proto, Error};

use crate::base::{Awaited, FolderConfig, Result, StartError};
use crate::drive::{Drive, Drives};
use crate::resource::Folder;

/// How long a start or a reload waits for its folders.
const OPEN_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct FolderOnDrive {
    pub folder: Arc<Folder>,
    pub drive: Arc<Drive>,
}

/// A folder, whether or not it is available.
#[derive(Clone)]
pub struct Listed {
    pub description: proto::Folder,
    config: FolderConfig,
    /// The directory, or why it is unavailable.
    pub served: Result<FolderOnDrive>,
    /// The latest attempt to open it, until its result has been taken.
    opening: Option<Awaited<Result<FolderOnDrive>>>,
}

fn cannot_serve(name: &str, error: Error) -> Error {
    // To a client, EAGAIN means that the folder is still being opened.
    let errno = if error.errno == libc::EAGAIN { libc::EIO } else { error.errno };
    Error::new(errno, format!("cannot serve folder {name}: {error}"))
}

impl Listed {
    fn new(name: &str, config: &FolderConfig) -> Result<Self> {
        let description = Folder::describe(name, config).map_err(|error| cannot_serve(name, error))?;
        let message = format!(
            "folder {name} is unavailable until {} answers; check its mount and the server behind it",
            printable(&config.path)
        );
        let served = Err(Error::new(libc::EAGAIN, message));
        let mut listed = Self { description, config: config.clone(), served: served.clone(), opening: None };
        listed.set(served);
        Ok(listed)
    }

    fn set(&mut self, served: Result<FolderOnDrive>) {
        match &served {
            Ok(served) => self.description = served.folder.description.clone(),
            Err(error) => self.description.unavailable = Some(error.clone()),
        }
        self.served = served;
    }

    /// Starts opening the folder, unless `is_needed` turns that down for the directory that is served now.
    fn start_opening(&mut self, drives: &Arc<Drives>, is_needed: impl Fn(&Folder) -> bool + Send + 'static) {
        let (listed, drives, opening) = (self.clone(), drives.clone(), Awaited::new());
        let result = opening.clone();
        let open = move || {
            let mut folder = match listed.served {
                Ok(served) if !is_needed(&served.folder) => return Ok(served),
                _ => Folder::open(listed.description, &listed.config)?,
            };
            let drive = drives.of(folder.description.filesystem, folder.filesystem_kind)?;
            folder.description.drive = drive.name.to_string();
            Ok(FolderOnDrive { folder: folder.into(), drive })
        };
        let thread = std::thread::Builder::new().name("ferry-folder".into());
        if let Err(error) = thread.spawn(move || result.set(open())) {
            opening.set(Err(Error::os("cannot start a thread", error)));
        }
        self.opening = Some(opening);
    }

    /// Takes the result of the attempt to open it, if that comes by the deadline. A failure leaves the directory
    /// in place that is served already.
    fn finish_opening(&mut self, deadline: Instant) -> Option<Result<()>> {
        let result = self.opening.as_ref()?.get(deadline)?;
        let result = result.map_err(|error| cannot_serve(&self.description.name, error));
        self.opening = None;
        if result.is_ok() || self.served.is_err() {
            self.set(result.clone());
        }
        Some(result.map(drop))
    }
}

#[derive(Clone, Default)]
pub struct Folders(BTreeMap<String, Listed>);

impl Folders {
    pub fn open(configs: &BTreeMap<String, FolderConfig>, drives: &Arc<Drives>) -> Result<Self, StartError> {
        Self::default().reopen(configs, drives)
    }

    /// Opens the folders of a new configuration. One that has the same settings as in `self` stays as it is until
    /// it answers.
    pub fn reopen(
        &self,
        configs: &BTreeMap<String, FolderConfig>,
        drives: &Arc<Drives>,
    ) -> Result<Self, StartError> {
        let (mut new, failed) = (Self::default(), |error: Error| StartError::Host(error.message));
        for (name, config) in configs {
            let same = self.0.get(name).filter(|old| old.config == *config && old.served.is_ok()).cloned();
            let mut listed = same.map_or_else(|| Listed::new(name, config), Ok).map_err(failed)?;
            listed.start_opening(drives, |_| true);
            new.0.insert(name.clone(), listed);
        }
        let deadline = Instant::now() + OPEN_TIMEOUT;
        let mut results = new.0.values_mut().filter_map(|listed| listed.finish_opening(deadline));
        results.try_for_each(|result| result.map_err(failed))?;
        for listed in new.iter().filter(|listed| listed.opening.is_some()) {
            tracing::warn!(
                folder = %listed.description.name,
                "{} has not answered for {OPEN_TIMEOUT:?}, so transfers in that folder will wait for it; check its mount and the server behind it",
                printable(&listed.config.path)
            );
        }
        Ok(new)
    }

    /// Starts reopening the folders whose paths lead into new mounts, given by their ids and mount points.
    pub fn follow_mounts(&mut self, mounts: &BTreeMap<u64, impl AsRef<Path>>, drives: &Arc<Drives>) {
        for listed in self.0.values_mut() {
            let path = listed.served.as_ref().map_or(&listed.config.path, |served| &served.folder.path);
            let ids = Vec::from_iter(mounts.iter().filter(|(_, it)| path.starts_with(it)).map(|(&id, _)| id));
            // An attempt that is under way may be for a reload, which must not be called off.
            let is_opening = listed.opening.is_some();
            if !ids.is_empty() {
                listed.start_opening(drives, move |folder| is_opening || folder.is_covered_by(&ids));
            }
        }
    }

    pub fn is_opening(&self) -> bool {
        self.iter().any(|listed| listed.opening.is_some())
    }

    /// Takes the results of the attempts that end by the deadline, and returns their errors.
    pub fn finish_opening(&mut self, deadline: Instant) -> Vec<Error> {
        self.0.values_mut().filter_map(|listed| listed.finish_opening(deadline)?.err()).collect()
    }

    pub fn get(&self, name: &str) -> Result<&FolderOnDrive> {
        let listed = self.0.get(name).ok_or_else(|| {
            let known = self.0.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
            let known = if known.is_empty() { "none; add one with serve --folder" } else { &known };
            let name = printable(name).to_string();
            Error::new(libc::ENOENT, format!("unknown folder '{name:.64}': the daemon serves {known}"))
        })?;
        listed.served.as_ref().map_err(Error::clone)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Listed> {
        self.0.values()
    }
}
