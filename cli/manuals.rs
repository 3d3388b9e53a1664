//! Shell completions and man pages, made from the command line's own definition.

use std::{
    fs,
    io::{Write, stdout},
    path::Path,
};

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;
use gpuferry_os::text::printable;

pub fn completions(mut command: Command, shell: Shell) -> Result<()> {
    // The generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "gpuferry", &mut script);
    Ok(stdout().write_all(&script)?)
}

pub fn man_pages(command: Command, directory: &Path) -> Result<()> {
    fs::create_dir_all(directory)
        .and_then(|()| clap_mangen::generate_to(command, directory))
        .with_context(|| format!("cannot write man pages to {}", printable(directory)))
}
