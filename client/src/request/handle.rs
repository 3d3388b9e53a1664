//! Opening a file on a daemon, reopening it after a restart or on another daemon, and closing it.

use std::sync::Arc;

use super::file::Located;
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
    let (lease, state) = send_open(&target.connection, file, purpose, expected_size).await?;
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
        write_error: Default::default(),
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

fn identity(state: proto::FileState) -> impl PartialEq {
    (state.filesystem, state.inode, state.birth_unix_ns)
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
        Ok(other) if identity(other.state) != identity(file.state) => Err(refused("is another file by now")),
        other => other,
    };
    others.entry(target.link.index).or_insert(other).clone()
}

/// The handle's id on a connection. After a restart this reopens the file, and checks that it is the same.
pub(crate) async fn id(target: &Target, file: &OpenFile) -> Result<u64> {
    if file.client != target.link.client.id {
        return Err(error!(EBADF, "the handle belongs to another client; open the file with this one"));
    }
    let stale = |why| error!(ESTALE, "the daemon restarted, and {} {why}", file.name);
    let mut current = file.lease.lock().await;
    match &*current {
        Some(lease) if lease.is_on(&target.connection) => return Ok(lease.id),
        None => return Err(error!(EBADF, "{} has been closed; open it again", file.name)),
        Some(_) if file.purpose.write == Some(WriteMode::Atomic) => {
            return Err(stale("lost its unfinished atomic write; write it again"));
        }
        Some(_) => {}
    }
    let reopen = async { send_open(&target.connection, &file.name.clone().into(), file.purpose, 0).await };
    let (lease, state) = Box::pin(reopen).await?;
    if identity(state) != identity(file.state) {
        return Err(stale("is another file by now; open it again"));
    }
    Ok(current.insert(lease).id)
}

/// Closes a file that nothing uses any more. With `commit`, the daemon first carries out the write mode.
pub(crate) async fn close(target: &Target, file: &OpenFile, commit: bool) -> Result<()> {
    // Locked until the end, so that the file cannot be opened on another daemon meanwhile.
    let mut others = file.on_other_daemons.lock().await;
    others.clear();
    let close = |handle, commit| target.connection.request(Kind::Close(proto::Close { handle, commit }));
    let write_error = file.write_error.get().filter(|_| commit);
    if commit && write_error.is_none() && file.purpose.write.is_some_and(|mode| mode != WriteMode::InPlace) {
        let result = close(id(target, file).await?, true).await;
        if !result.as_ref().is_err_and(|error| error.is_daemon_lost) {
            file.lease.lock().await.take().map(Lease::into_id);
        }
        return result;
    }
    if let Some(lease) = file.lease.lock().await.take().filter(|lease| lease.is_on(&target.connection)) {
        // This fails only if the daemon is gone, and then the file is closed too.
        let _ = close(lease.into_id(), false).await;
    }
    let Some(error) = write_error else { return Ok(()) };
    Err(Error::new(error.errno(), format!("{} is not committed, since a write failed: {error}", file.name)))
}
