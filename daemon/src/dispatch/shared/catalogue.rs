//! Lists, verifies and drops the cached files, by going through every block. All of this blocks.

use std::{
    collections::HashSet,
    ffi::OsStr,
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    time::Duration,
};

use gpuferry_proto::{CachedFile, DropCacheResponse, Error, ListCacheResponse};
use tokio::sync::mpsc::Sender;

use super::cache::Cache;
use crate::base::Result;
use crate::policy::{
    eviction::Block,
    pieces::{BLOCK, block_range},
};
use crate::resource::cache::{BlockName, Key, Trailer};

/// With the longest paths, this many fit gRPC's usual limit on a message.
const FILES_PER_MESSAGE: usize = 512;
/// How far below a bad block to look for a good one.
const MAX_TRIES: u64 = 4096;

/// The blocks of one version of one file. There may be millions of these, so the path is read only when needed.
struct Entry {
    key: Key,
    /// Its highest block, and the index of that block's directory.
    last: (u64, u32),
    blocks: u32,
    reused: u32,
    used: Duration,
}

fn merge(entries: &mut Vec<Entry>) {
    entries.sort_unstable_by_key(|entry| entry.key);
    entries.dedup_by(|next, kept| {
        if next.key == kept.key {
            (kept.last, kept.used) = (kept.last.max(next.last), kept.used.max(next.used));
            (kept.blocks, kept.reused) = (kept.blocks + next.blocks, kept.reused + next.reused);
        }
        next.key == kept.key
    });
}

/// What has been found so far. A directory that fails does not hide the others.
struct Survey<'a> {
    cache: &'a Cache,
    bad_blocks: u64,
    error: Option<Error>,
}

impl<'a> Survey<'a> {
    fn new(cache: &'a Cache) -> Self {
        let remedy = "list directories in the [cache] table of its configuration, and restart it";
        let error =
            cache.is_empty().then(|| Error::new(libc::EINVAL, format!("the daemon has no cache; {remedy}")));
        Self { cache, bad_blocks: 0, error }
    }

    fn note<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.error = Some(error)).ok()
    }

    /// The entries, sorted by key. `verify` is asked before each block whether to verify it.
    fn entries(&mut self, verify: impl Fn() -> bool) -> Vec<Entry> {
        let (mut entries, mut merged) = (Vec::new(), 1024);
        for (place, directory) in (0..).zip(self.cache.directories()) {
            let result = directory.with_store(|open| {
                open.store.for_each(|Block { name, used, .. }| {
                    if verify() && directory.unless_bad(open, name, open.store.verify(name))?.is_none() {
                        self.bad_blocks += 1;
                        return Ok(());
                    }
                    let (last, reused) = ((name.index, place), used.is_reused().into());
                    entries.push(Entry { key: name.key, last, blocks: 1, reused, used: used.last });
                    if entries.len() >= 2 * merged {
                        merge(&mut entries);
                        merged = merged.max(entries.len());
                    }
                    Ok(())
                })
            });
            self.note(result);
        }
        merge(&mut entries);
        entries
    }

    /// The trailer of its highest block. If that has gone meanwhile, or is bad, a lower one will do.
    fn trailer(&mut self, entry: &mut Entry) -> Option<Trailer> {
        let directories = self.cache.directories();
        let lower = (0..entry.last.0.min(MAX_TRIES))
            .flat_map(|step| (0..directories.len()).map(move |place| (step + 1, place)));
        let highest = entry.last.0;
        for (step, place) in [(0, entry.last.1 as usize)].into_iter().chain(lower) {
            let (name, directory) =
                (BlockName { key: entry.key, index: highest - step }, &directories[place]);
            let read =
                directory.with_store(|open| directory.unless_bad(open, name, open.store.trailer(name)));
            match self.note(read) {
                Some(Some(Some(trailer))) => {
                    entry.last.0 = name.index;
                    return Some(trailer);
                }
                Some(None) => {
                    (self.bad_blocks, entry.blocks) = (self.bad_blocks + 1, entry.blocks.saturating_sub(1))
                }
                _ => {}
            }
        }
        None
    }

    fn describe(&mut self, entry: &mut Entry) -> Option<CachedFile> {
        let trailer = self.trailer(entry)?;
        let last = block_range(entry.last.0, trailer.size);
        let cached_bytes =
            (u64::from(entry.blocks.saturating_sub(1)) * BLOCK + (last.end - last.start)).min(trailer.size);
        Some(CachedFile {
            path: trailer.path,
            size: trailer.size,
            changed_unix_ns: trailer.changed_unix_ns,
            cached_bytes,
            reused_bytes: (u64::from(entry.reused) * BLOCK).min(cached_bytes),
            used_unix_ns: entry.used.as_nanos() as u64,
        })
    }
}

/// Sends the files in batches, and last the error of a directory that has failed.
pub fn list(cache: &Cache, verify: bool, batches: &Sender<Result<ListCacheResponse>>) {
    let mut survey = Survey::new(cache);
    let mut entries = survey.entries(|| verify && !batches.is_closed());
    for entries in entries.chunks_mut(FILES_PER_MESSAGE).chain([&mut [][..]]) {
        let files = entries.iter_mut().filter_map(|entry| survey.describe(entry)).collect();
        let batch = ListCacheResponse { files, bad_blocks: std::mem::take(&mut survey.bad_blocks) };
        if batches.blocking_send(Ok(batch)).is_err() {
            return;
        }
    }
    survey.error.map(|error| batches.blocking_send(Err(error)));
}

pub fn drop_files(cache: &Cache, paths: &HashSet<PathBuf>) -> Result<DropCacheResponse> {
    let (mut survey, mut dropped) = (Survey::new(cache), DropCacheResponse::default());
    let mut entries = survey.entries(|| false);
    entries.retain_mut(|entry| {
        // A file whose path is not known goes only when everything does.
        let Some(file) = survey.describe(entry) else { return paths.contains(Path::new("/")) };
        let is_named = Path::new(OsStr::from_bytes(&file.path)).ancestors().any(|path| paths.contains(path));
        dropped.files += u64::from(is_named);
        dropped.bytes += if is_named { file.cached_bytes } else { 0 };
        is_named
    });
    for directory in cache.directories().iter().filter(|_| !entries.is_empty()) {
        let is_dropped = |name: BlockName| entries.binary_search_by_key(&name.key, |entry| entry.key).is_ok();
        survey.note(directory.with_store(|open| {
            open.store.for_each(|block| match is_dropped(block.name) {
                true => open.store.remove(block.name).map(drop),
                false => io::Result::Ok(()),
            })
        }));
    }
    survey.error.map_or(Ok(dropped), Err)
}
