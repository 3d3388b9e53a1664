//! The job that a session's client belongs to, and what is set on that job.

use std::{
    cmp::Reverse,
    sync::{Arc, OnceLock},
};

use gpuferry_os::process;
use gpuferry_proto::Error;

use crate::base::Workers;
use crate::resource::{Account, Caller, Jobs};

pub struct Membership {
    jobs: Arc<Jobs>,
    pub account: Arc<Account>,
    /// When the client's process had started at the latest, in nanoseconds since the host booted.
    started: u64,
    pub command: Arc<OnceLock<String>>,
    label: String,
    /// When the client first named a file. From then on, a new label cannot move it to another job.
    first_work: Option<u64>,
    /// The version of the steered jobs from which the fields below come.
    version: Option<u64>,
    slot: Option<u32>,
    pub is_limited: bool,
    /// Once this is set, it stays.
    pub cancelled: Option<Error>,
}

fn join(jobs: &Jobs, caller: &Caller, started: u64, label: &str) -> Arc<Account> {
    let (steered, own) = (jobs.steered(), caller.job.id(label));
    let absorbing = steered.iter().filter(|job| job.absorbs(caller.job.key, started));
    let strictest =
        absorbing.min_by_key(|job| (job.limit().unwrap_or(u64::MAX), Reverse(job.priority_cap())));
    match strictest.filter(|_| !steered.iter().any(|job| job.id == own && job.held_since.is_some())) {
        Some(job) => jobs.accounts.join(job.id, caller, &job.label),
        None => jobs.accounts.join(own, caller, if label.is_empty() { &caller.job.name } else { label }),
    }
}

impl Membership {
    /// `workers` are the client's own, since a process can make the read of its command line wait.
    pub fn new(jobs: Arc<Jobs>, caller: &Caller, workers: &Workers) -> Self {
        let (pid, now) = (caller.peer.pid, process::uptime());
        let started = process::started_by(pid).map_or(now, |time| time.min(now)).as_nanos() as u64;
        let command = Arc::<OnceLock<_>>::default();
        let (found, all) = (command.clone(), jobs.clone());
        workers.spawn(move || {
            all.forget_expired();
            found.get_or_init(|| process::command_line(pid).unwrap_or_default());
        });
        let (label, first_work, version, slot, is_limited, cancelled) = Default::default();
        let account = join(&jobs, caller, started, "");
        Self { jobs, account, started, command, label, first_work, version, slot, is_limited, cancelled }
    }

    pub fn set_label(&mut self, caller: &Caller, label: &str) {
        if !self.has_worked() {
            self.label = label.into();
            self.join_again(caller);
        }
    }

    fn join_again(&mut self, caller: &Caller) {
        self.jobs.accounts.leave(self.account.id, self.has_worked());
        self.account = join(&self.jobs, caller, self.started, &self.label);
    }

    pub fn has_worked(&self) -> bool {
        self.first_work.is_some()
    }

    /// Returns whether this is the client's first work.
    pub fn begin_work(&mut self) -> bool {
        let is_first = !self.has_worked();
        self.first_work.get_or_insert_with(|| process::uptime().as_nanos() as u64);
        is_first
    }

    /// Looks for changes to what is set on the job, and returns whether there may have been any. Until the client
    /// has worked, its label may yet show that it belongs to another job.
    pub fn refresh(&mut self, caller: &Caller) -> bool {
        let Some(first_work) = self.first_work else { return false };
        let version = Some(self.jobs.version());
        let has_changed = std::mem::replace(&mut self.version, version) != version;
        if has_changed {
            let (steered, own) = (self.jobs.steered(), caller.job.id(&self.label));
            let is_held = steered.iter().any(|job| job.id == self.account.id && job.held_since.is_some());
            if self.account.id != own && !is_held {
                self.join_again(caller);
            }
            let job = steered.iter().find(|job| job.id == self.account.id);
            (self.slot, self.is_limited) =
                (job.map(|it| it.slot), job.is_some_and(|it| it.limit().is_some()));
            // Without a label or a scheduler, a job's processes may have nothing to do with each other. A cancel
            // then spares those that no list can have shown.
            let is_named =
                self.account.id == own && (!self.label.is_empty() || caller.job.scheduled.is_some());
            let member_since = if is_named { self.started } else { first_work };
            self.cancelled = self.cancelled.take().or_else(|| job?.cancellation(member_since));
        }
        self.slot.inspect(|&slot| self.jobs.note_request(slot));
        has_changed
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.jobs.accounts.leave(self.account.id, self.has_worked());
    }
}
