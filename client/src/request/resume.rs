//! What lets a handle's writes continue after a restart, and proves that the dead daemon lost none of them.

use std::{
    os::fd::AsFd,
    path::PathBuf,
    sync::{Arc, atomic::Ordering},
};

use gpuferry_os::{
    claim,
    file::{CAUTIOUS, identity, open_directory, temporary_name},
    fork::Generation,
};
use rustix::fs::{self, AtFlags, CWD, Mode, OFlags, StatxFlags};
use tokio::task::spawn_blocking;

use super::file::own_path;
use crate::daemons::Target;
use crate::model::{ClaimedTemporary, Counted, Error, Name, OpenFile, OwnDescriptors, Result, error};
use crate::proto::{self, Conditions, WriteMode};

/// Opens this process's own descriptors of a handle that has not been written to yet. That is impossible if
/// this process cannot reach the file or has too many, and the handle then works until a restart.
pub(crate) async fn prepare(target: &Target, file: &Arc<OpenFile>) -> Result<()> {
    if file.purpose.write.is_some() && !target.options().reconnect.is_zero() {
        let (file, daemon) = (file.clone(), target.connection.daemon());
        spawn_blocking(move || *file.writes.own.lock() = open_own(&file, &daemon).map(Arc::new)).await?;
    }
    Ok(())
}

fn open_own(file: &OpenFile, daemon: &proto::Daemon) -> Option<OwnDescriptors> {
    let counted = Counted::new()?;
    let path = match &file.name {
        Name::Descriptor(passed) => {
            let own = gpuferry_os::file::reopen(passed, false).ok()?;
            return Some(OwnDescriptors::new(own, None, counted));
        }
        name => own_path(name, daemon, file.purpose.replaces_name)?,
    };
    if file.purpose.write != Some(WriteMode::Atomic) {
        let open = |access| fs::open(&path, access | CAUTIOUS, Mode::empty());
        let own = open(OFlags::RDONLY).or_else(|_| open(OFlags::WRONLY)).ok()?;
        let stat = fs::statx(&own, "", AtFlags::EMPTY_PATH, StatxFlags::INO | StatxFlags::BTIME).ok()?;
        let is_same = identity(&stat) == file.state.identity();
        return is_same.then_some(OwnDescriptors::new(own, None, counted));
    }
    let proto::Temporary { origin, unique } = file.state.temporary?;
    let (directory, name) = (open_directory(CWD, path.parent()?).ok()?, temporary_name(origin, unique));
    // Without the claim, the write can still be resumed unless a sweep comes first.
    let _ = claim::take(directory.as_fd(), unique);
    let own =
        fs::openat(&directory, &name, OFlags::RDONLY | OFlags::NOFOLLOW | CAUTIOUS, Mode::empty()).ok()?;
    file.writes.destination.get_or_init(|| path);
    let temporary = Some(ClaimedTemporary { directory, name, generation: Generation::current() });
    Some(OwnDescriptors::new(own, temporary, counted))
}

/// The conditions under which a new daemon opens the same file, and no other.
pub(super) async fn conditions(target: &Target, file: &OpenFile) -> Result<Conditions> {
    if file.purpose.write != Some(WriteMode::Atomic) {
        return Ok(Conditions { same_as: file.purpose.write.map(|_| file.state), ..Conditions::default() });
    }
    let (name, daemon, replaces_name) =
        (file.name.clone(), target.connection.daemon(), file.purpose.replaces_name);
    let can_resume = daemon.accepts_conditions && file.writes.own.lock().is_some();
    // A link may lead elsewhere by now. The daemon checks only that the directory is the same.
    let destination: Option<PathBuf> =
        spawn_blocking(move || own_path(&name, &daemon, replaces_name)).await?;
    if !can_resume || destination.as_ref() != file.writes.destination.get() {
        return Err(proto::Error::atomic_write_lost(&file.name).into());
    }
    let resumed_length = file.writes.end.load(Ordering::Relaxed);
    Ok(Conditions { resume: file.state.temporary, resumed_length, ..Conditions::default() })
}

/// Fails unless the writes that went to an earlier daemon are durable. The new daemon's own fsync cannot show
/// that, since it misses a failure that the kernel has reported or forgotten before it opened the file.
pub(super) async fn check_earlier_writes(file: &OpenFile) -> Result<()> {
    let (writes, name) = (&file.writes, &file.name);
    if !writes.spans_restart.load(Ordering::Relaxed) {
        return Ok(());
    }
    if let Some(error) = writes.error.get() {
        return Err(Error::new(
            error.errno(),
            format!("{name} is not durable, since a write failed: {error}"),
        ));
    }
    let Some(own) = writes.own.lock().clone() else {
        return Err(error!(
            ESTALE,
            "the daemon restarted, and this process cannot check that its earlier writes to {name} reached the drive; write it again"
        ));
    };
    let failed = |error| {
        Error::os(format!("cannot make {name} durable, so its data may be lost; write it again"), error)
    };
    spawn_blocking(move || own.sync()).await?.map_err(failed)
}

/// Records that a daemon was lost while it may have been syncing the file. If that fsync failed, no later one
/// would say so.
pub(crate) fn note_unanswered_sync(file: &OpenFile) {
    if file.writes.has_unsynced.load(Ordering::Relaxed) {
        let _ = file.writes.sync_error.set(error!(
            ESTALE,
            "the daemon was lost while it made {} durable, so whether that succeeded is not known; write it again",
            file.name
        ));
    }
}
