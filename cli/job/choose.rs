//! Finds the job that an operator means.

use anyhow::{Result, bail};
use gpuferry_client::proto::Job;
use gpuferry_os::text::printable;

use crate::steering::describe;

/// A shorter start of an id would too often be a mistyped PID.
const MIN_PREFIX: usize = 8;

fn matches(job: &Job, text: &str) -> bool {
    let (id, pid) = (text.to_ascii_lowercase(), text.parse().ok().filter(|&pid| pid != 0));
    (id.len() >= MIN_PREFIX && job.id.starts_with(&id))
        || job.processes.iter().any(|process| Some(process.pid) == pid)
        || job.scheduled_job.as_ref().is_some_and(|it| it.id == text || it.name() == text)
        || job.label == text
}

/// A whole id comes first. Otherwise the text must fit only one job, since any user can choose a label that
/// looks like another job's PID.
pub fn choose<'a>(jobs: &'a [Job], text: &str) -> Result<&'a Job> {
    if let Some(job) = jobs.iter().find(|job| job.id.eq_ignore_ascii_case(text.trim())) {
        return Ok(job);
    }
    match Vec::from_iter(jobs.iter().filter(|job| matches(job, text) || matches(job, text.trim())))[..] {
        [only] => Ok(only),
        [] => bail!(
            "no job that you may steer has the id, PID or label '{}'; see `gpuferry job list`. Only root and the operator_group steer other users' jobs",
            printable(text)
        ),
        ref several => {
            let lines = several.iter().map(|job| format!("\n  {}  is {}", job.id, describe(job)));
            bail!("'{}' fits several jobs; give a whole id:{}", printable(text), String::from_iter(lines))
        }
    }
}

#[test]
fn a_job_is_chosen_by_any_of_its_names_unless_another_has_that_too() {
    use gpuferry_client::proto::{JobScheduler, Process, ScheduledJob};
    let job = |id: &str, label: &str, pid| Job {
        id: id.into(),
        label: label.into(),
        processes: vec![Process { pid, ..Process::default() }],
        ..Job::default()
    };
    let slurm = Some(ScheduledJob { scheduler: JobScheduler::Slurm.into(), id: "42".into() });
    let jobs = [
        Job { scheduled_job: slurm, ..job("00000001aaaaaaaa", "train", 700) },
        job("00000002bbbbbbbb", "800", 0),
        job("00000002cccccccc", "00000001aaaaaaaa", 800),
    ];
    let found = |text| choose(&jobs, text).map(|job| &job.id[15..]).map_err(|error| error.to_string());
    for text in ["00000001AAAAAAAA", "00000001", "train", " 700", "42", "job_42"] {
        assert_eq!(found(text), Ok("a"), "{text}");
    }
    assert_eq!(found("00000002c"), Ok("c"));
    for (text, why) in
        [("800", "several"), ("00000002", "several"), ("0", "no job"), ("0000", "no job"), ("", "no job")]
    {
        assert!(found(text).unwrap_err().contains(why), "{text}");
    }
}
