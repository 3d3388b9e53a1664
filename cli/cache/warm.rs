//! `gpuferry cache warm`.

use std::{
    cell::RefCell,
    collections::HashMap,
    io::{IsTerminal, stderr},
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures::{StreamExt, stream};
use gpuferry_client::{
    Completion, Control, FileRef, Priority, Transfer, blocking::Client, proto::CacheStats,
};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

use super::files;
use crate::{observe, print};

/// Enough to hide the source's latency when the files are small.
const FILES_AT_ONCE: usize = 64;
/// Where no progress bar can be drawn, a line is printed this often.
const LINE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Arguments {
    /// Files or directories in folders that the daemon caches
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// urgent, normal or bulk
    #[arg(long, value_name = "P", default_value = "normal")]
    priority: Priority,
    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,
}

/// A file that fails is reported, and the others are still warmed.
pub fn run(arguments: &Arguments, client: &Client) -> Result<()> {
    let (started, mut found, mut failures) = (Instant::now(), Vec::new(), 0);
    for path in &arguments.paths {
        for file in files::beneath(client, path)? {
            found.extend(file.inspect_err(print::error).inspect_err(|_| failures += 1));
        }
    }
    found.sort();
    found.dedup();
    let bytes = found.iter().map(|(_, len)| len).sum();
    let CacheStats { directories, evictions, .. } = client.stats()?.cache.unwrap_or_default();
    let remedy = "list directories in the [cache] table of its configuration, and restart it";
    ensure!(!directories.is_empty(), "the daemon has no cache; {remedy}");
    let limit = directories.iter().map(|it| it.max_bytes).sum::<Option<u64>>().unwrap_or(u64::MAX);
    ensure!(
        bytes <= limit,
        "these files have {} and the cache holds {}; name fewer, or raise cache.max_bytes",
        HumanBytes(bytes),
        HumanBytes(limit)
    );

    let (total, files) = observe::run(warm_all(client, &found, bytes, arguments.priority))?;
    // The later files may have displaced the earlier ones, which would then have to be fetched again.
    if files == found.len() as u64 && client.stats()?.cache.unwrap_or_default().evictions > evictions {
        for batch in found.chunks(FILES_AT_ONCE) {
            let pending = batch.iter().map(|(path, _)| client.submit(Transfer::warm(FileRef::local(path))));
            for pending in Vec::from_iter(pending) {
                let done = pending.wait()?;
                let remedy = "name fewer, raise cache.max_bytes, or free some space on the cache's drives";
                ensure!(
                    done.bytes_from_cache == done.bytes,
                    "these files do not all fit in the cache; {remedy}"
                );
            }
        }
    }
    let (failures, seconds) = (failures + found.len() as u64 - files, started.elapsed().as_secs_f64());
    if arguments.json {
        let (bytes, already) = (total.bytes, total.bytes_from_cache);
        let result = serde_json::json!({"files": files, "bytes": bytes, "bytes_from_cache": already, "seconds": seconds});
        print::result(result)?;
    } else if files > 0 || failures == 0 {
        let (size, already) = (HumanBytes(total.bytes), HumanBytes(total.bytes_from_cache));
        let files = print::count(files, "file");
        print::result(format_args!(
            "warmed {files}, {size} in {seconds:.2} s; {already} had been cached already"
        ))?;
    }
    ensure!(failures == 0, "{} could not be cached", print::count(failures, "file"));
    Ok(())
}

/// Returns the sum of the completions, and the number of files that are now cached.
async fn warm_all(
    client: &Client,
    files: &[(PathBuf, u64)],
    bytes: u64,
    priority: Priority,
) -> Result<(Completion, u64)> {
    let style =
        ProgressStyle::with_template("warming {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
    let (bar, running) =
        (ProgressBar::new(bytes).with_style(style), RefCell::new(HashMap::<usize, Control>::new()));
    let warm = |(index, (path, _)): (usize, &(PathBuf, u64))| {
        let pending = client.submit(Transfer::warm(FileRef::local(path)).priority(priority));
        running.borrow_mut().insert(index, pending.control());
        async move { (index, pending.await) }
    };
    let mut results = stream::iter(files.iter().enumerate()).map(warm).buffer_unordered(FILES_AT_ONCE);
    let (mut total, mut count, mut last_line) = (Completion::default(), 0, Instant::now());
    let mut ticks = tokio::time::interval(Duration::from_millis(100));
    loop {
        tokio::select! {
            result = results.next() => {
                let Some((index, result)) = result else { break };
                running.borrow_mut().remove(&index);
                match result {
                    Ok(done) => (total.absorb(&done), count += 1).0,
                    Err(error) => bar.suspend(|| print::error(&error.into())),
                }
            }
            _ = ticks.tick() => {
                bar.set_position(total.bytes + running.borrow().values().map(Control::progress).sum::<u64>());
                if last_line.elapsed() >= LINE_INTERVAL && !stderr().is_terminal() {
                    last_line = Instant::now();
                    print::progress(format_args!("warming: {} of {}", HumanBytes(bar.position()), HumanBytes(bytes)));
                }
            }
        }
    }
    bar.finish_and_clear();
    Ok((total, count))
}
