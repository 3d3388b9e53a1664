//! Socket activation, readiness and the watchdog. Outside systemd, these functions do nothing.

use std::{
    os::fd::{FromRawFd, OwnedFd},
    sync::{Arc, Weak},
    time::Duration,
};

use sd_notify::NotifyState;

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
        tracing::warn!(
            "cannot notify systemd: {error}; let the daemon reach NOTIFY_SOCKET, or unset it outside systemd"
        );
    }
}

/// Feeds the watchdog as long as this runtime runs and every I/O thread answers a ping. A thread that is
/// blocked in the kernel on its drive is exempt: a restart would not free it, and would fail other drives' work.
pub async fn feed_watchdog(drives: Arc<Drives>) {
    let Some(deadline) = sd_notify::watchdog_enabled() else { return };
    let period = (deadline / 4).max(Duration::from_millis(10));
    loop {
        // Only weak references are held while sleeping, so that an unused drive can still be stopped.
        let ask = |drive: Arc<Drive>| (drive.ping(), Arc::downgrade(&drive)).1;
        let asked = Vec::from_iter(drives.all().into_iter().map(ask));
        tokio::time::sleep(period).await;
        let is_hung = |it: &Arc<Drive>| !it.heartbeat.has_answered() && !it.heartbeat.waits_for_drive();
        match asked.iter().filter_map(Weak::upgrade).find(is_hung) {
            None => notify(&[NotifyState::Watchdog]),
            Some(drive) => {
                tracing::error!(drive = %drive.name, "its I/O thread does not answer, so systemd will restart the daemon; please report this with the log")
            }
        }
    }
}
