//! Answers ListJobs and SteerJob.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use gpuferry_os::{process::user_name, size, text::printable};
use gpuferry_proto::{self as proto, Error, steer_job_request::Action};

use crate::base::{Result, invalid};
use crate::policy::{Actor, SteeredJob};
use crate::resource::Caller;
use crate::session::SessionContext;

/// A job is listed for this long after its last client, so that a loop of short commands can be seen.
const LISTED_AFTER_END: Duration = Duration::from_secs(2);
const MAX_MEASURE_MS: u32 = 10_000;
/// With the longest commands, this many fit gRPC's usual limit on a message. Further processes have only their PIDs.
const MAX_COMMANDS: usize = 2048;

pub struct Asker {
    pub caller: Arc<Caller>,
    pub is_operator: bool,
}

struct Found {
    job: proto::Job,
    key: u64,
    is_the_askers: bool,
    is_listed: bool,
}

/// Every job that the asker may see.
async fn gather(context: &SessionContext, asker: &Asker) -> BTreeMap<u64, Found> {
    // The sessions come first, since they add the bytes of unfinished transfers to the accounts.
    let (clients, peer) = (context.sessions.clients().await, asker.caller.peer);
    let mut all = BTreeMap::new();
    for (account, since_left) in context.jobs.accounts.all() {
        let job = account.describe();
        let is_listed = since_left < LISTED_AFTER_END && job.bytes() > 0;
        all.insert(
            account.id,
            Found { job, key: account.key, is_the_askers: account.uid == peer.uid, is_listed },
        );
    }
    for steered in context.jobs.steered().iter() {
        let found = all.entry(steered.id).or_insert_with(|| {
            let (id, uid, label) = (proto::format_job_id(steered.id), steered.uid, steered.label.clone());
            let job = proto::Job { id, uid, label, ..proto::Job::default() };
            Found { job, key: steered.key, is_the_askers: uid == peer.uid, is_listed: false }
        });
        found.is_listed |= steered.has_controls();
        found.job.controls = Some(steered.describe());
    }
    // The command that asks is a client too.
    let clients = clients.into_iter().filter(|client| client.has_worked || client.process.pid != peer.pid);
    for (index, mut client) in clients.enumerate() {
        let Some(Found { job, is_the_askers, is_listed, .. }) = all.get_mut(&client.job) else { continue };
        (*is_the_askers, *is_listed) = (*is_the_askers || client.uid == peer.uid, true);
        job.unfinished += client.unfinished;
        job.unfinished_bytes += client.unfinished_bytes;
        if job.scheduled_job.is_some() && !client.label.is_empty() {
            job.label = client.label;
        }
        if index >= MAX_COMMANDS {
            client.process.command.clear();
        }
        match job.processes.iter_mut().find(|it| it.pid == client.process.pid) {
            Some(known) => known.bytes += client.process.bytes,
            None => job.processes.push(client.process),
        }
    }
    all.retain(|_, found| asker.is_operator || found.is_the_askers);
    all
}

pub async fn list(context: &SessionContext, asker: &Asker, measure_ms: u32) -> Vec<proto::Job> {
    let (mut all, started) = (gather(context, asker).await, Instant::now());
    if measure_ms > 0 {
        tokio::time::sleep(Duration::from_millis(measure_ms.min(MAX_MEASURE_MS).into())).await;
        let before = std::mem::replace(&mut all, gather(context, asker).await);
        for (id, Found { job, .. }) in &mut all {
            job.measure_since(before.get(id).map(|found| &found.job), started.elapsed());
        }
    }
    all.into_values().filter(|found| found.is_listed).map(|found| found.job).collect()
}

pub async fn steer(
    context: &SessionContext,
    asker: &Asker,
    request: proto::SteerJobRequest,
) -> Result<proto::JobControls> {
    let action = request.action.ok_or_else(|| invalid("the action is empty, or newer than this daemon"))?;
    let what = match action {
        Action::BytesPerSecond(0) => "lift the limit".into(),
        Action::BytesPerSecond(rate) => format!("limit to {}/s", size::format(rate)),
        Action::Priority(cap) => {
            format!("set the priority to {}", proto::PriorityCap::try_from(cap).unwrap_or_default())
        }
        Action::Cancel(_) => "cancel".into(),
    };
    let (peer, is_operator, jobs) = (asker.caller.peer, asker.is_operator, context.jobs.clone());
    let id = format!("{:.32}", printable(&request.id).to_string());
    let found = gather(context, asker).await.into_iter().find(|(_, found)| found.job.id == id);
    let change = move || {
        let actor = Actor { uid: peer.uid, name: user_name(peer.uid), is_operator };
        let by = printable(&actor.name).to_string();
        let refused = |error: &Error| tracing::warn!(job = ?id, action = what, ?by, by_uid = peer.uid, by_pid = peer.pid, "refused to steer a job: {error}");
        let whose = if is_operator { "" } else { " of yours, and only operators steer others'" };
        let unknown =
            || Error::new(libc::ESRCH, format!("there is no job {id}{whose}; see `gpuferry job list`"));
        let (number, Found { job, key, .. }) = found.ok_or_else(unknown).inspect_err(refused)?;
        let new = SteeredJob { id: number, key, uid: job.uid, label: job.label, ..SteeredJob::default() };
        let changed = jobs.steer(&new, action, &actor).inspect_err(refused)?;
        let label = printable(&new.label).to_string();
        tracing::info!(job = ?id, ?label, uid = new.uid, action = what, ?by, by_uid = peer.uid, by_pid = peer.pid, "steered a job");
        Ok(changed.describe())
    };
    let changed = tokio::task::spawn_blocking(change).await;
    // The sessions look at the job as they report, so a cancel has taken effect here before it is answered.
    context.sessions.clients().await;
    changed.map_err(|error| Error::new(libc::EIO, error.to_string()))?
}
