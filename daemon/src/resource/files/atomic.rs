//! Replacing a file atomically: write a temporary beside it, sync it, rename it, sync the directory.
//!
//! The temporary has a name from the start, since cuFile and many network filesystems refuse
//! `O_TMPFILE`. Its writer holds a lock on it, which is how a sweep tells it from an abandoned one. A client's
//! [`claim`] keeps it through a restart, after which the next daemon resumes the write.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
};

use gpuferry_os::{
    claim,
    file::{CAUTIOUS, open_directory, require_regular, settle, temporary_name},
};
use gpuferry_proto::{Conditions, Temporary};
use rustix::{
    fs::{self, AtFlags, FallocateFlags, FileType, FlockOperation, Gid, Mode, OFlags, Stat, Uid, XattrFlags},
    io::Errno,
};

use super::{origin::Mount, sweep};
use crate::resource::identity::Caller;

const ACL: &str = "system.posix_acl_access";

/// A temporary that is removed on drop unless it was published.
pub struct Replacement {
    caller: Arc<Caller>,
    directory: OwnedFd,
    name: Vec<u8>,
    /// `None` once the temporary is no longer this value's to remove.
    pub temporary: Option<Temporary>,
    pub file: OwnedFd,
    /// The file being replaced.
    pub old: Option<Stat>,
    old_acl: Option<Vec<u8>>,
    new_mode: Mode,
}

impl Replacement {
    /// The thread must be acting as the caller, here and in the other methods.
    pub fn begin(
        caller: Arc<Caller>,
        directory: OwnedFd,
        name: Vec<u8>,
        new_mode: Mode,
        expected_size: u64,
        conditions: Conditions,
    ) -> io::Result<Self> {
        let (old, old_acl) = examine_old(&directory, &name, conditions.replace_name)?.unzip();
        let (temporary, file) = match conditions.resume {
            Some(temporary) => (temporary, reopen_locked(&directory, temporary)?),
            None => {
                sweep::sweep_now_and_then(directory.as_fd(), caller.peer.uid);
                create_locked(&directory)?
            }
        };
        let (temporary, old_acl) = (Some(temporary), old_acl.flatten());
        let this = Self { caller, directory, name, temporary, file, old, old_acl, new_mode };
        // ext4 serialises writes that extend a file, and runs writes into allocated space in parallel.
        if expected_size > 0 {
            match fs::fallocate(&this.file, FallocateFlags::empty(), 0, expected_size) {
                Err(error @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG)) => return Err(error.into()),
                _unsupported_or_done => {}
            }
        }
        Ok(this)
    }

    /// Gives the temporary its final length and permissions. A sync must follow.
    pub fn finish(&self, len: u64) -> io::Result<()> {
        if fs::fstat(&self.file)?.st_size as u64 != len {
            fs::ftruncate(&self.file, len)?;
        }
        let mut mode = self.new_mode;
        if let Some(old) = &self.old {
            // The old owner and group are kept only as far as the caller has the right to set them.
            let (owner, group) = (Uid::from_raw(old.st_uid), Gid::from_raw(old.st_gid));
            let same_owners = fs::fchown(&self.file, Some(owner), Some(group)).is_ok();
            if !same_owners {
                let _ = fs::fchown(&self.file, None, Some(group));
            }
            match &self.old_acl {
                Some(acl) => fs::fsetxattr(&self.file, ACL, acl, XattrFlags::empty())?,
                // The directory's default ACL must not give access that the old file did not.
                None => drop(fs::fremovexattr(&self.file, ACL)),
            }
            mode = Mode::from_raw_mode(old.st_mode & if same_owners { 0o7777 } else { 0o777 });
        }
        match fs::fchmod(&self.file, mode) {
            // This filesystem has no permissions of its own.
            Err(Errno::PERM | Errno::NOTSUP | Errno::NOSYS) => Ok(()),
            result => Ok(result?),
        }
    }

    pub fn publish(mut self, syncs_directory: bool) -> io::Result<()> {
        if let Some(temporary) = self.temporary {
            fs::renameat(&self.directory, name_of(temporary), &self.directory, &self.name)?;
        }
        self.temporary = None;
        if syncs_directory {
            sync_directory(self.directory.as_fd(), self.file.as_fd())?;
        }
        Ok(())
    }

    /// Leaves the temporary for the next daemon if its client has claimed it. Any thread may call this.
    pub fn discard_unless_claimed(mut self) {
        let Ok(_as_caller) = self.caller.assume() else { return };
        if let Ok(readable) = open_directory(&self.directory, ".") {
            self.temporary.take_if(|temporary| claim::exists(readable.as_fd(), temporary.unique));
        }
    }
}

fn name_of(temporary: Temporary) -> String {
    temporary_name(temporary.origin, temporary.unique)
}

impl Drop for Replacement {
    fn drop(&mut self) {
        if let Some(temporary) = self.temporary
            && let Ok(_as_caller) = self.caller.assume()
        {
            // If this fails, a later sweep removes the file.
            let _ = fs::unlinkat(&self.directory, name_of(temporary), AtFlags::empty());
        }
    }
}

/// The old file's state and ACL. Without `replace_name`, this fails if the caller may not write to that file,
/// although a rename would succeed.
fn examine_old(
    directory: &OwnedFd,
    name: &[u8],
    replace_name: bool,
) -> io::Result<Option<(Stat, Option<Vec<u8>>)>> {
    let stat = match fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => return Ok(None),
        result => result?,
    };
    let kind = FileType::from_raw_mode(stat.st_mode);
    if replace_name && kind.is_symlink() {
        return Ok(None);
    }
    require_regular(kind)?;
    if !replace_name {
        require_writable(directory, name)?;
    }
    let old = fs::openat(directory, name, OFlags::RDONLY | OFlags::NOFOLLOW | CAUTIOUS, Mode::empty());
    let read_acl = |old: OwnedFd| {
        let mut acl = vec![0; fs::fgetxattr(&old, ACL, &mut [0u8; 0]).ok()?];
        fs::fgetxattr(&old, ACL, &mut acl[..]).ok().map(|len| acl[..len].to_vec())
    };
    Ok(Some((stat, old.ok().and_then(read_acl))))
}

fn require_writable(directory: &OwnedFd, name: &[u8]) -> rustix::io::Result<()> {
    match fs::accessat(directory, name, fs::Access::WRITE_OK, AtFlags::EACCESS) {
        // Before Linux 5.8, or under an older seccomp profile, only an open checks the effective user.
        Err(Errno::NOSYS | Errno::PERM) => {
            match fs::openat(directory, name, OFlags::WRONLY | OFlags::NOFOLLOW | CAUTIOUS, Mode::empty()) {
                // The kernel reports a running program or a lease only after it has checked the permissions.
                Ok(_) | Err(Errno::TXTBSY | Errno::AGAIN) => Ok(()),
                Err(error) => Err(error),
            }
        }
        result => result,
    }
}

fn create_locked(directory: &OwnedFd) -> io::Result<(Temporary, OwnedFd)> {
    let mount = Mount::of(directory.as_fd())?;
    for _ in 0..8 {
        let temporary = mount.new_temporary();
        let name = name_of(temporary);
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = fs::openat(directory, &name, flags, Mode::RUSR | Mode::WUSR)?;
        // A sweep may lock or remove the file before it is locked here. Other lock errors are harmless,
        // because a sweep removes nothing on a filesystem without locks.
        let contested = fs::flock(&file, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK);
        if !contested && fs::statat(directory, &name, AtFlags::SYMLINK_NOFOLLOW).is_ok() {
            return Ok((temporary, file));
        }
    }
    Err(Errno::AGAIN.into())
}

fn reopen_locked(directory: &OwnedFd, temporary: Temporary) -> io::Result<OwnedFd> {
    let file =
        fs::openat(directory, name_of(temporary), OFlags::RDWR | OFlags::NOFOLLOW | CAUTIOUS, Mode::empty())?;
    require_regular(FileType::from_raw_mode(fs::fstat(&file)?.st_mode))?;
    settle(&file, false)?;
    // The dead daemon may not have dropped its lock yet. The client's claim then protects the file by itself.
    let _ = fs::flock(&file, FlockOperation::NonBlockingLockExclusive);
    Ok(file)
}

/// Makes the names in a directory durable. `file` is any file in it.
pub fn sync_directory(directory: BorrowedFd<'_>, file: BorrowedFd<'_>) -> rustix::io::Result<()> {
    match open_directory(directory, ".") {
        // Some network filesystems refuse to fsync a directory, because their names are durable at once.
        Ok(readable) => {
            fs::fsync(readable).or_else(|error| if error == Errno::INVAL { Ok(()) } else { Err(error) })
        }
        Err(Errno::ACCESS) => fs::syncfs(file),
        Err(error) => Err(error),
    }
}
