//! The cost model that decides whether the daemon or the client copies a transfer. It does no I/O.
//!
//! The reasons contain no numbers, so that a report of many transfers can list each reason once.

use crate::proto::{Availability, Copier, CopySpeed, DescribeCopyResponse, GDS_RANGE};

/// An import takes about as long as a drive needs for this many bytes.
const BYTES_WORTH_AN_IMPORT: u64 = 1 << 20;

/// The daemon spends a bounce slot and a copy on each separate range of the file, whereas the client packs
/// many ranges into one copy. That matters from `MANY_RANGES` on, if they average under `SHORT_RANGE`.
const MANY_RANGES: u64 = 256;
const SHORT_RANGE: u64 = 32 << 10;

/// The time to create a CUDA context, if it was not measured.
const USUAL_CONTEXT_NS: u64 = 500_000_000;

/// The part of a transfer that is on one GPU.
#[derive(Debug, Clone, Copy, Default)]
pub struct Work {
    pub bytes: u64,
    /// How many contiguous ranges of the file the bytes form.
    pub ranges: u64,
    /// How many allocations or chunks the daemon has yet to import.
    pub imports: u64,
    /// Whether all of the memory is meant for many transfers, which share the cost of its import.
    pub is_long_lived: bool,
    pub is_write: bool,
    /// A read through the page cache cannot use GPUDirect Storage.
    pub is_cached: bool,
}

pub type Choice = (Copier, &'static str);

impl Work {
    /// The choice, if nothing that the daemon could say would change it.
    pub fn obvious_choice(&self) -> Option<Choice> {
        if self.ranges >= MANY_RANGES && self.bytes / self.ranges < SHORT_RANGE {
            return Some((Copier::Client, "it packs many short ranges into a few copies"));
        }
        let is_small = !self.is_long_lived && self.bytes < self.imports.saturating_mul(BYTES_WORTH_AN_IMPORT);
        is_small.then_some((Copier::Client, "an import would take longer than so small a copy"))
    }

    fn seconds(&self, speed: Option<CopySpeed>) -> Option<f64> {
        let speed = speed?;
        let rate = if self.is_write { speed.write_bytes_per_second } else { speed.read_bytes_per_second };
        (rate > 0).then(|| speed.latency_ns as f64 / 1e9 + self.bytes as f64 / rate as f64)
    }

    /// `savings` is the seconds that a CUDA context in the daemon would have saved so far. One is
    /// created once that reaches its cost, so a short job never pays for it and a long job pays at most
    /// twice.
    pub fn choose(&self, offer: &DescribeCopyResponse, savings: &mut f64) -> Choice {
        let can_use_gds = offer.gds() != Availability::Unusable
            && !self.is_cached
            && self.bytes / self.ranges.max(1) >= GDS_RANGE;
        let costs = offer.costs.unwrap_or_default();
        let by_daemon = self.seconds(costs.gds.filter(|_| can_use_gds).or(costs.staged));
        let Some((by_client, by_daemon)) = self.seconds(costs.client).zip(by_daemon) else {
            return match () {
                () if self.is_long_lived => (Copier::Daemon, "the memory stays imported"),
                () if can_use_gds => (Copier::Daemon, "only it can use GPUDirect Storage"),
                () => {
                    (Copier::Client, "that needs no import, and GPUDirect Storage cannot serve this transfer")
                }
            };
        };
        let imports =
            if self.is_long_lived { 0.0 } else { self.imports as f64 * costs.import_ns as f64 / 1e9 };
        let gain = by_client - by_daemon - imports;
        if gain < 0.0 {
            return (Copier::Client, "the drive's profile has that as faster");
        }
        if !offer.has_context && !self.is_long_lived {
            *savings += gain;
            if *savings < Some(costs.context_ns).filter(|&it| it > 0).unwrap_or(USUAL_CONTEXT_NS) as f64 / 1e9
            {
                return (Copier::Client, "a context in the daemon would not yet pay for itself");
            }
        }
        (Copier::Daemon, "the drive's profile has that as faster")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::CopyCosts;

    const GB: u64 = 1_000_000_000;
    const LARGE: Work =
        Work { bytes: GB, ranges: 1, imports: 1, is_long_lived: false, is_write: false, is_cached: false };

    /// GDS reads a gigabyte 0.1 s faster than the client, and staged 0.05 s slower. Writes were not measured.
    fn measured(has_context: bool) -> DescribeCopyResponse {
        let speed = |rate| Some(CopySpeed { read_bytes_per_second: rate * GB, ..CopySpeed::default() });
        let costs = CopyCosts {
            context_ns: GB / 2,
            import_ns: GB / 1000,
            client: speed(5),
            staged: speed(4),
            gds: speed(10),
        };
        DescribeCopyResponse { has_context, costs: Some(costs), ..Default::default() }
    }

    fn copier(work: Work, offer: &DescribeCopyResponse) -> Copier {
        work.obvious_choice().unwrap_or_else(|| work.choose(offer, &mut 0.0)).0
    }

    #[test]
    fn without_figures_the_daemon_gets_long_lived_memory_and_gds() {
        let untried = DescribeCopyResponse::default();
        let no_gds = DescribeCopyResponse { gds: Availability::Unusable.into(), ..Default::default() };
        assert_eq!(copier(LARGE, &untried), Copier::Daemon);
        assert_eq!(copier(LARGE, &no_gds), Copier::Client);
        assert_eq!(copier(Work { bytes: 1, is_long_lived: true, ..LARGE }, &no_gds), Copier::Daemon);
        assert_eq!(copier(Work { ranges: 100_000, is_long_lived: true, ..LARGE }, &untried), Copier::Client);
        for work in [
            Work { imports: 2000, ..LARGE },
            Work { ranges: 10_000, ..LARGE },
            Work { is_cached: true, ..LARGE },
        ] {
            assert_eq!(copier(work, &untried), Copier::Client, "{work:?}");
        }
    }

    #[test]
    fn measured_figures_decide_where_there_are_any() {
        let offer = measured(true);
        assert_eq!(copier(LARGE, &offer), Copier::Daemon);
        assert_eq!(copier(Work { imports: 101, ..LARGE }, &offer), Copier::Client);
        assert_eq!(copier(Work { imports: 101, is_long_lived: true, ..LARGE }, &offer), Copier::Daemon);
        assert_eq!(copier(Work { is_cached: true, is_long_lived: true, ..LARGE }, &offer), Copier::Client);
        assert_eq!(copier(Work { imports: 101, is_write: true, ..LARGE }, &offer), Copier::Daemon);
    }

    #[test]
    fn a_context_is_made_once_it_would_have_paid_for_itself() {
        let (offer, mut savings) = (measured(false), 0.0);
        let first_by_daemon = (1..20).find(|_| LARGE.choose(&offer, &mut savings).0 == Copier::Daemon);
        assert_eq!(first_by_daemon, Some(6));
    }
}
