//! Opening a client's file, as that client. All of this blocks.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use gpuferry_os::file::{CAUTIOUS, explain_open, identity, reopen, require_regular, settle, temporary_boot};
use gpuferry_proto::{Conditions, Error, FileState, WriteMode};
use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags},
    io::Errno,
};

use super::{Durability, Label, OpenFile, alignment, atomic::Replacement, beneath, examine};
use crate::base::{Deferred, Result};
use crate::resource::{folders::Folder, identity::Caller};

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
    /// Whether the file becomes a handle, on which any kind of transfer may follow.
    pub as_handle: bool,
    pub permissions: u32,
    pub expected_size: u64,
    /// Whether reads may go through the page cache.
    pub cached: bool,
    pub conditions: Conditions,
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
    let Conditions { same_as, replace_name, resume, .. } = purpose.conditions;
    let conditions_apply = match purpose.write {
        Some(WriteMode::Atomic) => same_as.is_none() && (resume.is_none() || purpose.as_handle),
        _ => !replace_name && resume.is_none(),
    };
    match source {
        _ if !conditions_apply => refuse(libc::EINVAL, "a condition is for another write mode; leave it out"),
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
    let Conditions { same_as, resume, resumed_length, .. } = purpose.conditions;
    let failed = |error: io::Error| {
        if error.kind() == io::ErrorKind::NotFound && same_as.is_some() {
            return Error::not_the_same_file(&label);
        }
        if error.kind() == io::ErrorKind::NotFound && resume.is_some() {
            return Error::atomic_write_lost(&label);
        }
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

    let is_direct = direct.is_some();
    let mut descriptors = direct.into_iter().chain(buffered);
    let no_file = || failed(io::Error::other("no descriptor of a regular file was passed"));
    let (mut main, mut buffered) = (descriptors.next().ok_or_else(no_file)?, descriptors.next());
    let stat = examine(&main, AtFlags::empty()).map_err(failed)?;
    let access = fs::fcntl_getfl(&main).map_err(|error| failed(error.into()))? & OFlags::ACCMODE;
    let alignment = alignment(&stat).filter(|_| is_direct);
    main = buffered.take_if(|_| alignment.is_none()).unwrap_or(main);

    if same_as.is_some_and(|expected| expected.identity() != identity(&stat)) {
        return Err(Error::not_the_same_file(&label));
    }
    let mut file = OpenFile::new(main, &stat, label, caller.clone());
    drop(as_caller);
    if let Some(replacement) = &durability.replacement {
        (file.state, file.unpublished) = (describe(file.state.filesystem, replacement, purpose), true);
    }
    (file.readable, file.writable) = (access != OFlags::WRONLY, purpose.write.is_some());
    (file.limit, file.alignment, file.buffered) = (limit, alignment, buffered);
    (file.written_end, file.durability) = (resume.map_or(0, |_| resumed_length).into(), durability.into());
    Ok(file)
}

/// An atomic write reports an empty file with the inode of the file that it will replace, if any.
fn describe(filesystem: u64, replacement: &Replacement, purpose: Purpose) -> FileState {
    let (mode, inode) = replacement.old.map_or((purpose.permissions, 0), |old| (old.st_mode, old.st_ino));
    let temporary = replacement.temporary;
    FileState { permissions: mode & 0o7777, filesystem, inode, temporary, ..FileState::default() }
}

fn open_beneath(folder: &Folder, path: &[u8], purpose: Purpose, caller: &Arc<Caller>) -> io::Result<Opened> {
    let root = folder.root.as_fd();
    let open = |flags| beneath::open(root, path, flags | CAUTIOUS, Mode::from_raw_mode(purpose.permissions));
    let create = if purpose.conditions.same_as.is_some() { OFlags::empty() } else { OFlags::CREATE };
    let file = match purpose.write {
        Some(WriteMode::Atomic) => {
            let (directory, name) = beneath::locate(root, path, !purpose.conditions.replace_name)?;
            return replace(directory, name, purpose, caller);
        }
        Some(_) if purpose.as_handle => {
            open(OFlags::RDWR | create).or_else(|_| open(OFlags::WRONLY | create))?
        }
        Some(_) => open(OFlags::WRONLY | create)?,
        None => open(OFlags::RDONLY)?,
    };
    require_regular(FileType::from_raw_mode(fs::fstat(&file)?.st_mode))?;
    let needs_both = purpose.write.is_some() || purpose.cached;
    settle(&file, !needs_both)?;
    let mut opened =
        Opened { direct: needs_both.then(|| reopen(&file, true).ok()).flatten(), ..Opened::default() };
    if purpose.write.is_some_and(|mode| purpose.as_handle || mode == WriteMode::Sync) {
        opened.durability.directory = Some(beneath::locate(root, path, true)?.0);
    }
    opened.keep(file)?;
    Ok(opened)
}

/// Checks the descriptors that a client has passed: up to two of the file, and one of its directory.
fn adopt(passed: Vec<OwnedFd>, path: &[u8], purpose: Purpose, caller: &Arc<Caller>) -> io::Result<Opened> {
    let mut opened = Opened::default();
    let mut identity = None;
    for descriptor in passed {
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
        opened.keep(descriptor)?;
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
    let mode = Mode::from_raw_mode(purpose.permissions);
    let replacement =
        Replacement::begin(caller.clone(), directory, name, mode, purpose.expected_size, purpose.conditions)?;
    Ok(Opened {
        direct: reopen(&replacement.file, true).ok(),
        buffered: Some(replacement.file.try_clone()?),
        durability: Durability { replacement: Some(replacement), ..Durability::default() },
    })
}

impl Opened {
    /// Stores a descriptor as the direct or the buffered one, according to its flags.
    fn keep(&mut self, descriptor: OwnedFd) -> io::Result<()> {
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
