//! The task that opens a ring, sees to reads that nobody is looking at, and ends it.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

use super::{PAUSE, Read, Ring};
use crate::{
    Buffer, Error, Priority, Result,
    handle::OpenHandle,
    placement::Daemons,
    proto,
    registration::{Reach, reach},
    submit,
};

/// A read that nobody waits for ends within this time of its result.
const TICK: Duration = Duration::from_millis(5);

pub(crate) struct Keeper {
    ring: Arc<Ring>,
    handle: Arc<OpenHandle>,
    buffer: Buffer,
    priority: Priority,
    /// The daemon closes no handle that has a ring.
    _in_use: TaskTrackerToken,
}

impl Keeper {
    pub(super) fn new(ring: Arc<Ring>, handle: Arc<OpenHandle>, buffer: Buffer, priority: Priority) -> Self {
        Self { ring, _in_use: handle.users.token(), handle, buffer, priority }
    }

    pub async fn run(self, daemons: Arc<Daemons>, tasks: TaskTracker, closing: CancellationToken) {
        let send_again = |Read { transfer, status, result, in_use, .. }| {
            let work = submit::begin(daemons.clone(), transfer, status);
            drop(in_use);
            tasks.spawn(async move { result.send(work.await) });
        };
        let ended = self.keep(&daemons, &closing, send_again).await;

        // The daemon touches nothing of this ring any more.
        self.ring.state.lock().is_open = false;
        self.ring.reap();
        let mut state = self.ring.state.lock();
        let is_useless = state.taken - state.done > state.done;
        let mut left = std::mem::take(&mut state.undone);
        left.extend(state.reads.drain());
        drop(state);
        left.sort_by_key(|read| read.number);
        left.into_iter().for_each(send_again);
        // Any end but the one asked for means that the daemon has no use for a ring just now.
        if is_useless || ended.is_err_and(|error| !error.is_loss) {
            self.handle.rings.lock().failed = Some(Instant::now());
        }
    }

    async fn keep(
        &self,
        daemons: &Daemons,
        closing: &CancellationToken,
        send_again: impl Fn(Read),
    ) -> Result<()> {
        let (ring, core) = (&self.ring, daemons.link_at(self.handle.seat).current());
        let connection = &core.connection;
        let mut released = pin!(self.buffer.registrations().released.notified());
        let handle = self.handle.id_on(&core).await?;
        let reaches = (reach(connection, &self.buffer).await?, reach(connection, &ring.page).await?);
        let (Reach::Registered(buffer), Reach::Registered(page)) = &reaches else {
            return Err(Error::invalid("a ring needs shared memory"));
        };
        let command =
            proto::Ring { page: page.id(), handle, buffer: buffer.id(), priority: self.priority.into() };
        let (id, ended) = connection.open_ring(command, ring.news.clone());
        ring.stream.get_or_init(|| (connection.clone(), id));
        let mut ended = pin!(ended);
        ring.state.lock().is_open = true;

        loop {
            let is_open = ring.state.lock().is_open;
            tokio::select! {
                ended = &mut ended => return ended,
                () = ring.news.notified() => {}
                () = tokio::time::sleep(TICK) => {}
                () = ring.stop.cancelled(), if is_open => {}
                () = closing.cancelled(), if is_open => {}
                () = &mut released, if is_open => ring.state.lock().is_open = false,
                () = ring.abort.cancelled() => break,
            }
            ring.reap();
            let undone = std::mem::take(&mut ring.state.lock().undone);
            undone.into_iter().for_each(&send_again);
            let mut state = ring.state.lock();
            if state.reads.iter().any(|(_, read)| read.number < state.parked) {
                ring.page().results.ask_for_waking();
                if state.taken < ring.page().results.count() {
                    ring.news.notify_one();
                }
            }
            let is_idle = state.reads.is_empty() && state.last_news.elapsed() >= PAUSE;
            let is_useless = state.taken - state.done > state.done + 16;
            state.is_open &= !(is_idle || is_useless || ring.stop.is_cancelled() || closing.is_cancelled());
            if !state.is_open && state.reads.is_empty() {
                break;
            }
        }
        ring.state.lock().is_open = false;
        connection.cancel(id);
        let _ = ended.await;
        Ok(())
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let mut rings = self.handle.rings.lock();
        rings.open.retain(|(_, ring)| !Arc::ptr_eq(ring, &self.ring));
        rings.streak = None;
    }
}
