//! Who a session works for, and how that client's work is charged and reported.

use std::sync::Arc;

use gpuferry_proto::{Completion, Labels, Priority, WatchResponse};

use super::{context::SessionContext, tables::Operation};
use crate::base::{JobCounters, Result};
use crate::policy::Owner;
use crate::resource::{Caller, Charge, Resource};

pub struct Client {
    pub context: Arc<SessionContext>,
    pub caller: Arc<Caller>,
    /// A unique id of the stream.
    pub number: u64,
    pub labels: Labels,
    /// The metrics of its Slurm job or pod.
    job_counters: Option<Arc<JobCounters>>,
}

impl Client {
    pub fn new(context: Arc<SessionContext>, caller: Arc<Caller>, number: u64) -> Self {
        let measured = context.events.metrics.as_ref().zip(caller.job.scheduled.as_ref());
        let job_counters = measured.map(|(metrics, job)| metrics.job_counters(job));
        Self { context, caller, number, labels: Labels::default(), job_counters }
    }

    pub fn job_name(&self) -> &str {
        if self.labels.job.is_empty() { &self.caller.job.name } else { &self.labels.job }
    }

    pub fn owner(&self, priority: Priority) -> Owner {
        Owner { priority, job: self.caller.job.key, connection: self.number, limit: None }
    }

    pub fn charge(&self, resource: Resource, amount: u64) -> Result<Charge> {
        self.context.ledger.charge(self.caller.peer.uid, resource, amount)
    }

    /// Adds a completion to the statistics and metrics, and sends it to the Watch streams.
    pub fn record(&self, operation: &Operation, completion: &Completion) {
        let Operation { tracker, direction, priority, .. } = operation;
        self.job_counters.iter().for_each(|job| job.record(*direction, completion.bytes));
        self.context.events.record(self.caller.peer.uid, tracker.drive(), *direction, completion, || {
            let label = operation.label.clone().unwrap_or_default();
            WatchResponse {
                folder: label.folder.clone(),
                path: label.path.clone(),
                device: operation.device.name().into(),
                job: self.job_name().into(),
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
