//! Copying a directory. This process walks it and makes directories and links; the daemon moves files.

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

use anyhow::{Context, Result, anyhow, ensure};
use futures::StreamExt;
use gpuferry_client::FileRef;
use gpuferry_os::{
    file::{temporary_boot, umask},
    text::printable,
};
use walkdir::{DirEntry, WalkDir};

use super::file::{Copier, FILES_AT_ONCE, Failure};
use crate::complain;

/// Copies what it can, reports what it cannot, and fails at the end if there was any.
pub async fn copy(copier: &Copier<'_>, source: &Path, destination: &Path) -> Result<()> {
    let root = destination_root(source, destination)?;
    let failures = Cell::new(0);
    let report = |result: Result<()>| {
        if let Err(error) = result {
            failures.set(failures.get() + 1);
            copier.bar.suspend(|| complain(&error));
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
            copier.copy(&FileRef::local(entry.path()), &FileRef::local(target), false).await.map_err(
                |failure| match failure {
                    Failure::SourceIsDirectory => {
                        anyhow!("{} became a directory meanwhile; copy it again", printable(entry.path()))
                    }
                    Failure::Other(error) => error,
                },
            )
        }
    };
    // Entries start in order, and a directory is made without waiting, so it exists before its files.
    futures::stream::iter(entries)
        .for_each_concurrent(FILES_AT_ONCE, |entry| async { report(copy_entry(entry).await) })
        .await;

    for (directory, mode) in read_only.into_inner().into_iter().rev() {
        report(
            fs::set_permissions(&directory, mode)
                .with_context(|| format!("cannot set the permissions of {}", printable(&directory))),
        );
    }
    ensure!(failures.get() == 0, "{} entries were not copied; see above", failures.get());
    Ok(())
}

/// As with `cp`, an existing directory gets the tree under its own name, unless that is `.`.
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

/// Returns the permissions to give it afterwards, if they would not let us fill it.
fn make_directory(source: &Path, target: &Path) -> io::Result<Option<Permissions>> {
    let mode = fs::metadata(source)?.mode() & 0o777;
    match DirBuilder::new().mode(mode | 0o700).create(target) {
        Err(_) if target.is_dir() => return Ok(None),
        result => result?,
    }
    sync_name(target)?;
    Ok((mode & 0o700 != 0o700).then(|| Permissions::from_mode(mode & !umask())))
}

/// Replaces what is there atomically, as for files.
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

/// Makes a new name durable, where its directory can be read and its filesystem has the call.
fn sync_name(path: &Path) -> io::Result<()> {
    match File::open(parent_of(path)).and_then(|parent| parent.sync_all()) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EACCES | libc::EINVAL)) => Ok(()),
        result => result,
    }
}

fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
