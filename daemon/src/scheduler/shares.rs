//! Equal shares in bytes among the members of a group: the jobs of a priority, or a job's connections.
//!
//! The member that has been served least goes first. That alone is not enough, since a member with a
//! shallow queue often has nothing waiting at the moment of choice. So a member that is ahead also has
//! its cap on queued bytes lowered, the more the further ahead it is.

use std::time::Duration;

/// A member that has been idle for this long leaves its group, and its credit or debt goes with it.
const MEMORY: Duration = Duration::from_millis(100);

/// A member whose chunks have not moved for this long is stuck, and nobody is held back for it.
const STUCK: Duration = Duration::from_secs(1);

/// How much of a drive's queue a chunk takes. A small one costs about as much as 32 KiB.
pub fn footprint(bytes: u64) -> u64 {
    bytes.max(32 << 10)
}

/// The sizes that follow from a drive's speed.
#[derive(Debug, Clone, Copy)]
pub struct Scale {
    /// What the drive moves in its queue time.
    pub short: u64,
    pub queue_time: Duration,
}

impl Scale {
    /// The cap of a member that is alone.
    pub fn deep(self) -> u64 {
        (16 * self.short).clamp(64 << 20, 256 << 20)
    }

    /// Nobody's cap is lowered below this. A member that asks for less therefore gets all that it
    /// asks for, and holding others back for its sake would only leave the drive idle.
    fn least(self) -> u64 {
        self.short / 16
    }

    /// The lead at which a cap reaches `least`.
    fn full_lead(self) -> u64 {
        4 * self.short
    }
}

/// What a priority, a job or a connection has waiting and in flight.
#[derive(Debug, Default)]
pub struct Load {
    pub ready: usize,
    pub chunks: u32,
    /// The footprint of its chunks in flight.
    pub queued: u64,
    /// Bytes issued, on its group's common scale.
    served: u64,
    last_chunk: Option<Duration>,
    last_heavy: Option<Duration>,
}

fn is_within(time: Option<Duration>, span: Duration, now: Duration) -> bool {
    time.is_some_and(|time| now.saturating_sub(time) < span)
}

impl Load {
    pub fn issued(&mut self, bytes: u64, scale: Scale, now: Duration) {
        self.chunks += 1;
        self.queued += footprint(bytes);
        self.served += bytes;
        self.last_chunk = Some(now);
        if self.queued >= scale.least() {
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
        self.ready > 0 || self.chunks > 0 || is_within(self.last_chunk, span, now)
    }

    /// Whether it wants bandwidth at this moment, the time to send its next transfer included.
    fn is_competing(&self, scale: Scale, now: Duration) -> bool {
        is_within(self.last_heavy, MEMORY, now)
            && is_within(self.last_chunk, if self.chunks > 0 { STUCK } else { scale.queue_time }, now)
    }
}

pub struct Member<T> {
    id: u64,
    pub load: Load,
    pub inner: T,
}

pub struct Shares<T> {
    members: Vec<Member<T>>,
}

impl<T> Default for Shares<T> {
    fn default() -> Self {
        Self { members: Vec::new() }
    }
}

impl<T: Default> Shares<T> {
    /// Finds a member, or adds it level with the one served most. Its credit is bounded, so that a
    /// slow spell does not buy it the whole drive afterwards.
    pub fn member(&mut self, id: u64, scale: Scale, now: Duration) -> &mut Member<T> {
        let most = self.members.iter().map(|member| member.load.served).max().unwrap_or(0);
        let index = self.members.iter().position(|member| member.id == id).unwrap_or_else(|| {
            let load = Load { served: most, last_chunk: Some(now), ..Load::default() };
            self.members.push(Member { id, load, inner: T::default() });
            self.members.len() - 1
        });
        let member = &mut self.members[index];
        member.load.served = member.load.served.max(most.saturating_sub(2 * scale.full_lead()));
        member
    }

    pub fn forget_idle(&mut self, now: Duration, mut within: impl FnMut(&mut T)) {
        self.members.retain(|member| member.load.is_present(MEMORY, now));
        self.members.iter_mut().for_each(|member| within(&mut member.inner));
    }

    /// Asks members that are under their caps for work, and takes that of the one served least.
    /// `cap` is the whole group's; `ask` is given the member's.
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
        let competing = self.members.iter().filter(|member| member.load.is_competing(scale, now));
        let least_served = competing.map(|member| member.load.served).min().unwrap_or(u64::MAX);

        let mut best: Option<(u64, R)> = None;
        for Member { load, inner, .. } in self.members.iter().filter(|member| member.load.ready > 0) {
            let lead = load.served.saturating_sub(least_served) as f64 / scale.full_lead() as f64;
            let own = ((even.min(cap) as f64 * (1.0 - lead)) as u64).max(scale.least().min(cap));
            if load.queued < own && best.as_ref().is_none_or(|(served, _)| load.served < *served) {
                best = ask(inner, own).map(|work| (load.served, work)).or(best);
            }
        }
        best.map(|(_, work)| work)
    }
}
