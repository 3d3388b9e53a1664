//! `gpuferry cp`.

mod buffers;
mod file;
mod tree;

use std::{path::PathBuf, time::Instant};

use anyhow::{Result, bail};
use file::Copier;
use gpuferry_client::{FileRef, Priority};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use serde_json::json;

use crate::{
    connect::{Daemon, Via},
    describe_route, say,
};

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
    via: Via,
    /// Read each copy back from the drive and compare it, before it replaces anything
    #[arg(long)]
    verify: bool,
    /// urgent, normal or bulk
    #[arg(long, value_name = "P", default_value = "normal")]
    priority: Priority,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments, daemon: Daemon) -> Result<()> {
    let client = daemon.connect()?;
    let started = Instant::now();
    let (source, destination) = (FileRef::from(&arguments.source), FileRef::from(&arguments.destination));
    let device = arguments.via.device(&client, &[&source, &destination])?;
    let client = client.as_async();
    // It draws only on a terminal.
    let style =
        ProgressStyle::with_template("{msg:9} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
    let copier = Copier::new(client, arguments, device, ProgressBar::new(0).with_style(style))?;

    let result = futures::executor::block_on(async {
        match copier.copy(&source, &destination, true).await {
            Err(file::Failure::SourceIsDirectory) if arguments.recursive => {
                tree::copy(&copier, &client.local_path(&source)?, &client.local_path(&destination)?).await
            }
            Err(file::Failure::SourceIsDirectory) => bail!("{source} is a directory; add -r to copy it"),
            Err(file::Failure::Other(error)) => Err(error),
            Ok(()) => Ok(()),
        }
    });
    let (total, files) = copier.finish();
    result?;

    let seconds = started.elapsed().as_secs_f64();
    if arguments.json {
        return say(json!({
            "bytes": total.bytes,
            "files": files,
            "seconds": seconds,
            "device": device.to_string(),
            "route": total.route.name(),
            "copied_by": total.copied_by.map(|it| it.name()),
            "engine": total.engine.name(),
            "reason": total.reason,
            "verified": arguments.verify,
        }));
    }
    let verb = if arguments.verify { "copied and verified" } else { "copied" };
    let (size, rate) = (HumanBytes(total.bytes), HumanBytes((total.bytes as f64 / seconds) as u64));
    let plural = if files == 1 { "" } else { "s" };
    say(format_args!(
        "{verb} {files} file{plural}, {size} in {seconds:.2} s ({rate}/s)\n{}",
        describe_route(total.route.name(), total.engine.name(), &total.reason)
    ))
}
