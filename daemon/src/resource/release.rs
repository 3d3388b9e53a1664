//! How a buffer or a GPU tells higher layers that it has been released.

use parking_lot::Mutex;

/// Callbacks that run when this is dropped, on the thread that drops it.
#[derive(Default)]
pub struct OnRelease(Mutex<Vec<Box<dyn FnOnce() + Send>>>);

impl OnRelease {
    pub fn add(&self, callback: impl FnOnce() + Send + 'static) {
        self.0.lock().push(Box::new(callback));
    }
}

impl Drop for OnRelease {
    fn drop(&mut self) {
        self.0.get_mut().drain(..).for_each(|callback| callback());
    }
}
