//! The calls that act on everything in a context: waiting for it, and destroying it.

use crate::{
    capture,
    context::{self, current},
    device::{self, initialised},
    event, export,
    log::log,
    memory, pin, stream, timeline,
};

fn destroy(gpu: usize) {
    capture::forget(|stream| stream.gpu == gpu);
    stream::destroy_all(gpu);
    event::destroy_all(gpu);
    timeline::destroy_all(gpu);
    memory::destroy_all(gpu);
    pin::destroy_all(gpu);
    log("context-destroyed", gpu);
}

export! { initialised;
    fn cuDevicePrimaryCtxRelease_v2(device: i32) {
        context::release(device::physical(device)?, destroy)
    }

    fn cuCtxSynchronize() {
        let gpu = current()?;
        log("device-synchronized", gpu);
        capture::forbid_on_gpu(gpu)?;
        timeline::finish_all(gpu);
        Ok(())
    }
}
