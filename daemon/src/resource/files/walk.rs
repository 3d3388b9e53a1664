//! Resolving a path beneath its folder without `openat2`.
//!
//! The kernel is given one name at a time, and never follows a link or a `..`. Links are read here, and
//! `..` goes back to a directory that is still open, so nothing that is renamed meanwhile can lead outside.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use gpuferry_os::file::reopen;
use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags},
    io::{Errno, Result},
    process::geteuid,
};

/// The kernel's limit on symbolic links in one path.
const MAX_LINKS: usize = 40;
/// Each directory on the way holds a descriptor.
const MAX_DEPTH: usize = 256;

const ENTER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY);

/// Opens a path. One that would leave `root` gives `EXDEV`.
pub fn open(root: BorrowedFd<'_>, path: &[u8], flags: OFlags, mode: Mode) -> Result<OwnedFd> {
    let (mut entered, mut ahead, mut links) = (Vec::<OwnedFd>::new(), Vec::new(), 0);
    push_names(&mut ahead, path)?;
    while let Some(name) = ahead.pop() {
        let here = entered.last().map_or(root, AsFd::as_fd);
        if name == b".." {
            // Leaving a directory needs the right to search it.
            open_name(here, b".", ENTER, Mode::empty())?;
            entered.pop().ok_or(Errno::XDEV)?;
            ahead.push(b".".into());
        } else if let Some(target) = link_target(here, &name)? {
            links += 1;
            if links > MAX_LINKS {
                return Err(Errno::LOOP);
            }
            push_names(&mut ahead, &target)?;
        } else if ahead.is_empty() {
            return open_name(here, &name, flags, mode).and_then(without_nofollow);
        } else if name != b"." {
            if entered.len() == MAX_DEPTH {
                return Err(Errno::NAMETOOLONG);
            }
            entered.push(open_name(here, &name, ENTER, Mode::empty())?);
        }
    }
    unreachable!("a path has a last name, and `..` and links each add one")
}

/// Adds a path's names, with the first on top. A slash at the end counts as a `.`, which needs a directory.
fn push_names(ahead: &mut Vec<Vec<u8>>, path: &[u8]) -> Result<()> {
    match path {
        [] => return Err(Errno::NOENT),
        [b'/', ..] => return Err(Errno::XDEV),
        _ => {}
    }
    let names = path.rsplit(|&byte| byte == b'/');
    ahead.extend(names.map(|name| if name.is_empty() { b".".to_vec() } else { name.to_vec() }));
    Ok(())
}

/// Opens one component. O_NOFOLLOW makes this fail if it has become a link since it was examined.
fn open_name(directory: BorrowedFd<'_>, name: &[u8], flags: OFlags, mode: Mode) -> Result<OwnedFd> {
    fs::openat(directory, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, mode)
}

/// Where a name leads if it is a link. This keeps the kernel's `protected_symlinks` rule.
fn link_target(directory: BorrowedFd<'_>, name: &[u8]) -> Result<Option<Vec<u8>>> {
    let link = match fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW) {
        Ok(stat) if FileType::from_raw_mode(stat.st_mode).is_symlink() => stat,
        Ok(_) | Err(Errno::NOENT) => return Ok(None),
        Err(error) => return Err(error),
    };
    let parent = fs::fstat(directory)?;
    let is_shared = Mode::from_raw_mode(parent.st_mode).contains(Mode::SVTX | Mode::WOTH);
    if is_shared && ![parent.st_uid, geteuid().as_raw()].contains(&link.st_uid) {
        return Err(Errno::ACCESS);
    }
    Ok(Some(fs::readlinkat(directory, name, Vec::new())?.into_bytes()))
}

/// cuFile refuses a descriptor that has `O_NOFOLLOW`, and only opening the file again clears that. A new file
/// whose permissions forbid this keeps the flag.
fn without_nofollow(file: OwnedFd) -> Result<OwnedFd> {
    let is_regular = FileType::from_raw_mode(fs::fstat(&file)?.st_mode).is_file();
    Ok(is_regular.then(|| reopen(&file, false).ok()).flatten().unwrap_or(file))
}
