//! Finds the files that an operator has named. A model's files are often links into a folder of blobs, so links are
//! followed.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow};
use gpuferry_client::{FileRef, blocking::Client, proto};
use gpuferry_os::text::printable;
use walkdir::WalkDir;

fn local_path(client: &Client, path: &Path) -> Result<PathBuf> {
    Ok(std::path::absolute(client.as_async().local_path(&FileRef::from(path))?)?)
}

/// The regular files at or beneath a path, each without links and with its length.
pub fn beneath(client: &Client, path: &Path) -> Result<impl Iterator<Item = Result<(PathBuf, u64)>> + use<>> {
    let entries = WalkDir::new(local_path(client, path)?).follow_links(true).sort_by_file_name().into_iter();
    let files = entries.filter(|entry| entry.as_ref().map_or(true, |entry| entry.file_type().is_file()));
    Ok(files.map(|entry| {
        entry
            .and_then(|entry| {
                Ok((entry.path().canonicalize().unwrap_or(entry.path().into()), entry.metadata()?.len()))
            })
            .map_err(explain)
    }))
}

fn explain(error: walkdir::Error) -> anyhow::Error {
    let why =
        error.io_error().map_or("its links form a loop".into(), |it| gpuferry_os::file::explain_open(it).1);
    anyhow!("cannot open {}: {why}", printable(error.path().unwrap_or(Path::new(""))))
}

/// A path without links, as far as it still exists, followed by wherever the links beneath it lead.
pub fn real_paths(client: &Client, path: &Path) -> Result<Vec<PathBuf>> {
    let local = local_path(client, path)?;
    let resolve = |start: &Path| Some(start.canonicalize().ok()?.join(local.strip_prefix(start).ok()?));
    let real = local.ancestors().find_map(resolve).unwrap_or(local.clone());
    // A whole folder can take hours to walk, and its links lead nowhere else as a rule.
    let holds = |folder: &proto::Folder| Path::new(OsStr::from_bytes(&folder.path)).starts_with(&real);
    let is_whole = client.as_async().daemon().folders.iter().any(holds);
    let entries =
        WalkDir::new(&real).follow_links(true).same_file_system(true).into_iter().take_while(|_| !is_whole);
    let links = entries.flatten().filter(|entry| entry.path_is_symlink());
    let targets = Vec::from_iter(links.filter_map(|link| link.path().canonicalize().ok()));
    Ok([real].into_iter().chain(targets).collect())
}
