//! Decides what becomes of each source and of all beneath it, by GNU cp's rules. It makes directories, links and
//! device files itself, and passes regular files on. It runs on a thread of its own, ahead of the copying.

use std::{
    collections::HashMap,
    fs,
    os::unix::{ffi::OsStrExt, fs::DirEntryExt},
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use gpuferry_client::blocking::Client;
use gpuferry_os::file::temporary_boot;
use rustix::fs::FileType;
use tokio::sync::mpsc;

use super::file::FileCopy;
use super::names::{Names, parent_of};
use super::place::{Entry, Place, cannot};
use super::progress::Progress;
use super::underway::Underway;

#[derive(clap::Args)]
pub struct Rules {
    /// Copy directories and all beneath them. Symbolic links are copied as links
    #[arg(short, short_alias = 'R', long)]
    pub recursive: bool,
    /// Copy what symbolic links point to, as a Hugging Face cache needs
    #[arg(short = 'L', long)]
    dereference: bool,
    /// Replace only files that are older than their sources, which resumes an interrupted copy
    #[arg(short, long, value_name = "WHICH", num_args = 0..=1, require_equals = true, default_missing_value = "older")]
    update: Option<Update>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Update {
    All,
    None,
    Older,
}

pub struct Walker<'a> {
    pub client: &'a Client,
    pub rules: &'a Rules,
    pub progress: &'a Progress,
    pub names: &'a mut Names,
    pub files: mpsc::Sender<FileCopy>,
    pub underway: Underway,
    /// The directories that are being copied, each with its copy, outermost first.
    pub ancestors: Vec<[(u64, u64); 2]>,
    /// The destinations of the earlier sources that were no directories, each with that source's identity.
    pub made: &'a mut HashMap<String, (u64, u64)>,
}

impl Walker<'_> {
    /// Reports what it cannot copy, and goes on.
    pub fn copy(&mut self, source: Place, target: Place) {
        let result = self.try_copy(source, target);
        self.progress.report(result);
    }

    fn try_copy(&mut self, source: Place, target: Place) -> Result<()> {
        let follows = self.rules.dereference || !self.rules.recursive;
        let found = source.examine(self.client, follows)?;
        if self.underway.conflicts(found, None) {
            self.underway.wait();
            return self.try_copy(source, target);
        }
        let Some(from) = found else {
            let is_link = source.path().is_ok_and(Path::is_symlink);
            bail!(
                "cannot copy {source}: {}",
                if is_link { "the link leads nowhere" } else { "No such file or directory" }
            );
        };
        let is_directory = from.kind == FileType::Directory;
        ensure!(self.rules.recursive || !is_directory, "{source} is a directory; add -r to copy it");
        // Only a file is written through a link.
        let is_file = from.kind == FileType::RegularFile || !self.rules.recursive;
        // A file that only the daemon can see may be writable although it cannot be opened to be examined.
        let old = match target
            .examine(self.client, false)
            .or_else(|it| target.path().map_or(Ok(None), |_| Err(it)))?
        {
            Some(link) if is_file && link.kind == FileType::Symlink => {
                let remedy = "remove it, or create the file that it names";
                let dangles =
                    || format!("cannot write through {target}, a link that leads nowhere; {remedy}");
                Some(target.examine(self.client, true)?.with_context(dangles)?)
            }
            old => old,
        };
        if self.underway.conflicts(found, old) {
            self.underway.wait();
        }
        let key = (self.ancestors.is_empty() && !is_directory).then(|| target.to_string());
        // A name that is there already may be an interrupted copy's, which did not sync it.
        let is_directory_synced =
            target.path().is_ok_and(|path| self.names.sync_later(path)) && old.is_none();
        if let Some(old) = old
            && !self.may_replace((&source, from), (&target, old), key.as_deref())?
        {
            return Ok(());
        }
        self.made.extend(key.map(|key| (key, from.identity)));
        match from.kind {
            FileType::Directory => self.copy_directory(source.path()?, from, target.path()?, old),
            _ if is_file => {
                self.progress.add_file(from.size);
                let directories = self.ancestors.iter().map(|[_, copy]| *copy);
                let _underway = self.underway.add(from, directories.chain(old.map(|it| it.identity)));
                let copy = FileCopy { source, entry: from, target, is_directory_synced, _underway };
                // The receiver goes when the whole copy has failed, and that has been reported.
                let _ = self.files.blocking_send(copy);
                Ok(())
            }
            _ => self.names.copy_special(source.path()?, from, target.path()?, old.is_some()),
        }
    }

    /// False if the old entry is to stay, and that is no failure. `key` names the target of a whole operand.
    fn may_replace(
        &self,
        (source, from): (&Place, Entry),
        (target, old): (&Place, Entry),
        key: Option<&str>,
    ) -> Result<bool> {
        let leads_to_old =
            || source.path().is_ok_and(|it| Entry::at(it, true).is_ok_and(|it| it.identity == old.identity));
        let is_same = from.identity == old.identity || (from.kind == FileType::Symlink && leads_to_old());
        ensure!(!is_same, "{source} and {target} are the same file; choose another destination");
        let is_kept = match self.rules.update {
            Some(Update::Older) => old.modified >= from.modified,
            update => update == Some(Update::None),
        };
        if is_kept && from.kind != FileType::Directory {
            self.progress.add_skipped();
            return Ok(false);
        }
        match (from.kind == FileType::Directory, old.kind == FileType::Directory) {
            (true, false) => {
                bail!("cannot copy the directory {source} onto {target}, which is none; remove that first")
            }
            (false, true) => bail!("cannot copy {source} onto the directory {target}; remove that first"),
            _ => {}
        }
        match key.and_then(|key| self.made.get(key)) {
            Some(identity) if *identity == from.identity => Ok(false),
            Some(_) => bail!(
                "{source} would overwrite {target}, which was just copied; give the sources different names"
            ),
            None => Ok(true),
        }
    }

    fn copy_directory(
        &mut self,
        source: &Path,
        from: Entry,
        target: &Path,
        old: Option<Entry>,
    ) -> Result<()> {
        let cannot_copy = || cannot("copy", source);
        ensure!(
            self.ancestors.iter().all(|[it, _]| *it != from.identity),
            "{}: it leads to a directory above it",
            cannot_copy()
        );
        let is_a_copy = self.ancestors.iter().any(|[_, copy]| *copy == from.identity);
        if is_a_copy || (self.ancestors.is_empty() && is_inside(target, from)) {
            bail!("{} into itself; choose a destination outside it", cannot_copy());
        }
        let copy = old.map_or_else(|| self.names.make_directory(target, from), Ok)?;
        let entries = fs::read_dir(source).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let mut entries = entries.with_context(|| cannot("list", source))?;
        entries.retain(|entry| temporary_boot(entry.file_name().as_bytes()).is_none());
        // This is close to the order on the drive. The entries are dropped, since they keep their directory open.
        entries.sort_by_key(DirEntryExt::ino);
        let names = Vec::from_iter(entries.into_iter().map(|entry| entry.file_name()));
        self.ancestors.push([from.identity, copy.identity]);
        for name in names {
            if !self.files.is_closed() {
                self.copy(Place::local(source.join(&name)), Place::local(target.join(&name)));
            }
        }
        self.ancestors.pop();
        Ok(())
    }
}

fn is_inside(target: &Path, directory: Entry) -> bool {
    let real = target.canonicalize().or_else(|_| parent_of(target).canonicalize()).unwrap_or_default();
    real.ancestors().any(|it| Entry::at(it, true).is_ok_and(|it| it.identity == directory.identity))
}
