//! `gpuferry cache list`.

use std::{
    ffi::OsStr,
    io::{BufWriter, Write, stdout},
    os::unix::ffi::OsStrExt,
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use gpuferry_client::{blocking::Client, proto::CachedFile};
use gpuferry_os::{file::unix_ns, text::Printable};
use indicatif::HumanBytes;
use rustix::{
    fs::{AtFlags, CWD, StatxFlags},
    io::Errno,
};
use serde_json::json;

use super::totals::describe_directory;
use crate::print::{self, only_if};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print a JSON array, with an object for each file
    #[arg(long)]
    json: bool,
    /// Read every block and compare it with its checksums. Bad blocks are removed, and the exit status is then 1
    #[arg(long)]
    verify: bool,
}

/// Whether the source has changed or gone since this version was cached. `None` if this process cannot tell.
fn is_stale(file: &CachedFile) -> Option<bool> {
    let (path, wanted) = (OsStr::from_bytes(&file.path), StatxFlags::SIZE | StatxFlags::CTIME);
    match rustix::fs::statx(CWD, path, AtFlags::STATX_FORCE_SYNC, wanted) {
        Ok(stat) => Some((stat.stx_size, unix_ns(stat.stx_ctime)) != (file.size, file.changed_unix_ns)),
        Err(error) => (error == Errno::NOENT).then_some(true),
    }
}

pub fn run(arguments: &Arguments, client: &Client) -> Result<()> {
    let mut listed = client.list_cache(arguments.verify)?;
    listed.files.sort_by_key(|file| std::cmp::Reverse(file.used_unix_ns));
    let mut output = BufWriter::new(stdout().lock());
    if arguments.json {
        write_json(&mut output, &listed.files)?;
    } else {
        write_table(&mut output, &listed.files)?;
        for directory in client.stats()?.cache.unwrap_or_default().directories {
            writeln!(output, "{}", describe_directory(&directory))?;
        }
        if arguments.verify && listed.bad_blocks == 0 {
            writeln!(output, "every block matches its checksums")?;
        }
    }
    output.flush()?;
    ensure!(
        listed.bad_blocks == 0,
        "removed {} from the cache, which will be read from the source again; check the cache's drives",
        print::count(listed.bad_blocks, "bad block")
    );
    Ok(())
}

fn write_json(output: &mut impl Write, files: &[CachedFile]) -> Result<()> {
    write!(output, "[")?;
    for (index, file) in files.iter().enumerate() {
        let object = json!({
            "path": String::from_utf8_lossy(&file.path), "size": file.size, "cached_bytes": file.cached_bytes,
            "reused_bytes": file.reused_bytes, "last_used": file.used_unix_ns as f64 / 1e9, "stale": is_stale(file),
        });
        write!(output, "{}{}", only_if(index > 0, ","), crate::json::line(&object))?;
    }
    Ok(writeln!(output, "]")?)
}

fn write_table(output: &mut impl Write, files: &[CachedFile]) -> Result<()> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    writeln!(output, "{:>11}  {:>4}  {:>6}  {:<6}  FILE", "CACHED", "OF", "IDLE", "STATE")?;
    for file in files {
        let state = match is_stale(file) {
            Some(true) => "stale",
            _ if 2 * file.reused_bytes > file.cached_bytes => "reused",
            _ => "new",
        };
        let idle = indicatif::HumanDuration(now.saturating_sub(Duration::from_nanos(file.used_unix_ns)));
        let (bytes, idle) = (HumanBytes(file.cached_bytes).to_string(), format!("{idle:#}"));
        let percent = u128::from(file.cached_bytes) * 100 / u128::from(file.size.max(1));
        writeln!(output, "{bytes:>11}  {percent:>3}%  {idle:>6}  {state:<6}  {}", Printable(&file.path))?;
    }
    let bytes = HumanBytes(files.iter().map(|file| file.cached_bytes).sum());
    Ok(writeln!(output, "{}, {bytes}", print::count(files.len() as u64, "file"))?)
}
