//! Pairs each source with its target, by GNU cp's rules.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    ops::Bound,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use gpuferry_client::blocking::Client;
use rustix::fs::FileType;

use super::names::Names;
use super::place::{Entry, Place, cannot};
use super::progress::Progress;

#[derive(clap::Args)]
pub struct Operands {
    /// The files, or with -r the directories, to copy
    #[arg(value_name = "SRC", required = true)]
    pub sources: Vec<OsString>,
    /// The copy's name, or an existing directory to put the copies in
    #[arg(value_name = "DST")]
    pub destination: OsString,
    /// Take DST as the copy's name even if it is a directory, so that a second run does not nest the tree
    #[arg(short = 'T', long)]
    no_target_directory: bool,
    /// Put each source's whole path under the directory DST
    #[arg(long)]
    parents: bool,
}

/// Sources with their targets, of which none lies in another, so that they can be copied at once.
pub type Round = Vec<(Place, Place)>;

impl Operands {
    /// A source whose target overlaps an earlier one's begins a new round, so the result is that of copying them in order.
    pub fn rounds(&self, client: &Client, names: &mut Names, progress: &Progress) -> Result<Vec<Round>> {
        let destination = Place::new(client, &self.destination)?;
        // The daemon would refuse only the regular files, since this process makes everything else.
        ensure!(
            !client.as_async().is_in_read_only_folder(&destination.file),
            "cannot copy to {destination}: its folder is read-only; choose another destination"
        );
        let is_directory = |it: Option<Entry>| it.is_some_and(|it| it.kind == FileType::Directory);
        let goes_inside =
            !self.no_target_directory && destination.examine(client, true).is_ok_and(is_directory);
        let is_single = self.sources.len() == 1;
        ensure!(
            is_single || !self.no_target_directory,
            "-T takes one source; leave it out to copy several into a directory"
        );
        ensure!(
            goes_inside || !self.no_target_directory || !self.parents,
            "--parents needs a directory to copy into; leave out -T"
        );
        ensure!(
            goes_inside || (is_single && !self.parents),
            "{destination} is not a directory to copy into; create it first"
        );

        let (mut rounds, mut round, mut targets) = (Vec::new(), Round::new(), BTreeSet::<PathBuf>::new());
        for operand in &self.sources {
            let pair = Place::new(client, operand).and_then(|source| {
                let target = match (goes_inside, self.parents) {
                    (true, true) => make_parents(&source, &destination, names)?,
                    (true, false) => destination.join(source.name())?,
                    (false, _) => destination.clone(),
                };
                Ok((source, target))
            });
            let Some((source, target)) = progress.report(pair) else { continue };
            let path = target.typed();
            let next = targets.range::<Path, _>((Bound::Included(path), Bound::Unbounded)).next();
            if next.is_some_and(|it| it.starts_with(path)) || path.ancestors().any(|it| targets.contains(it))
            {
                rounds.push(std::mem::take(&mut round));
                targets.clear();
            }
            targets.insert(path.into());
            round.push((source, target));
        }
        rounds.push(round);
        Ok(rounds)
    }
}

/// Makes the directories of the source's path under the destination, like the source's own. Returns the target.
fn make_parents(source: &Place, destination: &Place, names: &mut Names) -> Result<Place> {
    let relative = source.typed().strip_prefix("/").unwrap_or(source.typed());
    // A `Path` ignores a last `.`, which makes all that is before it a parent.
    let (depth, own) =
        (relative.components().count(), usize::from(source.name() != "." || relative.ends_with("..")));
    let pairs = relative.ancestors().zip(source.path()?.ancestors()).take(depth).skip(own);
    for (within, original) in Vec::from_iter(pairs).into_iter().rev() {
        let parent = destination.path()?.join(within.components());
        let like = Entry::at(original, true).with_context(|| cannot("examine", original))?;
        if !parent.is_dir() {
            ensure!(
                like.kind == FileType::Directory,
                "{}: it is not a directory",
                cannot("copy from", original)
            );
            names.make_directory(&parent, like)?;
        }
    }
    destination.join(if relative.as_os_str().is_empty() { Path::new(".") } else { relative })
}
