//! A file's version, and from when it can be trusted to identify the file's content.
//!
//! Two writes within one tick of a filesystem's clock leave the same timestamps. So a version identifies the
//! content only once the tick of its last change is over. Bytes that are read earlier are not shared or kept.

use std::{collections::HashMap, time::Duration};

/// Linux's timestamps advance at least every 10 ms, and those of Windows every 16 ms.
const FINE_TICK: Duration = Duration::from_millis(20);
/// For timestamps in whole seconds, such as Lustre's. FAT's advance every two.
const COARSE_TICK: Duration = Duration::from_millis(2020);
/// How far a server's clock may be behind this host's.
const MAX_SKEW: Duration = Duration::from_secs(60);
/// Forgetting when a version was first seen only makes its readers wait again.
const MAX_SIGHTINGS: usize = 1 << 16;

/// The times are in nanoseconds since the Unix epoch. A program can restore `modified`, but not `changed`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Version {
    pub inode: u64,
    pub size: u64,
    pub modified: u64,
    pub changed: u64,
}

impl Version {
    /// The time since the last change. `now` is the time since the Unix epoch.
    pub fn age(&self, now: Duration) -> Duration {
        now.saturating_sub(Duration::from_nanos(self.changed))
    }
}

/// How long one write call may take to reach an offset. The kernel sets a file's times when the call begins, so
/// the bytes go on changing under one version. This assumes 500 MB/s. A call writes at most 2 GiB.
pub fn time_to_write(offset: u64) -> Duration {
    Duration::from_nanos(2 * offset.min(2 << 30))
}

/// When each recent version was first seen. Unlike its age, that does not depend on a server's clock.
#[derive(Default)]
pub struct Sightings(HashMap<Version, Duration>);

impl Sightings {
    /// The version is at least this old, even if its server's clock is ahead.
    pub fn known_for(&self, version: Version, now: Duration) -> Duration {
        self.0.get(&version).map_or(Duration::ZERO, |&first| now.saturating_sub(first))
    }

    /// How long to wait before the version identifies the content. The caller has seen the version at
    /// `seen`. That and `now` are from a monotonic clock.
    pub fn time_to_settle(
        &mut self,
        version: Version,
        age: Duration,
        is_remote: bool,
        [seen, now]: [Duration; 2],
    ) -> Duration {
        let tick = if version.changed.is_multiple_of(1_000_000_000) { COARSE_TICK } else { FINE_TICK };
        let by_age = (if is_remote { tick + MAX_SKEW } else { tick }).saturating_sub(age);
        if by_age.is_zero() {
            return by_age;
        }
        if self.0.len() >= MAX_SIGHTINGS {
            self.0.clear();
        }
        let first = self.0.entry(version).or_insert(seen);
        *first = seen.min(*first);
        by_age.min(tick.saturating_sub(now.saturating_sub(*first)))
    }
}

#[test]
fn a_version_settles_one_tick_after_it_was_first_seen_unless_it_is_clearly_old() {
    let (mut sightings, ms) = (Sightings::default(), Duration::from_millis);
    let mut wait = |changed, age, is_remote, now| {
        let version = Version { changed, ..Version::default() };
        sightings.time_to_settle(version, ms(age), is_remote, [ms(now); 2]).as_millis()
    };
    let (fine, coarse) = (7_000_000_001, 7_000_000_000);
    assert_eq!([wait(fine, 15, false, 0), wait(fine, 20, false, 0), wait(fine, 61_000, true, 0)], [5, 0, 0]);
    // The server's clock may be behind, so that a new file looks 30 seconds old.
    assert_eq!([100, 115, 120].map(|now| wait(fine + 1, 30_000, true, now)), [20, 5, 0]);
    assert_eq!([100, 2100, 2120].map(|now| wait(coarse, 0, true, now)), [2020, 20, 0]);
}
