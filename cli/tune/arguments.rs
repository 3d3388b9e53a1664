//! The flags of `tune`.

use std::{ffi::OsString, path::PathBuf};

use gpuferry_client::Direction;

use crate::usage::{Problems, lenient};

#[derive(clap::Args)]
#[command(rename_all = "snake_case", args_override_self = true, infer_long_args = true, mut_args = lenient)]
pub struct Arguments {
    /// Directories to measure together, one process for each. Under --gpu, the Nth uses GPU N
    #[arg(long, value_name = "DIR", num_args = 1..)]
    pub nvme_dir: Vec<OsString>,
    /// A JSON object of bench's flags, each with a list of values [default: 64 combinations]
    #[arg(long, value_name = "FILE")]
    pub sweep_config: Option<PathBuf>,
    /// Leave out reads
    #[arg(long)]
    pub no_read: bool,
    /// Leave out writes
    #[arg(long)]
    pub no_write: bool,
    /// Bytes that each process moves in each loop [default: 400M]
    #[arg(long, value_name = "SIZE")]
    pub io_size: Option<String>,
    /// Loops in each sample [default: 1]
    #[arg(long, value_name = "N")]
    pub loops: Option<String>,
    /// Tune for GPU memory on the staged route, and compare that with gds and the client's copy
    #[arg(long)]
    pub gpu: bool,
    /// Under --gpu, sweep on the gds route
    #[arg(long)]
    pub gds: bool,
    /// Sync the test files and drop them from the page cache before each loop. It needs no sudo
    #[arg(long)]
    pub flush_page_cache: bool,
    /// Where the logs go [default: _aio_bench_logs]
    #[arg(long, value_name = "DIR")]
    pub log_dir: Option<PathBuf>,
    /// Print every sample, and the whole table
    #[arg(long)]
    pub verbose: bool,
    /// Measure nothing, and rank the logs of an earlier sweep
    #[arg(long, value_name = "DIR", help_heading = "Beyond ds_nvme_tune")]
    pub from_logs: Option<PathBuf>,
    /// Have the daemon store the choice for the drives of --nvme_dir, and use it from now on
    #[arg(long, help_heading = "Beyond ds_nvme_tune")]
    pub apply: bool,
    /// Print one JSON object
    #[arg(long, help_heading = "Beyond ds_nvme_tune")]
    pub json: bool,
}

impl Arguments {
    pub fn directions(&self) -> Vec<Direction> {
        let all = [(Direction::Read, self.no_read), (Direction::Write, self.no_write)];
        all.into_iter().filter_map(|(direction, left_out)| (!left_out).then_some(direction)).collect()
    }

    pub fn check(&self, problems: &mut Problems) {
        if self.no_read && self.no_write {
            problems.add("--no_read and --no_write leave nothing to measure; give at most one");
        }
        if self.nvme_dir.is_empty() && (self.from_logs.is_none() || self.apply) {
            problems.add("--nvme_dir is required: a writable directory on each drive");
        }
        let for_a_sweep = [
            ("sweep_config", self.sweep_config.is_some()),
            ("io_size", self.io_size.is_some()),
            ("loops", self.loops.is_some()),
            ("log_dir", self.log_dir.is_some()),
            ("flush_page_cache", self.flush_page_cache),
            ("gds", self.gds),
            ("gpu", self.gpu && !self.apply),
            ("nvme_dir", !self.nvme_dir.is_empty() && !self.apply),
        ];
        for (flag, _) in for_a_sweep.iter().filter(|(_, is_given)| *is_given && self.from_logs.is_some()) {
            tracing::warn!("--{flag} has no effect: --from_logs measures nothing; leave it out");
        }
    }
}
