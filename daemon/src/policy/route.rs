//! Choosing a transfer's route, and recording the reason.

use std::fmt::Display;

use gpuferry_proto::{Error, Fallback, GDS_RANGE, Route};

use super::plan::Extent;
use crate::base::{Result, invalid};

/// The reasons and fallbacks that a transfer's completion reports.
#[derive(Default)]
pub struct Notes {
    pub reasons: Vec<String>,
    pub fallbacks: Vec<Fallback>,
}

impl Notes {
    pub fn fall_back(&mut self, kind: &str, message: impl Into<String>) {
        if self.fallbacks.iter().all(|fallback| fallback.kind != kind) {
            let message = message.into();
            self.reasons.push(message.clone());
            self.fallbacks.push(Fallback { kind: kind.into(), message });
        }
    }
}

/// Refuses a route that cannot serve this kind of memory.
pub fn check(asked: Route, on_gpu: bool) -> Result<()> {
    match (asked, on_gpu) {
        (Route::Host, true) => Err(invalid(
            "the host route cannot reach GPU memory; use auto, staged or gds, or have the client copy",
        )),
        (Route::Staged | Route::Gds, false) => Err(invalid(format!(
            "the {asked} route is for GPU memory; name a GPU as the device, or use auto"
        ))),
        _ => Ok(()),
    }
}

/// The average length of a transfer's contiguous ranges of the file.
pub fn average_range(extents: &[Extent]) -> u64 {
    let ranges = extents.chunk_by(|a, b| a.file_end() == b.file).count() as u64;
    extents.iter().map(|extent| extent.len).sum::<u64>() / ranges.max(1)
}

/// Chooses a transfer's route. `tuned` is the route in the drive's profile. `Gds` is final only once
/// the file has been registered with cuFile; see [`confirm_gds`].
pub fn choose(
    asked: Route,
    tuned: Route,
    on_gpu: bool,
    cached: bool,
    extents: &[Extent],
    notes: &mut Notes,
) -> Route {
    let ordinary = if on_gpu { Route::Staged } else { Route::Host };
    let reason = match asked {
        _ if cached => "read through the page cache, as asked".into(),
        Route::Gds if on_gpu => return Route::Gds,
        _ if !on_gpu || asked != Route::Auto => return ordinary,
        _ if tuned == Route::Staged => "the drive's tuned profile found the staged route faster".into(),
        _ if average_range(extents) >= GDS_RANGE => return Route::Gds,
        _ => format!("ranges under {} KiB are staged", GDS_RANGE >> 10),
    };
    notes.reasons.push(reason);
    ordinary
}

/// Decides the route from the result of registering a file with cuFile. `None` means that the transfer is staged.
pub fn confirm_gds<T>(
    asked: Route,
    registered: Result<T>,
    file: &dyn Display,
    notes: &mut Notes,
) -> Result<Option<T>> {
    match registered {
        Ok(registered) => {
            let reason = "the ranges are large, and GPUDirect Storage works for this file";
            notes.reasons.extend((asked == Route::Auto).then(|| reason.into()));
            Ok(Some(registered))
        }
        Err(why) if asked == Route::Auto => {
            notes.fall_back("no_gds", format!("staged, since GPUDirect Storage is not available: {why}"));
            Ok(None)
        }
        Err(why) => Err(Error::new(
            libc::EOPNOTSUPP,
            format!("the gds route cannot serve {file}: {why}; the auto and staged routes can"),
        )),
    }
}
