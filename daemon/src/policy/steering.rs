//! What users and operators have set on jobs, and who may change it. `docs/operating.md` has the rules for users.
//!
//! These are Protocol Buffers messages because the host's daemons share them, also across an upgrade. Times are
//! nanoseconds since the host booted.

use gpuferry_proto::{Error, JobControls, PriorityCap, steer_job_request::Action};

use crate::base::{Result, invalid};

/// The most jobs that can be steered at once. Users get half of them, so that operators always have room.
pub const MAX_STEERED: usize = 256;
const MAX_STEERED_BY_ONE_USER: usize = 16;

/// A lower limit is almost surely a number that lacks its unit.
const MIN_LIMIT: u64 = 1 << 10;

#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Controls {
    /// In bytes a second; 0 for no limit.
    #[prost(uint64, tag = "1")]
    limit: u64,
    #[prost(enumeration = "PriorityCap", tag = "2")]
    priority: i32,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct SteeredJob {
    #[prost(fixed64, tag = "1")]
    pub id: u64,
    /// As in [`Job::key`](super::Job::key).
    #[prost(fixed64, tag = "2")]
    pub key: u64,
    #[prost(uint32, tag = "3")]
    pub uid: u32,
    #[prost(string, tag = "4")]
    pub label: String,
    /// The index of its counters on the shared page.
    #[prost(uint32, tag = "5")]
    pub slot: u32,
    #[prost(message, required, tag = "6")]
    pub by_user: Controls,
    #[prost(message, required, tag = "7")]
    pub by_operator: Controls,
    /// Since when an operator has held back this job of another user's.
    #[prost(uint64, optional, tag = "8")]
    pub held_since: Option<u64>,
    /// When it was last cancelled, and by whom.
    #[prost(uint64, optional, tag = "9")]
    pub cancelled_at: Option<u64>,
    #[prost(string, tag = "10")]
    pub cancelled_by: String,
}

/// Whoever asks for a change.
pub struct Actor {
    pub uid: u32,
    pub name: String,
    pub is_operator: bool,
}

impl SteeredJob {
    pub fn limit(&self) -> Option<u64> {
        [self.by_user.limit, self.by_operator.limit].into_iter().filter(|&limit| limit > 0).min()
    }

    pub fn priority_cap(&self) -> PriorityCap {
        self.by_user.priority().max(self.by_operator.priority())
    }

    /// Whether anything but a cancel is set.
    pub fn has_controls(&self) -> bool {
        self.limit().is_some() || self.priority_cap() != PriorityCap::None
    }

    /// Whether a process with this key and start time belongs to this job whatever its label. Otherwise a new
    /// label would escape an operator's limit.
    pub fn absorbs(&self, key: u64, started: u64) -> bool {
        self.key == key && self.held_since.is_some_and(|since| since < started)
    }

    /// The error for the transfers of a process that was running by this time, if it has been cancelled.
    pub fn cancellation(&self, running_since: u64) -> Option<Error> {
        self.cancelled_at.filter(|&time| running_since <= time).map(|_| {
            let (id, by) = (gpuferry_proto::format_job_id(self.id), &self.cancelled_by);
            let message = format!("job {id:.8} was cancelled by {by}; only new processes can transfer again");
            Error::new(libc::ECANCELED, message)
        })
    }

    pub fn describe(&self) -> JobControls {
        JobControls {
            bytes_per_second: self.limit().unwrap_or(0),
            priority: self.priority_cap().into(),
            operator_bytes_per_second: self.by_operator.limit,
            operator_priority: self.by_operator.priority,
        }
    }

    /// The actor must be an operator, or a user of this job. An operator's setting replaces the user's own.
    pub fn apply(&mut self, action: Action, actor: &Actor, now: u64) -> Result<()> {
        let (own, imposed) = (&mut self.by_user, &mut self.by_operator);
        let refuse = |what: String| {
            Err(Error::new(libc::EPERM, format!("an operator has {what}; only an operator can lift that")))
        };
        match action {
            Action::BytesPerSecond(rate @ 1..MIN_LIMIT) => {
                return Err(invalid(format!("{rate} bytes a second is too low; give a unit, as in {rate}M")));
            }
            Action::BytesPerSecond(rate) if actor.is_operator => (own.limit, imposed.limit) = (0, rate),
            Action::BytesPerSecond(rate) if imposed.limit > 0 && !(1..=imposed.limit).contains(&rate) => {
                return refuse(format!("limited this job to {}/s", gpuferry_os::size::format(imposed.limit)));
            }
            Action::BytesPerSecond(rate) => own.limit = rate,
            Action::Priority(cap) if PriorityCap::try_from(cap).is_err() => {
                return Err(invalid(format!("priority {cap} is unknown to this daemon; upgrade it")));
            }
            Action::Priority(cap) if actor.is_operator => (own.priority, imposed.priority) = (0, cap),
            Action::Priority(cap) if cap < imposed.priority => {
                return refuse(format!("set this job's priority to {}", imposed.priority()));
            }
            Action::Priority(cap) => own.priority = cap,
            Action::Cancel(_) => {
                let who = if actor.name == actor.uid.to_string() {
                    "user"
                } else {
                    &format!("{}, user", actor.name)
                };
                (self.cancelled_at, self.cancelled_by) = (Some(now), format!("{who} {}", actor.uid));
            }
        }
        self.held_since = match self.by_operator == Controls::default() {
            true => None,
            false => self.held_since.or((actor.is_operator && actor.uid != self.uid).then_some(now)),
        };
        Ok(())
    }
}

/// Applies an action to the entry with `job`'s id, which is added if it is missing and removed once it is empty.
/// Returns the job as it is then.
pub fn steer(
    all: &mut Vec<SteeredJob>,
    job: &SteeredJob,
    action: Action,
    actor: &Actor,
    now: u64,
) -> Result<SteeredJob> {
    let index = all.iter().position(|known| known.id == job.id);
    let mut changed = index.map_or(job, |index| &all[index]).clone();
    changed.apply(action, actor, now)?;
    match (index, changed.has_controls() || changed.cancelled_at.is_some()) {
        (Some(index), true) => all[index] = changed.clone(),
        (Some(index), false) => drop(all.remove(index)),
        (None, true) => {
            make_room(all, job.uid, actor)?;
            changed.slot = (0..).find(|&slot| all.iter().all(|it| it.slot != slot)).unwrap_or_default();
            all.push(changed.clone());
        }
        (None, false) => {}
    }
    Ok(changed)
}

/// Where there is no room, the oldest entry that holds only a cancel goes. Its processes have mostly ended, and
/// the others stay cancelled for as long as they are connected. A user can displace only their own cancels.
fn make_room(all: &mut Vec<SteeredJob>, uid: u32, actor: &Actor) -> Result<()> {
    let is_full = match actor.is_operator {
        true => all.len() >= MAX_STEERED,
        false => {
            all.len() >= MAX_STEERED / 2
                || all.iter().filter(|it| it.uid == uid).count() >= MAX_STEERED_BY_ONE_USER
        }
    };
    if is_full {
        let by_actor = format!("user {}", actor.uid);
        let may_go = |it: &SteeredJob| {
            !it.has_controls() && (actor.is_operator || it.cancelled_by.ends_with(&by_actor))
        };
        let message = "too many jobs have a limit or a priority; lift some that `gpuferry job list` shows";
        all.remove(all.iter().position(may_go).ok_or_else(|| Error::new(libc::ENOSPC, message))?);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use gpuferry_proto::CancelJob;

    use super::*;

    const M: u64 = 1 << 20;

    fn actor(uid: u32) -> Actor {
        Actor { uid, name: if uid == 0 { "root".into() } else { uid.to_string() }, is_operator: uid == 0 }
    }

    fn job(id: u64) -> SteeredJob {
        SteeredJob { id, key: 5, uid: 7, ..SteeredJob::default() }
    }

    #[test]
    fn a_user_may_tighten_what_an_operator_has_set_and_never_loosen_it() {
        let mut job = job(1);
        let mut limit =
            |uid, rate| job.apply(Action::BytesPerSecond(rate), &actor(uid), 0).map(|()| job.limit());
        assert_eq!([limit(7, M), limit(7, 0), limit(7, M)], [Ok(Some(M)), Ok(None), Ok(Some(M))]);
        assert_eq!([limit(0, 9 * M), limit(7, 2 * M), limit(7, 9 * M)], [9, 2, 9].map(|it| Ok(Some(it * M))));
        assert_eq!([0, 10 * M].map(|rate| limit(7, rate).unwrap_err().errno), [libc::EPERM; 2]);
        assert_eq!(limit(0, 0), Ok(None));
        assert!(limit(0, 100).unwrap_err().message.contains("as in 100M"));

        use PriorityCap::{Bulk, None as Lifted, Normal};
        let mut cap = |uid, cap: PriorityCap| {
            job.apply(Action::Priority(cap.into()), &actor(uid), 0).map(|()| job.priority_cap()).ok()
        };
        let steps = [cap(0, Normal), cap(7, Lifted), cap(7, Bulk), cap(7, Normal), cap(0, Lifted)];
        assert_eq!(steps, [Some(Normal), None, Some(Bulk), Some(Normal), Some(Lifted)]);
    }

    #[test]
    fn only_an_operators_hold_on_another_user_absorbs_later_processes() {
        let mut job = job(1);
        job.apply(Action::BytesPerSecond(M), &actor(7), 10).unwrap();
        assert!(!job.absorbs(5, 11));
        [20, 30].into_iter().for_each(|now| job.apply(Action::BytesPerSecond(M), &actor(0), now).unwrap());
        assert_eq!([job.absorbs(5, 19), job.absorbs(5, 21), job.absorbs(6, 21)], [false, true, false]);
        job.apply(Action::BytesPerSecond(0), &actor(0), 40).unwrap();
        assert!(!job.absorbs(5, 41));

        let mut roots_own = SteeredJob { uid: 0, ..job };
        roots_own.apply(Action::BytesPerSecond(M), &actor(0), 50).unwrap();
        assert!(!roots_own.absorbs(5, 51));
    }

    #[test]
    fn a_cancel_names_its_author_and_spares_later_processes() {
        let mut job = job(1);
        job.apply(Action::Cancel(CancelJob {}), &actor(0), 10).unwrap();
        assert!(job.cancellation(10).unwrap().message.contains("cancelled by root, user 0;"));
        assert_eq!(job.cancellation(11), None);
    }

    #[test]
    fn users_cannot_take_the_operators_room_or_displace_an_operators_cancel() {
        let (mut all, cancel, limit) = (Vec::new(), Action::Cancel(CancelJob {}), Action::BytesPerSecond(M));
        let mut act = |id, owner, uid, action| {
            steer(&mut all, &SteeredJob { uid: owner, ..job(id) }, action, &actor(uid), 0).is_ok()
        };
        assert!(act(0, 7, 0, cancel) && (1..100).all(|id| act(id, 7, 7, cancel)));
        assert_eq!((100..200).filter(|&id| act(id, 7, 7, limit)).count(), MAX_STEERED_BY_ONE_USER - 1);
        let by_others = (200..999).filter(|&id| act(id, id as u32, id as u32, limit)).count();
        assert_eq!(by_others, MAX_STEERED / 2 - MAX_STEERED_BY_ONE_USER);
        assert_eq!((1000..1128).filter(|&id| act(id, 7, 0, limit)).count(), MAX_STEERED / 2);
        assert_eq!(all[0].id, 0);
        let slots = std::collections::BTreeSet::from_iter(all.iter().map(|it| it.slot as usize));
        assert!(slots.into_iter().eq(0..MAX_STEERED));
    }
}
