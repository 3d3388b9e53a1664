//! Choosing how a transfer's bytes travel, and saying why.

use std::sync::Arc;

use gpuferry_gpu::cufile;
use gpuferry_proto::{Error, Fallback, Route};

use crate::{Result, files::OpenFile, gpus::Gpu, invalid, plan::Extent};

/// `auto` takes `gds` when the ranges are this long on average: each cuFile call occupies a thread,
/// where the staged route keeps a ring's whole queue in flight.
const GDS_RANGE: u64 = 256 << 10;

/// A route, with what it needs to run.
pub enum Lane {
    Host,
    Staged(Arc<Gpu>),
    Gds(Arc<Gpu>, Arc<cufile::File>),
}

impl Lane {
    pub fn gpu(&self) -> Option<&Arc<Gpu>> {
        match self {
            Self::Host => None,
            Self::Staged(gpu) | Self::Gds(gpu, _) => Some(gpu),
        }
    }

    pub fn route(&self) -> Route {
        match self {
            Self::Host => Route::Host,
            Self::Staged(_) => Route::Staged,
            Self::Gds(..) => Route::Gds,
        }
    }
}

/// What a completion says about how its transfer ran.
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
        (Route::Host, true) => {
            Err(invalid("the host route cannot reach GPU memory; use auto, staged or gds"))
        }
        (Route::Staged | Route::Gds, false) => Err(invalid(format!(
            "the {asked} route is for GPU memory; name a GPU as the device, or use auto"
        ))),
        _ => Ok(()),
    }
}

/// The average length of a transfer's unbroken ranges of the file.
pub fn average_range(extents: &[Extent]) -> u64 {
    let ranges = extents.chunk_by(|a, b| a.file_end() == b.file).count() as u64;
    extents.iter().map(|extent| extent.len).sum::<u64>() / ranges.max(1)
}

/// Whether a transfer to or from a GPU should try cuFile.
pub fn wants_gds(asked: Route, extents: &[Extent]) -> bool {
    asked == Route::Gds || (asked == Route::Auto && average_range(extents) >= GDS_RANGE)
}

/// The lane of a transfer that does not want cuFile.
pub fn without_gds(asked: Route, gpu: Option<Arc<Gpu>>, notes: &mut Notes) -> Lane {
    if gpu.is_some() && asked == Route::Auto {
        notes.reasons.push(format!("ranges under {} KiB are staged", GDS_RANGE >> 10));
    }
    gpu.map_or(Lane::Host, Lane::Staged)
}

/// The lane of a transfer that wants cuFile. This blocks.
pub fn with_gds(asked: Route, gpu: Arc<Gpu>, file: &OpenFile, notes: &mut Notes) -> Result<Lane> {
    let registered = gpu.cufile().and_then(|cufile| match file.alignment {
        Some(_) => file.cufile(&cufile),
        None => Err(Error::new(libc::EOPNOTSUPP, "it needs a filesystem with O_DIRECT")),
    });
    match registered {
        Ok(registered) => {
            if asked == Route::Auto {
                notes
                    .reasons
                    .push("the ranges are large, and GPUDirect Storage is real for this file".into());
            }
            Ok(Lane::Gds(gpu, registered))
        }
        Err(why) if asked == Route::Auto => {
            notes.fall_back("no_gds", format!("staged, since GPUDirect Storage is not available: {why}"));
            Ok(Lane::Staged(gpu))
        }
        Err(why) => Err(Error::new(
            libc::EOPNOTSUPP,
            format!("the gds route cannot serve {}: {why}; the auto and staged routes can", file.label),
        )),
    }
}
