//! Primary contexts, and each thread's stack of current ones.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    sync::atomic::{AtomicU32, Ordering},
    thread,
};

use parking_lot::Mutex;

use crate::{
    Code, Out, Outcome, capture,
    codes::{CONTEXT_IS_DESTROYED, INVALID_CONTEXT},
    device::{self, initialised},
    event, export,
    log::log,
    memory, pin,
    settings::SETTINGS,
    stream, timeline,
};

/// Retain counts by GPU. A context's handle is its GPU plus `HANDLES`.
static RETAINED: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());
const HANDLES: usize = 0xc000;
static STICKY: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static STACK: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

/// Remembers an error that breaks CUDA for the rest of the process.
pub fn note_failure(code: Code) -> Code {
    if matches!(code, 226 | 700 | 702 | 714..=719 | 721 | 810 | 911) {
        STICKY.store(code, Ordering::SeqCst);
    }
    code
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
    match STICKY.load(Ordering::SeqCst) {
        0 => Ok(gpu),
        code => Err(code),
    }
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
    fn cuDevicePrimaryCtxRetain(context: Out<usize>, device: i32) {
        let gpu = device::physical(device)?;
        retain(gpu);
        context.set(handle(gpu))
    }

    fn cuDevicePrimaryCtxGetState(device: i32, flags: Out<u32>, active: Out<i32>) {
        flags.set(0)?;
        active.set(RETAINED.lock().contains_key(&device::physical(device)?).into())
    }

    fn cuDevicePrimaryCtxRelease_v2(device: i32) {
        let gpu = device::physical(device)?;
        let mut retained = RETAINED.lock();
        let count = retained.get_mut(&gpu).ok_or(INVALID_CONTEXT)?;
        *count -= 1;
        if *count == 0 {
            retained.remove(&gpu);
            destroy(gpu);
        }
        Ok(())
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

    fn cuCtxSynchronize() {
        let gpu = current()?;
        log("device-synchronized", gpu);
        capture::forbid_on_gpu(gpu)?;
        timeline::finish_all(gpu);
        Ok(())
    }
}
