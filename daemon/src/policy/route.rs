//! Choosing how a transfer's bytes travel, and saying why.

use std::sync::Arc;

use gpuferry_gpu::cufile;
use gpuferry_proto::{Error, Fallback, GDS_RANGE, Route};

use crate::{
    Result,
    files::OpenFile,
    gds_trial,
    gpus::{GdsUse, Gpu},
    invalid,
    plan::Extent,
};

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
        (Route::Host, true) => Err(invalid(
            "the host route cannot reach GPU memory; use auto, staged or gds, or have the client copy",
        )),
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

/// Registers a file with cuFile. With a `trial`, the filesystem must also have passed a trial. This blocks.
fn register(
    asked: Route,
    gpu: &Gpu,
    file: &OpenFile,
    write: bool,
    trial: Option<&[Extent]>,
) -> Result<Arc<cufile::File>> {
    let cufile = gpu.cufile()?;
    let used = GdsUse { gpu: gpu.context.gpu().uuid(), filesystem: file.state.filesystem, write };
    let verdict = gpu.gds.of_use(used);
    // cuFile's own errors are EIO. Others, such as a user's full quota, say nothing of the filesystem.
    let failed = |error: &Error| {
        if error.errno == libc::EIO {
            gpu.gds.record(used, Err(error.clone()));
        }
    };
    if let (Some(Err(error)), Route::Auto) = (&verdict, asked) {
        return Err(error.clone());
    }
    if file.alignment.is_none() {
        return Err(Error::new(libc::EOPNOTSUPP, "it needs a filesystem with O_DIRECT"));
    }
    // One file's failure says little of a filesystem that has passed.
    let registered = file.cufile(&cufile).inspect_err(|error| {
        if verdict.is_none() {
            failed(error)
        }
    })?;
    if let (None, Some(extents)) = (verdict, trial) {
        let result = gds_trial::run(gpu, file, &registered, extents, write).map_err(|error| {
            tracing::warn!(drive = %file.drive.name, "GPUDirect Storage has failed its trial: {error}");
            Error::new(error.errno, format!("it failed a trial on this filesystem: {error}"))
        });
        if result.inspect_err(failed)? {
            gpu.gds.record(used, Ok(()));
        }
    }
    Ok(registered)
}

/// The lane of a transfer that wants cuFile. `trial` is its extents, if they may serve for one. This blocks.
pub fn with_gds(
    asked: Route,
    gpu: Arc<Gpu>,
    file: &OpenFile,
    trial: Option<&[Extent]>,
    write: bool,
    notes: &mut Notes,
) -> Result<Lane> {
    let registered = register(asked, &gpu, file, write, trial);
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
