//! `gpuferry trace`: timelines in Chrome's JSON format, which Perfetto opens.

mod chrome;
mod clock;
mod counters;
mod dmon;
mod inputs;
mod merge;
mod output;
mod rebase;
mod record;
mod slices;
mod time;

use anyhow::Result;

use crate::connect::Daemon;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Record the transfers of the host's daemons, and its GPUs' counters, until Ctrl-C
    Record(record::Arguments),
    /// Put gpuferry traces, PyTorch profiler traces, and logs of dcgmi dmon and nvidia-smi dmon on one clock
    Merge(merge::Arguments),
}

pub fn run(command: &Command, daemon: &Daemon) -> Result<()> {
    match command {
        Command::Record(arguments) => crate::observe::run(record::run(arguments, daemon)),
        Command::Merge(arguments) => merge::run(arguments),
    }
}
