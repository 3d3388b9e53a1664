//! Opening a file on a daemon, reopening it after a restart or on another daemon, and closing it.

use std::sync::{Arc, atomic::Ordering};

use futures::future::OptionFuture;
use tokio::task::spawn_blocking;

use super::{
    file::{Located, may_be_in},
    leases,
    quota::Quota,
    resume,
};
use crate::daemons::Target;
use crate::model::{Error, Lease, OpenFile, Purpose, Resource, Result, error};
use crate::proto::{self, Direction, WriteMode, command::Kind};
use crate::wire::Connection;

pub(crate) async fn open(
    target: &Target,
    file: &Located,
    purpose: Purpose,
    expected_size: u64,
) -> Result<Arc<OpenFile>> {
    target.connection.wait_for_folder(|folder| may_be_in(&file.name, folder)).await?;
    let attempt = || send_open(&target.connection, file, purpose, expected_size);
    let (lease, state) = leases::wait_for_holder(purpose, attempt).await?;
    Ok(Arc::new(OpenFile {
        name: file.name.clone(),
        purpose,
        state,
        client: target.link.client.id,
        daemon: target.link.index,
        lease: Some(lease).into(),
        on_other_daemons: Default::default(),
        users: Default::default(),
        closing: Default::default(),
        writes: Default::default(),
        rings: Default::default(),
    }))
}

async fn send_open(
    connection: &Connection,
    file: &Located,
    purpose: Purpose,
    expected_size: u64,
) -> Result<(Lease, proto::FileState)> {
    let open = proto::Open {
        file: Some(proto::File { source: Some(file.to_source(connection, purpose).await?) }),
        direction: purpose.write.map_or(Direction::Read, |_| Direction::Write).into(),
        mode: purpose.write.unwrap_or_default().into(),
        expected_size,
        permissions: purpose.masked_permissions(),
    };
    let (lease, reply) = connection.create(Kind::Open(open), Resource::Handle).await?;
    Ok((lease, reply.file.unwrap_or_default()))
}

/// A new file can reuse an inode number. Where files have no creation time to show that, as on NFS, a file that
/// is only read must also be unchanged.
fn is_same_file(file: &OpenFile, now: proto::FileState) -> bool {
    let times = [file.state.modified_unix_ns, now.modified_unix_ns];
    // An older daemon reports no modification time.
    let is_unchanged = times[0] == times[1] || times.contains(&0);
    file.state.identity() == now.identity()
        && (now.birth_unix_ns != 0 || file.purpose.write.is_some() || is_unchanged)
}

/// The same file, opened on another daemon. Writes must stay with the daemon that will commit them.
pub(super) async fn open_on_other_daemon(target: &Target, file: &OpenFile) -> Result<Arc<OpenFile>> {
    let refused = |why| error!(ESTALE, "{} {why}", file.name);
    if file.purpose.write.is_some() {
        return Err(refused("was opened to write without naming this device"));
    }
    let mut others = file.on_other_daemons.lock().await;
    if file.client != target.link.client.id || file.lease.lock().await.is_none() {
        return Err(refused("is not open in this client"));
    }
    if let Some(known) = others.get(&target.link.index) {
        return known.clone();
    }
    let other = match open(target, &file.name.clone().into(), file.purpose, 0).await {
        Err(error) if error.is_daemon_lost => return Err(error),
        Ok(other) if !is_same_file(file, other.state) => Err(refused("is another file by now")),
        other => other,
    };
    others.entry(target.link.index).or_insert(other).clone()
}

/// The handle's id on a connection. After a restart, or after it was closed for being idle, this reopens the
/// file. It never creates one, and fails if the name leads to another.
pub(crate) async fn id(target: &Target, file: &OpenFile, quota: Option<&Quota>) -> Result<u64> {
    if file.client != target.link.client.id {
        return Err(error!(EBADF, "the handle belongs to another client; open the file with this one"));
    }
    let mut current = file.lease.lock().await;
    match &*current {
        Some(lease) if lease.is_on(&target.connection) => Ok(lease.id),
        Some(_) => Ok(current.insert(Box::pin(reopen(target, file, quota)).await?).id),
        None => Err(error!(EBADF, "{} has been closed; open it again", file.name)),
    }
}

async fn reopen(target: &Target, file: &OpenFile, quota: Option<&Quota>) -> Result<Lease> {
    target.connection.wait_for_folder(|folder| may_be_in(&file.name, folder)).await?;
    let _permit = OptionFuture::from(quota.map(|quota| quota.lookups.acquire())).await;
    let mut located = Located::from(file.name.clone());
    located.conditions = resume::conditions(target, file).await?;
    let (lease, state) = send_open(&target.connection, &located, file.purpose, 0).await?;
    if file.purpose.write != Some(WriteMode::Atomic) && !is_same_file(file, state) {
        let why = "the daemon restarted or ran out of descriptors";
        return Err(error!(
            ESTALE,
            "{} was closed when {why}, and has changed or is another file by now; open it again", file.name
        ));
    }
    let is_in_doubt = file.writes.has_unsynced.load(Ordering::Relaxed) || file.writes.error.get().is_some();
    file.writes.spans_restart.fetch_or(is_in_doubt, Ordering::Relaxed);
    Ok(lease)
}

/// Makes a handle's finished writes durable.
pub(crate) async fn flush(target: &Target, file: &OpenFile) -> Result<()> {
    sync(target, file, |handle| Kind::Flush(proto::Flush { handle })).await
}

/// Sends a command that syncs the file. Once one has failed, or its answer is lost, every later one fails.
async fn sync(target: &Target, file: &OpenFile, command: impl FnOnce(u64) -> Kind) -> Result<()> {
    let remember = |error: &Error| drop(file.writes.sync_error.set(error.clone()));
    let _alone = file.writes.syncing.lock().await;
    file.writes.sync_error.get().cloned().map_or(Ok(()), Err)?;
    let handle = id(target, file, None).await?;
    resume::check_earlier_writes(file).await.inspect_err(remember)?;
    // A daemon that has died unnoticed must not count as lost during the sync, so ask it something first.
    // No handle has the id 0.
    match target.connection.request(Kind::Flush(proto::Flush { handle: 0 })).await {
        Err(error) if error.is_daemon_lost => return Err(error),
        _answered => {}
    }
    target.connection.request(command(handle)).await.inspect_err(|error| match error.is_daemon_lost {
        true => resume::note_unanswered_sync(file),
        false => remember(error),
    })
}

/// Closes a file that nothing uses any more. With `commit`, the daemon first carries out the write mode.
pub(crate) async fn close(target: &Target, file: &OpenFile, commit: bool) -> Result<()> {
    // Locked until the end, so that the file cannot be opened on another daemon meanwhile.
    let mut others = file.on_other_daemons.lock().await;
    others.clear();
    let not_committed = |why: &str, error: &Error| {
        Err(Error::new(error.errno(), format!("{} is not committed, since {why}: {error}", file.name)))
    };
    let mut is_open = true;
    let result = match (file.writes.error.get(), file.writes.sync_error.get()) {
        _ if !commit => Ok(()),
        (Some(error), _) => not_committed("a write failed", error),
        (_, Some(error)) if error.errno() == libc::ESTALE => Err(error.clone()),
        (_, Some(error)) => not_committed("a flush failed", error),
        _ if file.purpose.write.is_none_or(|mode| mode == WriteMode::InPlace) => Ok(()),
        _ => {
            let commit = |handle| {
                is_open = false;
                Kind::Close(proto::Close { handle, commit: true })
            };
            match sync(target, file, commit).await {
                Err(error) if error.is_daemon_lost => return Err(error),
                result => result,
            }
        }
    };
    let lease = file.lease.lock().await.take().filter(|lease| lease.is_on(&target.connection));
    if let Some(handle) = lease.map(Lease::into_id).filter(|_| is_open) {
        // This fails only if the daemon is gone, and then the file is closed too.
        let _ = target.connection.request(Kind::Close(proto::Close { handle, commit: false })).await;
    }
    // A discarded file's space must be free when the caller continues.
    let own = file.writes.own.lock().take();
    OptionFuture::from(own.map(|own| spawn_blocking(move || drop(own)))).await;
    result
}
