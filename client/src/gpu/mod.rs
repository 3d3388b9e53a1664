//! GPU memory in transfers: ordering with the caller's work, who copies, imports, and the client's copy.

mod choice;
mod copier;
mod import;
mod ordering;
mod queue;

use std::sync::Arc;

pub(crate) use copier::{Knowledge, assign, gds_is_possible};
use gpuferry_gpu::Context;
pub(crate) use import::register;
pub(crate) use ordering::Earlier;
use ordering::Watcher;
use parking_lot::Mutex;
pub(crate) use queue::Queue;

/// A client's streams and events, which are made on first use and last as long as it does.
#[derive(Default)]
pub(crate) struct Gpus {
    watcher: Watcher,
    queues: Mutex<Vec<Arc<Queue>>>,
}

impl Gpus {
    pub fn queue(&self, context: &Context) -> Arc<Queue> {
        let mut queues = self.queues.lock();
        let index =
            queues.iter().position(|queue| queue.context.gpu() == context.gpu()).unwrap_or_else(|| {
                queues.push(Arc::new(Queue::new(context.clone())));
                queues.len() - 1
            });
        queues[index].clone()
    }
}
