//! Frees a daemon's descriptors when it has run out, by closing the read handles that nothing is using.
//! Such a handle is opened again at its next use, as after a restart.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;

use crate::daemons::Target;
use crate::model::{Error, OpenFile};

/// So few handles are not why the daemon ran out.
const ALWAYS_OPEN: usize = 64;
const WAIT: Duration = Duration::from_millis(5);
const MAX_WAITS: u32 = 2000;

/// A client's read handles, oldest first.
#[derive(Default)]
pub(crate) struct ReadHandles(Mutex<Vec<Weak<OpenFile>>>);

impl ReadHandles {
    pub fn add(&self, file: &Arc<OpenFile>) {
        let mut all = self.0.lock();
        if all.len() == all.capacity() {
            all.retain(|known| known.strong_count() > 0);
        }
        all.extend(file.purpose.write.is_none().then(|| Arc::downgrade(file)));
    }

    /// Whether work that failed with this error should be tried again. `waits` counts its waits for a handle to
    /// become idle.
    pub async fn make_room(&self, target: &Target, error: &Error, waits: &mut u32) -> bool {
        if !error.needs_fewer_handles {
            return false;
        }
        let mut open = Vec::from_iter(self.0.lock().iter().filter_map(Weak::upgrade));
        open.retain(|file| {
            file.lease.try_lock().is_ok_and(|it| it.as_ref().is_some_and(|it| it.is_on(&target.connection)))
        });
        if open.len() <= ALWAYS_OPEN {
            return false;
        }
        let mut closed = 0;
        for file in open.iter().filter(|file| file.users.is_empty()).take(open.len() / 4) {
            if let Ok(Some(lease)) = file.lease.try_lock().as_deref_mut() {
                lease.release();
                closed += 1;
            }
        }
        drop(open);
        if closed == 0 {
            *waits += 1;
            tokio::time::sleep(WAIT).await;
        }
        *waits < MAX_WAITS
    }
}
