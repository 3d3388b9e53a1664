//! The signals on which a command cleans up and stops.

use tokio::signal::unix::{SignalKind, signal};

/// The error of a command that was stopped by this signal.
#[derive(Debug, thiserror::Error)]
#[error("interrupted by signal {0}")]
pub struct Interrupted(pub i32);

/// SIGINT, SIGTERM, and SIGHUP unless it is ignored, as it is under `nohup`.
pub fn stop_signals() -> Vec<i32> {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills in the local.
    let ignores_hangup = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    };
    [libc::SIGINT, libc::SIGTERM].into_iter().chain((!ignores_hangup).then_some(libc::SIGHUP)).collect()
}

/// Installs handlers for the stop signals now. The returned future resolves when the first arrives.
pub fn interruption() -> anyhow::Result<impl Future<Output = ()>> {
    let signals = stop_signals().into_iter().map(|number| signal(SignalKind::from_raw(number)));
    let mut all = signals.collect::<Result<Vec<_>, _>>()?;
    Ok(async move { _ = futures::future::select_all(all.iter_mut().map(|it| Box::pin(it.recv()))).await })
}
