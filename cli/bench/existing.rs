//! Chooses files that are already there, to measure the reads of a folder that cannot take a test file.

use std::{
    cmp::Reverse,
    fs::File,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use gpuferry_client::{FileRef, Open, WriteMode, blocking::Client};
use gpuferry_os::{size, text::printable};
use rustix::fs::{SeekFrom, seek};
use walkdir::WalkDir;

use super::plan::Plan;

/// The search ends after this many entries, since a dataset can have millions.
const MAX_ENTRIES: usize = 20_000;
const PAGE: u64 = 4096;

/// The usable bytes and relative paths of a folder's files, best first. Holes and space that is only reserved are
/// read faster than any drive, so a file counts only up to the first of them.
fn candidates(root: &Path, wanted: u64, enough: usize) -> Vec<(u64, PathBuf)> {
    let (mut found, mut large) = (Vec::new(), 0);
    let filesystem = root.metadata().map(|it| it.dev()).ok();
    for entry in WalkDir::new(root).same_file_system(true).into_iter().take(MAX_ENTRIES).flatten() {
        if !entry.path().metadata().is_ok_and(|it| it.is_file() && Some(it.dev()) == filesystem) {
            continue;
        }
        let Ok(file) = File::open(entry.path()) else { continue };
        let len = seek(&file, SeekFrom::Hole(0)).unwrap_or(0).min(wanted);
        found.push((len, entry.path().strip_prefix(root).unwrap_or(entry.path()).to_owned()));
        large += usize::from(len == wanted);
        // Some may turn out to be unreadable.
        if large >= 4 * enough {
            break;
        }
    }
    found.sort_by_key(|&(len, _)| Reverse(len));
    found
}

/// Gives each mapping whose folder is read-only or full a file to read, and lowers the size to what those hold.
pub fn choose_files(plan: &mut Plan, client: &Client) -> Result<()> {
    let wanted = plan.setup.io_size;
    for index in 0..plan.mappings.len() {
        let name = plan.mappings[index].folder.clone();
        let folder = FileRef::from(&*name);
        let probe = folder.join(format!("gpuferry-bench-{:016x}", rand::random::<u64>()))?;
        let refusal = match client.open(Open::write(probe, WriteMode::Atomic).expected_size(wanted)) {
            Err(error)
                if matches!(
                    error.errno(),
                    libc::EROFS | libc::EACCES | libc::EPERM | libc::ENOSPC | libc::EDQUOT
                ) =>
            {
                error
            }
            // Any other error is the workers' to report.
            Err(_) => continue,
            Ok(handle) => {
                client.close(handle)?;
                continue;
            }
        };
        let why = format!("{} cannot hold the test file ({refusal})", printable(&name));
        ensure!(!plan.pass.writes(), "{why}; add --read to measure it with a file that is there already");
        let root = client.as_async().local_path(&folder).context(why.clone())?;
        let is_readable =
            |path: &PathBuf| folder.join(path).and_then(|it| client.open(Open::read(it))).is_ok();
        let sharers = Vec::from_iter(plan.mappings.iter().filter(|it| it.folder == name));
        let all = candidates(&root, wanted, sharers.len());
        let readable = Vec::from_iter(
            all.into_iter().filter(|it| it.0 >= PAGE.min(wanted) && is_readable(&it.1)).take(sharers.len()),
        );
        let best = readable
            .first()
            .with_context(|| {
                format!("{why}, and has no file to read, other than holes; name a folder that has")
            })?
            .0;
        // Processes that read the same file would be served by the drive's own cache.
        let as_good = Vec::from_iter(readable.into_iter().filter(|it| it.0 == best));
        let (_, path) = &as_good[sharers.iter().filter(|it| it.file.is_some()).count() % as_good.len()];
        let note =
            format!("{} cannot hold a test file, so its file {} is read", printable(&name), printable(path));
        if !plan.notes.contains(&note) {
            plan.notes.push(note);
        }
        plan.mappings[index].file = Some(path.into());
        if best < plan.setup.io_size {
            plan.setup.io_size = best / PAGE * PAGE;
            plan.notes.push(format!(
                "that file is smaller than --io_size, which is taken as {}",
                size::format(plan.setup.io_size)
            ));
        }
    }
    Ok(())
}
