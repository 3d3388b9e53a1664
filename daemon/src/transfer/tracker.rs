//! The progress of one operation. The thread that runs the operation writes it here, so that the session
//! can report it even while that thread is stuck.

use std::{
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, AtomicI32, AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use gpuferry_proto::{Route, Stage, Unfinished};
use tokio::sync::Notify;

use crate::policy::Running;

pub struct Tracker {
    pub received: Instant,
    /// The operation that this one is a part of. It gets this one's progress, and cancelling it cancels this one.
    whole: Option<Arc<Tracker>>,
    cancelled: AtomicBool,
    /// Set once another client has asked for bytes that this read wants too.
    is_contested: AtomicBool,
    /// Notified when one of the two flags above is set.
    flags_changed: Notify,
    stage: AtomicI32,
    route: AtomicI32,
    bytes: AtomicU64,
    /// When the operation last made progress, in nanoseconds after `received`.
    advanced: AtomicU64,
    stall_is_logged: AtomicBool,
    drive: OnceLock<Arc<str>>,
}

impl Default for Tracker {
    fn default() -> Self {
        Self {
            received: Instant::now(),
            whole: None,
            cancelled: false.into(),
            is_contested: false.into(),
            flags_changed: Notify::new(),
            stage: AtomicI32::new(Stage::Opening.into()),
            route: 0.into(),
            bytes: 0.into(),
            advanced: 0.into(),
            stall_is_logged: false.into(),
            drive: OnceLock::new(),
        }
    }
}

impl Running for Weak<Tracker> {
    fn is_running(&self) -> bool {
        self.strong_count() > 0
    }

    fn contest(&self) {
        self.upgrade().inspect(|tracker| tracker.contest());
    }
}

impl Tracker {
    pub fn new_part(self: &Arc<Self>) -> Arc<Self> {
        Arc::new(Self { whole: Some(self.clone()), ..Self::default() })
    }

    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::SeqCst);
        self.flags_changed.notify_waiters();
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::SeqCst) || self.whole.as_ref().is_some_and(|it| it.is_cancelled())
    }

    pub fn contest(&self) {
        self.is_contested.store(true, Ordering::SeqCst);
        self.flags_changed.notify_waiters();
    }

    pub fn is_contested(&self) -> bool {
        self.is_contested.load(Ordering::SeqCst)
    }

    /// Waits until `is_cancelled` or `is_contested`, whichever is given, holds for a whole operation.
    pub async fn until(&self, is_set: fn(&Self) -> bool) {
        while let (changed, false) = (self.flags_changed.notified(), is_set(self)) {
            changed.await;
        }
    }

    pub fn enter(&self, stage: Stage) {
        self.stage.store(stage.into(), Ordering::Relaxed);
        self.whole.iter().filter(|_| stage != Stage::Sync).for_each(|whole| whole.enter(stage));
    }

    pub fn set_route(&self, route: Route) {
        self.route.store(route.into(), Ordering::Relaxed);
        self.whole.iter().for_each(|whole| whole.set_route(route));
    }

    pub fn set_drive(&self, drive: &Arc<str>) {
        self.drive.get_or_init(|| drive.clone());
    }

    /// The drive's name, which is empty until the file has been opened.
    pub fn drive(&self) -> &str {
        self.drive.get().map_or("", |name| name)
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    /// Sets the bytes moved so far. Only one thread may do so.
    pub fn advance(&self, bytes: u64, now: Instant) {
        if let Some(whole) = &self.whole {
            // This wraps around if a part takes its bytes back.
            whole.bytes.fetch_add(bytes.wrapping_sub(self.bytes()), Ordering::Relaxed);
            whole.note_progress(now);
        }
        self.bytes.store(bytes, Ordering::Relaxed);
        self.note_progress(now);
    }

    fn note_progress(&self, now: Instant) {
        self.advanced.store((now - self.received).as_nanos() as u64, Ordering::Relaxed);
        self.stall_is_logged.store(false, Ordering::Relaxed);
    }

    /// Whether the operation has been idle for `idle`. This is true only once until it advances again.
    pub fn take_new_stall(&self, idle: Duration, now: Instant) -> bool {
        self.idle_ns(now) >= idle.as_nanos() as u64 && !self.stall_is_logged.swap(true, Ordering::Relaxed)
    }

    fn idle_ns(&self, now: Instant) -> u64 {
        ((now - self.received).as_nanos() as u64).saturating_sub(self.advanced.load(Ordering::Relaxed))
    }

    /// Fills in the fields that describe progress. The session adds the rest.
    pub fn describe(&self, now: Instant) -> Unfinished {
        Unfinished {
            stage: self.stage.load(Ordering::Relaxed),
            route: self.route.load(Ordering::Relaxed),
            drive: self.drive().into(),
            bytes: self.bytes(),
            age_ns: (now - self.received).as_nanos() as u64,
            idle_ns: self.idle_ns(now),
            ..Unfinished::default()
        }
    }
}
