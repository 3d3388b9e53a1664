//! One read's file, with the version under which its bytes are shared and kept.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use gpuferry_os::{filesystem::Kind, host_time};
use gpuferry_proto::Sharing;
use tokio::{
    sync::OnceCell,
    time::{Instant, sleep_until},
};

use super::{context::Context, lanes::Lane};
use crate::dispatch::file::FileOnDrive;
use crate::policy::{Owner, Version, network_block, pieces::block_range, time_to_write};
use crate::resource::{
    File, OpenFile,
    cache::{BlockName, Key},
};
use crate::transfer::Request;

/// A read waits at most this long for a new file's version to settle, and otherwise reads the file itself.
const MAX_WAIT: Duration = Duration::from_millis(25);

pub struct Source {
    pub context: Arc<Context>,
    pub opened: FileOnDrive,
    pub key: Key,
    pub lane: Arc<Lane>,
    /// The reader.
    pub owner: Owner,
    /// Whether fetches go through the page cache, because the reader wants the bytes there too.
    pub fills_page_cache: bool,
    pub expects_others: bool,
    /// The bytes per I/O of a fetch, or 0 for the drive's default.
    pub block_size: u32,
    /// The version's age, and when it had that.
    age: (Duration, Instant),
    is_current: OnceCell<bool>,
}

pub fn age(version: Version) -> Duration {
    version.age(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

impl Source {
    /// Fails, with the reason, if the read must go to the file itself.
    pub async fn new(
        context: &Arc<Context>,
        request: &Request,
        opened: &FileOnDrive,
    ) -> Result<Arc<Self>, &'static str> {
        const CHANGED: &str = "it has changed since it was opened";
        let (version, is_remote) = (opened.file.version, opened.file.filesystem_kind == Kind::Network);
        let times = [opened.file.version_seen, host_time()];
        let wait = context.sightings.lock().time_to_settle(version, age(version), is_remote, times);
        if wait > MAX_WAIT && !request.warms {
            return Err("it changed too recently for its timestamps to tell one version from the next");
        }
        let (settled, mut opened) = (Instant::now() + wait, opened.clone());
        if opened.file.may_mistake_its_version {
            let reopened = match opened.file.reopened.get() {
                Some(known) => known.clone(),
                None => {
                    opened
                        .drive
                        .opens
                        .run({
                            let opened = opened.clone();
                            move || reopen(&opened)
                        })
                        .await
                }
            };
            opened.file = reopened.ok_or(CHANGED)?;
        }
        if !wait.is_zero() {
            sleep_until(settled).await;
        }
        let (file, owner, expects_others) =
            (&opened.file, request.owner, request.sharing == Sharing::Expected);
        let source = Arc::new(Self {
            context: context.clone(),
            key: key_of(file),
            lane: context.lanes.of(owner, file.state.filesystem),
            owner: Owner { limit: file.limit, ..owner },
            age: (age(version).max(context.sightings.lock().known_for(version, host_time())), Instant::now()),
            fills_page_cache: request.cached && !expects_others && file.in_cache.is_none(),
            expects_others,
            block_size: if is_remote { network_block(request.len()) as u32 } else { 0 },
            // A cached file was examined at its source when it was opened.
            is_current: OnceCell::new_with((file.in_cache.is_some() && !request.on_handle).then_some(true)),
            opened,
        });
        match source.is_cached() && !source.is_current().await {
            true => Err(CHANGED),
            false => Ok(source),
        }
    }

    /// Whether the file has had its version at some time since the read began. Only then may the read use bytes
    /// that it has not fetched itself. That takes a call to the server, which a lone reader is spared.
    pub async fn is_current(&self) -> bool {
        let FileOnDrive { file, drive } = self.opened.clone();
        *self.is_current.get_or_init(|| drive.opens.run(move || file.is_unchanged())).await
    }

    /// How long a write that is still running could take to pass a block, which must not be kept before then.
    pub fn time_until_written(&self, index: u64) -> Duration {
        time_to_write(block_range(index, self.size()).end).saturating_sub(self.age.0 + self.age.1.elapsed())
    }

    pub async fn until_written(&self, index: u64) {
        let wait = self.time_until_written(index);
        if !wait.is_zero() {
            tokio::time::sleep(wait).await;
        }
    }

    /// The bytes a second that the reader's job is limited to. Such a job is charged for what is delivered to it, so
    /// little else is fetched on its behalf.
    pub fn job_limit(&self) -> Option<u64> {
        self.context.router.drives.jobs.limit(self.owner.job_id).map(|(_, rate)| rate)
    }

    pub fn size(&self) -> u64 {
        self.opened.file.version.size
    }

    pub fn is_cached(&self) -> bool {
        self.opened.file.in_cache.is_some()
    }

    pub fn block(&self, index: u64) -> BlockName {
        BlockName { key: self.key, index }
    }
}

fn key_of(file: &OpenFile) -> Key {
    if let Some(in_cache) = &file.in_cache {
        return Key::of(&in_cache.identity);
    }
    // A fetch runs under its folder's rate limit, which must not slow the readers of another folder.
    let (Version { inode, size, modified, changed }, folder) =
        (file.version, file.limit.map_or(0, |it| it.folder));
    Key::of(
        [file.state.filesystem, inode, size, modified, changed, folder].map(u64::to_le_bytes).as_flattened(),
    )
}

/// A descriptor that is certain to read the file's version, or `None` if the file has changed. This blocks.
pub fn reopen(FileOnDrive { file, drive }: &FileOnDrive) -> Option<Arc<File>> {
    let reopen = || Some(FileOnDrive::new(file.reopen_for_sharing()?, drive.clone()).file);
    file.reopened.get_or_init(reopen).clone()
}
