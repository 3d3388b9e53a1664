//! Where a piece of work stands. Whichever thread has the work writes that here, so that its session
//! can report it even while that thread is stuck.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicI32, AtomicU64, Ordering},
    },
    time::Instant,
};

use gpuferry_proto::{Route, Stage, Unfinished};

pub struct Tracker {
    pub received: Instant,
    cancelled: AtomicBool,
    stage: AtomicI32,
    route: AtomicI32,
    bytes: AtomicU64,
    /// When it last moved a byte or began to sync, in nanoseconds after `received`.
    advanced: AtomicU64,
    is_logged: AtomicBool,
    drive: OnceLock<Arc<str>>,
}

impl Default for Tracker {
    fn default() -> Self {
        Self {
            received: Instant::now(),
            cancelled: false.into(),
            stage: i32::from(Stage::Opening).into(),
            route: i32::from(Route::Auto).into(),
            bytes: 0.into(),
            advanced: 0.into(),
            is_logged: false.into(),
            drive: OnceLock::new(),
        }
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

    pub fn take_route(&self, route: Route) {
        self.route.store(route.into(), Ordering::Relaxed);
    }

    pub fn place_on(&self, drive: &Arc<str>) {
        self.drive.get_or_init(|| drive.clone());
    }

    /// Empty until its file has been opened.
    pub fn drive(&self) -> &str {
        self.drive.get().map_or("", |name| name)
    }

    pub fn advance(&self, bytes: u64, now: Instant) {
        self.bytes.store(bytes, Ordering::Relaxed);
        self.advanced.store((now - self.received).as_nanos() as u64, Ordering::Relaxed);
        self.is_logged.store(false, Ordering::Relaxed);
    }

    /// True once for each time that it stalls.
    pub fn claim_log(&self) -> bool {
        !self.is_logged.swap(true, Ordering::Relaxed)
    }

    pub fn idle_ns(&self, now: Instant) -> u64 {
        ((now - self.received).as_nanos() as u64).saturating_sub(self.advanced.load(Ordering::Relaxed))
    }

    /// The fields that it knows.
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
