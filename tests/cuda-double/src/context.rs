//! Primary contexts, and each thread's stack of current ones.

use std::{cell::RefCell, collections::BTreeMap, thread};

use parking_lot::Mutex;

use crate::{
    Out, Outcome,
    codes::{CONTEXT_IS_DESTROYED, INVALID_CONTEXT},
    device::{self, initialised},
    export, faults,
    log::log,
    settings::SETTINGS,
};

/// Retain counts by GPU. A context's handle is its GPU plus `HANDLES`.
static RETAINED: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());
const HANDLES: usize = 0xc000;

thread_local! {
    static STACK: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

pub fn handle(gpu: usize) -> usize {
    HANDLES + gpu
}

/// The GPU of a context that has not been destroyed.
pub fn live(handle: usize) -> Outcome<usize> {
    let gpu = handle.checked_sub(HANDLES).ok_or(INVALID_CONTEXT)?;
    if RETAINED.lock().contains_key(&gpu) { Ok(gpu) } else { Err(CONTEXT_IS_DESTROYED) }
}

/// The GPU of this thread's current context.
pub fn current() -> Outcome<usize> {
    initialised()?;
    let gpu = live(STACK.with_borrow(|stack| stack.last().copied()).ok_or(INVALID_CONTEXT)?)?;
    faults::sticky_error().map(|()| gpu)
}

/// Contexts are created one at a time, without stopping calls on those that exist.
fn retain(gpu: usize) {
    static CREATING: Mutex<()> = Mutex::new(());
    let retain_existing = || RETAINED.lock().get_mut(&gpu).map(|count| *count += 1).is_some();
    if retain_existing() {
        return;
    }
    let _creating = CREATING.lock();
    if !retain_existing() {
        thread::sleep(SETTINGS.context_delay);
        log("context-created", gpu);
        RETAINED.lock().insert(gpu, 1);
    }
}

/// Calls `destroy` if this was the last reference to the context.
pub fn release(gpu: usize, destroy: fn(usize)) -> Outcome {
    let mut retained = RETAINED.lock();
    let count = retained.get_mut(&gpu).ok_or(INVALID_CONTEXT)?;
    *count -= 1;
    if *count == 0 {
        retained.remove(&gpu);
        destroy(gpu);
    }
    Ok(())
}

export! { initialised;
    fn cuDevicePrimaryCtxRetain(context: Out<usize>, device: i32) {
        let gpu = device::physical(device)?;
        retain(gpu);
        context.set(handle(gpu))
    }

    fn cuDevicePrimaryCtxGetState(device: i32, flags: Out<u32>, active: Out<i32>) {
        flags.set(0)?;
        active.set(RETAINED.lock().contains_key(&device::physical(device)?).into())
    }

    fn cuCtxPushCurrent_v2(context: usize) {
        live(context)?;
        STACK.with_borrow_mut(|stack| stack.push(context));
        Ok(())
    }

    fn cuCtxPopCurrent_v2(context: Out<usize>) {
        let popped = STACK.with_borrow_mut(Vec::pop).ok_or(INVALID_CONTEXT)?;
        context.set(popped).or(Ok(()))
    }

    fn cuCtxSetCurrent(context: usize) {
        let next = if context == 0 { None } else { Some(live(context).map(|_| context)?) };
        STACK.with_borrow_mut(|stack| {
            stack.pop();
            stack.extend(next);
        });
        Ok(())
    }

    fn cuCtxGetCurrent(context: Out<usize>) {
        context.set(STACK.with_borrow(|stack| stack.last().copied().unwrap_or(0)))
    }

    fn cuCtxGetDevice(device: Out<i32>) {
        device.set(device::ordinal(current()?)?)
    }
}
