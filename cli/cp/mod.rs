//! `gpuferry cp`.

mod buffers;
mod file;
mod tree;

use std::{path::PathBuf, time::Instant};

use anyhow::{Result, ensure};
use file::Copier;
use gpuferry_client::FileRef;
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use serde_json::json;

use crate::{connect::Daemon, print};

#[derive(clap::Args)]
pub struct Arguments {
    /// The file, or with -r the directory, to copy
    #[arg(value_name = "SRC")]
    source: PathBuf,
    /// The copy's name, or an existing directory to put it in
    #[arg(value_name = "DST")]
    destination: PathBuf,
    /// Copy a directory and all beneath it. Symbolic links are copied as links
    #[arg(short, short_alias = 'R', long)]
    recursive: bool,
    #[command(flatten)]
    options: file::Options,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments, daemon: Daemon) -> Result<()> {
    let client = daemon.connect()?;
    let started = Instant::now();
    let (source, destination) = (FileRef::from(&arguments.source), FileRef::from(&arguments.destination));
    let device = arguments.options.via.device(&client, &[&source, &destination])?;
    let client = client.as_async();
    // The progress bar is drawn only on a terminal.
    let style =
        ProgressStyle::with_template("{msg:9} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
    let copier = Copier::new(client, &arguments.options, device, ProgressBar::new(0).with_style(style))?;

    let result = futures::executor::block_on(async {
        match copier.open(&source).await {
            Err(error) if error.errno() == libc::EISDIR => {
                ensure!(arguments.recursive, "{source} is a directory; add -r to copy it");
                tree::copy(&copier, &client.local_path(&source)?, &client.local_path(&destination)?).await
            }
            from => copier.copy(from?, &source, &destination, true).await,
        }
    });
    let (total, files) = copier.finish();
    result?;

    let seconds = started.elapsed().as_secs_f64();
    if arguments.json {
        return print::result(json!({
            "bytes": total.bytes,
            "bytes_from_cache": total.bytes_from_cache,
            "files": files,
            "seconds": seconds,
            "device": device.to_string(),
            "route": total.route.name(),
            "copied_by": total.copied_by.map(|it| it.name()),
            "engine": total.engine.name(),
            "reason": total.reason,
            "verified": arguments.options.verify,
        }));
    }
    let verb = if arguments.options.verify { "copied and verified" } else { "copied" };
    let (size, rate) = (HumanBytes(total.bytes), HumanBytes((total.bytes as f64 / seconds) as u64));
    let plural = if files == 1 { "" } else { "s" };
    print::result(format_args!(
        "{verb} {files} file{plural}, {size} in {seconds:.2} s ({rate}/s)\n{}",
        print::describe_route(total.route.name(), total.engine.name(), &total.reason)
    ))
}
