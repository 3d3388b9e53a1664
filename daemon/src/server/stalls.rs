//! Logging work that has stalled.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use gpuferry_os::text::{Printable, printable};
use gpuferry_proto as proto;

use crate::session::{Query, SessionContext};

/// At most this many stalled operations are logged at a time, since they usually all wait for one drive.
const MAX_LOGGED: usize = 8;

/// Logs work that has been idle for `stall_time`. While there is no work, this sleeps without a timer.
pub async fn log_stalls(context: Arc<SessionContext>, stall_time: Duration) {
    let query = Query { uid: None, limit: MAX_LOGGED, newly_idle: Some(stall_time) };
    loop {
        context.events.has_work.notified().await;
        loop {
            tokio::time::sleep(stall_time / 8).await;
            if context.events.unfinished.load(Ordering::Relaxed) == 0 {
                break;
            }
            let report = context.sessions.report(query).await;
            for it in &report.oldest {
                tracing::warn!(
                    job = ?printable(&it.job).to_string(),
                    pid = it.pid,
                    file = ?Printable(&proto::file_name(&it.folder, &it.path)).to_string(),
                    drive = it.drive,
                    stage = %it.stage(),
                    "a {} has made no progress for {} s; check its drive or GPU in the kernel's log, and who else uses them with `gpuferry top`",
                    it.direction(),
                    it.idle_ns / 1_000_000_000
                );
            }
            if let more @ 1.. = report.backlog.counts.values().sum::<u64>() - report.oldest.len() as u64 {
                tracing::warn!("{more} more have stalled; `gpuferry status --inflight` lists them");
            }
        }
    }
}
