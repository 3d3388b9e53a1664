//! An open file together with its drive, and the commands on a handle that block.

use std::sync::Arc;

use gpuferry_proto::{Error, WriteMode};

use crate::{
    base::Result,
    drive::Drive,
    resource::{File, OpenFile},
};

#[derive(Clone)]
pub struct FileOnDrive {
    pub file: Arc<File>,
    pub drive: Arc<Drive>,
}

impl FileOnDrive {
    /// The file will be closed on one of the drive's threads.
    pub fn new(file: OpenFile, drive: Arc<Drive>) -> Self {
        Self { file: Arc::new(drive.opens.defer(file)), drive }
    }

    /// Flushes the file on one of its drive's threads, which then calls `done`.
    pub fn flush(&self, done: impl FnOnce(Result<()>) + Send + 'static) {
        let file = self.file.clone();
        self.drive.syncs.spawn(move || {
            let result = file.flush();
            drop(file);
            done(result);
        });
    }

    /// Discards an atomic write on one of the drive's threads. The handle stays open.
    pub fn discard(&self, why: Error) {
        let file = self.file.clone();
        self.drive.opens.spawn(move || {
            file.discard(why);
            file.drop_here();
        });
    }

    /// Closes the file on one of its drive's threads, which then calls `done`. With `commit`, it first
    /// finishes that write mode, unless a write has `failed`.
    pub fn close(
        self,
        commit: Option<WriteMode>,
        failed: Option<Error>,
        done: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        let Self { file, drive } = self;
        let syncs = commit.is_some_and(|mode| mode != WriteMode::InPlace);
        (if syncs { &drive.syncs } else { &drive.opens }).spawn(move || {
            let result = match commit.and(failed) {
                Some(Error { errno, message, .. }) => Err(Error::new(
                    errno,
                    format!("{} is not committed, since a write failed: {message}", file.label),
                )),
                None if syncs => file.commit(true),
                None if commit.is_some() => file.check_no_sync_failed(),
                None => Ok(()),
            };
            let reopened = file.reopened.get().cloned().flatten();
            [file].into_iter().chain(reopened).for_each(File::drop_here);
            done(result);
        });
    }
}
