//! Applies jobs' limits and priorities to a drive's transfers.
//!
//! A job that has spent its allowance is withdrawn from the scheduler, so it holds nobody else back. Its transfers
//! wait here, and return one at a time, in turn. The allowance is shared by all drives and daemons. After each chunk
//! a drive waits until that chunk has been earned, so the drives of a job take turns too.

use std::{collections::VecDeque, time::Duration};

use gpuferry_proto::PriorityCap;

use super::backend::Backend;
use crate::policy::{Owner, SteeredJob, max_chunk_at};

/// What is set on one job, and that job's state on this drive.
struct Steered {
    id: u64,
    slot: u32,
    limit: Option<u64>,
    cap: PriorityCap,
    next_issue: Duration,
    /// The keys of the transfers that wait for the allowance. Some may have ended since.
    held: VecDeque<usize>,
}

#[derive(Default)]
pub struct Steering(Vec<Steered>);

impl Steering {
    /// Replaces all that is set on jobs, and forgets the transfers that wait.
    pub fn replace(&mut self, jobs: &[SteeredJob], backend: &mut impl Backend, now: Duration) {
        let before = std::mem::take(&mut self.0);
        self.0.extend(jobs.iter().filter(|job| job.has_controls()).map(|job| {
            let (id, slot, limit, cap) = (job.id, job.slot, job.limit(), job.priority_cap());
            // No change gives a job a free chunk, since its user may make as many as they like.
            let next_issue = match before.iter().find(|it| (it.id, it.limit) == (id, limit)) {
                Some(unchanged) => unchanged.next_issue,
                None => limit.map_or(Duration::ZERO, |rate| backend.spend(slot, 0, rate, now)),
            };
            Steered { id, slot, limit, cap, next_issue, held: VecDeque::new() }
        }));
    }

    /// The owner that the scheduler is to see.
    pub fn with_cap(&self, owner: Owner) -> Owner {
        let job = self.0.iter().find(|job| job.id == owner.job_id);
        Owner { priority: job.map_or(owner.priority, |job| job.cap.apply(owner.priority)), ..owner }
    }

    /// The largest chunk that a transfer's job may issue now. If there is none, the transfer waits here.
    pub fn allow_or_hold(&mut self, owner: &Owner, key: usize, now: Duration) -> Option<u64> {
        let Some((job, rate)) = self.limit_of(owner) else { return Some(u64::MAX) };
        if job.next_issue <= now {
            return Some(max_chunk_at(rate));
        }
        job.held.push_back(key);
        None
    }

    /// Charges a transfer's job for a chunk.
    pub fn spend(&mut self, owner: &Owner, bytes: u64, backend: &mut impl Backend, now: Duration) {
        if let Some((job, rate)) = self.limit_of(owner) {
            job.next_issue = backend.spend(job.slot, bytes, rate, now);
        }
    }

    /// Offers `resume` the waiting transfers of each job that may issue again, until it takes one of that job's.
    /// Returns whether it took any.
    pub fn release(&mut self, now: Duration, mut resume: impl FnMut(usize) -> bool) -> bool {
        let mut has_released = false;
        for job in self.0.iter_mut().filter(|job| job.next_issue <= now) {
            has_released |= std::iter::from_fn(|| job.held.pop_front()).any(&mut resume);
        }
        has_released
    }

    /// When `release` next has something to do.
    pub fn next_release(&self) -> Option<Duration> {
        self.0.iter().filter(|job| !job.held.is_empty()).map(|job| job.next_issue).min()
    }

    fn limit_of(&mut self, owner: &Owner) -> Option<(&mut Steered, u64)> {
        let job = self.0.iter_mut().find(|job| job.id == owner.job_id && !owner.is_for_sharing)?;
        job.limit.map(|rate| (job, rate))
    }
}
