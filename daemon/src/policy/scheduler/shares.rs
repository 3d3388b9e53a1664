//! Equal shares in bytes among the members of a group: the jobs of a priority, or a job's connections.
//!
//! The member that has been served least goes first. That alone is not enough, since a member with a
//! shallow queue often has nothing waiting at the moment of choice. So a member that is ahead also has
//! its cap on queued bytes lowered, the more the further ahead it is. For the sake of a member that has nothing
//! waiting, it is lowered only to the `Floor`, so that a share which that member cannot fill is not wasted.

use std::time::Duration;

/// A member that has been idle for this long leaves its group, and its credit or debt goes with it.
pub const IDLE_TIMEOUT: Duration = Duration::from_millis(100);

/// A member whose chunks have not moved for this long is stuck, and no longer holds the others back.
const STUCK: Duration = Duration::from_secs(1);

/// How much of a drive's queue a chunk takes. A small one costs about as much as 32 KiB.
pub fn footprint(bytes: u64) -> u64 {
    bytes.max(32 << 10)
}

/// The sizes that follow from a drive's speed.
#[derive(Debug, Clone, Copy)]
pub struct Scale {
    /// The short queue: the bytes that the drive moves in its queue time.
    pub short: u64,
    pub queue_time: Duration,
    /// The least that one transfer may keep in flight. It is at most 128 MiB.
    pub min_window: u64,
    /// What the members that have work waiting need in flight together, to keep the drive at its full speed.
    pub floor: u64,
}

impl Scale {
    /// The cap of a member that is alone.
    pub fn deep(self) -> u64 {
        (16 * self.short).clamp(2 * self.min_window, 256 << 20)
    }

    /// No cap is lowered below this. A member that asks for less gets all that it asks for, so holding
    /// the others back for its sake would only leave the drive idle.
    fn min_cap(self) -> u64 {
        self.short / 16
    }

    /// The lead in served bytes at which a member's cap has fallen to `min_cap`.
    fn full_lead(self) -> u64 {
        4 * self.short
    }
}

/// One job's demand for the drive at one priority, through one daemon.
#[derive(Debug, Clone, Copy)]
pub struct Demand {
    /// The priority: 0 is urgent, 1 is normal and 2 is bulk.
    pub rank: u8,
    pub job: u64,
    /// The bytes issued since the demand was last published or read.
    pub issued: u64,
    pub is_waiting: bool,
    pub is_in_flight: bool,
    pub last_chunk: Duration,
    /// When it last had enough queued to want a share of the bandwidth.
    pub last_heavy: Duration,
}

/// What a priority, a job or a connection has waiting and in flight.
#[derive(Debug, Default)]
pub struct Load {
    pub ready: usize,
    pub chunks: u32,
    /// The footprint of its chunks in flight.
    pub queued: u64,
    /// The bytes issued. It starts level with the rest of its group, so only differences have a meaning.
    served: u64,
    last_chunk: Option<Duration>,
    last_heavy: Option<Duration>,
    /// Bytes issued that other daemons have not been told of; `None` if it has had no work here.
    pub unpublished: Option<u64>,
    pub remote: Remote,
}

/// The same priority's or job's work in other daemons. Its bytes count as served here too. Its queued bytes
/// do not, since nothing would wake this daemon when they drain; each daemon takes an equal part of the cap.
#[derive(Debug, Default)]
pub struct Remote {
    /// A bit for each daemon in which it competes for bandwidth.
    daemons: u64,
    pub is_waiting: bool,
    pub is_in_flight: bool,
    last_chunk: Option<Duration>,
}

fn is_within(time: Option<Duration>, span: Duration, now: Duration) -> bool {
    time.is_some_and(|time| now.saturating_sub(time) < span)
}

impl Load {
    pub fn issued(&mut self, bytes: u64, scale: Scale, now: Duration) {
        self.chunks += 1;
        self.queued += footprint(bytes);
        self.served += bytes;
        self.unpublished = self.unpublished.map(|unpublished| unpublished.wrapping_add(bytes));
        self.last_chunk = Some(now);
        if self.queued >= scale.min_cap() {
            self.last_heavy = Some(now);
        }
    }

    pub fn finished(&mut self, bytes: u64, now: Duration) {
        self.chunks -= 1;
        self.queued -= footprint(bytes);
        self.last_chunk = Some(now);
    }

    /// Whether it has work, or had some within `span`.
    pub fn is_present(&self, span: Duration, now: Duration) -> bool {
        let remote = &self.remote;
        let last_chunk = self.last_chunk.max(remote.last_chunk);
        self.ready > 0
            || self.chunks > 0
            || remote.is_waiting
            || remote.is_in_flight
            || is_within(last_chunk, span, now)
    }

    /// This daemon's part of a cap.
    pub fn part_of(&self, cap: u64) -> u64 {
        cap / u64::from(self.remote.daemons.count_ones() + 1)
    }

    /// What to tell other daemons, if it has had work here.
    pub fn take_demand(&mut self, rank: u8, job: u64) -> Option<Demand> {
        Some(Demand {
            rank,
            job,
            issued: std::mem::take(self.unpublished.as_mut()?),
            is_waiting: self.ready > 0,
            is_in_flight: self.chunks > 0,
            last_chunk: self.last_chunk?,
            last_heavy: self.last_heavy.unwrap_or_default(),
        })
    }

    pub fn add_peer_demand(&mut self, daemon: usize, demand: &Demand, scale: Scale, now: Duration) {
        let in_peer = Self {
            chunks: demand.is_in_flight.into(),
            last_chunk: Some(demand.last_chunk),
            last_heavy: Some(demand.last_heavy),
            ..Self::default()
        };
        let (remote, is_competing) = (&mut self.remote, in_peer.is_competing(scale, now));
        remote.daemons |= u64::from(is_competing) << daemon;
        remote.is_waiting |= demand.is_waiting;
        remote.is_in_flight |= demand.is_in_flight;
        remote.last_chunk = remote.last_chunk.max(in_peer.last_chunk);
        self.served += demand.issued;
    }

    fn is_waiting(&self) -> bool {
        self.ready > 0 || self.remote.is_waiting
    }

    /// Whether it wants bandwidth now. A short pause between two transfers does not end that.
    fn is_competing(&self, scale: Scale, now: Duration) -> bool {
        let span = if self.chunks > 0 { STUCK } else { scale.queue_time };
        self.remote.daemons != 0
            || (is_within(self.last_heavy, IDLE_TIMEOUT, now) && is_within(self.last_chunk, span, now))
    }
}

pub struct Member<T> {
    pub id: u64,
    pub load: Load,
    pub inner: T,
}

#[derive(Default)]
pub struct Shares<T> {
    pub members: Vec<Member<T>>,
}

impl<T: Default> Shares<T> {
    /// Finds a member, or adds it level with the member served most. Its credit is bounded, so that a
    /// member that has been slow for a while cannot take the whole drive afterwards.
    pub fn member(&mut self, id: u64, scale: Scale, now: Duration) -> &mut Member<T> {
        let max_served = self.members.iter().map(|member| member.load.served).max().unwrap_or(0);
        let index = self.members.iter().position(|member| member.id == id).unwrap_or_else(|| {
            let load = Load { served: max_served, last_chunk: Some(now), ..Load::default() };
            self.members.push(Member { id, load, inner: T::default() });
            self.members.len() - 1
        });
        let member = &mut self.members[index];
        member.load.served = member.load.served.max(max_served.saturating_sub(2 * scale.full_lead()));
        member
    }

    pub fn forget_idle(&mut self, now: Duration, mut within: impl FnMut(&mut T)) {
        self.members.retain(|member| member.load.is_present(IDLE_TIMEOUT, now));
        self.members.iter_mut().for_each(|member| within(&mut member.inner));
    }

    /// Asks members that are under their caps for work, and returns the work of the one served least.
    /// `cap` is the cap of the whole group, and `ask` is given the member's own cap.
    pub fn pick<R>(
        &self,
        cap: u64,
        scale: Scale,
        now: Duration,
        ask: impl Fn(&T, u64) -> Option<R>,
    ) -> Option<R> {
        let even = match self.members.len() as u64 {
            0 | 1 => scale.deep(),
            count => (2 * scale.short / count).max(scale.short / 4),
        };
        let loads = || self.members.iter().map(|member| &member.load);
        let competing = || loads().filter(|load| load.is_competing(scale, now));
        let least_served = competing().map(|load| load.served).min();
        let least_of_waiting = competing().filter(|load| load.is_waiting()).map(|load| load.served).min();
        let floor = scale.floor / loads().filter(|load| load.is_waiting()).count().max(1) as u64;

        let mut best: Option<(u64, R)> = None;
        for Member { load, inner, .. } in self.members.iter().filter(|member| member.load.ready > 0) {
            let lowered = |bytes: u64, least: Option<u64>| {
                let lead =
                    load.served.saturating_sub(least.unwrap_or(u64::MAX)) as f64 / scale.full_lead() as f64;
                (load.part_of(bytes).min(cap) as f64 * (1.0 - lead)) as u64
            };
            let own = lowered(even, least_served)
                .max(lowered(floor, least_of_waiting))
                .max(scale.min_cap().min(cap));
            // A job that gets its whole share through other daemons must still make progress in this one.
            let is_overdue =
                load.remote.last_chunk.is_some() && !is_within(load.last_chunk, IDLE_TIMEOUT, now);
            let place = if is_overdue { 0 } else { load.served };
            if load.queued < own && best.as_ref().is_none_or(|(first, _)| place < *first) {
                best = ask(inner, own).map(|work| (place, work)).or(best);
            }
        }
        best.map(|(_, work)| work)
    }
}
