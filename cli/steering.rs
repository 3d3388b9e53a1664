//! Listing and steering jobs over all the host's daemons, for `job` and `top`.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    time::Duration,
};

use anyhow::{Result, anyhow};
use futures::future::join_all;
use gpuferry_client::{
    Error,
    proto::{Job, JobControls, PriorityCap, steer_job_request::Action},
};
use gpuferry_os::{process::user_name, size, text::printable};

use crate::observe::{Source, amount, warn_of_missing};
use crate::print::{comma_list, only_if};

/// Parses a number of bytes a second, with or without "/s".
pub fn parse_rate(text: &str) -> Result<u64, String> {
    let text = text.trim().to_ascii_lowercase();
    match size::parse(text.strip_suffix("/s").unwrap_or(&text)) {
        Ok(0) => Err("a rate of 0 would allow nothing".into()),
        Ok(rate @ 1..1024) => Err(format!("{rate} bytes a second is too low; give a unit, as in {rate}M")),
        parsed => parsed.map_err(|_| "expected bytes a second, such as 500K, 100M or 1.5GiB/s".into()),
    }
}

/// Gives 0 for "none".
pub fn parse_limit(text: &str) -> Result<u64, String> {
    match text.trim().eq_ignore_ascii_case("none") {
        true => Ok(0),
        false => parse_rate(text).map_err(|why| format!("{why}; none lifts a limit")),
    }
}

pub fn parse_priority(text: &str) -> Result<PriorityCap, String> {
    text.trim().to_ascii_lowercase().parse()
}

/// Adds up what several daemons say of each job.
pub fn merge(jobs: impl IntoIterator<Item = Job>) -> Vec<Job> {
    let mut merged = BTreeMap::<String, Job>::new();
    for job in jobs {
        match merged.entry(job.id.clone()) {
            Entry::Occupied(known) => known.into_mut().merge(job),
            Entry::Vacant(place) => _ = place.insert(job),
        }
    }
    merged.into_values().collect()
}

/// Fails only if no daemon answers.
pub async fn list(sources: &[Source], measure: Duration) -> Result<Vec<Job>> {
    let asked = sources.iter().map(|source| source.ask(measure, async |client| client.jobs(measure).await));
    let (lists, failures): (Vec<_>, Vec<_>) = join_all(asked).await.into_iter().partition(Result::is_ok);
    let mut failures = failures.into_iter().filter_map(Result::err);
    if lists.is_empty() {
        failures.next_back().map_or(Ok(()), Err)?;
    }
    failures.for_each(|error| warn_of_missing(&error));
    Ok(merge(lists.into_iter().flatten().flatten()))
}

/// Asks each daemon, since those without a common peer directory do not tell each other. Returns the end of a
/// sentence that begins with the job.
pub async fn steer(sources: &[Source], id: &str, action: Action) -> Result<String> {
    let (mut controls, mut unknown) = (None, None);
    let asked =
        sources.iter().map(|it| it.ask(Duration::ZERO, async |client| client.steer_job(id, action).await));
    let mut failures = Vec::new();
    for result in join_all(asked).await {
        match result {
            Ok(now) => controls = Some(now),
            Err(error) if error.downcast_ref().is_some_and(|it: &Error| it.errno() == libc::ESRCH) => {
                unknown = Some(error)
            }
            Err(error) => failures.push(error),
        }
    }
    let Some(controls) = controls else {
        return Err(failures.pop().or(unknown).unwrap_or_else(|| anyhow!("no daemon was asked")));
    };
    let outcome = match action {
        Action::Cancel(_) => "is cancelled".into(),
        Action::BytesPerSecond(_) if controls.bytes_per_second == 0 => "has no limit".into(),
        Action::BytesPerSecond(_) => {
            format!("is limited to {}/s", amount(controls.bytes_per_second as f64, 1024.0))
        }
        Action::Priority(_) if controls.priority() == PriorityCap::None => {
            "chooses its own priorities".into()
        }
        Action::Priority(_) => format!("runs at priority {} at most", controls.priority()),
    };
    Ok(outcome + &String::from_iter(failures.iter().map(|error| format!(", but one daemon failed: {error}"))))
}

/// Those that the daemons can see, the busiest first.
pub fn pids(job: &Job) -> Vec<u32> {
    let mut processes = Vec::from_iter(job.processes.iter().filter(|process| process.pid != 0));
    processes.sort_by_key(|process| (std::cmp::Reverse(process.bytes), process.pid));
    processes.into_iter().map(|process| process.pid).collect()
}

/// Such as "17,18+2".
pub fn short_pids(job: &Job, most: usize) -> String {
    let all = pids(job);
    let more = all.len().saturating_sub(most);
    Vec::from_iter(all.iter().take(most).map(u32::to_string)).join(",")
        + &only_if(more > 0, format_args!("+{more}"))
}

/// Such as "3fa1c2d4 (train, user alice, PID 17)".
pub fn describe(job: &Job) -> String {
    let (pids, user) = (short_pids(job, 4), user_name(job.uid));
    let pids = only_if(!pids.is_empty(), format_args!(", PID {pids}"));
    let label =
        only_if(job.label != format!("user {}", job.uid), format_args!("{}, ", printable(&job.label)));
    format!("{:.8} ({label}user {}{pids})", job.id, printable(&user))
}

/// Such as "100M/s, bulk".
pub fn describe_controls(controls: JobControls) -> String {
    let (rate, cap) = (controls.bytes_per_second, controls.priority());
    let limit = (rate > 0).then(|| format!("{}/s", amount(rate as f64, 1024.0)));
    comma_list(limit.into_iter().chain((cap != PriorityCap::None).then(|| cap.to_string())))
}

#[test]
fn a_rate_is_read_as_people_type_it() {
    for text in ["100M", "100m", " 100 MB/s", "100MiB/S", "104857600"] {
        assert_eq!(parse_limit(text), Ok(100 << 20), "{text}");
    }
    assert_eq!(parse_limit(" None "), Ok(0));
    for (text, why) in
        [("0", "allow nothing"), ("100", "as in 100M"), ("1Gbit", "such as"), ("1,5G", "such as")]
    {
        assert!(parse_limit(text).unwrap_err().contains(why), "{text}");
    }
}
