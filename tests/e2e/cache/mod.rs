//! Shared reads and the read-through cache.

mod commands;
mod faults;
mod hits;
mod mixed;
mod sharing;
mod versions;

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
};

use gpuferry_client::{Buffer, Completion, Device, FileRef, Transfer, blocking::Client, proto};
use tempfile::TempDir;

use crate::support::{daemon::Daemon, *};

const BLOCK: usize = 4 * MIB;

/// A configuration that serves `source` as the cached folder `far`, with two directories for its cache.
struct Host {
    root: TempDir,
    source: PathBuf,
}

impl Host {
    /// With a local source.
    fn new(cache_settings: &str) -> Self {
        let root = scratch();
        let source = root.path().canonicalize().unwrap().join("source");
        fs::create_dir(&source).unwrap();
        Self { root, source }.configure(cache_settings)
    }

    fn on(source: &Path, cache_settings: &str) -> Self {
        Self { root: scratch(), source: source.canonicalize().unwrap() }.configure(cache_settings)
    }

    /// The machine's own drive may be nearly full, so by default no space is kept free.
    fn configure(self, settings: &str) -> Self {
        let default = |key: &str, value| {
            if settings.contains(key) { String::new() } else { format!("{key} = {value}") }
        };
        let (directories, free) = (default("directories", "['a', 'b']"), default("min_free_bytes", "1"));
        let folder = format!("[folders.far]\npath = {:?}\ncache = true", self.source);
        fs::write(
            self.root.path().join("c.toml"),
            format!("{folder}\n[cache]\n{directories}\n{free}\n{settings}"),
        )
        .unwrap();
        self
    }

    fn add_to(&self, serve: &mut Command) {
        serve.arg("--config").arg(self.root.path().join("c.toml"));
    }

    fn serve(&self) -> Daemon {
        Daemon::with(|serve| self.add_to(serve))
    }

    /// Makes a file of random bytes in the source, and returns them.
    fn put(&self, name: &str, seed: u64, len: usize) -> Vec<u8> {
        let bytes = random(seed, len);
        fs::write(self.source.join(name), &bytes).unwrap();
        bytes
    }

    fn directory(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// The files of the complete blocks in one of the directories.
    fn blocks_in(&self, name: &str) -> Vec<PathBuf> {
        let entries = walkdir::WalkDir::new(self.directory(name)).min_depth(3).into_iter().flatten();
        entries.map(|entry| entry.into_path()).filter(|path| path.extension().is_none()).collect()
    }

    fn blocks(&self) -> Vec<PathBuf> {
        ["a", "b"].iter().flat_map(|name| self.blocks_in(name)).collect()
    }

    /// The space that a directory takes, at an instant when no daemon is adding or removing a file.
    fn space_of(&self, name: &str) -> u64 {
        let Ok(usage) = fs::File::open(self.directory(name).join("gpuferry-v1/usage")) else { return 0 };
        usage.lock().unwrap();
        let entries = walkdir::WalkDir::new(self.directory(name)).into_iter().flatten();
        entries.filter_map(|entry| entry.metadata().ok()).map(|it| it.len().max(it.blocks() * 512)).sum()
    }
}

/// Reads a part of a file, and checks it.
#[track_caller]
fn read_at(client: &Client, file: impl Into<FileRef>, offset: usize, expected: &[u8]) -> Completion {
    let buffer = Buffer::new(Device::Host, expected.len()).unwrap();
    let done = client.run(Transfer::read(file).segment(offset as u64, &buffer)).unwrap();
    assert_same(&contents(&buffer), expected);
    done
}

/// Reads a whole file, checks it, and waits for the fills. Returns the bytes that came from the cache.
#[track_caller]
fn load(client: &Client, file: impl Into<FileRef>, expected: &[u8]) -> usize {
    let done = read_at(client, file, 0, expected);
    wait_for_fills(client);
    done.bytes_from_cache as usize
}

fn wait_for_fills(client: &Client) {
    eventually("the fills have ended", || {
        let stats = stats(client);
        stats.memory_bytes + stats.fills_in_flight == 0
    });
}

fn stats(client: &Client) -> proto::CacheStats {
    client.stats().unwrap().cache.unwrap()
}

fn problems(client: &Client) -> String {
    stats(client).directories.into_iter().map(|directory| directory.problem).collect()
}
