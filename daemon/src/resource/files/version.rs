//! Which version of a file is open, and whether the file is still at that version. All of this blocks.

use std::os::{fd::AsFd, unix::ffi::OsStrExt};

use gpuferry_os::file::reopen;
use rustix::fs::{AtFlags, Statx, Timespec, Timestamps, UTIME_NOW};

use super::{InCache, OpenFile, examine, version_of};
use crate::base::Result;
use crate::policy::Version;
use crate::resource::folders::Folder;

impl OpenFile {
    /// Asks the filesystem's server, since this host may remember attributes for a minute.
    fn examine_at_source(&self) -> Result<Statx> {
        let _as_caller = self.caller.assume()?;
        examine(&self.main, AtFlags::STATX_FORCE_SYNC).map_err(|error| self.error("examine", error))
    }

    /// Sets `in_cache` if the file is in this folder and that is cached. A mount beneath the folder is left out,
    /// since a user may have made it, and it could then imitate any file.
    pub fn look_up_in(&mut self, folder: &Folder) {
        let is_on_it = self.state.filesystem == folder.description.filesystem
            && !self.unpublished
            && self.in_cache.is_none();
        let Some(filesystem) = folder.cached_as.as_ref().filter(|_| is_on_it) else { return };
        let Some(path) = folder.path_of(self.main.as_fd(), self.caller.peer.pid) else { return };
        let Ok(stat) = self.examine_at_source() else { return };
        (self.version, self.version_seen) = (version_of(&stat), gpuferry_os::host_time());
        let Version { inode, size, modified, changed } = self.version;
        let numbers = [inode, size, modified, changed].map(u64::to_le_bytes);
        let identity =
            [numbers.as_flattened(), filesystem.as_bytes(), b"\0", path.as_os_str().as_bytes()].concat();
        (self.state.size, self.state.modified_unix_ns, self.state.cache) = (size, modified, true);
        self.in_cache = Some(InCache { path, identity });
    }

    pub fn is_unchanged(&self) -> bool {
        self.examine_at_source().is_ok_and(|stat| version_of(&stat) == self.version)
    }

    /// Opens the file again. Since it is unchanged afterwards, the new descriptor is certain to read `version`.
    pub fn reopen_for_sharing(&self) -> Option<Self> {
        let _as_caller = self.caller.assume().ok()?;
        let main = reopen(&self.main, self.alignment.is_some()).ok()?;
        let stat =
            examine(&main, AtFlags::STATX_FORCE_SYNC).ok().filter(|it| version_of(it) == self.version)?;
        let mut file = Self::new(main, &stat, self.label.clone(), self.caller.clone());
        (file.version_seen, file.in_cache) = (self.version_seen, self.in_cache.clone());
        (file.limit, file.alignment) = (self.limit, self.alignment);
        Some(file)
    }

    /// Gives the file a new version after a write. The kernel sets the times when a write begins, so a block that
    /// was read while the write waited for the drive would otherwise stay in the cache with the old bytes.
    pub fn touch(&self) {
        let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        if let Ok(_as_caller) = self.caller.assume() {
            // The write itself has been done, and a filesystem may forbid this.
            let _ =
                rustix::fs::futimens(&self.main, &Timestamps { last_access: now, last_modification: now });
        }
    }
}
