//! `gpuferry job`.

mod choose;
mod list;

use std::time::Duration;

use anyhow::Result;
use gpuferry_client::proto::{CancelJob, PriorityCap, steer_job_request::Action};

use crate::connect::Daemon;
use crate::observe::{self, Source};
use crate::{print, steering};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List your jobs, or as an operator everyone's, fastest first
    List(list::Arguments),
    /// Limit a job's reads and writes together, over all the host's daemons
    Limit {
        #[command(flatten)]
        job: Chosen,
        /// Bytes a second, such as 100M, or none
        #[arg(value_name = "RATE", value_parser = steering::parse_limit)]
        rate: u64,
    },
    /// Run a job's transfers at no more than this priority, whatever they ask for
    Priority {
        #[command(flatten)]
        job: Chosen,
        /// normal, bulk or none
        #[arg(value_name = "PRIORITY", value_parser = steering::parse_priority)]
        priority: PriorityCap,
    },
    /// Fail the unfinished and later transfers of a job's present processes. No process is killed
    Cancel {
        #[command(flatten)]
        job: Chosen,
    },
}

#[derive(clap::Args)]
pub struct Chosen {
    /// The job's id or the start of it, one of its PIDs, its label, or its Slurm job id or pod UID
    #[arg(value_name = "JOB")]
    job: String,
}

pub fn run(command: &Command, daemon: &Daemon) -> Result<()> {
    let (Chosen { job }, action) = match command {
        Command::List(arguments) => return list::run(arguments, daemon),
        Command::Limit { job, rate } => (job, Action::BytesPerSecond(*rate)),
        Command::Priority { job, priority } => (job, Action::Priority((*priority).into())),
        Command::Cancel { job } => (job, Action::Cancel(CancelJob {})),
    };
    observe::run(async {
        let sources = Source::all(daemon).await?;
        let jobs = steering::list(&sources, Duration::ZERO).await?;
        let job = choose::choose(&jobs, job)?;
        let outcome = steering::steer(&sources, &job.id, action).await?;
        print::result(format_args!("job {} {outcome}", steering::describe(job)))
    })
}
