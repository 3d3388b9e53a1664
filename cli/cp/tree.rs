//! Copies a directory. This process walks it and creates directories and links; the daemon copies the files.

use std::{
    cell::{Cell, RefCell},
    fs::{self, DirBuilder, File, Permissions},
    io,
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::StreamExt;
use gpuferry_client::FileRef;
use gpuferry_os::{
    file::{temporary_boot, umask},
    text::printable,
};
use walkdir::{DirEntry, WalkDir};

use super::file::{Copier, FILES_AT_ONCE};
use crate::print;

/// Reports each entry that cannot be copied and continues, and then fails if there were any.
pub async fn copy(copier: &Copier<'_>, source: &Path, destination: &Path) -> Result<()> {
    let root = destination_root(source, destination)?;
    let failures = Cell::new(0);
    let report = |result: Result<()>| {
        if let Err(error) = result {
            failures.set(failures.get() + 1);
            copier.bar.suspend(|| print::error(&error));
        }
    };

    let read_only = RefCell::new(Vec::new());
    let entries = WalkDir::new(source)
        .into_iter()
        .filter_entry(|entry| temporary_boot(entry.file_name().as_bytes()).is_none());
    let copy_entry = async |entry: walkdir::Result<DirEntry>| {
        let entry = entry.map_err(|error| anyhow!("cannot list: {}", printable(&error.to_string())))?;
        let target: PathBuf =
            root.components().chain(entry.path().strip_prefix(source)?.components()).collect();
        let cannot = || format!("cannot make {}", printable(&target));
        if entry.depth() == 0 || entry.file_type().is_dir() {
            let mode = make_directory(entry.path(), &target).with_context(cannot)?;
            read_only.borrow_mut().extend(mode.map(|mode| (target, mode)));
            Ok(())
        } else if entry.file_type().is_symlink() {
            make_link(entry.path(), &target).with_context(cannot)
        } else {
            let source = FileRef::local(entry.path());
            match copier.open(&source).await {
                Err(error) if error.errno() == libc::EISDIR => {
                    bail!("{} became a directory meanwhile; copy it again", printable(entry.path()))
                }
                from => copier.copy(from?, &source, &FileRef::local(target), false).await,
            }
        }
    };
    // Entries start in order, and a directory is made without waiting, so it exists before its files.
    futures::stream::iter(entries)
        .for_each_concurrent(FILES_AT_ONCE, |entry| async { report(copy_entry(entry).await) })
        .await;

    for (directory, mode) in read_only.into_inner().into_iter().rev() {
        let failed = || format!("cannot set the permissions of {}", printable(&directory));
        report(fs::set_permissions(&directory, mode).with_context(failed));
    }
    ensure!(failures.get() == 0, "{} entries were not copied; see above", failures.get());
    Ok(())
}

/// As with `cp`, the tree goes inside an existing destination directory, unless the source ends in `/.`.
fn destination_root(source: &Path, destination: &Path) -> Result<PathBuf> {
    let contents_only = source.as_os_str().as_bytes().ends_with(b"/.");
    let root = match source.file_name() {
        Some(name) if destination.is_dir() && !contents_only => destination.join(name),
        _ => destination.to_owned(),
    };
    let real = root.canonicalize().or_else(|_| parent_of(&root).canonicalize());
    let real = real.with_context(|| format!("cannot make {}", printable(&root)))?;
    let identity = |path: &Path| fs::metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()));
    let is_inside = real.ancestors().any(|ancestor| identity(ancestor) == identity(source));
    ensure!(!is_inside, "cannot copy {} into itself; choose a destination outside it", printable(source));
    Ok(root)
}

/// Creates a writable directory. If the source is not writable, returns the permissions to set afterwards.
fn make_directory(source: &Path, target: &Path) -> io::Result<Option<Permissions>> {
    let mode = fs::metadata(source)?.mode() & 0o777;
    match DirBuilder::new().mode(mode | 0o700).create(target) {
        Err(_) if target.is_dir() => return Ok(None),
        result => result?,
    }
    sync_name(target)?;
    Ok((mode & 0o700 != 0o700).then(|| Permissions::from_mode(mode & !umask())))
}

/// Copies a symbolic link. Like a file, it replaces an existing target atomically.
fn make_link(source: &Path, target: &Path) -> io::Result<()> {
    let points_to = fs::read_link(source)?;
    match symlink(&points_to, target) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            let temporary = target.with_file_name(format!(".gpuferry-link-{:016x}", rand::random::<u64>()));
            symlink(&points_to, &temporary)?;
            fs::rename(&temporary, target).inspect_err(|_| drop(fs::remove_file(&temporary)))?;
        }
        result => result?,
    }
    sync_name(target)
}

/// Syncs the parent directory, unless it is unreadable or its filesystem does not support that.
fn sync_name(path: &Path) -> io::Result<()> {
    match File::open(parent_of(path)).and_then(|parent| parent.sync_all()) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EACCES | libc::EINVAL)) => Ok(()),
        result => result,
    }
}

fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
