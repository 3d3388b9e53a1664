//! A file whose version has been checked, so that its bytes can be shared and kept.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use gpuferry_os::{filesystem::Kind, host_time};
use gpuferry_proto::Sharing;

use super::{context::Context, lanes::Lane};
use crate::dispatch::file::FileOnDrive;
use crate::policy::{Owner, Version};
use crate::resource::cache::{BlockName, Key};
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
}

pub fn age(version: Version) -> Duration {
    version.age(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

impl Source {
    /// Fails, with the reason, if the read must go to the file itself.
    pub async fn check(
        context: &Arc<Context>,
        request: &Request,
        opened: &FileOnDrive,
    ) -> Result<Arc<Self>, &'static str> {
        let (version, is_remote) = (opened.file.version, opened.file.filesystem_kind == Kind::Network);
        let wait = context.sightings.lock().time_to_settle(version, age(version), is_remote, host_time());
        if wait > MAX_WAIT && !request.warms {
            return Err("it changed too recently for its timestamps to tell one version from the next");
        }
        let settled = tokio::time::Instant::now() + wait;
        // A cached file was examined at its source when it was opened.
        let (is_current, to_check) = (!request.on_handle && opened.file.in_cache.is_some(), opened.clone());
        let checked = opened.drive.opens.run(move || confirm_version(to_check, is_current)).await;
        let opened = checked.ok_or("it has changed since it was opened")?;
        if !wait.is_zero() {
            tokio::time::sleep_until(settled).await;
        }
        let (file, owner) = (&opened.file, request.owner);
        let key = file.in_cache.as_ref().map(|it| Key::of(&it.identity)).unwrap_or_else(|| {
            // A fetch runs under its folder's rate limit, which must not slow the readers of another folder.
            let (Version { inode, size, modified, changed }, folder) =
                (version, file.limit.map_or(0, |it| it.folder));
            let numbers = [file.state.filesystem, inode, size, modified, changed, folder];
            Key::of(numbers.map(u64::to_le_bytes).as_flattened())
        });
        let lane = context.lanes.of(owner, file.state.filesystem);
        let expects_others = request.sharing == Sharing::Expected;
        let fills_page_cache = request.cached && !expects_others && file.in_cache.is_none();
        Ok(Arc::new(Self {
            context: context.clone(),
            opened,
            key,
            lane,
            owner,
            fills_page_cache,
            expects_others,
        }))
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

/// The file to fetch from, if it still has the version with which it was opened. This blocks.
fn confirm_version(opened: FileOnDrive, is_current: bool) -> Option<FileOnDrive> {
    let FileOnDrive { file, drive } = &opened;
    if !file.may_mistake_its_version() {
        return (is_current || file.is_unchanged()).then_some(opened);
    }
    let reopen = || Some(FileOnDrive::new(file.reopen_for_sharing()?, drive.clone()).file);
    let file = file.reopened.get_or_init(reopen).clone().filter(|file| file.is_unchanged())?;
    Some(FileOnDrive { file, drive: drive.clone() })
}
