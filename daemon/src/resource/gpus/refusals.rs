//! Remembers whose imports the driver refuses, so that no context is made only to be refused again.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use gpuferry_gpu::{Sharing, Uuid};
use gpuferry_proto::Error;
use parking_lot::Mutex;

/// One refusal may be caused by one bad handle. After this many in a row, the job itself is blamed.
const CONCLUSIVE: u32 = 2;

/// How long a job's refusals count. An operator may change the host meanwhile.
const LIFETIME: Duration = Duration::from_secs(600);

/// A job, the GPU, and the way in which the job's memory is shared.
pub type Importer = (u64, Uuid, Sharing);

struct Refusal {
    count: u32,
    latest: Instant,
    error: Error,
}

#[derive(Default)]
pub struct Refusals(Mutex<HashMap<Importer, Refusal>>);

impl Refusals {
    /// The error that another import would meet.
    pub fn expected(&self, importer: Importer, now: Instant) -> Option<Error> {
        let refusals = self.0.lock();
        let refusal = refusals.get(&importer)?;
        (refusal.count >= CONCLUSIVE && now - refusal.latest < LIFETIME).then(|| refusal.error.clone())
    }

    /// Returns whether this is the first refusal in a row.
    pub fn add(&self, importer: Importer, error: &Error, now: Instant) -> bool {
        let mut refusals = self.0.lock();
        refusals.retain(|_, refusal| now - refusal.latest < LIFETIME);
        let count = refusals.get(&importer).map_or(1, |earlier| earlier.count.saturating_add(1));
        refusals.insert(importer, Refusal { count, latest: now, error: error.clone() });
        count == 1
    }

    pub fn clear(&self, importer: Importer) {
        self.0.lock().remove(&importer);
    }
}

#[test]
fn two_refusals_in_a_row_count_for_that_job_and_for_a_while() {
    let (refusals, now, error) = (Refusals::default(), Instant::now(), Error::new(5, "refused"));
    let importer = (1, "0".repeat(32).parse().unwrap(), Sharing::Handle);
    assert!(refusals.add(importer, &error, now));
    assert_eq!(refusals.expected(importer, now), None);
    assert!(!refusals.add(importer, &error, now));
    assert_eq!(refusals.expected(importer, now), Some(error));
    assert_eq!(refusals.expected((2, importer.1, Sharing::Handle), now), None);
    assert_eq!(refusals.expected((1, importer.1, Sharing::Descriptors), now), None);
    assert_eq!(refusals.expected(importer, now + LIFETIME), None);
    refusals.clear(importer);
    assert_eq!(refusals.expected(importer, now), None);
}
