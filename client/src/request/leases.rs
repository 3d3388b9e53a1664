//! Waits for another process's lease on a file. Opens do not block, so that a lease cannot hold a daemon's thread.

use std::time::Duration;

use crate::model::{Purpose, Result};

const WAIT: Duration = Duration::from_millis(10);
/// The kernel ends a lease 45 seconds after the first open that it has refused.
const MAX_WAITS: u32 = 5000;

/// Does work that begins by opening a file for this purpose, and repeats it while a lease refuses the open.
pub(super) async fn wait_for_holder<T, F: Future<Output = Result<T>>>(
    purpose: Purpose,
    mut attempt: impl FnMut() -> F,
) -> Result<T> {
    let mut waits = 0;
    loop {
        match attempt().await {
            Err(error) if purpose.writes_in_place() && error.errno() == libc::EAGAIN && waits < MAX_WAITS => {
            }
            result => return result,
        }
        waits += 1;
        tokio::time::sleep(WAIT).await;
    }
}
