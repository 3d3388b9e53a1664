//! `gpuferry run`: starts a job whose Python processes send their checkpoint and model I/O to the daemon.

mod child;
mod report;

use std::{ffi::OsString, io, os::unix::process::CommandExt, path, process::Command, time::Instant};

use anyhow::{Context, Result};
use gpuferry_os::{socket::abstract_name, text::printable};

use crate::connect::Daemon;
use crate::print;

#[derive(clap::Args)]
#[command(after_help = "The job's Python needs the gpuferry package. The exit status is the job's.")]
pub struct Arguments {
    /// At the end, print what went through the daemon, what did not and why, and how long the job waited
    #[arg(long)]
    report: bool,
    /// The job, with its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

/// Returns the exit status. Without a report the job replaces this process, so this returns only on a failure.
pub fn run(arguments: &Arguments, daemon: Daemon) -> Result<u8> {
    let (program, rest) = arguments.command.split_first().context("give a command to run")?;
    let mut job = Command::new(program);
    job.args(rest).env("GPUFERRY", "1");
    if let Some(socket) = daemon.socket {
        // The job may change its directory.
        let is_abstract = abstract_name(&socket).is_some();
        job.env("GPUFERRY_SOCKET", if is_abstract { socket } else { path::absolute(socket)? });
    }
    if !daemon.own_command.is_empty() {
        // SAFETY: this installs no handler. Python, which runs this command, ignores the signal for itself.
        unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_DFL) };
    }
    if !arguments.report {
        return Ok(cannot_start(program, &job.exec()));
    }

    let folder = tempfile::Builder::new().prefix("gpuferry-report-").tempdir();
    let folder = folder.context("cannot make a folder for the report; set TMPDIR to a writable directory")?;
    let started = Instant::now();
    let status = match child::run(job.env("GPUFERRY_REPORT", folder.path())) {
        Ok(status) => status,
        Err(error) => return Ok(cannot_start(program, &error)),
    };
    print::progress(report::describe(folder.path(), started.elapsed()));
    drop(folder);
    Ok(child::end_like(status))
}

/// Prints why, and returns the status that a shell would give.
fn cannot_start(program: &OsString, error: &io::Error) -> u8 {
    let (status, remedy) = match error.kind() {
        io::ErrorKind::NotFound => (127, "check its name and PATH"),
        _ => (126, "name an executable, as in `gpuferry run -- python train.py`"),
    };
    print::progress(format_args!("gpuferry: cannot run {}: {error}; {remedy}", printable(program)));
    status
}
