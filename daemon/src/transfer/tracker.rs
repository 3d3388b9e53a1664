//! The progress of one operation. The thread that runs the operation writes it here, so that the session
//! can report it even while that thread is stuck.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicI32, AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use gpuferry_proto::{Route, Stage, Unfinished};

pub struct Tracker {
    pub received: Instant,
    cancelled: AtomicBool,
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
        let (cancelled, route, bytes, advanced, stall_is_logged, drive) = Default::default();
        let stage = AtomicI32::new(Stage::Opening.into());
        Self { received: Instant::now(), cancelled, stage, route, bytes, advanced, stall_is_logged, drive }
    }
}

impl Tracker {
    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::SeqCst);
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::SeqCst)
    }

    pub fn enter(&self, stage: Stage) {
        self.stage.store(stage.into(), Ordering::Relaxed);
    }

    pub fn set_route(&self, route: Route) {
        self.route.store(route.into(), Ordering::Relaxed);
    }

    pub fn set_drive(&self, drive: &Arc<str>) {
        self.drive.get_or_init(|| drive.clone());
    }

    /// The drive's name, which is empty until the file has been opened.
    pub fn drive(&self) -> &str {
        self.drive.get().map_or("", |name| name)
    }

    pub fn advance(&self, bytes: u64, now: Instant) {
        self.bytes.store(bytes, Ordering::Relaxed);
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
            bytes: self.bytes.load(Ordering::Relaxed),
            age_ns: (now - self.received).as_nanos() as u64,
            idle_ns: self.idle_ns(now),
            ..Unfinished::default()
        }
    }
}
