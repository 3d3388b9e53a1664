//! The result of a call that may never return, such as one on a stuck mount.

use std::{sync::Arc, time::Instant};

use parking_lot::{Condvar, Mutex};

/// One thread sets the value, and others wait for it as long as they choose.
#[derive(Clone)]
pub struct Awaited<T>(Arc<(Mutex<Option<T>>, Condvar)>);

impl<T: Clone> Awaited<T> {
    pub fn new() -> Self {
        Self(Arc::new((None.into(), Condvar::new())))
    }

    pub fn set(&self, value: T) {
        *self.0.0.lock() = Some(value);
        self.0.1.notify_all();
    }

    /// The value, if it is set by the deadline.
    pub fn get(&self, deadline: Instant) -> Option<T> {
        let mut value = self.0.0.lock();
        self.0.1.wait_while_until(&mut value, |value| value.is_none(), deadline);
        value.clone()
    }
}
