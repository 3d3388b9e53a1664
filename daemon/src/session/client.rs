//! Who a session works for, and how that client's work is charged and reported.

use std::sync::Arc;

use gpuferry_proto::{Completion, Direction, Labels, Priority, WatchResponse};

use super::{context::SessionContext, job::Membership, tables::Operation};
use crate::base::{JobCounters, Result, Workers};
use crate::policy::Owner;
use crate::resource::{Caller, Charge, Resource};

pub struct Client {
    pub context: Arc<SessionContext>,
    pub caller: Arc<Caller>,
    /// A unique id of the stream.
    pub number: u64,
    pub labels: Labels,
    pub job: Membership,
    /// The bytes that it has added to its job's account.
    pub bytes: u64,
    /// The metrics of its Slurm job or pod.
    job_counters: Option<Arc<JobCounters>>,
}

impl Client {
    pub fn new(context: Arc<SessionContext>, caller: Arc<Caller>, number: u64, workers: &Workers) -> Self {
        let measured = context.events.metrics.as_ref().zip(caller.job.scheduled.as_ref());
        let job_counters = measured.map(|(metrics, job)| metrics.job_counters(job));
        let job = Membership::new(context.jobs.clone(), &caller, workers);
        Self { context, caller, number, labels: Labels::default(), job, bytes: 0, job_counters }
    }

    /// Refuses new work if the daemon is stopping, or the client has been cancelled.
    pub fn check_may_work(&self) -> Result<()> {
        self.job.cancelled.clone().map_or_else(|| self.context.check_running(), Err)
    }

    pub fn job_id(&self) -> String {
        gpuferry_proto::format_job_id(self.job.account.id)
    }

    pub fn count_bytes(&mut self, direction: Direction, bytes: u64) {
        self.bytes += bytes;
        self.job.account.add_bytes(direction, bytes);
    }

    pub fn job_name(&self) -> &str {
        if self.labels.job.is_empty() { &self.caller.job.name } else { &self.labels.job }
    }

    pub fn owner(&self, priority: Priority) -> Owner {
        let (job, job_id) = (self.caller.job.key, self.job.account.id);
        Owner { priority, job, job_id, connection: self.number, ..Owner::default() }
    }

    pub fn charge(&self, resource: Resource, amount: u64) -> Result<Charge> {
        self.context.ledger.charge(self.caller.peer.uid, resource, amount)
    }

    /// Adds an operation's completions to the statistics and metrics, and sends them to the Watch streams.
    pub fn record(&mut self, operation: &Operation, completions: &[Completion]) {
        let Operation { tracker, direction, priority, counted, .. } = operation;
        self.count_bytes(
            *direction,
            completions.iter().map(|it| it.bytes).sum::<u64>().saturating_sub(*counted),
        );
        if let Some(job) = &self.job_counters {
            completions.iter().for_each(|completion| job.record(*direction, completion.bytes));
        }
        self.context.events.record(self.caller.peer.uid, tracker.drive(), *direction, completions, || {
            let label = operation.label.clone().unwrap_or_default();
            WatchResponse {
                folder: label.folder.clone(),
                path: label.path.clone(),
                device: operation.device.name().into(),
                job: self.job_name().into(),
                job_id: self.job_id(),
                scheduled_job: self.caller.job.scheduled.clone(),
                direction: (*direction).into(),
                priority: (*priority).into(),
                pid: self.caller.peer.pid,
                labels: Some(self.labels.clone()),
                ..WatchResponse::default()
            }
        });
    }
}
