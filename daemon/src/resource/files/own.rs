//! The daemon's own files, which transfers can use as they do a client's: the cache's blocks, and shared memory.
//! All of this blocks.

use std::{io, os::fd::OwnedFd, sync::Arc};

use gpuferry_os::file::{reopen, settle};
use rustix::fs::{AtFlags, OFlags, Statx};

use super::{Label, OpenFile, alignment, examine};
use crate::policy::{Alignment, pieces::PAGE};
use crate::resource::identity::Caller;

/// The alignment of direct I/O, if that can read any single page of a block.
fn by_pages(stat: &Statx) -> Option<Alignment> {
    alignment(stat).filter(|it| it.file <= PAGE).map(|it| Alignment { file: PAGE, ..it })
}

impl OpenFile {
    /// A file that is read through the page cache. Messages call it `name`.
    pub fn own(file: OwnedFd, name: &str) -> io::Result<Self> {
        Ok(Self::own_with_stat(file, name)?.0)
    }

    fn own_with_stat(file: OwnedFd, name: &str) -> io::Result<(Self, Statx)> {
        let (stat, label) =
            (examine(&file, AtFlags::empty())?, Label { path: name.into(), ..Label::default() });
        Ok((Self::new(file, &stat, label.into(), Caller::daemon()), stat))
    }

    /// A block to read. It is always read by whole pages, so that each can be compared with its checksum.
    pub fn cached_block(file: OwnedFd, checksums: Arc<[u32]>) -> io::Result<Self> {
        let (mut file, stat) = Self::own_with_stat(file, "a cached block")?;
        settle(&file, by_pages(&stat).is_some())?;
        let is_direct = rustix::fs::fcntl_getfl(&file)?.contains(OFlags::DIRECT);
        let direct = by_pages(&stat).filter(|_| is_direct);
        file.alignment = direct.or(Some(Alignment { file: PAGE, memory: 1 }));
        file.checksums = Some(checksums);
        Ok(file)
    }

    /// A block to write, which has its full length already.
    pub fn new_block(file: OwnedFd) -> io::Result<Self> {
        let (mut file, stat) = Self::own_with_stat(file, "a new block of the cache")?;
        if let Some((direct, alignment)) = reopen(&file, true).ok().zip(by_pages(&stat)) {
            (file.buffered, file.alignment) =
                (Some(std::mem::replace(&mut file.main, direct)), Some(alignment));
        }
        file.writable = true;
        Ok(file)
    }
}
