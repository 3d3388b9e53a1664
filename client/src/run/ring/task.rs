//! The task that opens a ring, reaps the results that no caller is polling for, and closes it.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio_util::task::task_tracker::TaskTrackerToken;

use super::reads::{Phase, Read, Ring};
use super::table::{IDLE_TIMEOUT, Table};
use crate::daemons::Target;
use crate::model::{Buffer, Error, OpenFile, Result};
use crate::proto::{self, Priority};
use crate::request::{
    buffers::{Access, register},
    handle,
};
use crate::run::{Shared, transfer};

/// A read that nobody waits for ends within this time of its result.
const TICK: Duration = Duration::from_millis(5);

pub(crate) struct RingTask {
    pub(super) ring: Arc<Ring>,
    pub(super) handle: Arc<OpenFile>,
    pub(super) buffer: Buffer,
    pub(super) priority: Priority,
    /// Makes closing the handle wait for this task, since the daemon will not close a handle that has a ring.
    pub(super) _in_use: TaskTrackerToken,
}

impl RingTask {
    pub async fn run(self, shared: Arc<Shared>) {
        let ended = self.serve(&shared).await;

        // The daemon no longer touches this ring or its memory.
        self.ring.state.lock().phase = Phase::Closed;
        self.ring.reap();
        let mut state = self.ring.state.lock();
        let mostly_declined = state.reaped - state.succeeded > state.succeeded;
        let mut left = std::mem::take(&mut state.declined);
        left.extend(state.reads.drain());
        drop(state);
        left.sort_by_key(|read| read.number);
        left.into_iter().for_each(|read| send_again(&shared, read));
        // An error from a daemon that is still there means that it cannot run a ring at the moment.
        if mostly_declined || ended.is_err_and(|error| !error.is_daemon_lost) {
            Table::of(&self.handle).failed = Some(Instant::now());
        }
    }

    /// Opens the ring on the daemon, and returns when it has ended there.
    async fn serve(&self, shared: &Arc<Shared>) -> Result<()> {
        let (ring, target) = (&self.ring, Target::new(shared.daemons.link(self.handle.daemon)));
        let connection = &target.connection;
        let mut buffer_released = pin!(self.buffer.registrations().release_requested.notified());
        let handle = handle::id(&target, &self.handle, None).await?;
        let access = (register(connection, &self.buffer).await?, register(connection, &ring.page).await?);
        let (Access::Registered(buffer), Access::Registered(page)) = &access else {
            return Err(Error::invalid("a ring needs shared memory"));
        };
        let command =
            proto::Ring { page: page.id(), handle, buffer: buffer.id(), priority: self.priority.into() };
        let (lease, ended) = connection.open_ring(command, ring.wake_task.clone());
        ring.remote.get_or_init(|| (connection.clone(), lease.id));
        let mut ended = pin!(ended);
        let mut phase = Phase::Open;
        ring.state.lock().phase = phase;

        while phase != Phase::Closed {
            let mut must_drain = connection.why_lost().is_some();
            tokio::select! {
                ended = &mut ended => return ended,
                () = ring.wake_task.notified() => {}
                () = tokio::time::sleep(TICK) => {}
                () = self.handle.closing.cancelled(), if phase == Phase::Open => must_drain = true,
                () = shared.closing.cancelled(), if phase == Phase::Open => must_drain = true,
                () = &mut buffer_released, if phase == Phase::Open => must_drain = true,
                () = ring.abort.cancelled() => {}
            }
            ring.reap();
            let declined = std::mem::take(&mut ring.state.lock().declined);
            declined.into_iter().for_each(|read| send_again(shared, read));
            phase = self.advance(must_drain);
        }
        drop(lease);
        // A lost daemon can linger, which matters only if it may still be reading for this ring.
        let has_reads = !ring.state.lock().reads.is_empty();
        tokio::select! {
            _ = ended => {}
            _ = connection.given_up(), if !has_reads => {}
        }
        Ok(())
    }

    /// Asks the daemon to announce results if a waiter may be asleep, and moves the ring to its next phase.
    fn advance(&self, must_drain: bool) -> Phase {
        let (mut state, results) = (self.ring.state.lock(), &self.ring.page().results);
        if state.reads.iter().any(|(_, read)| read.number < state.parked_below) {
            results.ask_for_waking();
            if state.reaped < results.count() {
                self.ring.wake_task.notify_one();
            }
        }
        let is_idle = state.reads.is_empty() && state.last_activity.elapsed() >= IDLE_TIMEOUT;
        let mostly_declined = state.reaped - state.succeeded > state.succeeded + 16;
        state.phase = match state.phase {
            _ if self.ring.abort.is_cancelled() => Phase::Closed,
            Phase::Open if !(must_drain || is_idle || mostly_declined) => Phase::Open,
            _ if state.reads.is_empty() => Phase::Closed,
            _ => Phase::Draining,
        };
        state.phase
    }
}

impl Drop for RingTask {
    fn drop(&mut self) {
        let mut table = Table::of(&self.handle);
        table.rings.retain(|(_, ring)| !Arc::ptr_eq(ring, &self.ring));
        table.misses = None;
    }
}

/// Runs a read that the ring did not complete as an ordinary transfer.
fn send_again(shared: &Arc<Shared>, Read { transfer, status, result, in_use, .. }: Read) {
    let task = transfer::start(shared.clone(), transfer, status);
    drop(in_use);
    shared.tasks.spawn(async move { result.send(task.await) });
}
