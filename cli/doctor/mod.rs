//! `gpuferry doctor`.

mod cache;
mod daemons;
mod folders;
mod host;
mod report;
mod trial;

use std::path::PathBuf;

use anyhow::Result;
use report::{Finding, Report};

use crate::connect::Daemon;

#[derive(clap::Args)]
pub struct Arguments {
    /// Directories to check [default: the daemons' folders, else the working directory]
    #[arg(value_name = "DIR")]
    directories: Vec<PathBuf>,
    /// Also move and check data on every usable folder, device and route
    #[arg(long)]
    verify: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments, daemon: &Daemon) -> Result<()> {
    let mut report = Report::new(arguments.json);
    host::check_system(&mut report);
    let gpus = host::check_gpus(&mut report);
    if let Some((client, served)) = daemons::check(&mut report, daemon, &gpus)? {
        cache::check(&mut report, &client, &served)?;
        for folder in folders::list(&arguments.directories, &served) {
            folders::check(&mut report, &client, folder, &gpus, arguments.verify);
        }
    }
    if arguments.verify && !report.has("verify") {
        let remedy = "name a directory that this user may write, or run this as one who may";
        report.add(Finding::failure("verify", "no data was moved", remedy));
    }
    report.finish()
}
