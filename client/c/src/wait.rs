//! Waits for a future on the caller's thread. Unlike the usual executors this keeps nothing in thread-local
//! storage, which is gone by the time that `exit` runs the destructors of C++ globals.

use std::{
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

#[derive(Clone, Copy)]
pub enum Deadline {
    Now,
    At(Instant),
    Never,
}

impl Deadline {
    /// A negative timeout never passes.
    pub fn after(timeout_ns: i64) -> Self {
        match u64::try_from(timeout_ns) {
            Ok(0) => Self::Now,
            Ok(ns) => Instant::now().checked_add(Duration::from_nanos(ns)).map_or(Self::Never, Self::At),
            Err(_) => Self::Never,
        }
    }
}

#[derive(Default)]
struct Signal {
    is_set: Mutex<bool>,
    changed: Condvar,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        *self.is_set.lock() = true;
        self.changed.notify_one();
    }
}

/// Returns `None` if the time comes first.
pub fn until<F: Future + Unpin>(time: Option<Instant>, future: &mut F) -> Option<F::Output> {
    let signal = Arc::new(Signal::default());
    let waker = Waker::from(signal.clone());
    loop {
        if let Poll::Ready(output) = Pin::new(&mut *future).poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        let mut is_set = signal.is_set.lock();
        match time {
            None => signal.changed.wait_while(&mut is_set, |is_set| !*is_set),
            Some(time) if Instant::now() >= time => return None,
            Some(time) => _ = signal.changed.wait_while_until(&mut is_set, |is_set| !*is_set, time),
        }
        *is_set = false;
    }
}

pub fn block_on<F: Future>(future: F) -> F::Output {
    until(None, &mut pin!(future)).expect("a wait with no deadline ends only with the future")
}
