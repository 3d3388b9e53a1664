//! `gpuferry tune`: finds the settings with the best sum of read and write speed.

mod fixed_costs;
mod logs;
mod outcome;
mod tournament;
mod run;
mod sweep;

use std::{ffi::OsString, path::PathBuf};

use anyhow::Result;
use gpuferry_client::{Direction, FileRef, Open, Route, WriteMode, blocking::Client, proto};
use gpuferry_os::text::Printable;
use outcome::Outcome;

use crate::{
    connect::Daemon,
    say,
    usage::{Problems, lenient},
};

#[derive(clap::Args)]
#[command(rename_all = "snake_case", args_override_self = true, infer_long_args = true, mut_args = lenient)]
pub struct Arguments {
    /// Directories to measure together, one process for each. Under --gpu, the Nth uses GPU N
    #[arg(long, value_name = "DIR", num_args = 1..)]
    nvme_dir: Vec<OsString>,
    /// A JSON object of bench's flags, each with a list of values [default: 64 combinations]
    #[arg(long, value_name = "FILE")]
    sweep_config: Option<PathBuf>,
    /// Leave out reads
    #[arg(long)]
    no_read: bool,
    /// Leave out writes
    #[arg(long)]
    no_write: bool,
    /// Bytes that each process moves in each loop [default: 400M]
    #[arg(long, value_name = "SIZE")]
    io_size: Option<String>,
    /// Loops in each sample [default: 1]
    #[arg(long, value_name = "N")]
    loops: Option<String>,
    /// Tune for GPU memory, on the staged route, and measure what that, gds and the client's copy cost
    #[arg(long)]
    gpu: bool,
    /// Under --gpu, sweep on the gds route
    #[arg(long)]
    gds: bool,
    /// Sync the test files and drop them from the page cache before each loop. It needs no sudo
    #[arg(long)]
    flush_page_cache: bool,
    /// Where the logs go [default: _aio_bench_logs]
    #[arg(long, value_name = "DIR")]
    log_dir: Option<PathBuf>,
    /// Print every sample, and the whole table
    #[arg(long)]
    verbose: bool,
    /// Measure nothing, and rank the logs of an earlier sweep
    #[arg(long, value_name = "DIR", help_heading = "Beyond ds_nvme_tune")]
    from_logs: Option<PathBuf>,
    /// Have the daemon store the choice for the drives of --nvme_dir, and use it from now on
    #[arg(long, help_heading = "Beyond ds_nvme_tune")]
    apply: bool,
    /// Print one JSON object
    #[arg(long, help_heading = "Beyond ds_nvme_tune")]
    json: bool,
}

impl Arguments {
    fn directions(&self) -> Vec<Direction> {
        let all = [(Direction::Read, self.no_read), (Direction::Write, self.no_write)];
        all.into_iter().filter_map(|(direction, left_out)| (!left_out).then_some(direction)).collect()
    }

    fn check(&self, problems: &mut Problems) {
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
            tracing::warn!("--{flag} has no effect: --from_logs measures nothing");
        }
    }
}

pub fn run(arguments: &Arguments, mut problems: Problems, daemon: &Daemon) -> Result<()> {
    arguments.check(&mut problems);
    let (outcome, client) = match &arguments.from_logs {
        Some(directory) => {
            problems.finish()?;
            (logs::rank(directory, &arguments.directions())?, None)
        }
        None => {
            let points = sweep::points(arguments, &mut problems);
            let log_dir = arguments.log_dir.clone().unwrap_or("_aio_bench_logs".into());
            logs::check_writable(&log_dir, &mut problems);
            problems.finish()?;
            if !arguments.json {
                let folders: Vec<_> = arguments
                    .nvme_dir
                    .iter()
                    .map(|it| format!("'{}'", Printable(it.as_encoded_bytes())))
                    .collect();
                say(format_args!("Running DeepNVMe performance tuning on [{}]", folders.join(", ")))?;
            }
            let client = daemon.connect()?;
            (run::sweep(arguments, &points, &log_dir, daemon, &client)?, Some(client))
        }
    };

    // The result is printed even if it cannot be applied.
    let applied = match (arguments.apply, client) {
        (false, _) => Ok(Vec::new()),
        (true, client) => {
            client.map_or_else(|| daemon.connect(), Ok).and_then(|it| apply(arguments, &outcome, &it))
        }
    };
    let saved = applied.as_deref().unwrap_or_default();
    say(if arguments.json {
        outcome.as_json(saved).to_string()
    } else {
        outcome.as_text(arguments.verbose)
    })?;
    applied.map(drop)
}

fn apply(
    arguments: &Arguments,
    outcome: &Outcome,
    client: &Client,
) -> Result<Vec<proto::SaveProfileResponse>> {
    let best = outcome.best();
    let is_foreign = |tag: &String| {
        ["engine-", "random-on"].iter().any(|it| tag.starts_with(it)) && !tag.starts_with("engine-aio")
    };
    anyhow::ensure!(
        !best.extra.iter().any(is_foreign),
        "the best setting is not for large transfers through the daemon, so it is not applied"
    );
    // The speeds are those of all the directories together. Logs may be of others.
    let speed = |side: usize| {
        best.speeds[side]
            .filter(|_| arguments.from_logs.is_none())
            .map_or(0, |it| it.median as u64 / arguments.nvme_dir.len() as u64)
    };
    let mut notes = Vec::new();
    let [block, depth, parallel] =
        [best.settings.block_size, best.settings.queue_depth, best.settings.io_parallel].map(u64::from);
    let settings = best.settings.within_bounds([block, depth, parallel], &mut notes);
    notes.iter().for_each(|note| tracing::warn!("{note}"));
    let tuned = Some(proto::Tuned {
        tuning: Some(settings.into()),
        route: outcome.faster_route().unwrap_or(Route::Auto).into(),
        read_bytes_per_second: speed(0),
        write_bytes_per_second: speed(1),
    });
    let profile =
        proto::Profile { host: tuned.filter(|_| !arguments.gpu), gpu: tuned.filter(|_| arguments.gpu) };
    let mut saved: Vec<proto::SaveProfileResponse> = Vec::new();
    for folder in &arguments.nvme_dir {
        // Opening a file makes the drive known to the daemon.
        let probe =
            client.open(Open::write(FileRef::from(&**folder).join("gpuferry-tune")?, WriteMode::Atomic))?;
        let done = client.save_profile(probe.state().filesystem, profile)?;
        if let Some(costs) = outcome.copy_costs {
            futures::executor::block_on(client.as_async().save_copy_costs(probe.state().filesystem, costs))?;
        }
        client.close(probe)?;
        if !saved.contains(&done) {
            crate::tell(format_args!(
                "Saved the profile of drive {} as {}",
                done.drive,
                Printable(&done.path)
            ));
            saved.push(done);
        }
    }
    Ok(saved)
}
