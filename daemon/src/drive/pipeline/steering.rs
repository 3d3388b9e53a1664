//! Applies jobs' limits and priorities to a drive's transfers.
//!
//! A job that has spent its allowance is withdrawn from the scheduler, so it holds nobody else back. Its transfers
//! wait here, and return one at a time, in turn. The allowance is shared by all drives and daemons. After each chunk
//! a drive waits until that chunk has been earned, so the drives of a job take turns too.

use std::{collections::VecDeque, time::Duration};

use gpuferry_proto::PriorityCap;

use super::{Backend, Pipeline};
use crate::policy::{Owner, SteeredJob, max_chunk_at};

/// What is set on one job, and that job's state on this drive.
pub struct Steered {
    id: u64,
    slot: u32,
    limit: Option<u64>,
    cap: PriorityCap,
    next_issue: Duration,
    /// The keys of the transfers that wait for the allowance. Some may have ended since.
    held: VecDeque<usize>,
}

impl<B: Backend> Pipeline<B> {
    /// Replaces all that is set on jobs. It applies from each transfer's next chunk.
    pub fn steer(&mut self, jobs: &[SteeredJob]) {
        let before = std::mem::take(&mut self.steered);
        self.steered.extend(jobs.iter().filter(|job| job.has_controls()).map(|job| {
            let (id, slot, limit, cap) = (job.id, job.slot, job.limit(), job.priority_cap());
            // No change gives a job a free chunk, since its user may make as many as they like.
            let next_issue = match before.iter().find(|it| (it.id, it.limit) == (id, limit)) {
                Some(unchanged) => unchanged.next_issue,
                None => limit.map_or(Duration::ZERO, |rate| self.backend.spend(slot, 0, rate, self.now)),
            };
            Steered { id, slot, limit, cap, next_issue, held: VecDeque::new() }
        }));
        for key in Vec::from_iter(self.transfers.iter().map(|(key, _)| key)) {
            let owner = self.with_cap(self.transfers[key].plan.owner);
            let active = &mut self.transfers[key];
            self.scheduler.withdraw(&active.owner, active.arrival, self.now);
            (active.owner, active.is_held) = (owner, false);
            self.schedule_or_finish(key);
        }
    }

    /// The owner that the scheduler is to see.
    pub(super) fn with_cap(&self, owner: Owner) -> Owner {
        let job = self.steered.iter().find(|job| job.id == owner.job_id);
        Owner { priority: job.map_or(owner.priority, |job| job.cap.apply(owner.priority)), ..owner }
    }

    /// The largest chunk that a transfer's job may issue now. If there is none, the transfer waits here.
    pub(super) fn allowance_for(&mut self, key: usize) -> Option<u64> {
        let active = &mut self.transfers[key];
        let Some((job, rate)) = limit_of(&mut self.steered, &active.owner) else { return Some(u64::MAX) };
        if job.next_issue <= self.now {
            return Some(max_chunk_at(rate));
        }
        self.scheduler.withdraw(&active.owner, active.arrival, self.now);
        active.is_held = true;
        job.held.push_back(key);
        None
    }

    /// Charges a transfer's job for a chunk.
    pub(super) fn spend_allowance(&mut self, key: usize, bytes: u64) {
        if let Some((job, rate)) = limit_of(&mut self.steered, &self.transfers[key].owner) {
            job.next_issue = self.backend.spend(job.slot, bytes, rate, self.now);
        }
    }

    /// Gives the scheduler one waiting transfer of each job that may issue again. Returns whether there was any.
    pub(super) fn release_held(&mut self) -> bool {
        let mut has_released = false;
        for job in self.steered.iter_mut().filter(|job| job.next_issue <= self.now) {
            while let Some(key) = job.held.pop_front() {
                let Some(active) = self.transfers.get_mut(key).filter(|active| active.is_held) else {
                    continue;
                };
                active.is_held = false;
                if active.has_more() {
                    self.scheduler.ready(&active.owner, active.arrival, key, self.now);
                    has_released = true;
                    break;
                }
            }
        }
        has_released
    }

    /// When `release_held` next has something to do.
    pub(super) fn next_release(&self) -> Option<Duration> {
        self.steered.iter().filter(|job| !job.held.is_empty()).map(|job| job.next_issue).min()
    }
}

fn limit_of<'a>(steered: &'a mut [Steered], owner: &Owner) -> Option<(&'a mut Steered, u64)> {
    let job = steered.iter_mut().find(|job| job.id == owner.job_id && !owner.is_for_sharing)?;
    job.limit.map(|rate| (job, rate))
}
