//! Opening a client's file, as that client. All of this blocks.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use gpuferry_os::file::{CAUTIOUS, explain_open, reopen, require_regular, settle, temporary_boot};
use gpuferry_proto::{Error, FileState, WriteMode};
use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, StatxFlags},
    io::Errno,
};

use super::{Durability, Label, OpenFile, atomic::Replacement, beneath};
use crate::{
    base::{Deferred, Result},
    policy::Alignment,
    resource::{folders::Folder, identity::Caller},
};

/// Where a file comes from.
pub enum Source {
    Folder(Arc<Folder>),
    Passed(Deferred<Vec<OwnedFd>>),
}

/// What a file is opened for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Purpose {
    /// `None` to read.
    pub write: Option<WriteMode>,
    /// Whether any kind of transfer may follow.
    pub as_handle: bool,
    pub permissions: u32,
    pub expected_size: u64,
    /// Whether reads may go through the page cache.
    pub cached: bool,
}

/// A file's descriptors, not yet examined.
#[derive(Default)]
struct Opened {
    direct: Option<OwnedFd>,
    buffered: Option<OwnedFd>,
    durability: Durability,
}

/// Refuses what the folder's settings or the daemon's own rights rule out.
fn check_allowed(source: &Source, label: &Label, purpose: Purpose, caller: &Caller) -> Result<()> {
    let refuse = |errno, why| Err(Error::new(errno, format!("cannot open {label}: {why}")));
    let by_name = matches!(source, Source::Folder(_)) || purpose.write == Some(WriteMode::Atomic);
    match source {
        _ if by_name && !caller.may_open_paths() => refuse(
            libc::EACCES,
            "this daemon opens paths and writes atomically only for its own user; give it CAP_SETUID and CAP_SETGID, or use an ordinary path in place",
        ),
        Source::Folder(folder) if folder.description.read_only && purpose.write.is_some() => {
            refuse(libc::EROFS, "its folder is served read-only; write elsewhere")
        }
        _ if purpose.write.is_some() && temporary_boot(beneath::split(&label.path).1).is_some() => {
            refuse(libc::EINVAL, "that name is reserved for temporaries; choose another")
        }
        _ => Ok(()),
    }
}

pub fn open(source: Source, label: Arc<Label>, purpose: Purpose, caller: Arc<Caller>) -> Result<OpenFile> {
    check_allowed(&source, &label, purpose, &caller)?;
    let failed = |error| {
        let mut error = explain(&label, error);
        if error.errno == libc::EACCES && caller.outranks_daemon() {
            error.message +=
                "; in this daemon root has no rights over others' files, so run this as their owner";
        }
        error
    };
    let limit = if let Source::Folder(folder) = &source { folder.limit } else { None };
    let as_caller = caller.assume()?;
    let opened = match source {
        Source::Folder(folder) => open_beneath(&folder, &label.path, purpose, &caller),
        Source::Passed(descriptors) => adopt(descriptors.into_inner(), &label.path, purpose, &caller),
    };
    let Opened { direct, buffered, durability } = opened.map_err(failed)?;

    let examined = direct
        .as_ref()
        .or(buffered.as_ref())
        .ok_or_else(|| failed(io::Error::other("no descriptor of a regular file was passed")))?;
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME | StatxFlags::DIOALIGN;
    let stat = fs::statx(examined, "", AtFlags::EMPTY_PATH, wanted).map_err(|error| failed(error.into()))?;
    let access = fs::fcntl_getfl(examined).map_err(|error| failed(error.into()))? & OFlags::ACCMODE;
    let alignment = direct.as_ref().and_then(|_| alignment(&stat));
    let (main, buffered) = match (direct, buffered) {
        (Some(direct), buffered) if alignment.is_some() => (direct, buffered),
        (_, Some(only)) | (Some(only), None) => (only, None),
        (None, None) => unreachable!("one of them was examined"),
    };

    let filesystem = fs::makedev(stat.stx_dev_major, stat.stx_dev_minor);
    let state = match &durability.replacement {
        Some(Replacement { old: Some(old), .. }) => FileState {
            size: 0,
            permissions: old.st_mode & 0o7777,
            filesystem,
            inode: old.st_ino,
            birth_unix_ns: 0,
        },
        Some(_) => {
            FileState { size: 0, permissions: purpose.permissions, filesystem, inode: 0, birth_unix_ns: 0 }
        }
        None => FileState {
            size: stat.stx_size,
            permissions: u32::from(stat.stx_mode) & 0o7777,
            filesystem,
            inode: stat.stx_ino,
            birth_unix_ns: (stat.stx_btime.tv_sec as u64)
                .wrapping_mul(1_000_000_000)
                .wrapping_add(stat.stx_btime.tv_nsec.into()),
        },
    };
    drop(as_caller);
    Ok(OpenFile {
        label,
        caller,
        limit,
        state,
        readable: access != OFlags::WRONLY,
        writable: purpose.write.is_some(),
        unpublished: durability.replacement.is_some(),
        alignment,
        cufile: Default::default(),
        main,
        buffered,
        written_end: 0.into(),
        durability: durability.into(),
    })
}

/// A filesystem that does not say is taken to need 4 KiB. Zero means that it has no direct I/O.
fn alignment(stat: &fs::Statx) -> Option<Alignment> {
    let (file, memory) = match stat.stx_mask & StatxFlags::DIOALIGN.bits() {
        0 => (4096, 4096),
        _ => (u64::from(stat.stx_dio_offset_align), u64::from(stat.stx_dio_mem_align)),
    };
    [file, memory]
        .iter()
        .all(|unit| unit.is_power_of_two() && *unit <= 64 << 10)
        // NVMe claims to take almost any address, but many kernels also want each page's part of a
        // registered buffer to be whole blocks.
        .then_some(Alignment { file, memory: memory.max(file) })
}

fn open_beneath(folder: &Folder, path: &[u8], purpose: Purpose, caller: &Arc<Caller>) -> io::Result<Opened> {
    let root = folder.root.as_fd();
    let open = |flags| beneath::open(root, path, flags | CAUTIOUS, Mode::from_raw_mode(purpose.permissions));
    let file = match purpose.write {
        Some(WriteMode::Atomic) => {
            let (directory, name) = beneath::locate(root, path)?;
            return replace(directory, name, purpose, caller);
        }
        Some(_) if purpose.as_handle => {
            open(OFlags::RDWR | OFlags::CREATE).or_else(|_| open(OFlags::WRONLY | OFlags::CREATE))?
        }
        Some(_) => open(OFlags::WRONLY | OFlags::CREATE)?,
        None => open(OFlags::RDONLY)?,
    };
    require_regular(FileType::from_raw_mode(fs::fstat(&file)?.st_mode))?;
    let needs_both = purpose.write.is_some() || purpose.cached;
    settle(&file, !needs_both)?;
    let mut opened =
        Opened { direct: needs_both.then(|| reopen(&file, true).ok()).flatten(), ..Opened::default() };
    if purpose.write.is_some_and(|mode| purpose.as_handle || mode == WriteMode::Sync) {
        opened.durability.directory = Some(beneath::locate(root, path)?.0);
    }
    opened.sort(file)?;
    Ok(opened)
}

fn adopt(
    descriptors: Vec<OwnedFd>,
    path: &[u8],
    purpose: Purpose,
    caller: &Arc<Caller>,
) -> io::Result<Opened> {
    let mut opened = Opened::default();
    let mut identity = None;
    for descriptor in descriptors {
        let stat = fs::fstat(&descriptor)?;
        let kind = FileType::from_raw_mode(stat.st_mode);
        if kind.is_dir() && purpose.write.is_some() {
            opened.durability.directory = Some(descriptor);
            continue;
        }
        require_regular(kind)?;
        let flags = fs::fcntl_getfl(&descriptor)?;
        let lacking = if purpose.write.is_some() { OFlags::RDONLY } else { OFlags::WRONLY };
        if flags.contains(OFlags::PATH) || flags & OFlags::ACCMODE == lacking {
            return Err(Errno::BADF.into());
        }
        if flags.intersects(OFlags::APPEND | OFlags::NONBLOCK) {
            return Err(io::Error::other("its descriptor has O_APPEND or O_NONBLOCK; open it without"));
        }
        if *identity.get_or_insert((stat.st_dev, stat.st_ino)) != (stat.st_dev, stat.st_ino) {
            return Err(io::Error::other("the passed descriptors are of different files"));
        }
        opened.sort(descriptor)?;
    }
    match purpose.write {
        Some(WriteMode::Atomic) => {
            let no_directory =
                || io::Error::other("an atomic write needs a path, or the descriptor of its directory");
            let directory = opened.durability.directory.ok_or_else(no_directory)?;
            match beneath::split(path).1 {
                b"" | b"." | b".." => Err(Errno::ISDIR.into()),
                name => replace(directory, name.to_vec(), purpose, caller),
            }
        }
        Some(_) if opened.buffered.is_none() => {
            Err(io::Error::other("a write needs a descriptor without O_DIRECT, for partial pages"))
        }
        _ => Ok(opened),
    }
}

fn replace(directory: OwnedFd, name: Vec<u8>, purpose: Purpose, caller: &Arc<Caller>) -> io::Result<Opened> {
    let replacement = Replacement::begin(
        caller.clone(),
        directory,
        name,
        Mode::from_raw_mode(purpose.permissions),
        purpose.expected_size,
    )?;
    Ok(Opened {
        direct: reopen(&replacement.file, true).ok(),
        buffered: Some(replacement.file.try_clone()?),
        durability: Durability { replacement: Some(replacement), ..Durability::default() },
    })
}

impl Opened {
    fn sort(&mut self, descriptor: OwnedFd) -> io::Result<()> {
        let direct = fs::fcntl_getfl(&descriptor)?.contains(OFlags::DIRECT);
        *(if direct { &mut self.direct } else { &mut self.buffered }) = Some(descriptor);
        Ok(())
    }
}

fn explain(label: &Label, error: io::Error) -> Error {
    let (errno, why) = match Errno::from_io_error(&error) {
        Some(Errno::XDEV) => (
            libc::EACCES,
            "it leads outside its folder; use a relative path and links that stay inside".into(),
        ),
        Some(Errno::BADF) => {
            (libc::EBADF, "its descriptor was not opened with the access that this needs".into())
        }
        _ => explain_open(&error),
    };
    Error::new(errno, format!("cannot open {label}: {why}"))
}
