//! Waits for a future on the caller's thread. Unlike the usual executors this keeps nothing in thread-local
//! storage, which is gone by the time that `exit` runs the destructors of C++ globals.

use std::{
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use rustix::thread::futex;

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

/// A futex. A ring's waiter spins by waking itself, so a wake-up with no sleeper takes no lock and no system call.
struct Signal(AtomicU32);

const CLEAR: u32 = 0;
const WOKEN: u32 = 1;
const SLEEPING: u32 = 2;

impl Signal {
    /// Sleeps unless there has been a wake-up since the last call. It may return early.
    fn wait(&self, timeout: Option<Duration>) {
        let is_clear = self.0.load(Ordering::Relaxed) == CLEAR;
        if is_clear && self.0.compare_exchange(CLEAR, SLEEPING, Ordering::Relaxed, Ordering::Relaxed).is_ok()
        {
            let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
            let _ = futex::wait(&self.0, futex::Flags::PRIVATE, SLEEPING, timeout.as_ref());
        }
        self.0.swap(CLEAR, Ordering::Acquire);
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.0.swap(WOKEN, Ordering::Release) == SLEEPING {
            let _ = futex::wake(&self.0, futex::Flags::PRIVATE, 1);
        }
    }
}

/// Returns `None` if the time comes first.
pub fn until<F: Future + Unpin>(time: Option<Instant>, future: &mut F) -> Option<F::Output> {
    let signal = Arc::new(Signal(CLEAR.into()));
    let waker = Waker::from(signal.clone());
    loop {
        if let Poll::Ready(output) = Pin::new(&mut *future).poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        let left = time.map(|time| time.saturating_duration_since(Instant::now()));
        if left == Some(Duration::ZERO) {
            return None;
        }
        signal.wait(left);
    }
}

pub fn block_on<F: Future>(future: F) -> F::Output {
    until(None, &mut pin!(future)).expect("a wait with no deadline ends only with the future")
}
