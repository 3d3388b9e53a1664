//! What one connection has learnt about its daemon's ability to copy GPU memory.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use gpuferry_gpu::{Sharing, Uuid};
use parking_lot::Mutex;

use crate::proto::{Availability, DescribeCopyResponse, Direction};

/// How long the daemon's answer about a GPU and a filesystem is cached.
const OFFER_LIFETIME: Duration = Duration::from_secs(5);

/// How long a refused import is remembered if its cause is temporary, such as a full GPU.
const TEMPORARY_REFUSAL: Duration = Duration::from_secs(10);

/// A GPU, a filesystem's `st_dev`, and a direction.
pub(crate) type OfferKey = (Uuid, u64, Direction);

/// Locked while the daemon is asked, so that a batch of transfers with the same key asks once.
type CachedOffer = Arc<tokio::sync::Mutex<Option<(Instant, Arc<DescribeCopyResponse>)>>>;

/// When a refusal expires, if it does, and its cause.
type Refusal = (Option<Instant>, Arc<str>);

#[derive(Default)]
pub(crate) struct CopyInfo {
    offers: Mutex<HashMap<OfferKey, CachedOffer>>,
    refusals: Mutex<HashMap<(Uuid, Sharing), Refusal>>,
    /// For each GPU, the seconds that a CUDA context in the daemon would have saved so far.
    pub missed_savings: Mutex<HashMap<Uuid, f64>>,
    /// The time in the client's own copies that the daemon has not been told of, and when the last one ended.
    unreported: Mutex<(Duration, Option<Instant>)>,
}

impl CopyInfo {
    /// The daemon's description of the copies that it offers. `ask` runs only if none is cached.
    pub async fn offer(
        &self,
        key: OfferKey,
        ask: impl Future<Output = Option<DescribeCopyResponse>>,
    ) -> Arc<DescribeCopyResponse> {
        let cached = self.offers.lock().entry(key).or_default().clone();
        let mut cached = cached.lock().await;
        if let Some((_, offer)) = cached.as_ref().filter(|(time, _)| time.elapsed() < OFFER_LIFETIME) {
            return offer.clone();
        }
        let offer = Arc::new(ask.await.unwrap_or_default());
        cached.insert((Instant::now(), offer)).1.clone()
    }

    /// Drops every offer that may promise GPUDirect Storage, after the daemon has found it unusable.
    pub fn forget_offers_of_gds(&self) {
        let rules_out_gds =
            |(_, offer): &(_, Arc<DescribeCopyResponse>)| offer.gds() == Availability::Unusable;
        self.offers.lock().retain(|_, cached| cached.try_lock().is_ok_and(|it| it.iter().any(rules_out_gds)));
    }

    pub fn note_refusal(&self, gpu: Uuid, sharing: Sharing, errno: i32, why: Arc<str>) {
        let until = matches!(errno, libc::ENODEV | libc::ENOMEM).then(|| Instant::now() + TEMPORARY_REFUSAL);
        self.refusals.lock().insert((gpu, sharing), (until, why));
    }

    /// Counts a copy that has just ended. Time during which several ran counts once.
    pub fn note_copy(&self, started: Instant) {
        let ((time, last_end), now) = (&mut *self.unreported.lock(), Instant::now());
        *time += now - last_end.replace(now).map_or(started, |end| end.max(started));
    }

    pub fn take_copy_time(&self) -> Duration {
        std::mem::take(&mut self.unreported.lock().0)
    }

    pub fn note_import(&self, gpu: Uuid, sharing: Sharing) {
        self.refusals.lock().remove(&(gpu, sharing));
    }

    pub fn refusal(&self, gpu: Uuid, sharing: Sharing) -> Option<Arc<str>> {
        let (until, why) = self.refusals.lock().get(&(gpu, sharing))?.clone();
        until.is_none_or(|until| Instant::now() < until).then_some(why)
    }
}
