//! The test files of one worker.

use std::{
    collections::HashMap,
    ffi::OsStr,
    fs,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use gpuferry_client::{FileRef, Handle, Open, WriteMode, blocking::Client};
use gpuferry_os::text::printable;

/// A file that a loop uses.
pub enum File {
    /// An atomic write that is never committed, so the daemon removes it even if this process is killed.
    Unpublished(Handle),
    /// A file with a path, for the engines and modes that need one. It may not exist yet.
    Named(FileRef, PathBuf),
    /// Somebody's file, which is only read: by its handle if it has one, and else by its name.
    Existing(Option<Handle>, FileRef, PathBuf),
}

impl File {
    pub fn reference(&self) -> FileRef {
        match self {
            Self::Unpublished(handle) | Self::Existing(Some(handle), ..) => handle.into(),
            Self::Named(file, _) | Self::Existing(None, file, _) => file.clone(),
        }
    }

    /// Opens it in this process.
    pub fn open(&self, direct: bool) -> Result<fs::File> {
        let (Self::Named(_, path) | Self::Existing(.., path)) = self else {
            unreachable!("the baselines use named files")
        };
        let (flags, is_ours) = (if direct { libc::O_DIRECT } else { 0 }, matches!(self, Self::Named(..)));
        let opened =
            fs::File::options().read(true).write(is_ours).create(is_ours).custom_flags(flags).open(path);
        opened.with_context(|| {
            format!("cannot open {}{}", printable(path), if direct { " with O_DIRECT" } else { "" })
        })
    }

    /// Syncs it, and drops it from the page cache.
    pub fn flush(&self, client: &Client) -> Result<()> {
        match self {
            Self::Unpublished(handle) => client.flush(handle)?,
            Self::Named(_, path) if path.exists() => {
                let file = self.open(false)?;
                file.sync_all()?;
                rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?;
            }
            Self::Named(..) => {}
            Self::Existing(..) => {
                rustix::fs::fadvise(self.open(false)?, 0, None, rustix::fs::Advice::DontNeed)?
            }
        }
        Ok(())
    }

    fn remove(self, client: &Client) {
        match self {
            Self::Unpublished(handle) => drop(client.close(handle)),
            Self::Named(_, path) => drop(fs::remove_file(path)),
            Self::Existing(..) => {}
        }
    }
}

/// The files by number, each with whether it holds the buffer's bytes. Dropping this removes them.
pub struct Files {
    client: Client,
    folder: FileRef,
    prefix: String,
    made: HashMap<u32, (File, bool)>,
    /// If set, it stands for every number.
    existing: Option<(File, bool)>,
    pub filesystem: u64,
}

impl Files {
    /// Fails if the folder cannot take a file of this size.
    pub fn new(client: &Client, folder: FileRef, prefix: String, size: u64) -> Result<Self> {
        let probe = client.open(Open::write(folder.join(&prefix)?, WriteMode::Atomic).expected_size(size));
        let probe = probe.context("it cannot hold the test file")?;
        let filesystem = probe.state().filesystem;
        client.close(probe)?;
        Ok(Self { client: client.clone(), folder, prefix, made: HashMap::new(), existing: None, filesystem })
    }

    pub fn existing(client: &Client, folder: FileRef, path: &OsStr, keeps_open: bool) -> Result<Self> {
        let name = folder.join(path)?;
        let (handle, path) = (client.open(Open::read(&name))?, client.as_async().local_path(&name)?);
        let (filesystem, (prefix, made)) = (handle.state().filesystem, Default::default());
        let existing = Some((File::Existing(keeps_open.then_some(handle), name, path), true));
        Ok(Self { client: client.clone(), folder, prefix, made, existing, filesystem })
    }

    /// The file with this number, which is created if necessary with `space` bytes preallocated.
    pub fn get(&mut self, number: u32, named: bool, space: u64) -> Result<&mut (File, bool)> {
        if let Some(existing) = &mut self.existing {
            return Ok(existing);
        }
        if !self.made.contains_key(&number) {
            let name = self.folder.join(format!("{}-{number}", self.prefix))?;
            let file = match named {
                true => File::Named(name.clone(), self.client.as_async().local_path(&name)?),
                false => File::Unpublished(
                    self.client.open(Open::write(name, WriteMode::Atomic).expected_size(space))?,
                ),
            };
            self.made.insert(number, (file, false));
        }
        self.made.get_mut(&number).context("the file was just made")
    }

    pub fn remove(&mut self, number: u32) {
        self.made.remove(&number).into_iter().for_each(|(file, _)| file.remove(&self.client));
    }
}

impl Drop for Files {
    fn drop(&mut self) {
        self.made.drain().for_each(|(_, (file, _))| file.remove(&self.client));
    }
}

pub fn remove_named(folder: &Path, prefix: &str) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()) {
            let _ = fs::remove_file(entry.path());
        }
    }
}
