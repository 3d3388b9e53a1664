//! Keeps a daemon from initialising CUDA before the host's GPUs are ready.
//!
//! On a host with NVSwitch, `cuInit` fails until the fabric manager runs, and NVIDIA does not say that it
//! can succeed later in the same process. A daemon therefore has a child process try it first.

use std::{
    io,
    process::ExitStatus,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::{Error, Result};

/// The exit status by which the child says that the GPUs are not ready. It is `EX_TEMPFAIL`.
pub const NOT_READY_STATUS: u8 = 75;

/// The child is started at most this often.
const INTERVAL: Duration = Duration::from_secs(1);

struct Probe {
    run_child: Box<dyn Fn() -> io::Result<ExitStatus> + Send>,
    last_refusal: Option<Instant>,
}

static PROBE: Mutex<Option<Probe>> = Mutex::new(None);

/// Makes this process call `run_child` before it initialises CUDA. Initialisation is postponed for as long
/// as the child exits with [`NOT_READY_STATUS`].
pub fn probe_readiness_with(run_child: impl Fn() -> io::Result<ExitStatus> + Send + 'static) {
    *PROBE.lock() = Some(Probe { run_child: Box::new(run_child), last_refusal: None });
}

/// Any other failure of the child is left for this process's own `cuInit` to report.
pub(crate) fn check() -> Result<()> {
    let mut probe = PROBE.lock();
    let Some(Probe { run_child, last_refusal }) = probe.as_mut() else { return Ok(()) };
    if last_refusal.is_none_or(|time| time.elapsed() >= INTERVAL) {
        if !run_child().is_ok_and(|status| status.code() == Some(NOT_READY_STATUS.into())) {
            *probe = None;
            return Ok(());
        }
        *last_refusal = Some(Instant::now());
    }
    Err(Error::NotReady)
}
