//! Speaking to systemd: sockets that it passed, readiness, and the watchdog. Without it, all do nothing.

use std::{
    os::fd::{FromRawFd, OwnedFd},
    sync::{Arc, Weak},
    time::Duration,
};

pub use sd_notify::NotifyState;

use crate::drive::{Drive, Drives};

/// The sockets that systemd listens on for this process.
///
/// # Safety
/// Call it at most once, and before anything could have closed them.
pub unsafe fn passed_sockets() -> Vec<OwnedFd> {
    // SAFETY: systemd opened these for this very process, and the caller promised that nothing else owns them.
    sd_notify::listen_fds().into_iter().flatten().map(|it| unsafe { OwnedFd::from_raw_fd(it) }).collect()
}

pub fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

/// Feeds the watchdog for as long as this runtime turns and every I/O thread answers. One that waits in
/// the kernel for its drive is excused: a restart would not free it, and would fail work on all the others.
pub async fn feed_watchdog(drives: Arc<Drives>) {
    let Some(deadline) = sd_notify::watchdog_enabled() else { return };
    let period = (deadline / 4).max(Duration::from_millis(10));
    loop {
        // A drive that was held meanwhile would never count as unused.
        let ask = |drive: Arc<Drive>| (drive.ping(), Arc::downgrade(&drive)).1;
        let asked = Vec::from_iter(drives.all().into_iter().map(ask));
        tokio::time::sleep(period).await;
        match asked
            .iter()
            .filter_map(Weak::upgrade)
            .find(|drive| !drive.heartbeat.has_answered() && !drive.heartbeat.waits_for_drive())
        {
            None => notify(&[NotifyState::Watchdog]),
            Some(drive) => tracing::error!(drive = %drive.name, "its I/O thread does not answer"),
        }
    }
}
