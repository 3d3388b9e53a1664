//! `gpuferry cache`.

mod files;
mod list;
mod totals;
mod warm;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use gpuferry_client::blocking::Client;
use gpuferry_os::socket::RUN_DIRECTORY;
use indicatif::HumanBytes;
pub use totals::{describe_directory, describe_totals, totals_as_json};

use crate::{connect::Daemon, print};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Bring files into the cache, and protect them there as if they were in use
    Warm(warm::Arguments),
    /// List the cached files, most recently used first
    List(list::Arguments),
    /// Remove files from the cache. Their sources are not touched
    Drop {
        /// Files or directories, which need not exist any more
        #[arg(value_name = "PATH", required_unless_present = "all")]
        paths: Vec<PathBuf>,
        /// Empty the cache
        #[arg(long, conflicts_with = "paths")]
        all: bool,
    },
}

pub fn run(command: &Command, daemon: &Daemon) -> Result<()> {
    let options = daemon.options()?;
    ensure!(
        !options.sockets().is_empty(),
        "the cache belongs to the host's daemon, and none is running under {RUN_DIRECTORY}; start one, or name its --socket"
    );
    let client = Client::connect_with(options)?;
    match command {
        Command::Warm(arguments) => warm::run(arguments, &client),
        Command::List(arguments) => list::run(arguments, &client),
        Command::Drop { paths, all } => drop(&client, paths, *all),
    }
}

fn drop(client: &Client, paths: &[PathBuf], all: bool) -> Result<()> {
    let mut real = Vec::from_iter(all.then(|| PathBuf::from("/")));
    for path in paths {
        real.extend(files::real_paths(client, path)?);
    }
    let dropped = client.drop_from_cache(&real)?;
    print::result(format_args!(
        "dropped {}, {}",
        print::count(dropped.files, "file"),
        HumanBytes(dropped.bytes)
    ))
}
