//! What the daemon has found out about GPUDirect Storage: on the host, and on each filesystem.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use gpuferry_gpu::{Context, Uuid, cufile::CuFile};
use gpuferry_proto::Error;
use parking_lot::Mutex;

use crate::base::{Result, gpu_error};

const CUFILE_DEADLINE: Duration = Duration::from_secs(20);

/// A filesystem that has failed its trial is tried again after this long.
const FAILURE_LIFETIME: Duration = Duration::from_secs(60);

/// The combination that one trial's result applies to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct GdsUse {
    pub gpu: Uuid,
    pub filesystem: u64,
    pub write: bool,
}

#[derive(Default)]
pub struct GdsVerdicts {
    /// Whether cuFile opened with GPUDirect Storage, and not in compatibility mode. A failure stands until the daemon restarts.
    host: Mutex<Option<Result<()>>>,
    /// Held while cuFile opens, so that only one thread waits out the deadline if it hangs.
    opening: Mutex<()>,
    trials: Mutex<HashMap<GdsUse, (Instant, Result<()>)>>,
}

impl GdsVerdicts {
    /// `None` until cuFile has been opened.
    pub fn of_host(&self) -> Option<Result<()>> {
        self.host.lock().clone()
    }

    /// `None` until there has been a trial.
    pub fn of_use(&self, used: GdsUse) -> Option<Result<()>> {
        let (time, verdict) = self.trials.lock().get(&used)?.clone();
        (verdict.is_ok() || time.elapsed() < FAILURE_LIFETIME).then_some(verdict)
    }

    pub fn record(&self, used: GdsUse, verdict: Result<()>) {
        let mut trials = self.trials.lock();
        // Containers keep creating new filesystems, so the table needs a bound.
        if trials.len() >= 4096 {
            trials.clear();
        }
        trials.insert(used, (Instant::now(), verdict));
    }

    /// Opens cuFile, unless that is known to fail. This blocks.
    pub fn open_cufile(&self, context: &Context) -> Result<CuFile> {
        let _one_at_a_time = self.opening.lock();
        self.of_host().unwrap_or(Ok(()))?;
        let opened = CuFile::open(context, CUFILE_DEADLINE)
            .map_err(|error| Error { errno: libc::EOPNOTSUPP, ..gpu_error(error) });
        *self.host.lock() = Some(opened.as_ref().map(drop).map_err(Error::clone));
        opened.inspect_err(|error| tracing::info!("the gds route is not available: {error}"))
    }
}
