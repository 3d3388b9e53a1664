//! `gpuferry bench`: one worker process for each mapping repeatedly reads or writes a file with its buffer.

mod arguments;
mod data;
mod engines;
mod existing;
mod files;
mod locality;
mod measure;
mod plan;
mod report;
mod stats;
mod worker;
mod workers;

use anyhow::Result;
pub use arguments::Arguments;
pub use measure::Measured;
pub use plan::{Pass, Plan, Settings};
pub use report::ds_io_lines;
pub use worker::work;
pub use workers::Workers;

use crate::{connect::Daemon, print, usage::Problems};

pub fn run(arguments: &Arguments, mut problems: Problems, daemon: &Daemon) -> Result<()> {
    let mut plan = arguments.plan(&mut problems);
    problems.finish()?;
    let client = daemon.connect()?;
    existing::choose_files(&mut plan, &client)?;
    plan.notes.iter().for_each(|note| tracing::warn!("{note}"));
    let measured = Measured::run(&mut Workers::start(&plan, daemon, &client)?, &plan)?;
    measured.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
    match arguments.json {
        true => print::result(report::as_json(&plan, &measured)),
        false => print::result(report::as_text(&plan, &measured, client.as_async().is_private())),
    }
}
