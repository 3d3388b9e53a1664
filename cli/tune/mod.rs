//! `gpuferry tune`: finds the settings with the best sum of read and write speed.

mod arguments;
mod fixed_costs;
mod logs;
mod outcome;
mod run;
mod sweep;
mod text;
mod tournament;

use anyhow::Result;
pub use arguments::Arguments;
use gpuferry_client::{FileRef, Open, Route, WriteMode, blocking::Client, proto};
use gpuferry_os::text::{Printable, printable};
use outcome::Outcome;

use crate::{connect::Daemon, print, usage::Problems};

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
                let quoted = arguments.nvme_dir.iter().map(|it| format!("'{}'", printable(it)));
                let folders = print::comma_list(quoted);
                print::result(format_args!("Running DeepNVMe performance tuning on [{folders}]"))?;
            }
            let client = daemon.connect()?;
            (run::sweep(arguments, &points, &log_dir, daemon, &client)?, Some(client))
        }
    };

    // The result is printed even if it cannot be applied.
    let connect = || client.map_or_else(|| daemon.connect(), Ok);
    let applied = if arguments.apply {
        connect().and_then(|it| apply(arguments, &outcome, &it))
    } else {
        Ok(Vec::new())
    };
    match arguments.json {
        true => print::result(outcome.as_json(applied.as_deref().unwrap_or_default()))?,
        false => print::result(outcome.as_text(arguments.verbose))?,
    }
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
    // Speeds from logs are not stored, since they may have been measured on other drives.
    let [read, write] =
        if arguments.from_logs.is_none() { best.per_folder(arguments.nvme_dir.len()) } else { [0; 2] };
    let mut notes = Vec::new();
    let [block, depth, parallel] =
        [best.settings.block_size, best.settings.queue_depth, best.settings.io_parallel].map(u64::from);
    let settings = best.settings.within_bounds([block, depth, parallel], &mut notes);
    notes.iter().for_each(|note| tracing::warn!("{note}"));
    let tuned = Some(proto::Tuned {
        tuning: Some(settings.into()),
        route: outcome.faster_route().unwrap_or(Route::Auto).into(),
        read_bytes_per_second: read,
        write_bytes_per_second: write,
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
            print::progress(format_args!(
                "Saved the profile of drive {} as {}",
                done.drive,
                Printable(&done.path)
            ));
            saved.push(done);
        }
    }
    Ok(saved)
}
