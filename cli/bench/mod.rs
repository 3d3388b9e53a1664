//! `gpuferry bench`: a client process for each mapping moves its buffer to or from a file, again and again.

mod arguments;
mod workers;
mod data;
mod engines;
mod files;
mod locality;
mod measure;
mod plan;
mod report;
mod stats;
mod worker;

use anyhow::Result;
pub use arguments::Arguments;
pub use workers::{Crew, Interrupted};
pub use measure::Measured;
pub use plan::{Pass, Plan, Settings};
pub use report::{GIB, ds_io_lines};
pub use worker::work;

use crate::{connect::Daemon, say, usage::Problems};

pub fn run(arguments: &Arguments, mut problems: Problems, daemon: &Daemon) -> Result<()> {
    let plan = arguments.plan(&mut problems);
    problems.finish()?;
    plan.notes.iter().for_each(|note| tracing::warn!("{note}"));
    let client = daemon.connect()?;
    let measured = measure(&mut Crew::start(&plan, daemon, &client)?, &plan)?;
    measured.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
    match arguments.json {
        true => say(report::as_json(&plan, &measured)),
        false => say(report::as_text(&plan, &measured, client.as_async().is_private())),
    }
}

/// Runs a plan's warm-up and timed loops.
pub fn measure(crew: &mut Crew, plan: &Plan) -> Result<Measured> {
    let mut measured = Measured::default();
    (0..plan.warmup_loops).try_for_each(|_| measured.run_loop(crew, plan.pass, plan.time_limit))?;
    if !plan.include_warmup {
        measured = Measured::default();
    }
    let started = std::time::Instant::now();
    for _ in 0..plan.loops {
        let left = || plan.time_limit.map(|limit| limit.saturating_sub(started.elapsed()));
        measured.run_loop(crew, plan.pass, left())?;
        if left().is_some_and(|left| left.is_zero()) {
            break;
        }
    }
    Ok(measured)
}
