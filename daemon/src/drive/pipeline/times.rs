//! Samples what each job's work on a drive is waiting for, as a profiler does. It costs nothing for each chunk.
//!
//! A moment is divided between the drive and the copy as the job's bytes in flight are. Of the drive's part, the
//! fraction of the drive's queue that other jobs fill counts as waiting for its share. So does the whole of a moment
//! in which the job has work and nothing in flight.

use std::time::Duration;

use gpuferry_proto::JobTimes;
use slab::Slab;

use super::chunk::{InFlightChunk, Stage};
use super::{active::Active, pool::PoolKey};
use crate::policy::Scheduler;

const PERIOD: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct Sampler {
    next: Duration,
    /// This is kept so that a sample allocates nothing.
    jobs: Vec<Seen>,
}

struct Seen {
    id: u64,
    key: u64,
    /// Its bytes in flight on the drive, and in copies to or from a GPU.
    bytes: [u64; 2],
}

impl Sampler {
    /// Reports each job's times for the samples that are due.
    pub fn sample<T>(
        &mut self,
        transfers: &Slab<Active<T>>,
        in_flight: &Slab<InFlightChunk>,
        scheduler: &Scheduler,
        now: Duration,
        mut report: impl FnMut(u64, JobTimes),
    ) {
        let Self { next, jobs } = self;
        let Some(late) = now.checked_sub(*next) else { return };
        let span =
            Duration::from_nanos(((late.as_nanos() / PERIOD.as_nanos() + 1) * PERIOD.as_nanos()) as u64);
        *next += span;
        jobs.clear();
        for (_, active) in transfers {
            if jobs.iter().all(|job| job.id != active.owner.job_id) {
                jobs.push(Seen { id: active.owner.job_id, key: active.owner.job, bytes: [0; 2] });
            }
        }
        for (_, flight) in in_flight {
            let is_gpu_copy = matches!(flight.stage, Stage::CopyToSlot | Stage::CopyFromSlot(_))
                && flight.slot.is_some_and(|slot| slot.pool != PoolKey::Host);
            let id = transfers[flight.transfer].owner.job_id;
            for job in jobs.iter_mut().filter(|job| job.id == id) {
                job.bytes[usize::from(is_gpu_copy)] += flight.chunk.len;
            }
        }
        let on_drive: u64 = jobs.iter().map(|job| job.bytes[0]).sum();
        for &Seen { id, key, bytes: [own, copying] } in &*jobs {
            let part =
                |time: u64, part: u64, whole: u64| (time as f64 * part as f64 / whole.max(1) as f64) as u64;
            let whole = span.as_nanos() as u64;
            let copy_ns = part(whole, copying, own + copying);
            let drive_ns = part(whole - copy_ns, own, on_drive + scheduler.queued_by_peers(key));
            report(id, JobTimes { share_ns: whole - copy_ns - drive_ns, drive_ns, copy_ns });
        }
    }
}
