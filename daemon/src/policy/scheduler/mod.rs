//! Decides which transfer issues a drive's next chunk, and how large it may be. It is pure: it is handed
//! events and the time, and returns decisions. `docs/scheduling.md` describes the rules for users.
//!
//! A drive serves its own queue roughly in order, so the bytes that a client has in that queue decide both
//! its share of the drive and the delay that it causes others. Every rule here is therefore a cap on those
//! bytes. The unit is the *short queue*: the bytes that the drive moves in its configured queue time.

mod floor;
mod meter;
mod rates;
mod shares;
#[cfg(test)]
mod simulation;

use std::{collections::BTreeMap, time::Duration};

use gpuferry_proto::Priority;
use meter::{MIN_NETWORK_WINDOW, MIN_WINDOW, Meter};
use rates::{MAX_WAIT, Queue, Rates, burst_bytes};
pub use rates::{RateLimit, change_rate, spend};
pub use shares::Demand;
use shares::{IDLE_TIMEOUT, Load, Scale, Shares};

/// The most chunks that each priority has in flight on a drive.
pub const MAX_CHUNKS: u32 = 256;

/// The most chunks in flight on a drive, over all priorities.
pub const MAX_IN_FLIGHT: usize = 3 * MAX_CHUNKS as usize;

/// A priority holds lower ones back for this long after its last chunk: urgent, normal, bulk.
const HOLD_TIME: [Duration; 3] = [Duration::from_secs(1), Duration::from_millis(100), Duration::ZERO];

/// The scheduler's limit on a chunk's size is at least this, and a multiple of half of it.
const MIN_CHUNK: u64 = 128 << 10;

/// When this many connections have work waiting, one chunk from each keeps the drive busy.
const CROWDED: usize = 6;

/// Another daemon's demand expires this long after its last chunk.
pub const LIFETIME: Duration = Duration::from_secs(1);

/// The priority, job and connection that a transfer is charged to, and its folder's rate limit.
#[derive(Debug, Clone, Copy, Default)]
pub struct Owner {
    pub priority: Priority,
    /// As in `Job::key`.
    pub job: u64,
    pub connection: u64,
    pub limit: Option<RateLimit>,
    /// As in `Job::id`. The scheduler does not look at this or the next.
    pub job_id: u64,
    /// Whether it moves bytes to or from shared memory. The job's limit applies when they are delivered instead.
    pub is_for_sharing: bool,
}

fn round_chunk(bytes: u64) -> u64 {
    bytes.max(MIN_CHUNK) / (MIN_CHUNK / 2) * (MIN_CHUNK / 2)
}

/// The largest chunk under a rate limit.
pub fn max_chunk_at(bytes_per_second: u64) -> u64 {
    round_chunk(burst_bytes(bytes_per_second))
}

/// What the drive should do now.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Next {
    /// Issue a chunk of this transfer, of at most this size.
    Chunk { key: usize, max_bytes: u64 },
    /// Issue nothing until a chunk finishes, a transfer becomes ready, or this time comes.
    Wait(Option<Duration>),
}

/// The work of one priority: its jobs, their connections, and each connection's queues.
#[derive(Default)]
struct Class {
    jobs: Shares<Shares<Vec<Queue>>>,
    load: Load,
    last_issued: Duration,
}

impl Class {
    /// Queues with a rate limit are not counted, since they do not keep the drive busy.
    fn is_crowded(&self) -> bool {
        let queues = self.jobs.members.iter().flat_map(|job| &job.inner.members).flat_map(|it| &it.inner);
        queues.filter(|queue| queue.limit.is_none() && !queue.ready.is_empty()).nth(CROWDED - 1).is_some()
    }
}

/// One drive's scheduler. Times count from any fixed moment that daemons agree on.
pub struct Scheduler {
    /// Urgent, normal, bulk.
    classes: [Class; 3],
    meter: Meter,
    rates: Rates,
}

impl Owner {
    /// 0 for urgent, 1 for normal and 2 for bulk.
    pub fn rank(&self) -> usize {
        match self.priority {
            Priority::Urgent => 0,
            Priority::Normal => 1,
            Priority::Bulk => 2,
        }
    }
}

impl Scheduler {
    /// `queue_time` is how much of the drive's time one party may have queued while others want it.
    pub fn new(queue_time: Duration) -> Self {
        Self {
            classes: Default::default(),
            meter: Meter::new(queue_time, MIN_WINDOW),
            rates: Rates::default(),
        }
    }

    /// A scheduler for a network filesystem, whose latency takes a deeper queue to hide.
    pub fn for_network(queue_time: Duration) -> Self {
        Self { meter: Meter::new(queue_time, MIN_NETWORK_WINDOW), ..Self::new(queue_time) }
    }

    /// How many bytes one transfer keeps in flight by default. It follows the drive's measured rate.
    pub fn window(&self) -> u64 {
        self.meter.window()
    }

    /// The bytes a second that the drive has lately moved while it was busy; 0 until that is known.
    pub fn rate(&self) -> u64 {
        self.meter.rate
    }

    /// An estimate of the bytes that jobs other than this one have in flight through other daemons.
    pub fn queued_by_peers(&self, job: u64) -> u64 {
        let jobs = self.classes.iter().flat_map(|class| &class.jobs.members);
        jobs.filter(|it| it.id != job && it.load.remote.is_in_flight).count() as u64
            * self.meter.scale().short
    }

    /// Marks a transfer as having a chunk to issue. A connection's transfers are served in order of arrival.
    pub fn ready(&mut self, owner: &Owner, arrival: u64, key: usize, now: Duration) {
        self.update(owner, 0, now, |ready| ready.insert(arrival, key).is_none(), |load| load.ready += 1);
    }

    /// Marks a transfer as having nothing to issue for now.
    pub fn withdraw(&mut self, owner: &Owner, arrival: u64, now: Duration) {
        self.update(owner, 0, now, |ready| ready.remove(&arrival).is_some(), |load| load.ready -= 1);
    }

    pub fn issued(&mut self, owner: &Owner, bytes: u64, now: Duration) {
        let scale = self.meter.scale();
        self.meter.issued(now);
        self.classes[owner.rank()].last_issued = now;
        self.update(owner, bytes, now, |_| true, |load| load.issued(bytes, scale, now));
    }

    pub fn finished(&mut self, owner: &Owner, bytes: u64, now: Duration) {
        self.meter.finished(bytes, now);
        self.update(owner, 0, now, |_| true, |load| load.finished(bytes, now));
    }

    /// Applies `change` to a connection's ready transfers. If it returns true, applies `count` to the loads of
    /// the connection, its job and its priority.
    fn update(
        &mut self,
        owner: &Owner,
        issued: u64,
        now: Duration,
        change: impl FnOnce(&mut BTreeMap<u64, usize>) -> bool,
        count: impl Fn(&mut Load),
    ) {
        let scale = self.meter.scale();
        let class = &mut self.classes[owner.rank()];
        let job = class.jobs.member(owner.job, scale, now);
        job.load.unpublished.get_or_insert(0);
        // The drive's full speed depends on the work, so it is measured anew when a client comes.
        if job.inner.members.iter().all(|connection| connection.id != owner.connection) {
            self.meter.reset_floor();
        }
        let connection = job.inner.member(owner.connection, scale, now);
        let queues = &mut connection.inner;
        let index = queues.iter().position(|queue| queue.limit == owner.limit).unwrap_or_else(|| {
            queues.push(Queue::new(owner.limit));
            queues.len() - 1
        });
        if change(&mut queues[index].ready) {
            self.rates.update(&mut queues[index], issued, now);
            [&mut connection.load, &mut job.load, &mut class.load].into_iter().for_each(count);
        }
    }

    /// Lists this daemon's demands, so that they can be published to the other daemons.
    pub fn take_demands(&mut self, mut each: impl FnMut(Demand)) {
        for (rank, class) in (0..).zip(&mut self.classes) {
            let jobs = class.jobs.members.iter_mut();
            jobs.filter_map(|job| job.load.take_demand(rank, job.id)).for_each(&mut each);
        }
    }

    /// Replaces all that is known of the other daemons, which are numbered from 0 to 63.
    pub fn set_peer_demands(&mut self, demands: impl Iterator<Item = (usize, Demand)>, now: Duration) {
        for class in &mut self.classes {
            let loads = class.jobs.members.iter_mut().map(|job| &mut job.load);
            loads.chain([&mut class.load]).for_each(|load| load.remote = Default::default());
        }
        let scale = self.meter.scale();
        for (daemon, mut demand) in demands.filter(|(_, it)| it.last_chunk.abs_diff(now) < LIFETIME) {
            let Some(class) = self.classes.get_mut(usize::from(demand.rank)) else { continue };
            // A job is not charged in full for what it issued before this daemon first saw it.
            let is_known = class.jobs.members.iter().any(|job| job.id == demand.job);
            demand.issued = demand.issued.min(if is_known { scale.deep() } else { scale.short });
            self.meter.moved_for_peer(demand.issued);
            class.load.add_peer_demand(daemon, &demand, scale, now);
            if demand.is_waiting
                || demand.is_in_flight
                || now.saturating_sub(demand.last_chunk) < IDLE_TIMEOUT
            {
                class.jobs.member(demand.job, scale, now).load.add_peer_demand(daemon, &demand, scale, now);
            }
        }
    }

    pub fn next(&mut self, now: Duration) -> Next {
        self.classes.iter_mut().for_each(|class| {
            class.jobs.forget_idle(now, |connections| connections.forget_idle(now, |_| {}));
        });
        // A priority that has waited too long goes ahead of the higher ones.
        let mut order = [0, 1, 2];
        order.sort_by_key(|&rank| now.saturating_sub(self.classes[rank].last_issued) < MAX_WAIT || rank == 0);
        if let Some((key, max_bytes)) = order.into_iter().find_map(|rank| self.next_of(rank, now)) {
            return Next::Chunk { key, max_bytes };
        }
        Next::Wait(self.rates.next_allowance(now))
    }

    fn next_of(&self, rank: usize, now: Duration) -> Option<(usize, u64)> {
        let (class, scale) = (&self.classes[rank], self.meter.scale());
        if class.load.ready == 0 || class.load.chunks >= MAX_CHUNKS {
            return None;
        }
        let whole_cap = self.cap_below_others(rank, scale, now);
        let cap = class.load.part_of(whole_cap);
        if class.load.queued >= cap {
            return None;
        }
        let is_crowded = whole_cap == u64::MAX && class.is_crowded();
        class.jobs.pick(cap, scale, now, |connections, cap| {
            connections.pick(cap, scale, now, |queues, cap| {
                let heads = queues.iter().filter_map(|queue| {
                    Some((self.rates.turn(queue, now)?, queue.ready.first_key_value()?, queue.max_bytes()))
                });
                let (_, (_, &key), by_rate) = heads.min()?;
                let by_cap = match cap {
                    _ if cap >= scale.deep() => u64::MAX,
                    // Other connections keep the drive busy, and it is faster on fewer, larger chunks.
                    _ if is_crowded => cap + cap / 2,
                    // With two chunks in the cap, one keeps the drive busy while the other is replaced.
                    _ => cap / 2,
                };
                Some((key, round_chunk(by_cap.min(by_rate))))
            })
        })
    }

    /// The cap that higher priorities impose on this one. It is never zero, so no priority starves.
    fn cap_below_others(&self, rank: usize, scale: Scale, now: Duration) -> u64 {
        let above = self.classes[..rank]
            .iter()
            .zip(HOLD_TIME)
            .filter(|(class, hold_time)| class.load.is_present(*hold_time, now));
        above.fold(u64::MAX, |cap, (class, _)| {
            let cap = if cap == u64::MAX { scale.short } else { cap / 2 };
            // Work that is waiting for the drive wants its bandwidth too, not just a short queue.
            if class.load.ready > 0 || class.load.remote.is_waiting { cap / 4 } else { cap }
        })
    }
}
